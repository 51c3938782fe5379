# mypy: allow-untyped-defs
"""Triton helpers for attention's softmax, which is made a block of keys at a time, and merged over splits.

For each block of scores s, with their values V:

    new_max     = max(running_max, max(s))
    correction  = 2^(running_max - new_max)
    denominator = denominator * correction + sum(2^(s - new_max))
    numerator   = numerator * correction + 2^(s - new_max) V
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from qtool.kernels.gpu.numbers import softcap
from qtool.kernels.gpu.ordering import load_from_others

# The hardware's exponential is 2^x, so scores are multiplied by log2(e).
LOG2_E = tl.constexpr(1.4426950408889634)
# A running maximum starts here and not at -inf, where a row with no visible key would compute inf - inf.
LOWEST_SCORE = tl.constexpr(-1e30)


class Queries(NamedTuple):
    """A tile's rotated queries. Their terms for the keys' bias are the sum of two parts, if they have any."""

    vectors: Any
    positions: Any
    score_scale: Any
    terms_high: Any
    terms_low: Any


class Softmax(NamedTuple):
    running_max: Any
    denominator: Any
    numerator: Any


class SplitResults(NamedTuple):
    """What the splits of the keys have left. There is `room` for so many, and the first `used` are set.

    `partials` is [queries, room, head_dim]. `log_sums` is [queries, room], with log2 of each denominator.
    """

    partials: Any
    log_sums: Any
    room: Any
    used: Any


@triton.jit
def split_into_bf16(x):
    """Write a float32 as the sum of two bf16 numbers, which tensor cores can multiply. They keep 16 bits."""
    high = x.to(tl.bfloat16)
    low = (x - high.to(tl.float32)).to(tl.bfloat16)
    return high, low


@triton.jit
def block_scores(queries, keys, key_positions, exists, rope, SHAPE: tl.constexpr):
    """Return [queries, keys], with -inf where a query does not see a key, or the key does not exist."""
    # "ieee" keeps tensor cores from cutting float32 operands to TF32.
    scores = tl.dot(queries.vectors, tl.trans(keys), input_precision="ieee")
    if SHAPE.bias_terms:
        # This adds u . rope[j]. The product of the two low parts is too small to matter.
        dims = tl.arange(0, SHAPE.padded_head_dim)[None, :]
        mask = exists[:, None] & (dims < SHAPE.head_dim)
        turns = tl.load(rope + key_positions[:, None] * SHAPE.head_dim + dims, mask=mask, other=0)
        rope_high, rope_low = split_into_bf16(tl.trans(turns))
        scores = tl.dot(queries.terms_low, rope_high, scores)
        scores = tl.dot(queries.terms_high, rope_low, scores)
        scores = tl.dot(queries.terms_high, rope_high, scores)

    visible = exists[None, :] & (key_positions[None, :] <= queries.positions[:, None])
    if SHAPE.window:
        visible &= key_positions[None, :] > queries.positions[:, None] - SHAPE.window
    scores *= queries.score_scale
    if SHAPE.softcap != 0:
        scores = softcap(scores, SHAPE.softcap * LOG2_E)
    return tl.where(visible, scores, -float("inf"))


@triton.jit
def add_block(softmax, scores, values):
    new_max = tl.maximum(softmax.running_max, tl.max(scores, 1))
    weights = tl.exp2(scores - new_max[:, None])
    correction = tl.exp2(softmax.running_max - new_max)
    denominator = softmax.denominator * correction + tl.sum(weights, 1)
    numerator = softmax.numerator * correction[:, None]
    numerator = tl.dot(weights.to(values.dtype), values, numerator, input_precision="ieee")
    return Softmax(new_max, denominator, numerator)


@triton.jit
def merge_splits(splits, y, query_indices, exists, BLOCK_SPLITS: tl.constexpr, SHAPE: tl.constexpr):
    """Store in y the mean of these queries' results, with each split weighted by its denominator.

    The order of the sum does not depend on which program makes it.
    """
    dims = tl.arange(0, SHAPE.padded_head_dim)[None, :]
    in_head = dims < SHAPE.head_dim
    running_max = tl.full(query_indices.shape, LOWEST_SCORE, tl.float32)
    denominator = tl.full(query_indices.shape, 0, tl.float32)
    numerator = tl.full((query_indices.shape[0], SHAPE.padded_head_dim), 0, tl.float32)
    for first_split in range(0, splits.used, BLOCK_SPLITS):
        indices = first_split + tl.arange(0, BLOCK_SPLITS)[:, None]
        places = query_indices[None, :] * splits.room + indices
        is_used = (indices < splits.used) & exists[None, :]
        logs = load_from_others(splits.log_sums + places, is_used, -float("inf"))
        offsets = places[:, :, None] * SHAPE.head_dim + dims[None, :, :]
        results = load_from_others(splits.partials + offsets, is_used[:, :, None] & in_head[None, :, :], 0)

        new_max = tl.maximum(running_max, tl.max(logs, 0))
        weights = tl.exp2(logs - new_max[None, :])
        correction = tl.exp2(running_max - new_max)
        running_max = new_max
        denominator = denominator * correction + tl.sum(weights, 0)
        numerator = numerator * correction[:, None] + tl.sum(results * weights[:, :, None], 0)

    mean = numerator / tl.where(exists, denominator, 1.0)[:, None]
    targets = y + query_indices[:, None] * SHAPE.head_dim + dims
    tl.store(targets, mean.to(y.dtype.element_ty), mask=exists[:, None] & in_head)
