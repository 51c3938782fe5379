"""The module that a `.so` or `.pt2` for a CPU is traced from.

    forward(tokens int64[R, T], input_pos int64[R * T]) -> float32[R, vocab_size]

The tokens are read row by row, as consecutive tokens of one sequence. The result has the logits after the
last token of each row. An artifact's caller has no `Cache`, so the ops in csrc/artifact_ops.cpp keep the
sequence's length, and refuse a call that would leave a gap.
"""

from abc import ABC, abstractmethod
from dataclasses import astuple

import torch
from torch import Tensor, nn

from qtool.kernels.cpu import arena, artifact_ops, cpu_kernel
from qtool.models.decoder import Decoder
from qtool.models.fused_cpu_decoder import FusedCpuDecoder
from qtool.models.history import MOST_RECURRENT_SNAPSHOTS, MOST_RING_SNAPSHOTS
from qtool.models.rope import long_rope_after
from qtool.models.step import ALL_ROWS, Step

# csrc/artifact_call.h defines the sequence's record, which the ids of its tokens follow.
_RECORD_BYTES = 4096


class CpuModule(nn.Module, ABC):
    def __init__(self, decoder: Decoder) -> None:
        super().__init__()
        self.decoder = decoder
        self.record = arena.zeros(_RECORD_BYTES + decoder.capacity * torch.int64.itemsize)

    def replace_state_with_stubs(self) -> None:
        """Keep the state out of the artifact's file. After this, the module can be traced but not run."""
        self.record = cpu_kernel.stub()

    def block_inputs(self, tokens: Tensor, x: Tensor) -> Tensor | None:
        """Return the per-layer inputs of some tokens, whose embeddings are x, if the model has those."""
        return self.decoder.block_inputs(tokens, x) if self.decoder.block_inputs else None

    @abstractmethod
    def hidden(self, tokens: Tensor, input_pos: Tensor) -> Tensor:
        """Return the last residual stream at the end of each row of `tokens`."""

    def forward(self, tokens: Tensor, input_pos: Tensor) -> Tensor:
        return self.decoder.logits(self.hidden(tokens, input_pos))


class FusedModule(CpuModule):
    """All the branches are one op.

    It runs earlier tokens again where a call goes back further than a ring or a recurrent state can, and
    where LongRoPE changes its factors.
    """

    def __init__(self, decoder: Decoder, branches: FusedCpuDecoder) -> None:
        super().__init__(decoder)
        # The op's name for `long_rope_after` is `original_length`, and it takes 0 for None.
        self.original_length = long_rope_after(decoder.config, decoder.capacity) or 0
        parts = branches.overwritten
        self.overwritten = torch.tensor([astuple(part) for part in parts]) if parts else None
        snapshots = MOST_RING_SNAPSHOTS if all(part.window for part in parts) else MOST_RECURRENT_SNAPSHOTS
        self.state = arena.zeros(branches.cache_bytes + snapshots * sum(part.size for part in parts))

    def replace_state_with_stubs(self) -> None:
        super().replace_state_with_stubs()
        self.state = cpu_kernel.stub()

    def tokens_to_run(self, tokens: Tensor, input_pos: Tensor) -> Tensor:
        """Return any earlier tokens that the states will lose, and then the call's own."""
        return artifact_ops.artifact_tokens(
            tokens,
            input_pos,
            record=self.record,
            capacity=self.decoder.capacity,
            original_length=self.original_length,
        )

    def hidden(self, tokens: Tensor, input_pos: Tensor) -> Tensor:
        to_run = self.tokens_to_run(tokens, input_pos)
        x = self.decoder.embed(to_run)
        branches = self.decoder.branches
        return artifact_ops.artifact_branches(
            x,
            block_inputs=self.block_inputs(to_run, x),
            tokens=tokens,
            input_pos=input_pos,
            rope=branches.rope,
            table=branches.table,
            weights=branches.weights,
            record=self.record,
            state=self.state,
            overwritten=self.overwritten,
            original_length=self.original_length,
        )


class UnfusedModule(CpuModule):
    """Some weight is on plain torch, so each product and each attention is an op of its own."""

    def __init__(self, decoder: Decoder) -> None:
        super().__init__(decoder)
        self.branch_states = decoder.new_cache().states

    def replace_state_with_stubs(self) -> None:
        super().replace_state_with_stubs()
        self.branch_states = [
            None if state is None else [cpu_kernel.stub(state[0].dtype)] for state in self.branch_states
        ]

    def hidden(self, tokens: Tensor, input_pos: Tensor) -> Tensor:
        x = self.decoder.embed(tokens)
        x = artifact_ops.artifact_advance(x, input_pos, self.record, capacity=self.decoder.capacity)
        step = Step(tokens, input_pos, logit_rows=ALL_ROWS)
        x = self.decoder.branches(x, step, self.branch_states, self.block_inputs(tokens, x))
        # The rows are indexed, because a view of x would make the trace assume that no size is 1.
        rows, row_length = tokens.shape
        return x[(torch.arange(rows) + 1) * row_length - 1]


def cpu_module(decoder: Decoder) -> CpuModule:
    if isinstance(decoder.branches, FusedCpuDecoder):
        return FusedModule(decoder, decoder.branches)
    return UnfusedModule(decoder)
