"""The module that a `.so` or `.pt2` for a CPU is traced from.

    forward(tokens int64[R, T], input_pos int64[R * T]) -> float32[R, vocab_size]

The tokens are read row by row, as consecutive tokens of one sequence. The result has the logits after the
last token of each row. An artifact's caller has no `Cache`, so the ops in csrc/artifact_ops.cpp keep the
sequence's length, and refuse a call that would leave a gap.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from qtool.kernels.cpu import arena, artifact_ops, cpu_kernel
from qtool.models.decoder import Decoder
from qtool.models.fused_cpu_decoder import FusedCpuDecoder
from qtool.models.rope import long_rope_after
from qtool.models.step import ALL_ROWS, Step

_RECORD_BYTES = 4096  # The state starts with the sequence's record, as csrc/artifact_ops.cpp defines it.


class CpuModule(nn.Module, ABC):
    def __init__(self, decoder: Decoder, state_bytes: int) -> None:
        super().__init__()
        self.decoder = decoder
        self.state = arena.zeros(state_bytes)

    def replace_state_with_stubs(self) -> None:
        """Keep the state out of the artifact's file. After this, the module can be traced but not run."""
        self.state = cpu_kernel.stub()

    @abstractmethod
    def hidden(self, x: Tensor, tokens: Tensor, input_pos: Tensor) -> Tensor:
        """Take the embeddings x, and return the last residual stream at the end of each row of `tokens`."""

    def forward(self, tokens: Tensor, input_pos: Tensor) -> Tensor:
        x = self.decoder.embed(tokens)
        return self.decoder.logits(self.hidden(x, tokens, input_pos))


class FusedModule(CpuModule):
    """All the branches are one op, which also changes LongRoPE's factors as the sequence grows."""

    def __init__(self, decoder: Decoder, branches: FusedCpuDecoder) -> None:
        # The op's name for `long_rope_after` is `original_length`, and it takes 0 for None.
        original_length = long_rope_after(decoder.config, decoder.capacity) or 0
        kept_input_bytes = original_length * decoder.config.hidden * torch.float32.itemsize
        super().__init__(decoder, state_bytes=_RECORD_BYTES + branches.cache_bytes + kept_input_bytes)
        self.original_length = original_length

    def hidden(self, x: Tensor, tokens: Tensor, input_pos: Tensor) -> Tensor:
        branches = self.decoder.branches
        return artifact_ops.artifact_branches(
            x,
            tokens,
            input_pos,
            rope=branches.rope,
            table=branches.table,
            weights=branches.weights,
            state=self.state,
            original_length=self.original_length,
        )


class UnfusedModule(CpuModule):
    """Some weight is on plain torch, so each product and each attention is an op of its own."""

    def __init__(self, decoder: Decoder) -> None:
        super().__init__(decoder, state_bytes=_RECORD_BYTES)
        self.branch_states = decoder.new_cache().states

    def replace_state_with_stubs(self) -> None:
        super().replace_state_with_stubs()
        self.branch_states = [
            None if state is None else [cpu_kernel.stub(state[0].dtype)] for state in self.branch_states
        ]

    def hidden(self, x: Tensor, tokens: Tensor, input_pos: Tensor) -> Tensor:
        x = artifact_ops.artifact_advance(x, input_pos, self.state, capacity=self.decoder.capacity)
        x = self.decoder.branches(x, Step(tokens, input_pos, logit_rows=ALL_ROWS), self.branch_states)
        # The rows are indexed, because a view of x would make the trace assume that no size is 1.
        rows, row_length = tokens.shape
        return x[(torch.arange(rows) + 1) * row_length - 1]


def cpu_module(decoder: Decoder) -> CpuModule:
    if isinstance(decoder.branches, FusedCpuDecoder):
        return FusedModule(decoder, decoder.branches)
    return UnfusedModule(decoder)
