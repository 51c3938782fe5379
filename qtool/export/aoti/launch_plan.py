"""A decoder on a GPU as a fixed list of launches, which an artifact replays. gpu/csrc/player.cpp reads it.

There is one program for each of a few token counts, and a prompt is cut and padded to those.
"""

import struct
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from qtool.errors import UnavailableError
from qtool.kernels.cpu.arena import Arena
from qtool.kernels.gpu import ops
from qtool.kernels.gpu.driver import Binary
from qtool.kernels.gpu.launch import Launch, recording, without_source_paths
from qtool.models.cache import Cache
from qtool.models.decoder import Decoder
from qtool.models.step import ALL_ROWS, Step

COUNTS = (1, 16, 64, 256)
LITERAL, WEIGHTS, STATE = range(3)  # what an argument counts from


@dataclass(frozen=True)
class Program:
    tokens: int
    control: Tensor  # the ids, the positions, and the last real token's row
    logits: Tensor
    launches: list[Launch]


@dataclass
class Plan:
    data: bytes  # a table of int64, then the kernels' names and code
    weights: Tensor  # bytes, on the CPU until `upload`
    kernels: list[str]

    def upload(self, device: torch.device) -> None:
        """Move the weights, and so free the host's copy. Inductor will make two of its own there."""
        self.weights = self.weights.to(device)


class _OnlyLaunches(TorchFunctionMode):
    """Lets torch allocate tensors and take views of them. Its arithmetic would be missing from the plan."""

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        name = function.__name__
        in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        given = {_identity(each) for each in args if isinstance(each, Tensor)}
        results = result if isinstance(result, tuple | list) else [result]
        is_new = any(isinstance(each, Tensor) and _identity(each) not in given for each in results)
        if in_place or "out" in kwargs or (is_new and "empty" not in name):
            raise UnavailableError(f"A CUDA artifact cannot hold torch's {name}. See 'qtool doctor'.")
        return result


@torch.no_grad()
def record(decoder: Decoder, tokens: int, cache: Cache | None = None) -> Program:
    cache = cache or decoder.new_cache()
    control = torch.empty(2 * tokens + 1, dtype=torch.int64, device="meta")
    ids, positions, last = control.split([tokens, tokens, 1])
    with recording() as launches, _OnlyLaunches():
        hidden = decoder.hidden(Step(ids[None], positions, logit_rows=ALL_ROWS), cache)
        if tokens > 1:
            hidden = ops.take_rows(hidden, last)
        narrow = decoder.narrow_logits(hidden)
        logits = ops.to_float32(narrow)
    return Program(tokens, control, logits, launches)


def _identity(tensor: Tensor) -> int:
    """A number for a tensor's storage, which its views share. A meta tensor has no address to go by."""
    return id(tensor.untyped_storage())


def _size(tensor: Tensor) -> int:
    return -(-tensor.untyped_storage().nbytes() // 256) * 256


def _place_activations(program: Program, start: int) -> tuple[dict[int, int], int]:
    """Each one's offset, in the first gap among those that are still to be read; and their end."""
    used = [
        [a for a in launch.arguments if isinstance(a, Tensor) and a.is_meta] for launch in program.launches
    ]
    steps = [[program.control], *used, [program.logits]]
    last_use = {_identity(tensor): at for at, tensors in enumerate(steps) for tensor in tensors}
    offsets: dict[int, int] = {}
    live: list[tuple[int, int, int]] = []  # start, end, last use
    top = start
    for at, tensors in enumerate(steps):
        live = [each for each in live if each[2] >= at]
        for tensor in tensors:
            if (identity := _identity(tensor)) in offsets:
                continue
            offset = start
            for begin, end, _ in sorted(live):
                if offset + _size(tensor) > begin:
                    offset = max(offset, end)
            offsets[identity], top = offset, max(top, offset + _size(tensor))
            live.append((offset, offset + _size(tensor), last_use[identity]))
    return offsets, top


class _Memory:
    """Weights lie in the artifact. The caches and the activations are allocated when it first runs."""

    def __init__(self, cache: Cache, programs: Sequence[Program]) -> None:
        self.weights, self._places, caches = Arena(), {}, 0
        for state in cache.states:
            if state is not None:
                self._places[_identity(state[0])] = STATE, caches
                caches += _size(state[0])
        self.state_bytes = caches
        for program in programs:
            offsets, end = _place_activations(program, caches)
            self._places |= {identity: (STATE, offset) for identity, offset in offsets.items()}
            self.state_bytes = max(self.state_bytes, end)

    def locate(self, argument: Tensor | int | float | None) -> tuple[int, int]:
        if isinstance(argument, float):
            return LITERAL, int.from_bytes(struct.pack("<f", argument), "little")
        if not isinstance(argument, Tensor):
            return LITERAL, argument or 0
        if (identity := _identity(argument)) not in self._places:
            whole = argument.new_empty(0, dtype=torch.uint8).set_(argument.untyped_storage())
            self._places[identity] = WEIGHTS, self.weights.add(whole.cpu())
        base, offset = self._places[identity]
        return base, offset + int(argument.storage_offset()) * argument.itemsize


def make_plan(decoder: Decoder, build: Callable[[Launch], Binary]) -> Plan:
    counts = [count for count, before in zip(COUNTS, (0, *COUNTS), strict=False) if before < decoder.capacity]
    cache = decoder.new_cache()
    programs = [record(decoder, count, cache) for count in counts]
    memory = _Memory(cache, programs)
    variants = {launch.compilation_key(): launch for program in programs for launch in program.launches}
    with without_source_paths(), ThreadPoolExecutor() as pool:
        built = dict(zip(variants, pool.map(build, variants.values()), strict=True))
    binaries = list(dict.fromkeys(built.values()))

    blob, table = (
        bytearray(),
        [decoder.capacity, decoder.config.vocab_size, memory.state_bytes, len(binaries)],
    )
    for binary in binaries:
        for part in (binary.image, binary.name.encode() + b"\0"):
            table.append(len(blob))
            blob += part + bytes(-len(part) % 64)
        table += binary.threads, binary.shared_bytes
    table.append(len(programs))
    for program in programs:
        table += program.tokens, memory.locate(program.control)[1], memory.locate(program.logits)[1]
        table.append(len(program.launches))
        for launch in program.launches:
            table += (
                binaries.index(built[launch.compilation_key()]),
                *launch.grid_3d,
                len(launch.binary_arguments()),
            )
            table += chain.from_iterable(map(memory.locate, launch.binary_arguments()))
    table += [0] * (-(len(table) + 1) % 8)
    data = struct.pack(f"<{len(table) + 1}q", len(table) + 1, *table) + blob
    return Plan(data, memory.weights.tensor(), sorted({launch.kernel for launch in variants.values()}))
