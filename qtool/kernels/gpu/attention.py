# mypy: allow-untyped-defs
"""Triton kernels for causal attention, after FlashAttention (Dao et al., 2022).

sequences.py says how a step's sequences lie, and what padding is. Sequence s owns slot slots[s] of a cache
[slot, 2 (keys, values), kv_heads, capacity, head_dim]. One launch serves them all. If `slots` is None, there
is one sequence, and `cache` is its slot. With a window, position p lies in row p % capacity, so the cache may
be a ring.

Starts, slots and positions are read on the device, so one CUDA graph serves every step of the same size. The
capacity is an argument, so one compiled kernel serves every cache. Padding leaves no trace, and a position
from `max_length` on counts as padding too.

Qwen2's keys have biases in the hundreds, beside which 16 bits keep little of the key itself. So the cache
can hold each key k without its bias b. With R(j) the rotation of position j, and q already rotated, a score
is

    q . R(j) (k + b) = q . R(j) k + u . rope[j]
    u = (q1 b1 + q2 b2, q2 b1 - q1 b2)

where 1 and 2 mark a head's two halves, and rope[j] is that position's cosines and then its sines. u is a row
of `bias_terms`.

A prompt takes `rotate_and_store` and then `attend`. For a short step, `attend` can do all by itself.

`SHAPE` is the `AttentionShape` of attention_ops.py, which launches these kernels.
"""

import triton
import triton.language as tl

from qtool.kernels.gpu.attention_steps import (
    Slot,
    Tile,
    add_cached_keys,
    add_new_keys,
    begin_softmax,
    end_softmax,
    load_queries,
    locate_queries,
    merge_if_last,
    share_of_keys,
    store_rows,
)
from qtool.kernels.gpu.kv_cache import as_cached, slot_offset, store_in_cache
from qtool.kernels.gpu.ordering import follow_previous
from qtool.kernels.gpu.rotation import Projection, new_values, rotated_keys, rotated_queries, rows_of
from qtool.kernels.gpu.sequences import locate_tile, sequence_of_token
from qtool.kernels.gpu.softmax import SplitResults, merge_splits


@triton.jit
def measure_wide_norms(
    qkv, bias, inverse_rms, eps, SHAPE: tl.constexpr, BLOCK: tl.constexpr, DEPENDENT: tl.constexpr = False
):
    """Store 1 / RMS of all a token's query heads, or of all its key heads. The grid is (tokens, 1 or 2)."""
    follow_previous(DEPENDENT)
    token = tl.program_id(0).to(tl.int64)
    part = tl.program_id(1)
    width = tl.where(part == 0, SHAPE.heads, SHAPE.kv_heads) * SHAPE.head_dim
    in_part = tl.arange(0, BLOCK) < width
    columns = part * (SHAPE.heads * SHAPE.head_dim) + tl.arange(0, BLOCK)
    values = tl.load(qkv + token * SHAPE.qkv_width + columns, mask=in_part, other=0).to(tl.float32)
    if bias is not None:
        values += tl.load(bias + columns, mask=in_part, other=0)
    tl.store(inverse_rms + 2 * token + part, tl.rsqrt(tl.sum(values * values) / width + eps))


@triton.jit(do_not_specialize=["sequence_count", "capacity", "max_length"])
def rotate_and_store(
    qkv,
    bias,
    q_norm,
    k_norm,
    wide_inverse_rms,
    rope,
    eps,
    positions,
    sequence_starts,
    slots,
    cache,
    kv_scales,
    q,
    bias_terms,
    sequence_count,
    capacity,
    max_length,
    SHAPE: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
):
    """Add one head's bias, normalise it and rotate it. Store a query in `q`, or a key and its value.

    The grid is (tokens, query heads and then any KV heads). The first arguments are a `Projection`.
    """
    follow_previous(DEPENDENT)
    projection = Projection(qkv, bias, q_norm, k_norm, wide_inverse_rms, rope, eps)
    token = tl.program_id(0)
    head = tl.program_id(1)
    one = tl.arange(0, 1)
    rows = rows_of(token + one, one == 0, positions, max_length)

    if head < SHAPE.heads:
        queries, terms = rotated_queries(projection, rows, head + one, SHAPE)
        dims = tl.arange(0, SHAPE.padded_head_dim)[None, :]
        offsets = (token.to(tl.int64) * SHAPE.heads + head) * SHAPE.head_dim + dims
        tl.store(q + offsets, queries.to(q.dtype.element_ty), mask=dims < SHAPE.head_dim)
        if SHAPE.bias_terms:
            tl.store(bias_terms + offsets, terms, mask=dims < SHAPE.head_dim)
    else:
        kv_head = head - SHAPE.heads
        slot = cache
        if slots is not None:
            sequence = sequence_of_token(token, sequence_starts, sequence_count)
            slot += slot_offset(tl.load(slots + sequence), capacity, SHAPE)
        keys = as_cached(rotated_keys(projection, rows, kv_head + one, SHAPE), cache, kv_scales, 0)
        values = as_cached(new_values(projection, rows, kv_head + one, SHAPE), cache, kv_scales, 1)
        store_in_cache(keys, slot, kv_head, rows, capacity, SHAPE)
        store_in_cache(values, slot, kv_head + SHAPE.kv_heads, rows, capacity, SHAPE)


@triton.jit(do_not_specialize=["step_tokens", "sequence_count", "capacity", "max_length"])
def attend(
    qkv,
    bias,
    q_norm,
    k_norm,
    wide_inverse_rms,
    rope,
    eps,
    positions,
    sequence_starts,
    slots,
    cache,
    kv_scales,
    q,
    bias_terms,
    sinks,
    y,
    partials,
    log_sums,
    arrivals,
    step_tokens,
    sequence_count,
    capacity,
    max_length,
    SHAPE: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    NEW_KEYS: tl.constexpr,
    LEAST_KEYS: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
):
    """Compute softmax(q K' / sqrt(head_dim)) V for one tile of one sequence's queries.

    The grid is (tiles of queries, KV heads, splits of the keys). The query heads that share a KV head are
    rows of the same tile, so the cache is read once for them all.

    If `q` is None, each program rotates its own queries. If NEW_KEYS is not 0, the step's keys and values are
    not in the cache yet, and no sequence has more than that many. Each tile's last split then makes them
    for itself, and that of the sequence's first tile stores them. The cache is read only at earlier positions
    within the window, so no program reads a row that this launch writes, even in a ring.

    With `partials`, each split leaves its result there, and the logarithm of its softmax's denominator in
    `log_sums`. If `arrivals` has a counter for each tile and KV head, the last split to finish merges them,
    and splits that have no keys do nothing. Otherwise `merge` must follow.
    """
    follow_previous(DEPENDENT)
    GROUP_SIZE: tl.constexpr = SHAPE.heads // SHAPE.kv_heads
    split = tl.program_id(2)
    sequence, first_token, token_count, first_row = locate_tile(
        tl.program_id(0), sequence_starts, sequence_count, step_tokens, BLOCK_QUERIES, GROUP_SIZE
    )
    end_row = tl.minimum(first_row + BLOCK_QUERIES, token_count * GROUP_SIZE)
    if first_row >= end_row:  # The sequence has no need of its extra tile.
        return
    if slots is not None:
        cache += slot_offset(tl.load(slots + sequence), capacity, SHAPE)
    slot = Slot(cache, capacity, kv_scales)
    tile = Tile(first_token, token_count, first_row, end_row)
    tile_rows = first_row + tl.arange(0, BLOCK_QUERIES)
    exists = tile_rows < end_row
    tokens, heads, query_indices = locate_queries(tile, tile_rows, SHAPE)
    rows = rows_of(tokens, exists, positions, max_length)

    # Padding takes the tile's last real position, or else -1, and so adds nothing to the range of keys.
    last_position = tl.max(tl.where(rows.is_real, rows.positions, -1))
    query_positions = tl.where(rows.is_real, rows.positions, last_position)
    cached_end = last_position + 1
    if NEW_KEYS:
        cached_end = tl.minimum(cached_end, tl.load(positions + first_token).to(tl.int32))
    earliest = 0
    if SHAPE.window:
        earliest = tl.maximum(tl.min(query_positions) + 1 - SHAPE.window, 0)
    begin, end, used_splits = share_of_keys(earliest, cached_end, BLOCK_KEYS, LEAST_KEYS)
    if arrivals is None:
        used_splits = tl.num_programs(2)
    if split >= used_splits:
        return

    projection = Projection(qkv, bias, q_norm, k_norm, wide_inverse_rms, rope, eps)
    queries = load_queries(projection, rows, heads, query_positions, q, bias_terms, kv_scales, SHAPE)
    softmax = begin_softmax(sinks, heads, SHAPE)
    if NEW_KEYS:  # noqa: SIM102 (This condition is compiled away, and the next is not.)
        if split == used_splits - 1:
            softmax = add_new_keys(
                softmax, queries, projection, tile, slot, positions, max_length, NEW_KEYS, SHAPE
            )
    softmax = add_cached_keys(softmax, queries, slot, rope, earliest, begin, end, BLOCK_KEYS, SHAPE)
    result, log_sum = end_softmax(softmax, projection, tokens, heads, kv_scales, SHAPE)

    if partials is None:  # noqa: SIM114 (This condition is compiled away, and the next is not.)
        store_rows(y, query_indices, result, exists, SHAPE)
    elif used_splits == 1:
        store_rows(y, query_indices, result, exists, SHAPE)
    else:
        places = query_indices * tl.num_programs(2) + split
        store_rows(partials, places, result, exists, SHAPE)
        tl.store(log_sums + places, log_sum, mask=exists)
        if arrivals is not None:
            splits = SplitResults(partials, log_sums, tl.num_programs(2), used_splits)
            merge_if_last(splits, arrivals, y, tile, SHAPE)


@triton.jit(do_not_specialize=["split_count"])
def merge(
    partials,
    log_sums,
    y,
    split_count,
    SHAPE: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
):
    """Combine the results that `attend` left for each split of the keys, for one head of one token."""
    follow_previous(DEPENDENT)
    one = tl.arange(0, 1)
    query_indices = tl.program_id(0).to(tl.int64) + one
    splits = SplitResults(partials, log_sums, split_count, used=split_count)
    merge_splits(splits, y, query_indices, one == 0, MAX_SPLITS, SHAPE)
