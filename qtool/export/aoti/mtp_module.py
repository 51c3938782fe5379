"""The module that a CPU's artifact is traced from if the model has an MTP head.

It has the same `forward` as any other. A number that is added to the positions says what a call is for,
as `MtpCall` in runtime/runners/aoti.py lists.
"""

import torch
from torch import Tensor

from qtool.export.aoti.cpu_module import FusedModule
from qtool.kernels.cpu import arena, artifact_ops, cpu_kernel
from qtool.models.branch_table.writer import TableWriter
from qtool.models.decoder import Decoder
from qtool.models.mtp_head import MtpHead
from qtool.models.rope import RopeTables


class MtpModule(FusedModule):
    def __init__(self, decoder: Decoder, head: MtpHead) -> None:
        super().__init__(decoder, decoder.branches)
        self.head_table = head.branches.table
        self.head_weights = head.branches.weights
        # The table of what lies around the head's block is read by `MtpHead` in csrc/mtp_head.h.
        writer = TableWriter(RopeTables(decoder.config, capacity=1, device=decoder.backend.device))
        for norm in (decoder.norm, head.embedding_norm, head.hidden_norm, head.norm):
            writer.add_norm(norm)
        writer.add_projection(head.projection)
        self.outer_table = torch.tensor(writer.numbers)
        self.outer_weights = writer.weights.tensor()
        stream_bytes = decoder.config.hidden * torch.float32.itemsize
        self.head_state = arena.zeros(head.branches.cache_bytes + (decoder.capacity + 1) * stream_bytes)

    def replace_state_with_stubs(self) -> None:
        super().replace_state_with_stubs()
        self.head_state = cpu_kernel.stub()

    def forward(self, tokens: Tensor, input_pos: Tensor) -> Tensor:
        """The op applies the last norm itself, since the model and the head each have their own."""
        branches = self.decoder.branches
        normalized = artifact_ops.artifact_branches_or_mtp(
            self.decoder.embed(self.tokens_to_run(tokens, input_pos)),
            tokens=tokens,
            input_pos=input_pos,
            rope=branches.rope,
            table=branches.table,
            weights=branches.weights,
            record=self.record,
            state=self.state,
            overwritten=self.overwritten,
            head_table=self.head_table,
            head_weights=self.head_weights,
            outer_table=self.outer_table,
            outer_weights=self.outer_weights,
            head_state=self.head_state,
        )
        return self.decoder.head(normalized)
