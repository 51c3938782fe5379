# mypy: allow-untyped-defs
"""Triton kernels that quantize activations, as `round_activations` of qtool.numerics defines it.

With `y_scales`, y gets the codes, in the order of the weight's bytes that `byte_gemm` multiplies them by.
Without, y gets the values that the codes stand for. Each division is `div_rn`, because Triton's `/` is
approximate, and would round some ties the other way than torch does.

Experts have a static `input_scale` each. y then has COPIES rows for each token, and row i takes the scale of
the expert ids[i].
"""

import triton
import triton.language as tl

from qtool.kernels.gpu.numbers import (
    E2M1_MAX,
    E4M3_MAX,
    power_of_two_near,
    round_even,
    round_to_e2m1,
    round_to_e4m3,
    to_e4m3,
)
from qtool.kernels.gpu.ordering import follow_previous

_SMALLEST_SCALE = tl.constexpr(1e-30)  # It keeps a token of zeros from being divided by zero.
_SMALLEST_FP8_GROUP_PEAK = tl.constexpr(1e-10)
_SMALLEST_MXFP4_SCALE = tl.constexpr(2.0**-126)


@triton.jit
def _token_range(x, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Return min(x, 0), max(x, 0), and a number that is NaN if x holds a NaN and else 0."""
    lows = tl.full((BLOCK,), 0, tl.float32)
    highs = tl.full((BLOCK,), 0, tl.float32)
    nans = tl.full((BLOCK,), 0, tl.float32)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(x + columns, mask=columns < WIDTH, other=0).to(tl.float32)
        lows = tl.minimum(lows, values)
        highs = tl.maximum(highs, values)
        nans = tl.where(values != values, values, nans)  # A GPU's minimum and maximum skip NaNs.
    return tl.min(lows), tl.max(highs), tl.sum(nans)


@triton.jit
def _column_of_byte(offsets):
    """Return the column that each byte of a packed weight holds: byte b of a slab's word w is 16 b + w."""
    slab = offsets // 64
    word = offsets % 64 // 4
    byte = offsets % 4
    return slab * 64 + byte * 16 + word


@triton.jit
def round_tokens(
    x,
    input_scale,
    ids,
    y,
    y_scales,
    WIDTH: tl.constexpr,
    OUTPUT_WIDTH: tl.constexpr,
    FORMAT: tl.constexpr,
    COPIES: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
):
    """Round one token to FORMAT, which is "int8", "int8-asym", "fp8" or "fp8-static"."""
    follow_previous(DEPENDENT)
    row = tl.program_id(0).to(tl.int64)
    x += row // COPIES * WIDTH
    y += row * OUTPUT_WIDTH
    if ids is not None:
        input_scale += tl.load(ids + row)

    low, high, nan_or_zero = _token_range(x, WIDTH, BLOCK)
    if FORMAT == "fp8-static":
        scale = tl.load(input_scale)
    elif FORMAT == "fp8":
        scale = tl.maximum(tl.div_rn(tl.maximum(high, -low), E4M3_MAX), _SMALLEST_SCALE)
    elif FORMAT == "int8":
        scale = tl.maximum(tl.div_rn(tl.maximum(high, -low), 127.0), _SMALLEST_SCALE)
    else:
        scale = tl.maximum(tl.div_rn(high - low, 255.0), _SMALLEST_SCALE)
    scale += nan_or_zero  # Integer codes cannot carry a NaN, so their scale does.

    for start in range(0, OUTPUT_WIDTH, BLOCK):
        offsets = start + tl.arange(0, BLOCK)
        columns = offsets if y_scales is None else _column_of_byte(offsets)
        scaled = tl.div_rn(tl.load(x + columns, mask=columns < WIDTH, other=0).to(tl.float32), scale)
        if FORMAT == "int8":
            levels = round_even(scaled)
        elif FORMAT == "int8-asym":
            zero_point = round_even(tl.div_rn(-low, scale))
            levels = tl.minimum(tl.maximum(round_even(scaled), -zero_point), 255 - zero_point)
        else:
            levels = round_to_e4m3(scaled)

        if y_scales is None:
            result = levels * scale
        elif FORMAT == "int8":
            result = levels
        else:
            result = to_e4m3(levels)
        tl.store(y + offsets, result.to(y.dtype.element_ty), mask=offsets < OUTPUT_WIDTH)

    if y_scales is not None:
        tl.store(y_scales + row, scale)


@triton.jit
def round_groups(
    x,
    input_scale,
    ids,
    y,
    y_scales,
    WIDTH: tl.constexpr,
    OUTPUT_WIDTH: tl.constexpr,
    FORMAT: tl.constexpr,
    COPIES: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
):
    """Round BLOCK columns of one token to FORMAT, which is "nvfp4", "mxfp4" or "fp8-group".

    The grid is (rows of y, blocks). Only "fp8-group" may have `y_scales`, which is [rows, groups].
    """
    follow_previous(DEPENDENT)
    row = tl.program_id(0).to(tl.int64)
    groups = tl.program_id(1) * (BLOCK // GROUP_SIZE) + tl.arange(0, BLOCK // GROUP_SIZE)[:, None]
    offsets = groups * GROUP_SIZE + tl.arange(0, GROUP_SIZE)[None, :]
    columns = offsets if y_scales is None else _column_of_byte(offsets)
    values = tl.load(x + row // COPIES * WIDTH + columns, mask=columns < WIDTH, other=0).to(tl.float32)
    peaks = tl.max(tl.abs(values), 1, keep_dims=True)

    if FORMAT == "nvfp4":
        if ids is not None:
            input_scale += tl.load(ids + row)
        global_scale = tl.load(input_scale)
        scales = round_to_e4m3(tl.div_rn(tl.div_rn(peaks, E2M1_MAX), global_scale)) * global_scale
        levels = round_to_e2m1(tl.div_rn(values, tl.maximum(scales, _SMALLEST_SCALE)))
    elif FORMAT == "mxfp4":
        scales = tl.maximum(power_of_two_near(peaks) * 0.25, _SMALLEST_MXFP4_SCALE)
        levels = round_to_e2m1(tl.div_rn(values, scales))
    else:
        scales = tl.div_rn(tl.maximum(peaks, _SMALLEST_FP8_GROUP_PEAK), E4M3_MAX)
        levels = round_to_e4m3(tl.div_rn(values, scales))

    if y_scales is None:
        result = levels * scales
    else:
        result = to_e4m3(levels)
        # A GPU's maximum skips NaNs, and `from_e4m3` reads one as a number. So the scale must carry it.
        scales += tl.sum(tl.where(values != values, values, 0.0), 1, keep_dims=True)
        GROUPS: tl.constexpr = (WIDTH + GROUP_SIZE - 1) // GROUP_SIZE
        tl.store(y_scales + row * GROUPS + groups, scales, mask=groups < GROUPS)
    tl.store(y + row * OUTPUT_WIDTH + offsets, result.to(y.dtype.element_ty), mask=offsets < OUTPUT_WIDTH)
