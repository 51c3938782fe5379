"""A decoder on a GPU as fixed lists of launches, which a CUDA artifact replays as CUDA graphs.

There is a step for each of a few token counts, and a prompt is cut and padded to those. The short ones are
those that Python replays, and give every token's logits, which a draft needs. A longer one gives the last
token's. When more of its rows are wanted, a program of the head alone computes them a few at a time.

kernels/gpu/csrc/loaded_plan.h reads the plan. It is a table of int64, and then a blob of cubins and names:

    table   = the table's length, capacity, vocabulary, bytes of a hidden row, bytes of the state,
              count, part..., count, kernel..., count, step's program..., head's program
    part    = offset, size, window and positions of a state that later tokens overwrite, as in `StateBytes`
    kernel  = offset of its cubin in the blob, offset of its name, threads, bytes of shared memory
    program = tokens, rows of logits, value of its inputs, of its hidden rows, of its logits, count, launch...
    launch  = index of its kernel, grid x, y, z, whether it is dependent, count, argument's value...
    value   = base, offset
"""

import struct
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor

from qtool.export.aoti.launch_memory import MemoryPlan
from qtool.kernels.gpu.driver import Binary
from qtool.kernels.gpu.launch import Launch, without_source_paths
from qtool.models.decoder import Decoder
from qtool.runtime.replay.inputs import SHORT_STEP_TOKENS, StepShape
from qtool.runtime.replay.recording import Program, record_head, record_step

STEP_TOKENS = (*SHORT_STEP_TOKENS, 64, 256)  # None may exceed RING_SLACK.
HEAD_ROWS = 16  # Each row takes memory for a whole vocabulary's logits, even if it is never asked for.
_BLOB_ALIGNMENT = 64
_INT64_BYTES = 8


@dataclass
class LaunchPlan:
    data: bytes
    """The table and the blob."""
    weights: Tensor
    """The weights as bytes, which are on the CPU until `upload`."""
    kernels: list[str]

    def upload(self, device: torch.device) -> None:
        """Move the weights, and so free the host's copy. Inductor will make two of its own there."""
        self.weights = self.weights.to(device)


def _step_sizes(capacity: int) -> list[int]:
    """Return the token counts up to the first that holds the whole cache. No call needs a larger one."""
    sizes = []
    for tokens in STEP_TOKENS:
        sizes.append(tokens)
        if tokens >= capacity:
            break
    return sizes


def _compile_all(
    programs: Sequence[Program], compile_launch: Callable[[Launch], Binary]
) -> dict[Hashable, Binary]:
    """Return the binary for each launch's `compilation_key`."""
    distinct = {launch.compilation_key(): launch for program in programs for launch in program.launches}
    with without_source_paths(), ThreadPoolExecutor() as pool:
        return dict(zip(distinct, pool.map(compile_launch, distinct.values()), strict=True))


class _PlanWriter:
    def __init__(self, memory: MemoryPlan, binaries: Mapping[Hashable, Binary]) -> None:
        self._memory = memory
        self._binaries = binaries
        self._kernels = list(dict.fromkeys(binaries.values()))
        self._table: list[int] = []
        self._blob = bytearray()

    def add_numbers(self, *numbers: int) -> None:
        self._table += numbers

    def _add_bytes(self, data: bytes) -> None:
        self.add_numbers(len(self._blob))
        self._blob += data + bytes(-len(data) % _BLOB_ALIGNMENT)

    def add_kernels(self) -> None:
        self.add_numbers(len(self._kernels))
        for binary in self._kernels:
            self._add_bytes(binary.image)
            self._add_bytes(binary.name.encode() + b"\0")
            self.add_numbers(binary.threads, binary.shared_bytes)

    def add_program(self, program: Program) -> None:
        self.add_numbers(len(program.hidden), len(program.logits))
        for tensor in (program.inputs, program.hidden, program.logits):
            self.add_numbers(*self._memory.locate(tensor))
        self.add_numbers(len(program.launches))
        overlapping = program.overlapping_launches()
        for launch in program.launches:
            kernel_index = self._kernels.index(self._binaries[launch.compilation_key()])
            arguments = launch.binary_arguments()
            self.add_numbers(kernel_index, *launch.grid_3d, launch in overlapping, len(arguments))
            for argument in arguments:
                self.add_numbers(*self._memory.locate(argument))

    def finish(self) -> bytes:
        """The table is padded, so that the blob after it is aligned."""
        length = 1 + len(self._table)
        padding = [0] * (-length % (_BLOB_ALIGNMENT // _INT64_BYTES))
        table = [length + len(padding), *self._table, *padding]
        return struct.pack(f"<{len(table)}q", *table) + self._blob


def make_launch_plan(decoder: Decoder, compile_launch: Callable[[Launch], Binary]) -> LaunchPlan:
    cache = decoder.new_cache()
    shapes = [StepShape(tokens, every_row=tokens <= HEAD_ROWS) for tokens in _step_sizes(decoder.capacity)]
    steps = [record_step(decoder, cache, shape, head=decoder.logits) for shape in shapes]
    head = record_head(decoder, HEAD_ROWS)
    programs = [*steps, head]
    memory = MemoryPlan(cache, steps, head)

    writer = _PlanWriter(memory, _compile_all(programs, compile_launch))
    hidden_row_bytes = head.hidden[0].nbytes
    writer.add_numbers(decoder.capacity, decoder.config.vocab_size, hidden_row_bytes, memory.state_bytes)
    writer.add_numbers(len(memory.overwritten))
    for part in memory.overwritten:
        writer.add_numbers(part.offset, part.size, part.window, part.positions)
    writer.add_kernels()
    writer.add_numbers(len(steps))
    for program in programs:
        writer.add_program(program)

    kernels = {launch.kernel for program in programs for launch in program.launches}
    return LaunchPlan(data=writer.finish(), weights=memory.weights.tensor(), kernels=sorted(kernels))
