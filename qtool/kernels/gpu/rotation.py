# mypy: allow-untyped-defs
"""Triton helpers that read heads of qkv, add their biases, normalise them and rotate them.

Each returns float32 [rows, padded_head_dim], with zeros for padding. `heads` counts within the queries, the
keys or the values, and has an element for each row.

RoPE turns element i of a head's first half with element i of its second half, which is called its partner.
Triton cannot slice a block, so the partners are loaded as a block of their own.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Projection(NamedTuple):
    """Pointers to a step's qkv and to what is applied to it. All but `qkv` and `rope` may be None.

    With `wide_inverse_rms`, which is [tokens, 2], the norms span all the heads.
    """

    qkv: Any
    bias: Any
    q_norm: Any
    k_norm: Any
    wide_inverse_rms: Any
    rope: Any
    eps: Any


class Rows(NamedTuple):
    """Vectors with each row's token in the step, its position, and whether it is not padding."""

    tokens: Any
    positions: Any
    is_real: Any


@triton.jit
def rows_of(tokens, exists, positions, max_length):
    token_positions = tl.load(positions + tokens)
    is_real = exists & (token_positions >= 0) & (token_positions < max_length)
    return Rows(tokens, tl.where(is_real, token_positions, 0).to(tl.int32), is_real)


@triton.jit
def _dims(SHAPE: tl.constexpr):
    """Return a head's elements, their partners, and which of them exist, each as one row."""
    dims = tl.arange(0, SHAPE.padded_head_dim)[None, :]
    return dims, (dims + SHAPE.head_dim // 2) % SHAPE.head_dim, dims < SHAPE.head_dim


@triton.jit
def _load_columns(projection, rows, columns, mask, WITH_BIAS: tl.constexpr, SHAPE: tl.constexpr):
    offsets = rows.tokens.to(tl.int64)[:, None] * SHAPE.qkv_width + columns
    values = tl.load(projection.qkv + offsets, mask=mask, other=0).to(tl.float32)
    if WITH_BIAS and projection.bias is not None:
        values += tl.load(projection.bias + columns, mask=mask, other=0)
    return values


@triton.jit
def _inverse_rms(values, eps, SHAPE: tl.constexpr):
    return tl.rsqrt(tl.sum(values * values, 1) / SHAPE.head_dim + eps)[:, None]


@triton.jit
def _rotated(projection, rows, heads, norm, KEYS: tl.constexpr, SHAPE: tl.constexpr):
    """Return the rotated queries or keys, and the partner of each of their elements."""
    HALF: tl.constexpr = SHAPE.head_dim // 2
    WITH_BIAS: tl.constexpr = not (KEYS and SHAPE.bias_terms)
    dims, partner_dims, in_head = _dims(SHAPE)
    mask = rows.is_real[:, None] & in_head
    in_part = heads[:, None] * SHAPE.head_dim
    starts = in_part + (SHAPE.heads * SHAPE.head_dim if KEYS else 0)
    own = _load_columns(projection, rows, starts + dims, mask, WITH_BIAS, SHAPE)
    partners = _load_columns(projection, rows, starts + partner_dims, mask, WITH_BIAS, SHAPE)
    angles = projection.rope + rows.positions.to(tl.int64)[:, None] * SHAPE.head_dim + dims % HALF
    cos = tl.load(angles, mask=mask, other=0)
    sin = tl.load(angles + HALF, mask=mask, other=0)

    if norm is not None:
        if projection.wide_inverse_rms is None:
            inverse_rms = _inverse_rms(own, projection.eps, SHAPE)
        else:
            inverse_rms = tl.load(projection.wide_inverse_rms + 2 * rows.tokens + (1 if KEYS else 0))[:, None]
            norm += in_part
        own *= inverse_rms * tl.load(norm + dims, mask=in_head, other=0).to(tl.float32)
        partners *= inverse_rms * tl.load(norm + partner_dims, mask=in_head, other=0).to(tl.float32)

    sin = tl.where(dims < HALF, -sin, sin)
    return own * cos + partners * sin, partners * cos - own * sin


@triton.jit
def rotated_queries(projection, rows, heads, SHAPE: tl.constexpr):
    """Return the queries, and their terms for the keys' bias, which attention.py defines.

    The second result means nothing unless `SHAPE.bias_terms`.
    """
    queries, partners = _rotated(projection, rows, heads, projection.q_norm, KEYS=False, SHAPE=SHAPE)
    if SHAPE.growth_length:
        laps = tl.maximum(rows.positions, 0) // SHAPE.growth_length
        growth = 1 + SHAPE.growth_rate * tl.log(1 + laps.to(tl.float32))[:, None]
        queries *= growth
        partners *= growth

    terms = queries
    if SHAPE.bias_terms:
        dims, partner_dims, in_head = _dims(SHAPE)
        kv_heads = heads[:, None] // (SHAPE.heads // SHAPE.kv_heads)
        key_bias = projection.bias + (SHAPE.heads + kv_heads) * SHAPE.head_dim
        bias = tl.load(key_bias + dims, mask=in_head, other=0)
        partner_bias = tl.load(key_bias + partner_dims, mask=in_head, other=0)
        first_half = queries * bias + partners * partner_bias
        second_half = queries * partner_bias - partners * bias
        terms = tl.where(dims < SHAPE.head_dim // 2, first_half, second_half)
    return queries, terms


@triton.jit
def rotated_keys(projection, rows, heads, SHAPE: tl.constexpr):
    """With `SHAPE.bias_terms`, the keys lack their bias."""
    keys, _ = _rotated(projection, rows, heads, projection.k_norm, KEYS=True, SHAPE=SHAPE)
    return keys


@triton.jit
def new_values(projection, rows, heads, SHAPE: tl.constexpr):
    dims, _, in_head = _dims(SHAPE)
    columns = (SHAPE.heads + SHAPE.kv_heads + heads[:, None]) * SHAPE.head_dim + dims
    values = _load_columns(projection, rows, columns, rows.is_real[:, None] & in_head, True, SHAPE)
    if SHAPE.value_norm:
        values *= _inverse_rms(values, projection.eps, SHAPE)
    return values
