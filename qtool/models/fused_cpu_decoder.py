"""All of a decoder's branches in one call of the CPU kernels.

The branches' tensors are copied into one buffer, and a table of integers says where each of them lies
and how it is used. The package `branch_table` writes it, and csrc/branch_table.h gives its grammar.
"""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from qtool.kernels import Backend
from qtool.kernels.cpu import arena, native
from qtool.models.branch_table.branches import add_branch
from qtool.models.branch_table.writer import OtherKernelError, TableWriter
from qtool.models.cache import StateBytes
from qtool.models.layers import BranchList, PackedBranch
from qtool.models.rope import RopeTables
from qtool.models.step import LAST_ROW, Step


class _BranchPart(NamedTuple):
    """One branch's share of the table, and of the states that later tokens overwrite."""

    numbers: list[int]
    overwritten: list[StateBytes]


class FusedCpuDecoder(nn.Module):
    """Runs in the place of a `BranchList` whose weights are all on the CPU kernels, and gives the same bits.

    This class, like the C++ `Decoder` that it calls, holds only a decoder's branches. The
    embedding, the last norm and the head stay in the Python `Decoder`, whose `branches` this is.

    All the sequences of a step go through each weight together, so the weights are read once for them all.
    """

    def __init__(self, branches: Iterable[PackedBranch], ropes: RopeTables) -> None:
        """Each branch is copied as it comes, so `branches` need not hold more than one at a time."""
        super().__init__()
        writer = TableWriter(ropes)
        self._parts: list[_BranchPart] = []
        for branch in branches:
            first_number = len(writer.numbers)
            first_state = len(writer.overwritten)
            add_branch(writer, branch)
            self._parts.append(_BranchPart(writer.numbers[first_number:], writer.overwritten[first_state:]))
            del branch  # Its weights would otherwise be held while the next one's are read.
        self.overwritten = writer.overwritten
        # No tensor that the op takes may be empty, so even branches without a state have some bytes.
        self.cache_bytes = max(writer.cache_bytes, arena.ALIGNMENT)
        self.table = torch.tensor([self.cache_bytes, *writer.numbers])
        self.weights = writer.weights.tensor()
        # The rotary tables are [factor sets, capacity, all their widths]. Only LongRoPE has a second set.
        factor_sets = [ropes.short, ropes.long] if ropes.long_after else [ropes.short]
        self.rope = torch.stack([torch.cat(tables, dim=1) for tables in factor_sets])
        self._last_row = torch.tensor([-1])

    def only(self, index: int) -> Self:
        """Return a decoder of one branch, which shares this one's weights."""
        alone = copy.copy(self)
        part = self._parts[index]
        alone._parts = [part]
        alone.table = torch.tensor([self.cache_bytes, *part.numbers])
        alone.overwritten = part.overwritten
        return alone

    def new_states(self, capacity: int, slots: int) -> list[Any]:
        """Return the memory of all the branches' states, which has a row for each slot.

        After it come views of those parts that a `Cache` must save and restore in order to go back.
        """
        memory = arena.zeros(slots * self.cache_bytes).view(slots, self.cache_bytes)
        return [memory, *(part.of(memory) for part in self.overwritten)]

    def forward(
        self, x: Tensor, step: Step, states: Sequence[Any], block_inputs: Tensor | None = None
    ) -> Tensor:
        """Return the residual stream after the branches, at the rows whose logits are wanted."""
        cache = states[0]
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
            block_inputs,
        )


def fuse_if_possible(
    read_branches: Callable[[], Iterable[PackedBranch]], backend: Backend, ropes: RopeTables
) -> BranchList | FusedCpuDecoder:
    """Which kernel a weight gets is known only once it is read, so the branches may be read a second time."""
    used_before = backend.used.copy()
    try:
        return FusedCpuDecoder(read_branches(), ropes)
    except OtherKernelError:
        backend.used = used_before
    return BranchList(read_branches())
