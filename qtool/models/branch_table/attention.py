"""Writes attention, as csrc/attention_mixer.h reads it."""

from qtool.kernels.interface import PLAIN_ATTENTION, AttentionExtras
from qtool.models.branch_table.writer import TableWriter, type_of
from qtool.models.layers import PackedBranch
from qtool.models.mixers import Attention
from qtool.models.ring import ring_positions


def add_attention(writer: TableWriter, mixer: Attention, branch: PackedBranch) -> None:
    writer.add_group(branch.product(mixer.in_proj))
    writer.add_numbers(mixer.heads, mixer.kv_heads, mixer.head_dim)
    writer.add_numbers(mixer.window, writer.rope_column(mixer.rope_index))
    writer.add_float(mixer.softcap)
    writer.add_float(mixer.head_norm_eps)
    if not mixer.borrows_from:
        writer.shared_states[mixer.name] = _reserve_cache(writer, mixer, branch)
    writer.add_numbers(*writer.shared_states[mixer.borrows_from or mixer.name])
    parameters = branch.mixer_parameters
    for array in (parameters.q_norm, parameters.k_norm, parameters.kv_scales):
        writer.add_array(array)
    _add_extras(writer, parameters.extras or PLAIN_ATTENTION)
    writer.add_projection(branch.product(mixer.out_proj))


def _reserve_cache(writer: TableWriter, mixer: Attention, branch: PackedBranch) -> tuple[int, int, int]:
    """Return the offset, the type and the rows of a block's own cache."""
    rows = ring_positions(mixer.window, writer.capacity) if branch.backend.rings else writer.capacity
    # This cache is made only to learn its size and type. It is never written, so it takes no memory.
    [cache] = branch.new_state(rows, slots=1)
    if rows < writer.capacity:
        offset = writer.reserve_ring(cache.nbytes, window=mixer.window, positions=rows)
    else:
        offset = writer.reserve_state(cache.nbytes)
    return offset, type_of(cache), rows


def _add_extras(writer: TableWriter, extras: AttentionExtras) -> None:
    for flag in (extras.gated, extras.wide_norms, extras.value_norm, extras.borrows):
        writer.add_numbers(int(flag))
    growth, growth_length = extras.query_growth or (0.0, 0)
    writer.add_float(growth)
    writer.add_numbers(growth_length)
    writer.add_array(extras.sinks)
