"""All of a decoder's branches in one call of the CPU kernels."""

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import assert_never

import torch
from torch import Tensor, nn

from qtool.kernels import Backend
from qtool.kernels.cpu import arena, cpu_kernel, native
from qtool.models.layers import BranchList, PackedBranch
from qtool.models.mixers import Attention, GatedMlp, Mixer
from qtool.models.packed_linear import PackedLinear
from qtool.models.rope import RopeTables
from qtool.models.step import LAST_ROW, Step

_ABSENT = -1  # What the layout gives for an array that is not there.


class FusedCpuDecoder(nn.Module):
    """Gives the same bits as a BranchList, for branches that are all on the CPU kernels.

    Their tensors move into one block, and a table says where each lies. csrc/layout.h reads it.
    """

    def __init__(self, branches: Iterable[PackedBranch], ropes: RopeTables, eps: float) -> None:
        super().__init__()
        self._arena = arena.Arena()
        self._capacity = ropes.capacity
        self._cache_bytes = 0
        numbers = [number for branch in branches for number in self._describe(branch)]
        self.layout = torch.tensor([self._cache_bytes, len(ropes.short), _ABSENT, *numbers])
        self.eps = eps
        self.weights = self._arena.tensor()
        self.rope = torch.cat(ropes.short)
        self.long_rope = torch.cat(ropes.long) if ropes.long_after else None
        del self._arena

    def new_states(self, capacity: int, slots: int) -> list[list[Tensor]]:
        """Return one state for all the branches, with a block of bytes for each slot."""
        return [[arena.zeros(self._cache_bytes) for _ in range(slots)]]

    def forward(self, x: Tensor, step: Step, states: Sequence[Sequence[Tensor]]) -> Tensor:
        [caches] = states
        last_only = len(step.spans) == 1 and step.logit_rows is LAST_ROW
        outputs = []
        for span, rows, positions in zip(step.spans, step.split(x), step.split(step.positions), strict=True):
            rope = self.long_rope if span.long_rope else self.rope
            held = self.layout, self.weights, caches[span.slot]
            outputs.append(native.branches(rows, positions, rope, *held, self.eps, int(last_only)))
        return outputs[0] if last_only else step.select(step.join(outputs))

    def follow_long_rope(self, original_length: int, width: int) -> None:
        """Make the op choose LongRoPE's factors by itself, as csrc/long_rope.h describes."""
        assert self.long_rope is not None
        cache_bytes, tables, _, *numbers = self.layout.tolist()
        history_bytes = cpu_kernel.CACHE_HEADER + original_length * width * torch.float32.itemsize
        history = [cache_bytes, history_bytes, cpu_kernel.FLOATS[torch.float32]]
        self._cache_bytes = cache_bytes + history_bytes
        self.layout = torch.tensor([self._cache_bytes, tables, *history, *numbers])
        self.rope = torch.cat([self.rope, self.long_rope])
        self.long_rope = None

    def _describe(self, branch: PackedBranch) -> Iterator[int]:
        in_proj, out_proj = (_matrices(branch.product(group)) for group in branch.mixer.input_groups)
        yield from self._store(branch.norm.weight, branch.post_norm.weight if branch.post_norm else None)
        yield len(in_proj)
        for matrix in in_proj:
            yield from self._linear(matrix)
        match branch.mixer:
            case Attention() as attention:
                [softcap_bits] = struct.unpack("<I", struct.pack("<f", attention.softcap))
                [cache] = branch.new_state(self._capacity, slots=1)
                yield from (attention.heads, attention.kv_heads, attention.window, attention.rope_index)
                yield from (softcap_bits, *_place(self._cache_bytes, cache))
                self._cache_bytes += cache.nbytes + -cache.nbytes % arena.ALIGNMENT
                parameters = branch.mixer_parameters
                yield from self._store(parameters.q_norm, parameters.k_norm, parameters.kv_scales)
            case GatedMlp() as mlp:
                yield from (0, int(mlp.activation == "geglu"))  # It has no heads.
            case Mixer() as other:
                raise TypeError(f"the fused CPU op has no {type(other).__name__} mixer")
            case unreachable:
                assert_never(unreachable)
        yield from self._linear(*out_proj)

    def _linear(self, matrix: PackedLinear) -> list[int]:
        if matrix.kernel is not cpu_kernel:
            raise _NotOnCpuError
        w = matrix.packed
        return [
            *self._store(w.data, w.scales, w.zeros, matrix.bias, w.input_scale, matrix.order),
            *cpu_kernel.format_of(w),
        ]

    def _store(self, *tensors: Tensor | None) -> Iterator[int]:
        for tensor in tensors:
            yield from [_ABSENT] if tensor is None else _place(self._arena.add(tensor), tensor)


class _NotOnCpuError(Exception):
    """A weight went to another kernel."""


def connect(
    branches: Callable[[], Iterable[PackedBranch]], backend: Backend, ropes: RopeTables, eps: float
) -> BranchList | FusedCpuDecoder:
    """Which kernel a weight gets is known only once it is read, so `branches` may be called again."""
    before = backend.used.copy()
    try:
        return FusedCpuDecoder(branches(), ropes, eps)
    except _NotOnCpuError:
        backend.used = before
    return BranchList(branches())


def _place(offset: int, tensor: Tensor) -> list[int]:
    return [offset, tensor.nbytes, cpu_kernel.FLOATS.get(tensor.dtype, -1)]


def _matrices(module: nn.Module) -> list[PackedLinear]:
    return [each for each in module.modules() if isinstance(each, PackedLinear)]
