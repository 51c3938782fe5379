"""Writes the recurrent mixers, as csrc/recurrent_mixer.h reads them."""

from qtool.models.branch_table.writer import TableWriter
from qtool.models.layers import PackedBranch
from qtool.models.mixers import GatedDeltaNet, ShortConvolution


def add_short_convolution(writer: TableWriter, mixer: ShortConvolution, branch: PackedBranch) -> None:
    writer.add_group(branch.product(mixer.in_proj))
    writer.add_array(branch.mixer_parameters.taps)
    writer.add_array(branch.mixer_parameters.bias)
    _add_state(writer, branch)
    writer.add_projection(branch.product(mixer.out_proj))


def add_delta_net(writer: TableWriter, mixer: GatedDeltaNet, branch: PackedBranch) -> None:
    weights = branch.mixer_parameters
    writer.add_group(branch.product(mixer.in_proj))
    writer.add_numbers(weights.key_heads, weights.value_heads)
    writer.add_numbers(weights.key_dim, weights.value_dim)
    writer.add_float(weights.eps)
    for array in (weights.taps, weights.decay_rates, weights.dt_bias, weights.norm):
        writer.add_array(array)
    _add_state(writer, branch)
    writer.add_projection(branch.product(mixer.out_proj))


def _add_state(writer: TableWriter, branch: PackedBranch) -> None:
    # This state is made only to learn its size.
    [memory] = branch.new_state(writer.capacity, slots=1).tensors
    writer.add_numbers(writer.reserve_recurrent(memory.nbytes))
