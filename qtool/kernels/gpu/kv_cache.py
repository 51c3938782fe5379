# mypy: allow-untyped-defs
"""Triton helpers that find, store and read keys and values. attention.py describes the cache."""

import triton
import triton.language as tl

from qtool.kernels.gpu.numbers import E4M3_NAN, from_e4m3, to_e4m3


@triton.jit
def slot_offset(slot, capacity, SHAPE: tl.constexpr):
    return slot * (2 * SHAPE.kv_heads) * capacity * SHAPE.head_dim


@triton.jit
def head_offset(cache_head, capacity, SHAPE: tl.constexpr):
    """Return where a head begins in its slot. `cache_head` counts the key heads, and then the value heads."""
    return cache_head.to(tl.int64) * capacity * SHAPE.head_dim


@triton.jit
def row_offsets(positions, capacity, SHAPE: tl.constexpr):
    """Return [positions, padded_head_dim], from the head's beginning."""
    if SHAPE.window:
        positions %= capacity
    return positions[:, None] * SHAPE.head_dim + tl.arange(0, SHAPE.padded_head_dim)[None, :]


@triton.jit
def as_cached(values, cache, kv_scales, SCALE_INDEX: tl.constexpr):
    """Round float32 keys, whose SCALE_INDEX is 0, or values, whose is 1, to what the cache holds."""
    if kv_scales is None:
        cached = values.to(cache.dtype.element_ty)
    else:
        cached = to_e4m3(tl.div_rn(values, tl.load(kv_scales + SCALE_INDEX)))
    return cached


@triton.jit
def from_cached(cached, dtype: tl.constexpr):
    """An FP8 cache's values come out unscaled, and divided by `E4M3_OVER_FP16`."""
    if cached.dtype == tl.uint8:
        is_nan = (cached & E4M3_NAN) == E4M3_NAN
        values = tl.where(is_nan, float("nan"), from_e4m3(cached).to(tl.float32)).to(dtype)
    else:
        values = cached
    return values


@triton.jit
def store_in_cache(cached, cache, cache_head, rows, capacity, SHAPE: tl.constexpr):
    """`rows` are the `Rows` of rotation.py. Padding is not stored."""
    targets = cache + head_offset(cache_head, capacity, SHAPE) + row_offsets(rows.positions, capacity, SHAPE)
    in_head = tl.arange(0, SHAPE.padded_head_dim)[None, :] < SHAPE.head_dim
    tl.store(targets, cached, mask=rows.is_real[:, None] & in_head)
