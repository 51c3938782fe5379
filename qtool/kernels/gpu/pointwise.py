# mypy: allow-untyped-defs
"""Triton kernels for the small ops between a decoder's matrix products. ops.py launches them.

Activations are [tokens, WIDTH], and the grid's first axis is the token. Arithmetic is in float32. A token's
offset is computed in 64 bits, since a tensor may have more than 2^31 elements.
"""

import triton
import triton.language as tl

from qtool.kernels.gpu.numbers import gated, softcap
from qtool.kernels.gpu.ordering import follow_previous


@triton.jit
def rms_norm(x, weight, y, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr, DEPENDENT: tl.constexpr = False):
    """y = x / sqrt(mean(x^2) + eps) * weight. One block holds a whole token, so x is read once."""
    follow_previous(DEPENDENT)
    columns = tl.arange(0, BLOCK)
    in_row = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    values = tl.load(x + offsets, mask=in_row, other=0).to(tl.float32)
    weights = tl.load(weight + columns, mask=in_row, other=0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * weights
    tl.store(y + offsets, values.to(y.dtype.element_ty), mask=in_row)


@triton.jit
def gated_activation(
    x, y, WIDTH: tl.constexpr, GELU: tl.constexpr, BLOCK: tl.constexpr, DEPENDENT: tl.constexpr = False
):
    """y = activation(gate) * up, where x holds gate and up side by side."""
    follow_previous(DEPENDENT)
    row_offset = tl.program_id(0).to(tl.int64) * WIDTH
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    in_row = columns < WIDTH
    gate = tl.load(x + 2 * row_offset + columns, mask=in_row, other=0).to(tl.float32)
    up = tl.load(x + 2 * row_offset + WIDTH + columns, mask=in_row, other=0).to(tl.float32)
    result = gated(gate, up, GELU)
    tl.store(y + row_offset + columns, result.to(y.dtype.element_ty), mask=in_row)


@triton.jit
def clamped_swiglu(
    x, y, alpha, limit, WIDTH: tl.constexpr, BLOCK: tl.constexpr, DEPENDENT: tl.constexpr = False
):
    """y = (u + 1) g sigmoid(alpha g), where g is the gate capped at `limit`, and u is up clamped to it."""
    follow_previous(DEPENDENT)
    row_offset = tl.program_id(0).to(tl.int64) * WIDTH
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    in_row = columns < WIDTH
    gate = tl.load(x + 2 * row_offset + columns, mask=in_row, other=0).to(tl.float32)
    up = tl.load(x + 2 * row_offset + WIDTH + columns, mask=in_row, other=0).to(tl.float32)
    # Unlike `tl.clamp`, these comparisons let a NaN through.
    gate = tl.where(gate > limit, limit, gate)
    up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    result = (up + 1) * gate * tl.sigmoid(alpha * gate)
    tl.store(y + row_offset + columns, result.to(y.dtype.element_ty), mask=in_row)


@triton.jit
def elementwise(
    x,
    order,
    addend,
    y,
    scale,
    INPUT_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
):
    """y = softcap(x[:, order] * scale) + addend. A None, or a SOFTCAP of 0, compiles its part away."""
    follow_previous(DEPENDENT)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    in_row = columns < WIDTH
    input_columns = columns
    if order is not None:
        input_columns = tl.load(order + columns, mask=in_row, other=0)
    values = tl.load(x + token * INPUT_WIDTH + input_columns, mask=in_row, other=0).to(tl.float32) * scale
    if SOFTCAP != 0:
        values = softcap(values, SOFTCAP)
    if addend is not None:
        values += tl.load(addend + token * WIDTH + columns, mask=in_row, other=0).to(tl.float32)
    tl.store(y + token * WIDTH + columns, values.to(y.dtype.element_ty), mask=in_row)


@triton.jit
def copy_rows(
    x,
    rows,
    y,
    WIDTH: tl.constexpr,
    OUTPUT_WIDTH: tl.constexpr,
    FIRST_COLUMN: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
):
    """y[:, FIRST_COLUMN : FIRST_COLUMN + WIDTH] = x[rows], or all of x if `rows` is None, in y's dtype."""
    follow_previous(DEPENDENT)
    output_row = tl.program_id(0).to(tl.int64)
    input_row = output_row
    if rows is not None:
        input_row = tl.load(rows + output_row)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    in_row = columns < WIDTH
    values = tl.load(x + input_row * WIDTH + columns, mask=in_row)
    target = y + output_row * OUTPUT_WIDTH + FIRST_COLUMN + columns
    tl.store(target, values.to(y.dtype.element_ty), mask=in_row)
