"""A decoder's branches in a row: one after another, or all in one call of the CPU kernels."""

import struct
from collections.abc import Callable, Iterable, Iterator
from typing import cast

import torch
from torch import Tensor, nn

from qtool.kernels import Backend
from qtool.kernels.cpu import arena, cpu_kernel, native
from qtool.models.layers import Attention, Branch, PackedLinear, SwiGLU

_ABSENT = -1  # What the layout gives for an array that is not there.


class BranchList(nn.ModuleList):
    def forward(self, x: Tensor, input_pos: Tensor, rope: Tensor, last_only: bool) -> Tensor:
        """The residual stream after the branches, [S, hidden], or its last row."""
        branches = cast(list[Branch], self)
        tables = rope.chunk(2) if any(branch.table for branch in branches) else [rope]
        for branch in branches:
            x = branch(x, input_pos, tables[branch.table])
        return x[-1].unsqueeze(0) if last_only else x

    def drop_caches(self) -> None:
        """Leave the stubs that an artifact stores."""
        for module in self.modules():
            if isinstance(module, Attention):
                module.cache = cpu_kernel.cache_stub(module.cache)


class FusedCpuDecoder(nn.Module):
    """Gives the same bits as Stepwise, for branches that are all on the CPU kernels.

    Their tensors move into one block, and a table says where each lies. csrc/layout.h reads it.
    """

    def __init__(self, branches: Iterable[Branch], eps: float) -> None:
        super().__init__()
        self._arena, self._cache_bytes, self._tables = arena.Arena(), 0, 1
        numbers = [number for branch in branches for number in self._describe(branch)]
        self.layout, self.eps = torch.tensor([self._cache_bytes, self._tables, _ABSENT, *numbers]), eps
        self.weights, self.cache = self._arena.tensor(), arena.zeros(self._cache_bytes)
        del self._arena

    def forward(self, x: Tensor, input_pos: Tensor, rope: Tensor, last_only: bool) -> Tensor:
        held = self.layout, self.weights, self.cache
        return native.branches(x, input_pos, rope, *held, self.eps, int(last_only))

    def drop_caches(self) -> None:
        self.cache = cpu_kernel.cache_stub(self.cache)

    def follow_long_rope(self, original_length: int, width: int) -> None:
        """Make the op choose LongRoPE's factors by itself, as csrc/long_rope.h describes.

        Its `rope` must then hold the tables of the short factors, and after them those of the long ones.
        """
        cache_bytes, tables, _, *numbers = self.layout.tolist()
        history_bytes = cpu_kernel.CACHE_HEADER + original_length * width * torch.float32.itemsize
        history = [cache_bytes, history_bytes, cpu_kernel.FLOATS[torch.float32]]
        self.layout = torch.tensor([cache_bytes + history_bytes, tables, *history, *numbers])
        self.cache = arena.zeros(cache_bytes + history_bytes)

    def _describe(self, branch: Branch) -> Iterator[int]:
        in_proj, mixer = _matrices(branch.in_proj), branch.mixer
        yield from (
            *self._store(branch.norm.weight, branch.post_norm.weight if branch.post_norm else None),
            len(in_proj),
        )
        for matrix in in_proj:
            yield from self._linear(matrix)
        if isinstance(mixer, Attention):
            cap, self._tables = (
                struct.unpack("<I", struct.pack("<f", mixer.cap))[0],
                max(self._tables, branch.table + 1),
            )
            yield from (*mixer.settings[:3], branch.table, cap, *_place(self._cache_bytes, mixer.cache))
            self._cache_bytes += mixer.cache.nbytes + -mixer.cache.nbytes % arena.ALIGNMENT
            yield from self._store(mixer.q_norm, mixer.k_norm, mixer.kv_scales)
        else:
            yield from (0, int(isinstance(mixer, SwiGLU) and mixer.gelu))  # no heads
        yield from self._linear(*_matrices(branch.out_proj))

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
    branches: Callable[[], Iterable[Branch]], backend: Backend, eps: float
) -> BranchList | FusedCpuDecoder:
    """Which kernel a weight gets is known only once it is read, so `branches` may be called again."""
    if backend.native:
        before = backend.used.copy()
        try:
            return FusedCpuDecoder(branches(), eps)
        except _NotOnCpuError:
            backend.used = before
    return BranchList(branches())


def _place(offset: int, tensor: Tensor) -> list[int]:
    return [offset, tensor.nbytes, cpu_kernel.FLOATS.get(tensor.dtype, -1)]


def _matrices(module: nn.Module) -> list[PackedLinear]:
    return [each for each in module.modules() if isinstance(each, PackedLinear)]
