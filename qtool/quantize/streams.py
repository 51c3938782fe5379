"""The calibration tokens' residual streams, carried through the model one branch at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qtool.kernels import Backend
from qtool.models.config import FINAL_NORM, HEAD, DecoderConfig
from qtool.models.layers import Norm, mixer, projection
from qtool.models.layout import BranchLayout, InputGroup
from qtool.models.rope import rope_table
from qtool.quantize.moments import Moments
from qtool.quantize.solver import Solver
from qtool.weight import Weight, dense

_KEEP_BYTES = 1 << 29  # a mixer's output is kept for the second pass up to this size, else computed again


@dataclass
class Batch:
    """Sequences end to end, with no padding: `x` through the float model, `z` through the quantized one."""

    lengths: list[int]
    x: Tensor
    z: Tensor


def _group(sequences: Sequence[list[int]], tokens: int) -> Iterator[list[list[int]]]:
    batch: list[list[int]] = []
    for sequence in sequences:
        if batch and sum(map(len, batch)) + len(sequence) > tokens:
            yield batch
            batch = []
        batch.append(sequence)
    yield batch


class Streams:
    def __init__(
        self,
        config: DecoderConfig,
        embeddings: tuple[Weight, Weight],
        sequences: Sequence[list[int]],
        batch_size: int,
        device: torch.device,
    ) -> None:
        """`embeddings` are the float one and the one that is stored."""
        self.config = config
        self.backend = Backend(device, torch.float32, fused=False)
        self.longest = max(map(len, sequences))
        self.tokens = sum(map(len, sequences))
        self.rope = rope_table(config.rope, config.head_dim, self.longest).to(device)
        self.batches = []
        for batch in _group(sequences, batch_size * self.longest):
            ids = torch.tensor([token for sequence in batch for token in sequence], device=device)
            x, z = (dense(embedding[ids]) for embedding in embeddings)
            self.batches.append(Batch([len(sequence) for sequence in batch], x, z))

    def solve_branch(
        self, layout: BranchLayout, floats: Mapping[str, Tensor], solver: Solver
    ) -> dict[str, Weight]:
        """Quantize a branch's linears, by module, and move both streams past it."""
        norm = Norm(floats[f"{layout.norm}.weight"], self.config.eps, self.backend)
        solved = self._solve_normed(layout.inward, norm, floats, solver)
        mix_x, mix_z = (self._mixing(layout, norm, floats, changed) for changed in ({}, solved))

        outward = self._projection(layout.outward, floats, {})
        moments = self._moments(layout.outward, floats, solver)
        keep = moments and 4 * self.tokens * layout.outward.width <= _KEEP_BYTES
        kept = []
        for batch in self.batches:
            x = mix_x(batch.x, batch.lengths)
            if moments:
                z = mix_z(batch.z, batch.lengths)
                moments.add(x, z, batch.x - batch.z)
                kept += [z] if keep else []
            batch.x += outward(x)
        solved |= solver.solve(_weights(layout.outward, floats), moments)

        outward = self._projection(layout.outward, floats, solved)
        for batch in self.batches:
            batch.z += outward(kept.pop(0) if keep else mix_z(batch.z, batch.lengths))
        return solved

    def solve_head(self, floats: Mapping[str, Tensor], solver: Solver) -> dict[str, Weight]:
        norm = Norm(floats[f"{FINAL_NORM}.weight"], self.config.eps, self.backend)
        group = InputGroup({HEAD: self.config.vocab_size}, self.config.hidden, bias=False)
        return self._solve_normed(group, norm, floats, solver)

    def _solve_normed(
        self, group: InputGroup, norm: Norm, floats: Mapping[str, Tensor], solver: Solver
    ) -> dict[str, Weight]:
        if moments := self._moments(group, floats, solver):
            for batch in self.batches:
                moments.add(norm(batch.x), norm(batch.z))
        return solver.solve(_weights(group, floats), moments)

    def _moments(self, group: InputGroup, floats: Mapping[str, Tensor], solver: Solver) -> Moments | None:
        if not solver.needs_moments(group.rows):
            return None
        return Moments(torch.cat(list(_weights(group, floats).values())).float())

    def _projection(
        self, group: InputGroup, floats: Mapping[str, Tensor], changed: Mapping[str, Weight]
    ) -> torch.nn.Module:
        wide = {f"{m}.weight": dense(changed.get(m, floats[f"{m}.weight"])) for m in group.rows}
        return projection(group, {**floats, **wide}, self.backend)

    def _mixing(
        self, layout: BranchLayout, norm: Norm, floats: Mapping[str, Tensor], changed: Mapping[str, Weight]
    ) -> Callable[[Tensor, list[int]], Tensor]:
        """From a residual stream to the input of the branch's outward linear."""
        inward = self._projection(layout.inward, floats, changed)
        mix = mixer(self.config, layout, floats, self.backend, self.longest)
        positions = torch.arange(self.longest, device=self.backend.device)

        def run(stream: Tensor, lengths: list[int]) -> Tensor:
            parts = inward(norm(stream)).split(lengths)
            return torch.cat([mix(part, positions[: len(part)], self.rope) for part in parts])

        return run


def _weights(group: InputGroup, floats: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {module: floats[f"{module}.weight"] for module in group.rows}
