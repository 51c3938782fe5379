# mypy: allow-untyped-defs
"""Triton helpers that compute one tile of x W', where the packed weight W is widened only in registers.

`LAYOUT` is the `Layout` of triton_kernel.py, which packs W and defines its slabs and planes. `tokens` and
`rows` are vectors of indices into x and W, all of which must exist, so that loads need no mask.
"""

import triton
import triton.language as tl

from qtool.kernels.gpu.numbers import E4M3_OVER_FP16, from_e4m3


@triton.jit
def _integer_levels(words, zero_point, PLANE: tl.constexpr, BITS: tl.constexpr):
    """Return code - zero_point as float32, without the GPU's slow conversion from integers.

    A float32 has 23 mantissa bits. In the float 2^(23 - shift), bit `shift` is worth 1. So masking a code
    where it lies, and putting that exponent over it, makes the float 2^(23 - shift) + code.
    """
    # The codes that reach past the mantissa are moved down, by one shift that they all share.
    MOVED_BITS: tl.constexpr = 16 if (PLANE + 1) * BITS > 23 else 0
    SHIFT: tl.constexpr = PLANE * BITS - MOVED_BITS
    CODE_MASK: tl.constexpr = ((1 << BITS) - 1) << SHIFT
    EXPONENT: tl.constexpr = (127 + 23 - SHIFT) << 23
    # int8 codes are stored signed, for `byte_gemm`. The same XOR flips their top bit back.
    SIGN_BIT: tl.constexpr = (128 << SHIFT) if BITS == 8 else 0
    float_bits = ((words >> MOVED_BITS) & CODE_MASK) ^ (EXPONENT | SIGN_BIT)
    return float_bits.to(tl.float32, bitcast=True) - (zero_point + 1.0 * (1 << (23 - SHIFT)))


@triton.jit
def _levels(words, zero_point, PLANE: tl.constexpr, LAYOUT: tl.constexpr):
    """Return one plane's weights before scaling, as float32."""
    if LAYOUT.bits == 0:
        levels = words.to(tl.float32)
    elif LAYOUT.fp8:
        levels = from_e4m3(words >> (8 * PLANE)).to(tl.float32) * E4M3_OVER_FP16
    else:
        levels = _integer_levels(words, zero_point, PLANE, LAYOUT.bits)
    return levels


@triton.jit
def dequantize_plane(words, scales, zeros, rows, slab, in_plane, PLANE: tl.constexpr, LAYOUT: tl.constexpr):
    """Return one plane's weights, (code - zero) * scale, as float32. `in_plane` counts its columns from 0."""
    slab_start = slab * LAYOUT.slab_width
    if LAYOUT.span_width % LAYOUT.plane_width == 0:
        # The plane lies in one group. All the planes of a span name the same address, and so share one load.
        columns = slab_start + PLANE * LAYOUT.plane_width // LAYOUT.span_width * LAYOUT.span_width
    else:
        columns = slab_start + PLANE * LAYOUT.plane_width + in_plane
    group_offsets = columns // LAYOUT.group_size * LAYOUT.padded_rows + rows
    if zeros is None:
        weights = _levels(words, (1 << LAYOUT.bits) / 2, PLANE, LAYOUT)
    else:
        weights = _levels(words, tl.load(zeros + group_offsets).to(tl.float32), PLANE, LAYOUT)
    if scales is not None:
        weights *= tl.load(scales + group_offsets).to(tl.float32)
    return weights


@triton.jit
def store_output(sums, bias, residual, y, tokens, rows, token_count, ROW_COUNT: tl.constexpr):
    """y[tokens, rows] = sums + bias + residual, rounded once."""
    offsets = tokens.to(tl.int64) * ROW_COUNT + rows
    in_output = (tokens < token_count) & (rows < ROW_COUNT)
    if bias is not None:
        sums += tl.load(bias + rows, mask=rows < ROW_COUNT, other=0).to(tl.float32)
    if residual is not None:
        sums += tl.load(residual + offsets, mask=in_output, other=0).to(tl.float32)
    tl.store(y + offsets, sums.to(y.dtype.element_ty), mask=in_output)


@triton.jit
def vector_sums(x, data, scales, zeros, rows, LAYOUT: tl.constexpr, BLOCK_SLABS: tl.constexpr):
    """Return [rows] for the one token at x, and a weight whose groups are whole planes.

    Memory's latency limits this product, so BLOCK_SLABS slabs are read at once to keep many loads in flight.
    The scale and the zero point are applied once for each span, and not to each weight:

        sum((code - zero) * scale * x) = scale * (sum((code - middle) * x) - (zero - middle) * sum(x))
    """
    MIDDLE: tl.constexpr = (1 << LAYOUT.bits) / 2  # This is a symmetric grid's zero point.
    in_plane = tl.arange(0, LAYOUT.plane_width)[None, None, :]
    sums = tl.full((rows.shape[0], BLOCK_SLABS), 0, tl.float32)
    for first_slab in range(0, LAYOUT.slabs, BLOCK_SLABS):
        slabs = first_slab + tl.arange(0, BLOCK_SLABS)[None, :]
        # Past the end, the last slab is read again and meets zeros in x. So the weights' load needs no mask.
        stored_slabs = tl.minimum(slabs, LAYOUT.slabs - 1)
        stored_rows = (stored_slabs * LAYOUT.padded_rows + rows[:, None]).to(tl.int64)
        words = tl.load(data + stored_rows[:, :, None] * LAYOUT.plane_width + in_plane)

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
                inputs = tl.load(x + columns, mask=columns < LAYOUT.columns, other=0).to(tl.float32)
                products += _levels(words, MIDDLE, plane, LAYOUT) * inputs
                input_sums += inputs

            span_sums = tl.sum(products, 2)
            groups = (stored_slabs * LAYOUT.slab_width + span_start) // LAYOUT.group_size
            group_offsets = groups * LAYOUT.padded_rows + rows[:, None]
            if zeros is not None:
                span_sums -= (tl.load(zeros + group_offsets).to(tl.float32) - MIDDLE) * tl.sum(input_sums, 2)
            if scales is not None:
                span_sums *= tl.load(scales + group_offsets).to(tl.float32)
            sums += span_sums

    return tl.sum(sums, 1)


@triton.jit
def tile_sums(x, data, scales, zeros, tokens, rows, first_slab, end_slab, LAYOUT: tl.constexpr):
    """Return [rows, tokens], from tensor cores.

    It is W x', because a tensor core takes its left operand from registers, where W is dequantized.
    """
    in_plane = tl.arange(0, LAYOUT.plane_width)
    x += tokens.to(tl.int64)[None, :] * LAYOUT.columns

    sums = tl.full((rows.shape[0], tokens.shape[0]), 0, tl.float32)
    for slab in range(first_slab, end_slab):
        stored_rows = (slab * LAYOUT.padded_rows + rows[:, None]).to(tl.int64)
        words = tl.load(data + stored_rows * LAYOUT.plane_width + in_plane[None, :])
        for plane in tl.static_range(tl.constexpr(LAYOUT.planes)):
            columns = slab * LAYOUT.slab_width + plane * LAYOUT.plane_width + in_plane[:, None]
            if LAYOUT.columns % LAYOUT.slab_width == 0:
                inputs = tl.load(x + columns)
            else:
                inputs = tl.load(x + columns, mask=columns < LAYOUT.columns, other=0)
            weights = dequantize_plane(
                words, scales, zeros, rows[:, None], slab, in_plane[None, :], PLANE=plane, LAYOUT=LAYOUT
            )
            # "ieee" keeps tensor cores from cutting float32 operands to TF32.
            sums = tl.dot(weights.to(inputs.dtype), inputs, sums, input_precision="ieee")
    return sums


@triton.jit
def byte_tile_sums(
    x, x_scales, data, scales, tokens, rows, first_slab, end_slab, LAYOUT: tl.constexpr, HAS_FP8: tl.constexpr
):
    """Multiply int8 by int8, or FP8 by FP8, and return (W x') * scales * x_scales as [rows, tokens].

    `data` is the packed weight seen as bytes. x comes from `round_tokens`, with its columns in the same
    order.
    """
    in_slab = tl.arange(0, LAYOUT.slab_width)
    x += tokens.to(tl.int64)[None, :] * (LAYOUT.slabs * LAYOUT.slab_width)

    sums = tl.full((rows.shape[0], tokens.shape[0]), 0, tl.float32 if LAYOUT.fp8 else tl.int32)
    for slab in range(first_slab, end_slab):
        stored_rows = (slab * LAYOUT.padded_rows + rows[:, None]).to(tl.int64)
        weights = tl.load(data + stored_rows * LAYOUT.slab_width + in_slab[None, :])
        inputs = tl.load(x + slab * LAYOUT.slab_width + in_slab[:, None])
        if not LAYOUT.fp8:
            sums = tl.dot(weights, inputs, sums, out_dtype=tl.int32)
        elif HAS_FP8:
            fp8_weights = weights.to(tl.float8e4nv, bitcast=True)
            fp8_inputs = inputs.to(tl.float8e4nv, bitcast=True)
            # Hopper adds FP8 products in fewer bits than float32 has, so it may add only one slab's.
            sums = tl.dot(fp8_weights, fp8_inputs, sums, max_num_imprecise_acc=64)
        else:
            # fp16 holds every E4M3 value, so this gives the same products.
            sums = tl.dot(from_e4m3(weights), from_e4m3(inputs), sums)

    row_scales = tl.load(scales + rows).to(tl.float32)[:, None]
    if LAYOUT.fp8 and not HAS_FP8:
        row_scales *= E4M3_OVER_FP16 * E4M3_OVER_FP16  # `from_e4m3` made both operands too small.
    return sums.to(tl.float32) * (row_scales * tl.load(x_scales + tokens)[None, :])
