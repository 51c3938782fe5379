"""The memory, disk and time that a job will take. docs/large-models.md explains the estimate.

Memory and disk follow from shapes alone, and time also from a moment's trial of the device.

A quantized weight is held as one byte a code until its shard is written. A factor is a count where a comment
says what it counts. The others are rough allowances for all of a step's temporary tensors or arithmetic.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from qtool.models.linears import InputGroup
from qtool.models.outline import Outline
from qtool.numerics.precision import tensor_cores
from qtool.quantize.auto import float_pass, sensitivity
from qtool.quantize.auto.gradients import HELD_BYTES
from qtool.quantize.calibration import activation_store
from qtool.quantize.memory_settings import CHUNK
from qtool.quantize.methods.interface import Recipe
from qtool.quantize.methods.table import METHODS
from qtool.quantize.sources.native import keeps_out_proj_input
from qtool.quantize.task import Task

_FLOAT32 = 4
_LIBRARY_BYTES = 48 << 20  # torch first touches this much code and buffers as it works.
_READ_CHUNK = 1 << 24  # At most this many weights of the embedding or the head are read at a time.
JOURNAL_ENTRIES = 2  # The journal holds the new entry before it deletes the old one.

# A method goes over each weight about this often, in elementwise operations.
_SWEEPS_TO_ROUND = 40
_SWEEPS_TO_SOLVE = 150
_SWEEPS_OF_ACTIVATIONS = 20  # Calibration goes over each input and output of a linear about this often.
_LAUNCHES_PER_COLUMN = 30  # A solve runs about this many small operations for each column of a chunk.
_GPU_LAUNCHES_PER_COLUMN = 2  # On a GPU, each of its loops is a kernel.

# These are a solve's multiply-adds, for a group whose inputs are `width` wide. The first is for each token
# and each entry of a width x width matrix: it counts half of the symmetric Z'Z, and all of (X - Z)'Z.
_GATHERING_PER_ENTRY = 0.5 + 1
_FACTORIZING_PER_CUBE = 0.5  # This allowance, times width^3, is for the factor of the Hessian's inverse.
_UPDATING_PER_WEIGHT = 7  # This allowance, times width, is for the target, the sweep and each pass of refits.

# These allowances are in bytes.
_NARROW_OPERAND_BYTES = 10  # A weight's error correlation takes this, with the copies for bf16 operands.
_ROUNDING_BYTES = 2  # Plain rounding takes this for each weight of a chunk, beside the floats.

# These allowances are in float32 copies of the tensor that each names.
_SOLVE_CHUNK_COPIES = 8
_SOLVE_SAMPLE_COPIES = 3  # The sample is the one that channel scales are chosen on.
_ROUNDING_SAMPLE_COPIES = 2  # This is the same for a method that has no Hessian.
_LAST_INPUT_COPIES = 2  # A batch's forward holds the last group's input this often.
_STREAM_COPIES = 6  # It holds the batch's residual stream this often.
_AUTO_LOGIT_COPIES = 3
_AUTO_WEIGHT_COPIES = 3
_AUTO_ACTIVATION_COPIES = 6

_SAMPLE_BYTES = 4  # linear:auto keeps each weight of a sample, and its Fisher information, in bfloat16.
_AUTO_PASSES = 3  # It runs its tokens forward, forward again, and back.


Parts = Sequence[Sequence[InputGroup]]
"""A block's groups, as `BlockOutline.parts` has them."""


@dataclass(frozen=True)
class ResourceEstimate:
    """One rank's needs, in bytes. Memory is what comes on top of the process as it is before the work."""

    host: int = 0
    device: int = 0
    disk: int = 0  # This is needed beside the result, while the job runs.


class _Peak(NamedTuple):
    """The memory of one phase: on the device that does the work, and on the host whichever that is."""

    working: int = 0
    host: int = 0


class Speeds(NamedTuple):
    """The seconds that a device takes for each kind of work."""

    multiply_add: float  # This is within a float32 matrix product.
    operand_multiply_add: float  # This is within a product in the job's `operand_dtype`.
    element: float  # This is for one element of an elementwise operation.
    launch: float  # This is for the smallest operation.


class JobEstimate:
    """The estimate for qtool's own decoder. `TransformersEstimate` changes what differs in that source."""

    def __init__(self, outline: Outline, task: Task, *, dtype: torch.dtype, ranks: int) -> None:
        self.outline = outline
        self.task = task
        self.itemsize = dtype.itemsize
        self.ranks = ranks
        lengths = [len(sequence) for sequence in task.sequences[::ranks]]
        self.tokens = sum(lengths)  # These are one rank's.
        self.batch_tokens = min(self.tokens, task.memory_settings.batch_size * max(lengths, default=0))
        self.blocks = [block.parts for block in outline.blocks]
        self.embedding = outline.embedding
        self.embedding_and_head = [self.embedding]
        if not task.tied:
            self.embedding_and_head.append(outline.head)

    def needs(self) -> ResourceEstimate:
        task = self.task
        peaks = list(self._peaks())
        working = max(peak.working for peak in peaks)
        host = max(peak.host for peak in peaks)
        if task.device.type == "cpu":
            host = max(host, working)
            working = 0

        streams = self._stream_needs()
        disk = streams.disk
        if task.plan.automatic:  # It keeps the input of each block on disk, for the backward pass.
            disk = max(disk, _FLOAT32 * len(self.blocks) * float_pass.TOKENS * self.outline.hidden)
        host += _LIBRARY_BYTES + streams.host
        return ResourceEstimate(host=host, device=working + streams.device, disk=disk)

    def seconds(self) -> float:
        """Return a rough time: the job's arithmetic, at the speeds that a moment's trial finds."""
        speeds = measure_speeds(self.task.device, self._timed_dtype())
        total = sum(self._solve_seconds(group, speeds) for group in self.embedding_and_head)
        for block in self.blocks:
            for group in (group for branch in block for group in branch):
                # Both streams pass through each linear, and a calibrated one has a pass that gathers.
                passes = 3 if self._is_calibrated(group) else 2
                total += speeds.operand_multiply_add * passes * self._tokens_of(group) * group.size
                activations = self._tokens_of(group) * (group.width + group.size // group.width)
                total += speeds.element * _SWEEPS_OF_ACTIVATIONS * activations
                total += self._solve_seconds(group, speeds)
        return total + speeds.multiply_add * self._float_pass_multiply_adds()

    def _timed_dtype(self) -> torch.dtype:
        """Return the dtype at whose speed the products over the tokens, and those of a solve, are counted."""
        return self.task.operand_dtype

    def _float_pass_multiply_adds(self) -> float:
        """Count the passes before the block loop: linear:auto's, and that for a tied table's Hessian."""
        passes = _AUTO_PASSES if self.task.plan.automatic else 0
        if self.task.tied and self._is_calibrated(self.embedding):
            passes += 1
        return passes * sum(self._float_pass_tokens(group) * group.size for group in self.outline.groups)

    def _float_pass_tokens(self, group: InputGroup) -> float:
        """Return how many of the few tokens of such a pass reach a group."""
        share = self._tokens_of(group) / max(self.tokens, 1)
        return share * min(self.tokens * self.ranks, float_pass.TOKENS)

    def _stream_needs(self) -> ResourceEstimate:
        """Return what the two streams take where they lie, and their copies in the journal."""
        size = activation_store.stream_bytes(self.tokens, self.outline.hidden)
        place = activation_store.place(size, self.task.device, self.task.memory_settings.offload)
        return ResourceEstimate(
            host=size if place == "host" else 0,
            device=size if place == "device" else 0,
            disk=JOURNAL_ENTRIES * size + (size if place == "disk" else 0),
        )

    def _tokens_of(self, group: InputGroup) -> float:
        """Return how many of a rank's tokens reach a group."""
        return self.tokens

    def _solves_at_once(self, group: InputGroup) -> int:
        """Return how many groups like this one share the operations of one solve."""
        return 1

    def _solve_seconds(self, group: InputGroup, speeds: Speeds) -> float:
        own_weights = group.size / self.ranks
        if not self._hessian_bytes(group):
            return speeds.element * _SWEEPS_TO_ROUND * own_weights
        width = group.width
        gathering = _GATHERING_PER_ENTRY * self._tokens_of(group) * width**2
        factorizing = _FACTORIZING_PER_CUBE * width**3
        updating = _UPDATING_PER_WEIGHT * own_weights * width
        chunks = math.ceil(own_weights / self.task.memory_settings.chunk)
        launches = _LAUNCHES_PER_COLUMN if self.task.device.type == "cpu" else _GPU_LAUNCHES_PER_COLUMN
        return (
            speeds.operand_multiply_add * (gathering + updating)
            + speeds.multiply_add * factorizing
            + speeds.element * _SWEEPS_TO_SOLVE * own_weights
            + speeds.launch * launches * width * chunks / self._solves_at_once(group)
        )

    def _peaks(self) -> Iterator[_Peak]:
        """Yield the peak of each phase of the job."""
        for group in self.embedding_and_head:
            yield _Peak(working=self._solve_bytes(group, reads_norm=True), host=self._writing_bytes(group))
        for block in self.blocks:
            yield _Peak(working=self._block_bytes(block))
            finished = sum(self._result_bytes(group) for part in block for group in part)
            yield _Peak(host=2 * finished)  # The shard is written from an encoded copy.
        if self.task.plan.automatic:
            yield from self._sensitivity_peaks()

    def _block_bytes(self, block: Parts) -> int:
        """Return the peak while a block is quantized."""
        peak = 0
        finished = 0  # The block's earlier branches wait in memory for its shard.
        for branch in block:
            peak = max(peak, finished + self._branch_bytes(branch))
            finished += sum(map(self._result_bytes, branch))
        return peak

    def _sensitivity_peaks(self) -> Iterator[_Peak]:
        """Yield the peaks of linear:auto's measurement, which holds gradients beside values."""
        tokens = min(self.tokens * self.ranks, float_pass.TOKENS)
        logits = _AUTO_LOGIT_COPIES * _FLOAT32 * min(tokens, float_pass.LENGTH) * self.outline.vocab_size
        yield _Peak(working=self.itemsize * self.embedding.size + logits)
        # Of a block's experts, only as many rows are kept as of one.
        sampled = (linear for linear in self.outline.linears.values() if not linear.expert)
        samples = _SAMPLE_BYTES * sensitivity.ROWS * sum(linear.shape[1] for linear in sampled)
        for block in self.blocks:
            yield _Peak(working=samples + self._experts_gradient_bytes(block))
            for branch in block:
                weights = _AUTO_WEIGHT_COPIES * _FLOAT32 * sum(group.size for group in branch)
                values_per_token = branch[-1].width + self.outline.hidden
                activations = _AUTO_ACTIVATION_COPIES * _FLOAT32 * tokens * values_per_token
                yield _Peak(working=samples + weights + activations)

    def _experts_gradient_bytes(self, block: Parts) -> int:
        """Return what linear:auto holds of all a block's experts at once: matrices, inputs and gradients."""
        groups = [group for part in block for group in part if group.linears[0].expert is not None]
        matrices = min(HELD_BYTES, self.task.operand_dtype.itemsize * sum(group.size for group in groups))
        values = sum(
            self._float_pass_tokens(group) * (group.width + group.size // group.width) for group in groups
        )
        return matrices + round(_FLOAT32 * values)

    def _writing_bytes(self, group: InputGroup) -> int:
        """Return the host's peak while the embedding or the head is read and encoded."""
        weights = group.size
        reading = 2 * self.itemsize * min(weights // 2, _READ_CHUNK)
        recipes = self._recipes(group)
        two_packed_copies = 2 * weights * recipes[0].scheme.bits // 8 if recipes else 0
        return self._result_bytes(group) + two_packed_copies + reading

    def _branch_bytes(self, branch: Sequence[InputGroup]) -> int:
        """Return the peak while a branch is quantized. Its last group is solved after the streams' pass."""
        earlier = branch[:-1]
        last = branch[-1]
        earlier_weights = sum(group.size for group in earlier)
        last_weights = last.size
        floats = self.itemsize * (earlier_weights + last_weights)
        earlier_solve = floats + max(
            (self._solve_bytes(group, reads_norm=True) for group in earlier), default=0
        )
        last_solve = (
            self.itemsize * last_weights + earlier_weights + self._solve_bytes(last, reads_norm=False)
        )
        if not self.tokens:
            return max(earlier_solve, last_solve)

        streams = 2 if self._is_calibrated(last) else 1
        is_input_kept = streams == 2 and keeps_out_proj_input(
            self.tokens, last.width, self.task.memory_settings.offload
        )
        kept_input = self.task.operand_dtype.itemsize * self.tokens * last.width if is_input_kept else 0
        matrices = self.task.operand_dtype.itemsize * (streams * earlier_weights + last_weights)
        statistics = self._hessian_bytes(last)
        if statistics:  # The error's correlation has the weight's shape, and narrow operands need copies.
            is_narrow = self.task.operand_dtype != torch.float32
            statistics += (_NARROW_OPERAND_BYTES if is_narrow else _FLOAT32) * last_weights
        earlier_outputs = sum(rows for group in earlier for rows in group.rows_by_module.values())
        values_per_token = (
            earlier_outputs + _LAST_INPUT_COPIES * last.width + _STREAM_COPIES * self.outline.hidden
        )
        activations = _FLOAT32 * self.batch_tokens * values_per_token
        forward = floats + earlier_weights + matrices + statistics + activations
        return max(earlier_solve, kept_input + max(forward, last_solve))

    def _solve_bytes(self, group: InputGroup, *, reads_norm: bool) -> int:
        """Return the peak of a group's solve: its statistics, its codes, and the work on one chunk."""
        recipes = self._recipes(group)
        if not recipes:
            return 0
        weights = group.size
        codes = weights
        chunks = math.ceil(weights / (self.task.memory_settings.chunk * self.ranks))
        chunk = weights // chunks // self.ranks
        sample = min(weights, CHUNK)  # Channel scales are chosen on this many weights.
        hessian = self._hessian_bytes(group)
        if not hessian:
            chooses_scales = any(
                METHODS[recipe.method].choose_channel_scales is not None for recipe in recipes
            )
            choosing_scales = _ROUNDING_SAMPLE_COPIES * _FLOAT32 * sample if chooses_scales else 0
            joining_chunks = codes if chunk < weights else 0
            rounding = (_ROUNDING_BYTES + self.itemsize) * chunk
            return max(choosing_scales, codes + max(joining_chunks, rounding))
        error_correlation = hessian if reads_norm else _FLOAT32 * weights
        factor = hessian
        factorizing = hessian // 2
        solving = codes + max(codes, _SOLVE_CHUNK_COPIES * _FLOAT32 * chunk)
        choosing_scales = _SOLVE_SAMPLE_COPIES * _FLOAT32 * sample
        return hessian + error_correlation + factor + max(factorizing, solving, choosing_scales)

    def _result_bytes(self, group: InputGroup) -> int:
        return group.size if self._recipes(group) else self.itemsize * group.size

    def _hessian_bytes(self, group: InputGroup) -> int:
        """Return the bytes of the group's Hessian, or 0 if none of its methods uses one."""
        is_solved = any(METHODS[recipe.method].solve is not None for recipe in self._recipes(group))
        return _FLOAT32 * group.width**2 if is_solved else 0

    def _is_calibrated(self, group: InputGroup) -> bool:
        return any(recipe.calibrated for recipe in self._recipes(group))

    def _recipes(self, group: InputGroup) -> list[Recipe]:
        recipes = self.task.plan.recipes
        return [recipes[module] for module in group.rows_by_module if module in recipes]


def measure_speeds(device: torch.device, operand_dtype: torch.dtype = torch.float32) -> Speeds:
    side = 512 if device.type == "cpu" else 4096
    matrix = torch.ones(side, side, device=device)
    operand = matrix.to(operand_dtype)
    with tensor_cores(device):
        operand_seconds = _best_time(lambda: operand @ operand)
    return Speeds(
        multiply_add=_best_time(lambda: matrix @ matrix) / side**3,
        operand_multiply_add=operand_seconds / side**3,
        element=_best_time(lambda: matrix * matrix) / side**2,
        launch=_best_time(lambda: matrix[0, :8] * 2),
    )


def _best_time(work: Callable[[], Tensor], tries: int = 5) -> float:
    times = []
    for _ in range(tries):
        started = time.perf_counter()
        work().flatten()[0].item()  # Reading a value waits for a GPU.
        times.append(time.perf_counter() - started)
    return min(times)
