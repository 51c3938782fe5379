# mypy: allow-untyped-defs
"""Triton helpers for rounding and for small floats, written in the plain arithmetic that every GPU has.

E4M3 is FP8 with a sign bit, four exponent bits (biased by 7) and three mantissa bits. Only NVIDIA's GPUs
from sm_89 on convert it in hardware. E2M1 is FP4, with two exponent bits and one mantissa bit. E8M0 is a
float32's exponent alone.
"""

import triton
import triton.language as tl

E4M3_MAX = tl.constexpr(448.0)
E2M1_MAX = tl.constexpr(6.0)
E4M3_NAN = tl.constexpr(0x7F)
# fp16's exponent is biased by 15, which is 8 more than E4M3's. So the same bits mean 2^8 times less in fp16.
E4M3_OVER_FP16 = tl.constexpr(256.0)

_FLOAT32_EXPONENT_MASK = tl.constexpr(0x7F800000)
_INTEGER_ROUNDER = tl.constexpr(1.5 * 2**23)
# Below this limit, four terms of the logarithm's series are as exact as float32.
_SERIES_LIMIT = tl.constexpr(1 / 32)
_GELU_SCALE = tl.constexpr(1.5957691)  # This is 2 sqrt(2 / pi).
_GELU_CUBIC = tl.constexpr(0.044715)


@triton.jit
def round_even(x):
    """Round to the nearest integer, ties to even. A float32 near 1.5 * 2^23 has no bits for a fraction."""
    return x + _INTEGER_ROUNDER - _INTEGER_ROUNDER


@triton.jit
def _round_to_small_float(
    x, LARGEST: tl.constexpr, MANTISSA_BITS: tl.constexpr, LEAST_EXPONENT: tl.constexpr
):
    """Return the nearest value with m mantissa bits as a float32, saturating at the largest.

    If 2^e <= |x| < 2^(e + 1), the last bit of x + 1.5 * 2^(e + 23 - m) is worth 2^(e - m). So that sum rounds
    x to m mantissa bits. Subnormal values have the spacing of the smallest normal ones.
    """
    # Unlike `tl.clamp`, these comparisons let a NaN through.
    x = tl.where(x < -LARGEST, -LARGEST, x)
    x = tl.where(x > LARGEST, LARGEST, x)
    exponent_bits = x.to(tl.int32, bitcast=True) & _FLOAT32_EXPONENT_MASK
    exponent_bits = tl.maximum(exponent_bits, (127 + LEAST_EXPONENT) << 23)
    # Adding to the exponent and setting the top mantissa bit turns 2^e into 1.5 * 2^(e + 23 - m).
    rounder_bits = exponent_bits + (((23 - MANTISSA_BITS) << 23) | (1 << 22))
    rounder = rounder_bits.to(tl.float32, bitcast=True)
    return x + rounder - rounder


@triton.jit
def round_to_e4m3(x):
    return _round_to_small_float(x, E4M3_MAX, MANTISSA_BITS=3, LEAST_EXPONENT=-6)


@triton.jit
def round_to_e2m1(x):
    return _round_to_small_float(x, E2M1_MAX, MANTISSA_BITS=1, LEAST_EXPONENT=0)


@triton.jit
def power_of_two_near(x):
    """Return the power of two under which a positive x lies from 0.875 up to, but not at, 1.75."""
    # A quarter more carries into the exponent exactly where the mantissa is 1.75 or more.
    return ((x.to(tl.int32, bitcast=True) + (1 << 21)) & _FLOAT32_EXPONENT_MASK).to(tl.float32, bitcast=True)


@triton.jit
def to_e4m3(x):
    """Return the byte that encodes the E4M3 value nearest to x."""
    fp16_bits = (round_to_e4m3(x) * (1 / E4M3_OVER_FP16)).to(tl.float16).to(tl.int16, bitcast=True)
    sign = (fp16_bits >> 8) & 0x80
    magnitude = (fp16_bits >> 7) & 0x7F
    return tl.where(x != x, E4M3_NAN, sign | magnitude).to(tl.uint8)


@triton.jit
def from_e4m3(code):
    """Return the value of the low byte divided by `E4M3_OVER_FP16`, as fp16. A NaN comes out as a number."""
    code = code.to(tl.int16)
    sign = (code & 0x80) << 8
    magnitude = (code & 0x7F) << 7
    return (sign | magnitude).to(tl.float16, bitcast=True)


@triton.jit
def from_e8m0(code):
    """Return 2^(low byte - 127) as a float32. The least of these is subnormal, and so is a mantissa bit."""
    return tl.maximum((code & 0xFF) << 23, 1 << 22).to(tl.float32, bitcast=True)


@triton.jit
def softcap(x, SOFTCAP: tl.constexpr):
    """Return SOFTCAP * tanh(x / SOFTCAP). Triton has no portable tanh, so tanh(z) = 2 sigmoid(2z) - 1."""
    return tl.sigmoid(x * (2 / SOFTCAP)) * (2 * SOFTCAP) - SOFTCAP


@triton.jit
def gated(gate, up, GELU: tl.constexpr):
    """Return activation(gate) * up.

    SiLU is g sigmoid(g), and GELU in its tanh form is g sigmoid(2 sqrt(2 / pi) (g + 0.044715 g^3)).
    """
    sigmoid_input = gate
    if GELU:
        sigmoid_input = gate * _GELU_SCALE * (1 + gate * _GELU_CUBIC * gate)
    return gate * tl.sigmoid(sigmoid_input) * up


@triton.jit
def softplus(x):
    """Return log(1 + e^x). Triton has no portable log1p, so a series serves where 1 + e^-|x| would round."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
    return tl.maximum(x, 0.0) + tl.where(small < _SERIES_LIMIT, series, tl.log(1 + small))
