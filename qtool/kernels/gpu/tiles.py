# mypy: allow-untyped-defs
"""Triton helpers that compute one tile of x W', where the packed weight W is widened only in registers.

`w` is a `Matrix`, and `LAYOUT` is its `Layout`. layout.py packs W, and defines its slabs and planes. `tokens`
and `rows` are vectors of indices into x and W, all of which must exist, so that loads need no mask.
"""

import triton
import triton.language as tl

from qtool.kernels.gpu.dequantize import (
    dequantize_plane,
    load_by_group,
    load_words,
    plane_levels,
    span_offsets,
    span_scales,
    span_zeros,
)
from qtool.kernels.gpu.numbers import E4M3_OVER_FP16, from_e4m3

_NORM_BLOCK = tl.constexpr(4096)  # A program reads this many of x at once, to measure its norm.


@triton.jit
def _load_columns(pointer, columns, BLOCK_SLABS: tl.constexpr, LAYOUT: tl.constexpr):
    """Load columns of one block of slabs, with zeros past the end. Whole blocks need no mask."""
    if LAYOUT.columns % (BLOCK_SLABS * LAYOUT.slab_width) == 0:
        values = tl.load(pointer + columns)
    else:
        values = tl.load(pointer + columns, mask=columns < LAYOUT.columns, other=0)
    return values


@triton.jit
def sums_of_squares(x, tokens, token_count, first_slab, end_slab, LAYOUT: tl.constexpr):
    """Return each token's sum of squares over these slabs' columns. It is 0 for tokens past the end."""
    BLOCK: tl.constexpr = _NORM_BLOCK // tokens.shape[0]
    x += tokens[:, None] * LAYOUT.columns
    end = tl.minimum(end_slab * LAYOUT.slab_width, LAYOUT.columns)
    squares = tl.full((tokens.shape[0], BLOCK), 0, tl.float32)
    for first in range(first_slab * LAYOUT.slab_width, end, BLOCK):
        columns = first + tl.arange(0, BLOCK)[None, :]
        exists = (tokens[:, None] < token_count) & (columns < end)
        inputs = tl.load(x + columns, mask=exists, other=0).to(tl.float32)
        squares += inputs * inputs
    return tl.sum(squares, 1)


@triton.jit
def _gain_divisor(gains, first_slab, end_slab, LAYOUT: tl.constexpr):
    """Return the largest of these slabs' gains, or 1 if their dtype has the range of float32.

    A gain that is divided by it cannot make an fp16 weight overflow, and small gains lose no more bits.
    """
    largest = tl.full((), 1, tl.float32)
    if gains.dtype.element_ty == tl.float16:
        end = tl.minimum(end_slab * LAYOUT.slab_width, LAYOUT.columns)
        sizes = tl.full((_NORM_BLOCK // 4,), 2.0**-24, tl.float32)  # This is fp16's least positive number.
        for first in range(first_slab * LAYOUT.slab_width, end, _NORM_BLOCK // 4):
            columns = first + tl.arange(0, _NORM_BLOCK // 4)
            sizes = tl.maximum(
                sizes, tl.abs(tl.load(gains + columns, mask=columns < end, other=0).to(tl.float32))
            )
        largest = tl.max(sizes)
    return largest


@triton.jit
def vector_sums(x, w, rows, LAYOUT: tl.constexpr, BLOCK_SLABS: tl.constexpr, gains=None):
    """Return [rows] for the one token at x, and a weight whose groups are whole planes.

    Memory's latency limits this product, so BLOCK_SLABS slabs are read at once to keep many loads in flight.
    The scale, the zero point and the offset are applied once for each span, and not to each weight. With z
    for the layout's own zero point, sum(((level - zero) * scale - offset) * x) is

        scale * (sum((level - z) * x) - (zero - z) * sum(x)) - offset * sum(x)

    `gains`, a norm's weight, multiplies x.
    """
    in_plane = tl.arange(0, LAYOUT.plane_width)[None, None, :]
    sums = tl.full((rows.shape[0], BLOCK_SLABS), 0, tl.float32)
    for first_slab in range(0, LAYOUT.slabs, BLOCK_SLABS):
        slabs = first_slab + tl.arange(0, BLOCK_SLABS)[None, :]
        # Past the end, the last slab is read again and meets zeros in x. So the weights' load needs no mask.
        stored_slabs = tl.minimum(slabs, LAYOUT.slabs - 1)
        words, high_words = load_words(w, stored_slabs[:, :, None], rows[:, None, None], in_plane, LAYOUT)

        for span_start in tl.static_range(
            0, tl.constexpr(LAYOUT.slab_width), tl.constexpr(LAYOUT.span_width)
        ):
            products = tl.full(words.shape, 0, tl.float32)
            input_sums = tl.full(words.shape, 0, tl.float32)
            for plane in tl.static_range(
                span_start // LAYOUT.plane_width, (span_start + LAYOUT.span_width) // LAYOUT.plane_width
            ):
                columns = (slabs[:, :, None] * LAYOUT.planes + plane) * LAYOUT.plane_width + in_plane
                # Loaded in the words' shape, x gets their layout, and need not pass through shared memory.
                columns = tl.broadcast_to(columns, words.shape)
                inputs = _load_columns(x, columns, BLOCK_SLABS, LAYOUT)
                if gains is not None:
                    if inputs.dtype == tl.float16:  # Its range is too small. bf16 is multiplied in pairs.
                        inputs = inputs.to(tl.float32)
                    inputs *= _load_columns(gains, columns, BLOCK_SLABS, LAYOUT)
                inputs = inputs.to(tl.float32)
                products += plane_levels(words, high_words, LAYOUT.zero_point, plane, LAYOUT) * inputs
                input_sums += inputs

            span_sums = tl.sum(products, 2)
            if w.zeros is not None:
                zero_points = span_zeros(w, stored_slabs, rows[:, None], 0, span_start, LAYOUT)
                span_sums -= (zero_points - LAYOUT.zero_point) * tl.sum(input_sums, 2)
            if w.scales is not None:
                span_sums *= span_scales(w, stored_slabs, rows[:, None], 0, span_start, LAYOUT)
            if w.offsets is not None:
                offsets = span_offsets(w, stored_slabs, rows[:, None], 0, span_start, LAYOUT)
                sums -= offsets * tl.sum(input_sums, 2)
            sums += span_sums

    return tl.sum(sums, 1)


@triton.jit
def _add_planes(sums, x, w, slab, rows, in_plane, gains, divisor, LAYOUT: tl.constexpr):
    """Add the products of these columns of each of a slab's planes. x points to each token's row."""
    words, high_words = load_words(w, slab, rows[:, None], in_plane[None, :], LAYOUT)
    for plane in tl.static_range(tl.constexpr(LAYOUT.planes)):
        first_column = slab * LAYOUT.slab_width + plane * LAYOUT.plane_width
        inputs = _load_columns(x, first_column + in_plane[:, None], 1, LAYOUT)
        weights = dequantize_plane(
            w, words, high_words, slab, rows[:, None], in_plane[None, :], PLANE=plane, LAYOUT=LAYOUT
        ).to(inputs.dtype)
        if gains is not None:
            plane_gains = _load_columns(gains, first_column + in_plane[None, :], 1, LAYOUT)
            if plane_gains.dtype == tl.float16:
                plane_gains = (plane_gains * (1 / divisor)).to(tl.float16)
            weights *= plane_gains  # A GPU multiplies 16-bit numbers in pairs.
        # "ieee" keeps tensor cores from cutting float32 operands to TF32.
        sums = tl.dot(weights, inputs, sums, input_precision="ieee")
    return sums


@triton.jit
def tile_sums(x, w, tokens, rows, first_slab, end_slab, LAYOUT: tl.constexpr, gains=None):
    """Return [rows, tokens], from tensor cores.

    It is W x', because a tensor core takes its left operand from registers, where W is dequantized. For
    the same reason `gains`, a norm's weight, multiplies W's columns, and x goes to the tensor core untouched.
    """
    divisor = 1.0
    if gains is not None:
        divisor = _gain_divisor(gains, first_slab, end_slab, LAYOUT)
    x += tokens.to(tl.int64)[None, :] * LAYOUT.columns
    # On Hopper, Triton lets a loop's only product run on while its operand's registers are written again
    # (github.com/triton-lang/triton/issues/9433). It awaits each of several, so a lone plane is cut in two.
    WIDTH: tl.constexpr = LAYOUT.plane_width // (2 if gains is not None and LAYOUT.planes == 1 else 1)

    sums = tl.full((rows.shape[0], tokens.shape[0]), 0, tl.float32)
    for slab in range(first_slab, end_slab):
        for start in tl.static_range(0, tl.constexpr(LAYOUT.plane_width), WIDTH):
            sums = _add_planes(sums, x, w, slab, rows, start + tl.arange(0, WIDTH), gains, divisor, LAYOUT)
    if gains is not None:
        sums *= divisor
    return sums


@triton.jit
def _add_byte_products(sums, weights, inputs, FP8: tl.constexpr, HAS_FP8: tl.constexpr):
    if not FP8:
        sums = tl.dot(weights, inputs, sums, out_dtype=tl.int32)
    elif HAS_FP8:
        fp8_weights = weights.to(tl.float8e4nv, bitcast=True)
        fp8_inputs = inputs.to(tl.float8e4nv, bitcast=True)
        # Hopper adds FP8 products in fewer bits than float32 has, so it may add only one slab's.
        sums = tl.dot(fp8_weights, fp8_inputs, sums, max_num_imprecise_acc=64)
    else:
        # fp16 holds every E4M3 value, so this gives the same products.
        sums = tl.dot(from_e4m3(weights), from_e4m3(inputs), sums)
    return sums


@triton.jit
def _byte_scales(x_scales, w, tokens, rows, slab, LAYOUT: tl.constexpr, HAS_FP8: tl.constexpr):
    """Return what a slab's products are multiplied by, as [rows, tokens]."""
    GROUPS: tl.constexpr = (LAYOUT.columns + LAYOUT.group_size - 1) // LAYOUT.group_size
    column = slab * LAYOUT.slab_width
    row_scales = load_by_group(w.scales, w.expert, column, rows, LAYOUT.group_size, LAYOUT).to(tl.float32)
    if LAYOUT.fp8 and not HAS_FP8:
        row_scales *= E4M3_OVER_FP16 * E4M3_OVER_FP16  # `from_e4m3` made both operands too small.
    token_scales = tl.load(x_scales + tokens * GROUPS + column // LAYOUT.group_size)
    return row_scales[:, None] * token_scales[None, :]


@triton.jit
def byte_tile_sums(
    x, x_scales, w, tokens, rows, first_slab, end_slab, LAYOUT: tl.constexpr, HAS_FP8: tl.constexpr
):
    """Multiply int8 by int8, or FP8 by FP8, and return (W x') * scales * x_scales as [rows, tokens].

    `w.data` is the packed weight seen as bytes. x comes from activations.py, with its columns in the same
    order. `x_scales` is [tokens, groups], and its groups are the weight's.
    """
    IN_GROUPS: tl.constexpr = LAYOUT.group_size < LAYOUT.columns
    in_slab = tl.arange(0, LAYOUT.slab_width)
    x += tokens.to(tl.int64)[None, :] * (LAYOUT.slabs * LAYOUT.slab_width)
    data = w.data + w.expert * LAYOUT.data_rows * LAYOUT.slab_width

    nothing = tl.full((rows.shape[0], tokens.shape[0]), 0, tl.float32 if LAYOUT.fp8 else tl.int32)
    sums = nothing
    for slab in range(first_slab, end_slab):
        stored_rows = (slab * LAYOUT.padded_rows + rows[:, None]).to(tl.int64)
        weights = tl.load(data + stored_rows * LAYOUT.slab_width + in_slab[None, :])
        inputs = tl.load(x + slab * LAYOUT.slab_width + in_slab[:, None])
        if IN_GROUPS:
            products = _add_byte_products(nothing, weights, inputs, LAYOUT.fp8, HAS_FP8)
            sums += products * _byte_scales(x_scales, w, tokens, rows, slab, LAYOUT, HAS_FP8)
        else:
            sums = _add_byte_products(sums, weights, inputs, LAYOUT.fp8, HAS_FP8)

    if not IN_GROUPS:
        sums = sums.to(tl.float32) * _byte_scales(x_scales, w, tokens, rows, 0, LAYOUT, HAS_FP8)
    return sums
