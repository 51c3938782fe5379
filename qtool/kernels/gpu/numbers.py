# mypy: allow-untyped-defs
"""Rounding and E4M3 in plain arithmetic, which every GPU has."""

import triton
import triton.language as tl


@triton.jit
def round_even(x):
    return x + 12582912.0 - 12582912.0  # 1.5 * 2^23 leaves no bits for a fraction


@triton.jit
def round_to_e4m3(x):
    """Saturating. Adding 1.5 * 2^20 times a value's power of two leaves it three bits of mantissa."""
    x = tl.where(x > 448.0, 448.0, tl.where(x < -448.0, -448.0, x))
    exponent = tl.maximum(x.to(tl.int32, bitcast=True) & 0x7F800000, 121 << 23)
    large = ((exponent & 0x7F800000) + (20 << 23 | 1 << 22)).to(tl.float32, bitcast=True)
    return x + large - large


@triton.jit
def to_e4m3(x):
    half = (round_to_e4m3(x) * (1 / 256)).to(tl.float16).to(tl.int16, bitcast=True)
    return tl.where(x != x, 0x7F, (half >> 8 & 0x80) | (half >> 7 & 0x7F)).to(tl.uint8)


@triton.jit
def from_e4m3(code):
    """The low byte's value over 256, as fp16. It does not know E4M3's NaN."""
    code = code.to(tl.int16)
    return ((code & 0x80) << 8 | (code & 0x7F) << 7).to(tl.float16, bitcast=True)


@triton.jit
def capped(x, CAP: tl.constexpr):
    """CAP * tanh(x / CAP)."""
    return 2 * CAP * tl.sigmoid(x * (2 / CAP)) - CAP
