"""All of a decoder's branches in one call of the CPU kernels.

The branches' tensors are copied into one buffer, and a table of integers says where each of them lies
and how it is used. csrc/branch_table.h gives the table's grammar, and reads it.
"""

import struct
from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum

import torch
from torch import Tensor, nn

from qtool.kernels import Backend
from qtool.kernels.cpu import arena, cpu_kernel, native
from qtool.models.layers import BranchList, PackedBranch
from qtool.models.mixers import Attention, GatedMlp
from qtool.models.packed_linear import PackedLinear
from qtool.models.rope import RopeTables
from qtool.models.step import LAST_ROW, Step

_ABSENT = -1  # The table has this in the place of an array that is not there.
_NOT_FLOAT = -1  # The table has this as the type of an array of integers, or of an FP8 cache.


class MixerKind(IntEnum):
    """The mixers that the C++ code has. csrc/branches.h numbers them in the same order."""

    ATTENTION = 0
    SWIGLU = 1
    GEGLU = 2


class _OtherKernelError(Exception):
    """A weight is packed for another kernel than the C++ one."""


class _BranchTableWriter:
    """Each method appends one rule of the table's grammar to `numbers`."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.numbers: list[int] = []
        self.weights = arena.Arena()
        self.cache_bytes = 0

    def add_branch(self, branch: PackedBranch) -> None:
        mixer = branch.mixer
        match mixer:
            case Attention():
                kind = MixerKind.ATTENTION
            case GatedMlp():
                kind = MixerKind.GEGLU if mixer.activation == "geglu" else MixerKind.SWIGLU
            case _:
                raise TypeError(f"the fused CPU decoder has no {type(mixer).__name__} mixer")
        in_proj, out_proj = (_packed_linears(branch.product(group)) for group in mixer.input_groups)
        self.numbers.append(kind)
        self._add_array(branch.norm.weight)
        self._add_array(branch.post_norm.weight if branch.post_norm else None)
        self.numbers.append(len(in_proj))
        for linear in in_proj:
            self._add_projection(linear)
        if isinstance(mixer, Attention):
            self._add_attention(mixer, branch)
        [linear] = out_proj
        self._add_projection(linear)

    def _add_projection(self, linear: PackedLinear) -> None:
        if linear.kernel is not cpu_kernel:
            raise _OtherKernelError
        packed = linear.packed
        for array in (
            packed.data,
            packed.scales,
            packed.zeros,
            linear.bias,
            packed.input_scale,
            linear.order,
        ):
            self._add_array(array)
        self.numbers += cpu_kernel.format_of(packed)

    def _add_attention(self, mixer: Attention, branch: PackedBranch) -> None:
        [softcap_bits] = struct.unpack("<I", struct.pack("<f", mixer.softcap))
        self.numbers += [mixer.heads, mixer.kv_heads, mixer.window, mixer.rope_index, softcap_bits]
        # This cache is made only to learn its size and type. It is never written, so it takes no memory.
        [cache] = branch.new_state(self.capacity, slots=1)
        self.numbers += [self.cache_bytes, _type_of(cache)]
        self.cache_bytes += arena.aligned(cache.nbytes)
        parameters = branch.mixer_parameters
        for array in (parameters.q_norm, parameters.k_norm, parameters.kv_scales):
            self._add_array(array)

    def _add_array(self, tensor: Tensor | None) -> None:
        if tensor is None:
            self.numbers.append(_ABSENT)
        else:
            self.numbers += [self.weights.add(tensor), tensor.nbytes, _type_of(tensor)]


def _type_of(tensor: Tensor) -> int:
    return cpu_kernel.FLOAT_TYPES.get(tensor.dtype, _NOT_FLOAT)


def _packed_linears(product: nn.Module) -> list[PackedLinear]:
    return [module for module in product.modules() if isinstance(module, PackedLinear)]


class FusedCpuDecoder(nn.Module):
    """Runs in the place of a `BranchList` whose weights are all on the CPU kernels, and gives the same bits.

    This class, like the C++ `Decoder` that it calls, holds only a decoder's branches. The
    embedding, the last norm and the head stay in the Python `Decoder`, whose `branches` this is.

    All the sequences of a step go through each weight together, so the weights are read once for them all.
    """

    def __init__(self, branches: Iterable[PackedBranch], ropes: RopeTables, eps: float) -> None:
        """Each branch is copied as it comes, so `branches` need not hold more than one at a time."""
        super().__init__()
        writer = _BranchTableWriter(ropes.capacity)
        for branch in branches:
            writer.add_branch(branch)
        self.cache_bytes = writer.cache_bytes
        self.table = torch.tensor([writer.cache_bytes, *writer.numbers])
        self.weights = writer.weights.tensor()
        self.eps = eps
        # The rotary tables are [factor sets, tables, capacity, head_dim]. Only LongRoPE has a second set.
        factor_sets = [ropes.short, ropes.long] if ropes.long_after else [ropes.short]
        all_tables = torch.stack([table for tables in factor_sets for table in tables])
        self.rope = all_tables.unflatten(0, (len(factor_sets), -1))
        self._last_row = torch.tensor([-1])

    def new_states(self, capacity: int, slots: int) -> list[Tensor]:
        """Return one state for all the branches, whose rows hold the KV caches of one slot each."""
        return [arena.zeros(slots * self.cache_bytes).view(slots, self.cache_bytes)]

    def forward(self, x: Tensor, step: Step, states: Sequence[Tensor]) -> Tensor:
        """Return the residual stream after the branches, at the rows whose logits are wanted."""
        [cache] = states
        long_rope = None
        if any(span.long_rope for span in step.spans):
            long_rope = torch.tensor([span.long_rope for span in step.spans], dtype=torch.int64)
        output_tokens = self._last_row if step.logit_rows is LAST_ROW else step.logit_indices()
        return native.branches(
            x,
            step.positions,
            step.sequence_starts,
            step.slots,
            long_rope,
            output_tokens,
            self.rope,
            self.table,
            self.weights,
            cache,
            self.eps,
        )


def fuse_if_possible(
    read_branches: Callable[[], Iterable[PackedBranch]], backend: Backend, ropes: RopeTables, eps: float
) -> BranchList | FusedCpuDecoder:
    """Which kernel a weight gets is known only once it is read, so the branches may be read a second time."""
    used_before = backend.used.copy()
    try:
        return FusedCpuDecoder(read_branches(), ropes, eps)
    except _OtherKernelError:
        backend.used = used_before
    return BranchList(read_branches())
