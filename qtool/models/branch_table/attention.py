"""Writes attention, as csrc/attention_mixer.h reads it."""

from qtool.models.branch_table.writer import TableWriter, type_of
from qtool.models.layers import PackedBranch
from qtool.models.mixers import Attention


def add_attention(writer: TableWriter, mixer: Attention, branch: PackedBranch) -> None:
    writer.add_group(branch.product(mixer.in_proj))
    writer.add_numbers(mixer.heads, mixer.kv_heads, mixer.head_dim)
    writer.add_numbers(mixer.window, writer.rope_column(mixer.rope_index))
    writer.add_float(mixer.softcap)
    writer.add_float(mixer.head_norm_eps)
    # This cache is made only to learn its size and type. It is never written, so it takes no memory.
    [cache] = branch.new_state(writer.capacity, slots=1)
    writer.add_numbers(writer.reserve_state(cache.nbytes), type_of(cache))
    parameters = branch.mixer_parameters
    for array in (parameters.q_norm, parameters.k_norm, parameters.kv_scales):
        writer.add_array(array)
    writer.add_projection(branch.product(mixer.out_proj))
