# mypy: allow-untyped-defs
"""The steps of attention.py's `attend`, whose grid is (tiles of queries, KV heads, splits of the keys)."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from qtool.kernels.gpu.kv_cache import as_cached, from_cached, head_offset, row_offsets, store_in_cache
from qtool.kernels.gpu.numbers import E4M3_OVER_FP16
from qtool.kernels.gpu.ordering import arrives_last
from qtool.kernels.gpu.rotation import new_values, rotated_keys, rotated_queries, rows_of
from qtool.kernels.gpu.softmax import (
    LOG2_E,
    LOWEST_SCORE,
    Queries,
    Softmax,
    add_block,
    block_scores,
    merge_splits,
    split_into_bf16,
)

_MERGE_ROWS = tl.constexpr(4)  # A tile's last split merges this many of its rows at once.
_MERGE_WIDTH = tl.constexpr(2048)  # For each of those rows, it holds this many numbers at once.


class Tile(NamedTuple):
    """A sequence's tokens in the step, and this program's rows of it. A row is one query head of a token."""

    first_token: Any
    token_count: Any
    first_row: Any
    end_row: Any


class Slot(NamedTuple):
    """A pointer to one sequence's cache, its rows, and a pointer to its FP8 scales, which may be None."""

    cache: Any
    capacity: Any
    kv_scales: Any


@triton.jit
def locate_queries(tile, tile_rows, SHAPE: tl.constexpr):
    """Return each row's token, its head, and its place among all the step's queries.

    Rows past the sequence's end repeat its last token.
    """
    GROUP_SIZE: tl.constexpr = SHAPE.heads // SHAPE.kv_heads
    tokens = tile.first_token + tl.minimum(tile_rows // GROUP_SIZE, tile.token_count - 1)
    heads = tl.program_id(1) * GROUP_SIZE + tile_rows % GROUP_SIZE
    return tokens, heads, tokens.to(tl.int64) * SHAPE.heads + heads


@triton.jit
def share_of_keys(earliest, end, BLOCK_KEYS: tl.constexpr, LEAST_KEYS: tl.constexpr):
    """Return this split's share of these positions, in whole blocks of keys, and how many splits have one."""
    begin = earliest // BLOCK_KEYS * BLOCK_KEYS
    count = tl.maximum(end - begin, 1)
    keys_per_split = tl.maximum(tl.cdiv(count, tl.num_programs(2) * BLOCK_KEYS) * BLOCK_KEYS, LEAST_KEYS)
    begin += tl.program_id(2) * keys_per_split
    return begin, tl.minimum(end, begin + keys_per_split), tl.cdiv(count, keys_per_split)


@triton.jit
def load_queries(projection, rows, heads, positions, q, bias_terms, kv_scales, SHAPE: tl.constexpr):
    """Read the tile's `Queries` from `q`, or make them if that is None."""
    if q is None:
        vectors, terms = rotated_queries(projection, rows, heads, SHAPE)
        vectors = vectors.to(projection.qkv.dtype.element_ty)
    else:
        dims = tl.arange(0, SHAPE.padded_head_dim)[None, :]
        offsets = (rows.tokens.to(tl.int64) * SHAPE.heads + heads)[:, None] * SHAPE.head_dim + dims
        vectors = tl.load(q + offsets, mask=dims < SHAPE.head_dim, other=0)
        terms = vectors
        if SHAPE.bias_terms:
            terms = tl.load(bias_terms + offsets, mask=dims < SHAPE.head_dim, other=0)
    terms_high, terms_low = terms, terms
    if SHAPE.bias_terms:
        terms_high, terms_low = split_into_bf16(terms)

    # An FP8 cache's scales multiply the scores and the result, which are fewer than the keys and values.
    score_scale = tl.full((), SHAPE.head_dim**-0.5 * LOG2_E, tl.float32)
    if kv_scales is not None:
        score_scale *= tl.load(kv_scales) * E4M3_OVER_FP16
    return Queries(vectors, positions, score_scale, terms_high, terms_low)


@triton.jit
def begin_softmax(sinks, heads, SHAPE: tl.constexpr):
    """A head's sink is one more score, whose value is zero, and the first split begins with it."""
    running_max = tl.full(heads.shape, LOWEST_SCORE, tl.float32)
    denominator = tl.full(heads.shape, 0, tl.float32)
    if sinks is not None:
        has_sink = tl.broadcast_to(tl.program_id(2), heads.shape) == 0
        running_max = tl.where(has_sink, tl.load(sinks + heads) * LOG2_E, running_max)
        denominator = has_sink.to(tl.float32)
    return Softmax(running_max, denominator, tl.full((heads.shape[0], SHAPE.padded_head_dim), 0, tl.float32))


@triton.jit
def add_new_keys(
    softmax,
    queries,
    projection,
    tile,
    slot,
    positions,
    max_length,
    NEW_KEYS: tl.constexpr,
    SHAPE: tl.constexpr,
):
    """Make the sequence's keys and values of this step, and attend to them. Its first tile stores them."""
    kv_head = tl.program_id(1)
    in_step = tl.arange(0, NEW_KEYS)
    tokens = tile.first_token + tl.minimum(in_step, tile.token_count - 1)
    rows = rows_of(tokens, in_step < tile.token_count, positions, max_length)
    heads = tl.broadcast_to(kv_head, in_step.shape)
    keys = as_cached(rotated_keys(projection, rows, heads, SHAPE), slot.cache, slot.kv_scales, 0)
    values = as_cached(new_values(projection, rows, heads, SHAPE), slot.cache, slot.kv_scales, 1)
    if tile.first_row == 0:
        store_in_cache(keys, slot.cache, kv_head, rows, slot.capacity, SHAPE)
        store_in_cache(values, slot.cache, kv_head + SHAPE.kv_heads, rows, slot.capacity, SHAPE)

    read_keys = from_cached(keys, queries.vectors.dtype)
    scores = block_scores(queries, read_keys, rows.positions, rows.is_real, projection.rope, SHAPE)
    return add_block(softmax, scores, from_cached(values, queries.vectors.dtype))


@triton.jit
def add_cached_keys(
    softmax, queries, slot, rope, earliest, begin, end, BLOCK_KEYS: tl.constexpr, SHAPE: tl.constexpr
):
    """Attend to the positions from `begin` up to `end`. Those before `earliest` are not even read."""
    cached_keys = slot.cache + head_offset(tl.program_id(1), slot.capacity, SHAPE)
    cached_values = slot.cache + head_offset(tl.program_id(1) + SHAPE.kv_heads, slot.capacity, SHAPE)
    in_head = tl.arange(0, SHAPE.padded_head_dim)[None, :] < SHAPE.head_dim
    for first_key in range(begin, end, BLOCK_KEYS):
        key_positions = first_key + tl.arange(0, BLOCK_KEYS)
        exists = key_positions < end
        if SHAPE.window:
            exists &= key_positions >= earliest
        offsets = row_offsets(key_positions, slot.capacity, SHAPE)
        mask = exists[:, None] & in_head
        keys = from_cached(tl.load(cached_keys + offsets, mask=mask, other=0), queries.vectors.dtype)
        scores = block_scores(queries, keys, key_positions, exists, rope, SHAPE)
        values = from_cached(tl.load(cached_values + offsets, mask=mask, other=0), queries.vectors.dtype)
        softmax = add_block(softmax, scores, values)
    return softmax


@triton.jit
def end_softmax(softmax, projection, tokens, heads, kv_scales, SHAPE: tl.constexpr):
    """Return this split's result, times any output gate, and log2 of its denominator.

    A split with no visible key gives zeros, and its `LOWEST_SCORE` gives them no weight when merged.
    """
    denominator = tl.where(softmax.denominator == 0, 1.0, softmax.denominator)
    value_scale = 1.0
    if kv_scales is not None:
        value_scale = tl.load(kv_scales + 1) * E4M3_OVER_FP16
    result = softmax.numerator * (value_scale / denominator)[:, None]
    if SHAPE.gated:  # The gates are the last columns of qkv, and are as many as the queries'.
        dims = tl.arange(0, SHAPE.padded_head_dim)[None, :]
        in_head = dims < SHAPE.head_dim
        columns = SHAPE.qkv_width + (heads[:, None] - SHAPE.heads) * SHAPE.head_dim + dims
        offsets = tokens.to(tl.int64)[:, None] * SHAPE.qkv_width + columns
        logits = tl.load(projection.qkv + offsets, mask=in_head, other=0).to(tl.float32)
        if projection.bias is not None:
            logits += tl.load(projection.bias + columns, mask=in_head, other=0)
        result *= tl.sigmoid(logits)
    return result, softmax.running_max + tl.log2(denominator)


@triton.jit
def store_rows(target, indices, result, exists, SHAPE: tl.constexpr):
    dims = tl.arange(0, SHAPE.padded_head_dim)[None, :]
    mask = exists[:, None] & (dims < SHAPE.head_dim)
    tl.store(target + indices[:, None] * SHAPE.head_dim + dims, result.to(target.dtype.element_ty), mask=mask)


@triton.jit
def merge_if_last(splits, arrivals, y, tile, SHAPE: tl.constexpr):
    """It merges a few rows at a time, since one token fills only a few of its tile's."""
    BLOCK_SPLITS: tl.constexpr = _MERGE_WIDTH // SHAPE.padded_head_dim
    if arrives_last(arrivals + tl.program_id(0) * SHAPE.kv_heads + tl.program_id(1), splits.used):
        for first in range(tile.first_row, tile.end_row, _MERGE_ROWS):
            tile_rows = first + tl.arange(0, _MERGE_ROWS)
            query_indices = locate_queries(tile, tile_rows, SHAPE)[2]
            merge_splits(splits, y, query_indices, tile_rows < tile.end_row, BLOCK_SPLITS, SHAPE)
