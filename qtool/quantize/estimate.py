"""What a quantization will take, from shapes alone. docs/large-models.md describes the model."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from qtool.models.branch import Branch
from qtool.models.config import EMBEDDING, HEAD, DecoderConfig
from qtool.models.layout import block_layout, table_group
from qtool.models.linears import InputGroup
from qtool.quantize.auto import sensitivity
from qtool.quantize.calibration import activation_store
from qtool.quantize.loop import Task
from qtool.quantize.memory_settings import CHUNK
from qtool.quantize.methods.interface import Recipe
from qtool.quantize.methods.table import METHODS
from qtool.quantize.sources.native import keeps

_LIBRARIES = 48 << 20  # the code and buffers that torch first touches as it works


@dataclass(frozen=True)
class ResourceEstimate:
    """In bytes, and for one rank. Memory is what comes on top of the process as it is before the work."""

    host: int = 0
    device: int = 0
    disk: int = 0  # while it works, beside the result


class Estimate:
    def __init__(self, config: DecoderConfig, dtype: torch.dtype, task: Task, ranks: int) -> None:
        self.config, self.itemsize, self.task, self.ranks = config, dtype.itemsize, task, ranks
        lengths = [len(each) for each in task.sequences[::ranks]]
        self.tokens = sum(lengths)
        self.batch = min(self.tokens, task.memory_settings.batch_size * max(lengths, default=0))
        self.blocks = [block_layout(config, index) for index in range(config.layers)]
        self.tables = [table_group(config, module) for module in (EMBEDDING, HEAD)[: 2 - task.tied]]

    def _recipes(self, group: InputGroup) -> list[Recipe]:
        return [recipe for module in group.rows if (recipe := self.task.plan.recipes.get(module))]

    def _calibrated(self, group: InputGroup) -> bool:
        return any(recipe.calibrated for recipe in self._recipes(group))

    def _hessian(self, group: InputGroup) -> int:
        return (
            4
            * group.width**2
            * any(METHODS[recipe.method].solve is not None for recipe in self._recipes(group))
        )

    def _solve(self, group: InputGroup, normed: bool) -> int:
        """Its statistics, its codes, and the work on one chunk."""
        weights, hessian = _weights(group), self._hessian(group)
        if not self._recipes(group):
            return 0
        chunk = weights // math.ceil(weights / (self.task.memory_settings.chunk * self.ranks)) // self.ranks
        if not hessian:
            sample = (
                8
                * min(weights, CHUNK)
                * any(METHODS[r.method].scales is not None for r in self._recipes(group))
            )
            return max(sample, weights + max(weights * (chunk < weights), (2 + self.itemsize) * chunk))
        sums = hessian + (hessian if normed else 4 * weights)
        return (
            sums + hessian + max(hessian // 2, weights + max(weights, 32 * chunk), 12 * min(weights, CHUNK))
        )

    def _branch(self, branch: Branch) -> int:
        """Return the peak while a branch is quantized. Its last group is solved after the streams' pass."""
        *earlier, last = branch.groups
        earlier_weights = sum(map(_weights, earlier))
        last_weights = _weights(last)
        floats = self.itemsize * (earlier_weights + last_weights)
        earlier_solve = floats + max((self._solve(group, True) for group in earlier), default=0)
        last_solve = self.itemsize * last_weights + earlier_weights + self._solve(last, False)
        if not self.tokens:
            return max(earlier_solve, last_solve)

        streams = 2 if self._calibrated(last) else 1
        is_kept = streams == 2 and keeps(self.tokens, last.width, self.task.memory_settings.offload)
        kept = 4 * self.tokens * last.width if is_kept else 0
        matrices = self.task.operands.itemsize * (streams * earlier_weights + last_weights)
        sums = self._hessian(last)
        if sums:
            sums += (4 if self.task.operands == torch.float32 else 10) * last_weights
        earlier_outputs = sum(rows for group in earlier for rows in group.rows.values())
        activations = 4 * self.batch * (earlier_outputs + 2 * last.width + 6 * self.config.hidden)
        forward = floats + earlier_weights + matrices + sums + activations
        return max(earlier_solve, kept + max(forward, last_solve))

    def _phases(self) -> Iterator[tuple[int, int]]:
        """The peak of each: where the work is done, and on the host alone."""
        for table in self.tables:
            weights, recipes = _weights(table), self._recipes(table)
            packing = weights + weights * recipes[0].scheme.bits // 4 if recipes else self.itemsize * weights
            yield self._solve(table, True), packing + 2 * self.itemsize * min(weights // 2, 1 << 24)
        for block in self.blocks:
            done = 0
            for branch in block:
                yield done + self._branch(branch), 0
                done += sum(_weights(g) * (1 if self._recipes(g) else self.itemsize) for g in branch.groups)
            yield 0, 2 * done
        if self.task.plan.automatic:
            tokens = min(self.tokens * self.ranks, sensitivity.TOKENS)
            logits = 12 * min(tokens, sensitivity.LENGTH) * self.config.vocab_size
            yield self.itemsize * _weights(self.tables[0]) + logits, 0
            for block in self.blocks:
                for branch in block:
                    width = branch.groups[-1].width + self.config.hidden
                    yield 12 * sum(map(_weights, branch.groups)) + 24 * tokens * width, 0

    def needs(self) -> ResourceEstimate:
        task, streams = self.task, 8 * self.tokens * self.config.hidden
        where = activation_store.place(streams, task.device, task.memory_settings.offload)
        work, host = map(max, zip(*self._phases(), strict=True))
        disk = streams * ((where == "disk") + 2)  # and two entries of the journal
        if task.plan.automatic:
            disk = max(disk, 4 * self.config.layers * sensitivity.TOKENS * self.config.hidden)
        if task.device.type == "cpu":
            return ResourceEstimate(_LIBRARIES + max(work, host) + streams * (where == "host"), 0, disk)
        return ResourceEstimate(
            _LIBRARIES + host + streams * (where == "host"), work + streams * (where == "device"), disk
        )

    def seconds(self) -> float:
        """Rough: its arithmetic, at the speeds that a moment's trial finds."""
        product, sweep, launch = _speeds(self.task.device)
        total = 0.0
        for group in [*self.tables, *(g for block in self.blocks for branch in block for g in branch.groups)]:
            weights, width, solved = _weights(group), group.width, bool(self._hessian(group))
            passes = 0 if group in self.tables else 3 if self._calibrated(group) else 2
            total += (
                product * passes * self.tokens * weights
                + sweep * weights * (150 if solved else 40) / self.ranks
            )
            if solved:
                total += (
                    product * width**2 * (1.5 * self.tokens + width / 2 + 7 * weights / width / self.ranks)
                )
                total += (
                    launch * 30 * width * math.ceil(weights / self.task.memory_settings.chunk / self.ranks)
                )
        return total


def _weights(group: InputGroup) -> int:
    return group.width * sum(group.rows.values())


def _speeds(device: torch.device) -> list[float]:
    """Seconds for a multiply-add in a product, for an element of a plain op, and for the smallest op."""
    side = 512 if device.type == "cpu" else 4096
    a, found = torch.ones(side, side, device=device), []
    for work, count in ((lambda: a @ a, side**3), (lambda: a * a, side**2), (lambda: a[0, :8] * 2, 1)):
        times = []
        for _ in range(5):
            started = time.perf_counter()
            work().flatten()[0].item()
            times.append((time.perf_counter() - started) / count)
        found.append(min(times))
    return found
