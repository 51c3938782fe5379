"""Writes one branch, as csrc/branch_table.cpp reads it."""

from enum import IntEnum

from qtool.models.branch_table.sequence_mixers import add_sequence_mixer
from qtool.models.branch_table.writer import TableWriter
from qtool.models.layers import PackedBranch
from qtool.models.mixers import GatedMlp


class MixerKind(IntEnum):
    """csrc/branch_table.cpp numbers these in the same order."""

    SEQUENCE = 0
    GATED_MLP = 1


def add_branch(writer: TableWriter, branch: PackedBranch) -> None:
    match branch.mixer:
        case GatedMlp() as mlp:
            _add_start(writer, MixerKind.GATED_MLP, branch)
            _add_gated_mlp(writer, mlp, branch)
        case _:
            _add_start(writer, MixerKind.SEQUENCE, branch)
            add_sequence_mixer(writer, branch)


def _add_start(writer: TableWriter, kind: MixerKind, branch: PackedBranch) -> None:
    writer.add_numbers(kind)
    writer.add_norm(branch.norm)
    writer.add_norm(branch.post_norm)
    writer.add_float(branch.residual_scale)


def _add_gated_mlp(writer: TableWriter, mlp: GatedMlp, branch: PackedBranch) -> None:
    writer.add_numbers(int(mlp.activation == "geglu"))
    writer.add_group(branch.product(mlp.in_proj))
    writer.add_projection(branch.product(mlp.out_proj))
