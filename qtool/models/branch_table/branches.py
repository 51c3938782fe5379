"""Writes one branch, as csrc/branch_table.cpp reads it."""

from enum import IntEnum

from qtool.models.branch_table.experts import add_experts
from qtool.models.branch_table.gated_mlp import add_block_input_gate, add_gated_mlp
from qtool.models.branch_table.sequence_mixers import add_sequence_mixer
from qtool.models.branch_table.writer import TableWriter
from qtool.models.layers import PackedBranch
from qtool.models.mixers import BlockInputGate, Experts, GatedMlp


class MixerKind(IntEnum):
    """csrc/branch_table.cpp numbers these in the same order."""

    SEQUENCE = 0
    GATED_MLP = 1
    EXPERTS = 2
    BLOCK_INPUT = 3


def add_branch(writer: TableWriter, branch: PackedBranch) -> None:
    match branch.mixer:
        case GatedMlp() as mlp:
            _add_start(writer, MixerKind.GATED_MLP, branch)
            add_gated_mlp(
                writer,
                mlp.activation,
                in_proj=branch.product(mlp.in_proj),
                out_proj=branch.product(mlp.out_proj),
            )
        case Experts() as experts:
            _add_start(writer, MixerKind.EXPERTS, branch)
            add_experts(writer, experts, branch)
        case BlockInputGate() as gate:
            _add_start(writer, MixerKind.BLOCK_INPUT, branch)
            add_block_input_gate(writer, gate, branch)
        case _:
            _add_start(writer, MixerKind.SEQUENCE, branch)
            add_sequence_mixer(writer, branch)


def _add_start(writer: TableWriter, kind: MixerKind, branch: PackedBranch) -> None:
    writer.add_numbers(kind)
    writer.add_norm(branch.norm)
    writer.add_norm(branch.post_norm)
    writer.add_float(branch.residual_scale)
    writer.add_float(branch.stream_scale)
