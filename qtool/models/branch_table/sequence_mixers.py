"""Writes a mixer in which a token reads the earlier ones, as csrc/sequence_mixers.h reads it."""

from enum import IntEnum

from qtool.models.branch_table.attention import add_attention
from qtool.models.branch_table.writer import TableWriter
from qtool.models.layers import PackedBranch
from qtool.models.mixers import Attention


class SequenceMixerKind(IntEnum):
    """csrc/sequence_mixers.h numbers these in the same order."""

    ATTENTION = 0


def add_sequence_mixer(writer: TableWriter, branch: PackedBranch) -> None:
    match branch.mixer:
        case Attention() as attention:
            writer.add_numbers(SequenceMixerKind.ATTENTION)
            add_attention(writer, attention, branch)
        case other:
            raise TypeError(f"the fused CPU decoder has no {type(other).__name__} mixer")
