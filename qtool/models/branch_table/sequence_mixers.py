"""Writes a mixer in which a token reads the earlier ones, as csrc/sequence_mixers.h reads it."""

from enum import IntEnum

from qtool.models.branch_table.attention import add_attention
from qtool.models.branch_table.recurrent import add_delta_net, add_short_convolution
from qtool.models.branch_table.writer import TableWriter
from qtool.models.layers import PackedBranch
from qtool.models.mixers import Attention, GatedDeltaNet, ShortConvolution


class SequenceMixerKind(IntEnum):
    """csrc/sequence_mixers.h numbers these in the same order."""

    ATTENTION = 0
    SHORT_CONVOLUTION = 1
    DELTA_NET = 2


def add_sequence_mixer(writer: TableWriter, branch: PackedBranch) -> None:
    match branch.mixer:
        case Attention() as attention:
            writer.add_numbers(SequenceMixerKind.ATTENTION)
            add_attention(writer, attention, branch)
        case ShortConvolution() as convolution:
            writer.add_numbers(SequenceMixerKind.SHORT_CONVOLUTION)
            add_short_convolution(writer, convolution, branch)
        case GatedDeltaNet() as delta_net:
            writer.add_numbers(SequenceMixerKind.DELTA_NET)
            add_delta_net(writer, delta_net, branch)
        case other:
            raise TypeError(f"the fused CPU decoder has no {type(other).__name__} mixer")
