# mypy: allow-untyped-defs
"""What lies between the products, one token to a program."""

import triton
import triton.language as tl

from qtool.kernels.gpu.numbers import capped, round_even, round_to_e4m3, to_e4m3


@triton.jit
def rms_norm(x, weight, y, eps, K: tl.constexpr, BLOCK: tl.constexpr):
    k = tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * K + k
    values, gains = tl.load(x + at, k < K, 0).to(tl.float32), tl.load(weight + k, k < K, 0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values) / K + eps) * gains
    tl.store(y + at, values.to(y.dtype.element_ty), k < K)


@triton.jit
def swiglu(x, y, K: tl.constexpr, GELU: tl.constexpr, BLOCK: tl.constexpr):
    row, k = tl.program_id(0).to(tl.int64) * K, tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(x + 2 * row + k, k < K, 0).to(tl.float32)
    up = tl.load(x + 2 * row + K + k, k < K, 0).to(tl.float32)
    opening = 1.5957691 * gate * (1 + 0.044715 * gate * gate) if GELU else gate
    tl.store(y + row + k, (gate * tl.sigmoid(opening) * up).to(y.dtype.element_ty), k < K)


@triton.jit
def adjust(
    x,
    order,
    added,
    y,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    GAIN: tl.constexpr,
    CAP: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """y = x[:, order] * GAIN, capped, plus `added`. y is K wide, and x WIDTH."""
    row, k = tl.program_id(0).to(tl.int64) * K, tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    column = k if order is None else tl.load(order + k, k < K, 0)
    values = tl.load(x + tl.program_id(0).to(tl.int64) * WIDTH + column, k < K, 0).to(tl.float32) * GAIN
    if CAP != 0:
        values = capped(values, CAP)
    if added is not None:
        values += tl.load(added + row + k, k < K, 0).to(tl.float32)
    tl.store(y + row + k, values.to(y.dtype.element_ty), k < K)


@triton.jit
def copy_rows(x, index, y, K: tl.constexpr, START: tl.constexpr, STRIDE: tl.constexpr, BLOCK: tl.constexpr):
    """y[:, START : START + K] = x[index], or x where that is None."""
    row, k = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source = row if index is None else tl.load(index + row)
    tl.store(y + row * STRIDE + START + k, tl.load(x + source * K + k, k < K).to(y.dtype.element_ty), k < K)


@triton.jit
def round_tokens(
    x,
    input_scale,
    y,
    y_scales,
    K: tl.constexpr,
    STRIDE: tl.constexpr,
    GRID: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """`round_activations`. With `y_scales`, y gets the codes, in `byte_gemm`'s order; else their values."""
    token = tl.program_id(0).to(tl.int64)
    x += token * K
    low, high = tl.full((BLOCK,), 0, tl.float32), tl.full((BLOCK,), 0, tl.float32)
    nans = tl.full((BLOCK,), 0, tl.float32)
    for start in range(0, K, BLOCK):
        k = start + tl.arange(0, BLOCK)
        values = tl.load(x + k, k < K, 0).to(tl.float32)
        low, high = tl.minimum(low, values), tl.maximum(high, values)
        nans = tl.where(values != values, values, nans)
    least, most = tl.min(low), tl.max(high)
    if GRID == "fp8-static":
        scale = tl.load(input_scale)
    elif GRID == "int8-asym":
        scale = tl.maximum(tl.div_rn(most - least, 255.0), 1e-30)
    else:
        scale = tl.maximum(tl.div_rn(tl.maximum(most, -least), 127.0 if GRID == "int8" else 448.0), 1e-30)
    scale += tl.sum(nans)  # codes cannot carry a NaN, so their scale does
    for start in range(0, STRIDE, BLOCK):
        at = start + tl.arange(0, BLOCK)
        k = at if y_scales is None else at // 64 * 64 + at % 4 * 16 + at % 64 // 4
        steps = tl.div_rn(tl.load(x + k, k < K, 0).to(tl.float32), scale)
        if GRID == "int8":
            codes = round_even(steps)
        elif GRID == "int8-asym":
            zero = round_even(tl.div_rn(-least, scale))
            codes = tl.minimum(tl.maximum(round_even(steps), -zero), 255 - zero)
        else:
            codes = round_to_e4m3(steps)
        if y_scales is None:
            result = codes * scale
        elif GRID == "int8":
            result = codes
        else:
            result = to_e4m3(codes)
        tl.store(y + token * STRIDE + at, result.to(y.dtype.element_ty), at < STRIDE)
    if y_scales is not None:
        tl.store(y_scales + token, scale)
