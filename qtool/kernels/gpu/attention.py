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

from qtool.kernels.gpu.kv_cache import as_cached, from_cached, head_offset, row_offsets, slot_offset
from qtool.kernels.gpu.numbers import E4M3_OVER_FP16
from qtool.kernels.gpu.ordering import arrives_last, follow_previous
from qtool.kernels.gpu.rotation import Projection, Rows, new_values, rotated_keys, rotated_queries
from qtool.kernels.gpu.sequences import locate_tile, sequence_of_token
from qtool.kernels.gpu.softmax import (
    LOG2_E,
    LOWEST_SCORE,
    Queries,
    SplitResults,
    add_block,
    block_scores,
    merge_splits,
    split_into_bf16,
)

_MERGE_ROWS = tl.constexpr(4)  # A tile's last split merges this many of its rows at once.
_MERGE_WIDTH = tl.constexpr(2048)  # For each of those rows, it holds this many numbers at once.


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


@triton.jit
def _rows_of(tokens, exists, positions, max_length):
    token_positions = tl.load(positions + tokens)
    is_real = exists & (token_positions >= 0) & (token_positions < max_length)
    return Rows(tokens, tl.where(is_real, token_positions, 0).to(tl.int32), is_real)


@triton.jit
def _store_in_cache(cached, cache, cache_head, rows, capacity, SHAPE: tl.constexpr):
    targets = cache + head_offset(cache_head, capacity, SHAPE) + row_offsets(rows.positions, capacity, SHAPE)
    in_head = tl.arange(0, SHAPE.padded_head_dim)[None, :] < SHAPE.head_dim
    tl.store(targets, cached, mask=rows.is_real[:, None] & in_head)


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
    rows = _rows_of(token + one, one == 0, positions, max_length)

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
        _store_in_cache(keys, slot, kv_head, rows, capacity, SHAPE)
        _store_in_cache(values, slot, kv_head + SHAPE.kv_heads, rows, capacity, SHAPE)


@triton.jit
def _key_range(earliest, end, BLOCK_KEYS: tl.constexpr, LEAST_KEYS: tl.constexpr):
    """Return this split's share of these positions, in whole blocks of keys, and how many splits have one."""
    begin = earliest // BLOCK_KEYS * BLOCK_KEYS
    count = tl.maximum(end - begin, 1)
    keys_per_split = tl.maximum(tl.cdiv(count, tl.num_programs(2) * BLOCK_KEYS) * BLOCK_KEYS, LEAST_KEYS)
    begin += tl.program_id(2) * keys_per_split
    return begin, tl.minimum(end, begin + keys_per_split), tl.cdiv(count, keys_per_split)


@triton.jit
def _query_indices(tile_rows, first_token, token_count, kv_head, SHAPE: tl.constexpr):
    """Return each row's token, its head, and its place among all the step's queries.

    A row is one query head of one token. Rows past the sequence's end repeat its last token.
    """
    GROUP_SIZE: tl.constexpr = SHAPE.heads // SHAPE.kv_heads
    tokens = first_token + tl.minimum(tile_rows // GROUP_SIZE, token_count - 1)
    heads = kv_head * GROUP_SIZE + tile_rows % GROUP_SIZE
    return tokens, heads, tokens.to(tl.int64) * SHAPE.heads + heads


@triton.jit
def _output_gates(projection, tokens, heads, SHAPE: tl.constexpr):
    """Return the sigmoid of the last columns of qkv, which are as many as the queries'."""
    dims = tl.arange(0, SHAPE.padded_head_dim)[None, :]
    in_head = dims < SHAPE.head_dim
    columns = SHAPE.qkv_width + (heads[:, None] - SHAPE.heads) * SHAPE.head_dim + dims
    offsets = tokens.to(tl.int64)[:, None] * SHAPE.qkv_width + columns
    logits = tl.load(projection.qkv + offsets, mask=in_head, other=0).to(tl.float32)
    if projection.bias is not None:
        logits += tl.load(projection.bias + columns, mask=in_head, other=0)
    return tl.sigmoid(logits)


@triton.jit
def _merge_tile(splits, y, first_row, end_row, first_token, token_count, SHAPE: tl.constexpr):
    """Merge a few rows at a time, since one token fills only a few of its tile's."""
    BLOCK_SPLITS: tl.constexpr = _MERGE_WIDTH // SHAPE.padded_head_dim
    for first in range(first_row, end_row, _MERGE_ROWS):
        tile_rows = first + tl.arange(0, _MERGE_ROWS)
        query_indices = _query_indices(tile_rows, first_token, token_count, tl.program_id(1), SHAPE)[2]
        merge_splits(splits, y, query_indices, tile_rows < end_row, BLOCK_SPLITS, SHAPE)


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
    rows of the same tile, so the cache is read once for them all. A head's sink is one more score, whose
    value is zero, and the first split begins with it. Padding sees no key, or those of a real token.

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
    projection = Projection(qkv, bias, q_norm, k_norm, wide_inverse_rms, rope, eps)
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    sequence, first_token, token_count, first_row = locate_tile(
        tl.program_id(0), sequence_starts, sequence_count, step_tokens, BLOCK_QUERIES, GROUP_SIZE
    )
    row_count = token_count * GROUP_SIZE
    if first_row >= row_count:  # The sequence has no need of its extra tile.
        return
    if slots is not None:
        cache += slot_offset(tl.load(slots + sequence), capacity, SHAPE)

    tile_rows = first_row + tl.arange(0, BLOCK_QUERIES)
    in_sequence = tile_rows < row_count
    tokens, heads, query_indices = _query_indices(tile_rows, first_token, token_count, kv_head, SHAPE)
    rows = _rows_of(tokens, in_sequence, positions, max_length)
    # Padding takes the tile's last real position, or else -1, and so adds nothing to the range of keys.
    last_position = tl.max(tl.where(rows.is_real, rows.positions, -1))
    query_positions = tl.where(rows.is_real, rows.positions, last_position)
    cached_end = last_position + 1
    if NEW_KEYS:
        cached_end = tl.minimum(cached_end, tl.load(positions + first_token).to(tl.int32))
    earliest = 0
    if SHAPE.window:
        earliest = tl.maximum(tl.min(query_positions) + 1 - SHAPE.window, 0)
    begin, end, used_splits = _key_range(earliest, cached_end, BLOCK_KEYS, LEAST_KEYS)
    if arrivals is None:
        used_splits = tl.num_programs(2)
    if split >= used_splits:
        return

    dims = tl.arange(0, SHAPE.padded_head_dim)[None, :]
    in_head = dims < SHAPE.head_dim
    query_offsets = query_indices[:, None] * SHAPE.head_dim + dims
    if q is None:
        vectors, terms = rotated_queries(projection, rows, heads, SHAPE)
        vectors = vectors.to(y.dtype.element_ty)
    else:
        vectors = tl.load(q + query_offsets, mask=in_head, other=0)
        if SHAPE.bias_terms:
            terms = tl.load(bias_terms + query_offsets, mask=in_head, other=0)

    # An FP8 cache's scales multiply the scores and the result, which are fewer than the keys and values.
    score_scale = SHAPE.head_dim**-0.5 * LOG2_E
    value_scale = 1.0
    if kv_scales is not None:
        score_scale = tl.load(kv_scales) * (score_scale * E4M3_OVER_FP16)
        value_scale = tl.load(kv_scales + 1) * E4M3_OVER_FP16
    if SHAPE.bias_terms:
        terms_high, terms_low = split_into_bf16(terms)
        queries = Queries(vectors, query_positions, score_scale, terms_high, terms_low)
    else:
        queries = Queries(vectors, query_positions, score_scale, None, None)

    running_max = tl.full((BLOCK_QUERIES,), LOWEST_SCORE, tl.float32)
    denominator = tl.full((BLOCK_QUERIES,), 0, tl.float32)
    if sinks is not None:
        has_sink = tl.broadcast_to(split, tile_rows.shape) == 0
        running_max = tl.where(has_sink, tl.load(sinks + heads) * LOG2_E, running_max)
        denominator = has_sink.to(tl.float32)
    numerator = tl.full((BLOCK_QUERIES, SHAPE.padded_head_dim), 0, tl.float32)

    if NEW_KEYS:  # noqa: SIM102 (This condition is compiled away, and the next is not.)
        if split == used_splits - 1:
            in_step = tl.arange(0, NEW_KEYS)
            new_tokens = first_token + tl.minimum(in_step, token_count - 1)
            new = _rows_of(new_tokens, in_step < token_count, positions, max_length)
            new_heads = tl.broadcast_to(kv_head, in_step.shape)
            step_keys = as_cached(rotated_keys(projection, new, new_heads, SHAPE), cache, kv_scales, 0)
            step_values = as_cached(new_values(projection, new, new_heads, SHAPE), cache, kv_scales, 1)
            if first_row == 0:
                _store_in_cache(step_keys, cache, kv_head, new, capacity, SHAPE)
                _store_in_cache(step_values, cache, kv_head + SHAPE.kv_heads, new, capacity, SHAPE)
            step_scores = block_scores(
                queries, from_cached(step_keys, vectors.dtype), new.positions, new.is_real, rope, SHAPE
            )
            running_max, denominator, numerator = add_block(
                running_max, denominator, numerator, step_scores, from_cached(step_values, vectors.dtype)
            )

    cached_keys = cache + head_offset(kv_head, capacity, SHAPE)
    cached_values = cache + head_offset(kv_head + SHAPE.kv_heads, capacity, SHAPE)
    for first_key in range(begin, end, BLOCK_KEYS):
        key_positions = first_key + tl.arange(0, BLOCK_KEYS)
        exists = key_positions < end
        if SHAPE.window:
            exists &= key_positions >= earliest
        offsets = row_offsets(key_positions, capacity, SHAPE)
        mask = exists[:, None] & in_head
        keys = from_cached(tl.load(cached_keys + offsets, mask=mask, other=0), vectors.dtype)
        scores = block_scores(queries, keys, key_positions, exists, rope, SHAPE)
        values = from_cached(tl.load(cached_values + offsets, mask=mask, other=0), vectors.dtype)
        running_max, denominator, numerator = add_block(running_max, denominator, numerator, scores, values)

    # A split with no visible key gives zeros, and its `LOWEST_SCORE` gives them no weight when merged.
    denominator = tl.where(denominator == 0, 1.0, denominator)
    result = numerator * (value_scale / denominator)[:, None]
    if SHAPE.gated:
        result *= _output_gates(projection, tokens, heads, SHAPE)
    in_output = in_sequence[:, None] & in_head
    if partials is None:  # noqa: SIM114 (This condition is compiled away, and the next is not.)
        tl.store(y + query_offsets, result.to(y.dtype.element_ty), mask=in_output)
    elif used_splits == 1:
        tl.store(y + query_offsets, result.to(y.dtype.element_ty), mask=in_output)
    else:
        places = query_indices * tl.num_programs(2) + split
        tl.store(partials + places[:, None] * SHAPE.head_dim + dims, result, mask=in_output)
        tl.store(log_sums + places, running_max + tl.log2(denominator), mask=in_sequence)
        if arrivals is not None:  # noqa: SIM102
            if arrives_last(arrivals + tl.program_id(0) * SHAPE.kv_heads + kv_head, used_splits):
                end_row = tl.minimum(row_count, first_row + BLOCK_QUERIES)
                splits = SplitResults(partials, log_sums, tl.num_programs(2), used_splits)
                _merge_tile(splits, y, first_row, end_row, first_token, token_count, SHAPE)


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
