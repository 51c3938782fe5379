"""Writes a gated MLP, as csrc/gated_mlp_mixer.h reads it, and its kin in csrc/block_input_mixer.h."""

from torch import nn

from qtool.kernels.interface import GatedActivation, uses_gelu
from qtool.models.branch_table.writer import TableWriter
from qtool.models.layers import PackedBranch
from qtool.models.mixers import BlockInputGate


def add_gated_mlp(
    writer: TableWriter, activation: GatedActivation, *, in_proj: nn.Module, out_proj: nn.Module
) -> None:
    writer.add_numbers(int(uses_gelu(activation)))
    writer.add_group(in_proj)
    writer.add_projection(out_proj)


def add_block_input_gate(writer: TableWriter, mixer: BlockInputGate, branch: PackedBranch) -> None:
    writer.add_numbers(int(uses_gelu(mixer.activation)), mixer.block * mixer.width)
    writer.add_group(branch.product(mixer.in_proj))
    writer.add_projection(branch.product(mixer.out_proj))
