# mypy: allow-untyped-defs
"""Triton helpers that turn a packed weight's words into floats, in registers.

`LAYOUT` is a `Layout`. layout.py defines it, and its slabs, planes and spans. A `slab` and `rows` may be
scalars or tensors, and must exist, so that loads need no mask.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from qtool.kernels.gpu.numbers import E4M3_OVER_FP16, from_e4m3, from_e8m0
from qtool.kernels.gpu.ptx import mask_xor, permute_bytes

# In an int32, these are the top bit of each nibble, and 128 in each byte.
_NIBBLE_TOPS = tl.constexpr(~0x77777777)
_BYTE_BIASES = tl.constexpr(~0x7F7F7F7F)
_WHOLE_NUMBERS = tl.constexpr((127 + 23) << 23)  # These are the bits of 2^23, whose last bit is worth 1.


class Matrix(NamedTuple):
    """Pointers to a packed weight's tensors, which are None where its grid has none.

    Stacked experts lie one after another in each tensor. `expert` is an int64, and is 0 for a lone weight.
    """

    data: Any
    scales: Any
    zeros: Any
    offsets: Any
    super_scales: Any
    super_offsets: Any
    expert: Any


@triton.jit
def _integer_field(
    words,
    zero_point,
    INDEX: tl.constexpr,
    BITS: tl.constexpr,
    PTX: tl.constexpr = False,
    SIGNED: tl.constexpr = False,
    high_words=None,
    HIGH_BITS: tl.constexpr = 0,
):
    """Return a field of each word minus `zero_point`, as float32, without the slow conversion from integers.

    A float32 has 23 mantissa bits. In the float 2^(23 - shift), bit `shift` is worth 1. So masking a field
    where it lies, and putting that exponent over it, makes the float 2^(23 - shift) + field. A SIGNED field
    has its top bit flipped as well, which adds 2^(BITS - 1). A field may have more bits in `high_words`,
    which start where the field starts in `words`.
    """
    # The fields that reach past the mantissa are moved down, by one shift that they all share.
    MOVED_BITS: tl.constexpr = 16 if (INDEX + 1) * BITS + HIGH_BITS > 23 else 0
    SHIFT: tl.constexpr = INDEX * BITS - MOVED_BITS
    MASK: tl.constexpr = ((1 << BITS) - 1) << SHIFT
    EXPONENT: tl.constexpr = (127 + 23 - SHIFT) << 23
    SIGN_BIT: tl.constexpr = (1 << (SHIFT + BITS - 1)) if SIGNED else 0
    if PTX:
        float_bits = mask_xor(words >> MOVED_BITS, MASK, EXPONENT | SIGN_BIT)
    else:
        float_bits = ((words >> MOVED_BITS) & MASK) ^ (EXPONENT | SIGN_BIT)
    if HIGH_BITS > 0:
        float_bits |= (high_words >> MOVED_BITS << BITS) & (((1 << HIGH_BITS) - 1) << (SHIFT + BITS))
    return float_bits.to(tl.float32, bitcast=True) - (zero_point + 1.0 * (1 << (23 - SHIFT)))


@triton.jit
def _look_up(codes, TABLE: tl.constexpr):
    """Look up four codes at once. A code of 8 or more finds 0, since no byte of a table reaches 128."""
    return permute_bytes(TABLE & 0xFFFFFFFF, TABLE >> 32, codes)


@triton.jit
def _looked_up_levels(words, PLANE: tl.constexpr, LAYOUT: tl.constexpr):
    """Return a plane's entries of the table, which is held in the code and never read from memory."""
    if LAYOUT.ptx:
        # Four planes share this lookup. Each code finds its magnitude in one half, and 0 in the other.
        lower = _look_up(words >> (PLANE // 4 * 16), LAYOUT.lower_table)
        upper = _look_up((words ^ _NIBBLE_TOPS) >> (PLANE // 4 * 16), LAYOUT.upper_table)
        biased = upper - lower + _BYTE_BIASES  # With the bias, no byte borrows from its neighbour.
        # This plane's byte replaces the lowest of 2^23.
        float_bits = permute_bytes(_WHOLE_NUMBERS, biased, 0x3214 + PLANE % 4)
        levels = float_bits.to(tl.float32, bitcast=True) - (2.0**23 + 128)
    else:
        codes = words >> (4 * PLANE)
        is_upper = (codes & 8) != 0
        lower = tl.full(words.shape, LAYOUT.lower_table, tl.int64)
        upper = tl.full(words.shape, LAYOUT.upper_table, tl.int64)
        magnitudes = (tl.where(is_upper, upper, lower) >> ((codes & 7) * 8).to(tl.int64)).to(tl.int32)
        levels = _integer_field(tl.where(is_upper, magnitudes, -magnitudes), 128, 0, BITS=8, SIGNED=True)
    return levels


@triton.jit
def load_words(w, slab, rows, in_plane, LAYOUT: tl.constexpr):
    """Return a slab's words, and the words of their high bits. Without high bits, both are the same."""
    data = w.data + w.expert * LAYOUT.data_rows * LAYOUT.plane_width
    stored_rows = (slab * LAYOUT.padded_rows + rows).to(tl.int64)
    words = tl.load(data + stored_rows * LAYOUT.plane_width + in_plane)
    high_words = words
    if LAYOUT.high_bits > 0:
        SHARERS: tl.constexpr = LAYOUT.bits // LAYOUT.high_bits
        shared_rows = LAYOUT.slabs * LAYOUT.padded_rows + stored_rows // SHARERS
        high_words = tl.load(data + shared_rows * LAYOUT.plane_width + in_plane)
        high_words >>= (rows % SHARERS * LAYOUT.high_bits).to(tl.int32)
    return words, high_words


@triton.jit
def plane_levels(words, high_words, zero_point, PLANE: tl.constexpr, LAYOUT: tl.constexpr):
    """Return one plane's weights before scaling, as float32. Only integers have a zero point."""
    if LAYOUT.bits == 0:
        levels = words.to(tl.float32)
    elif LAYOUT.fp8:
        levels = from_e4m3(words >> (8 * PLANE)).to(tl.float32) * E4M3_OVER_FP16
    elif LAYOUT.upper_table != 0:
        levels = _looked_up_levels(words, PLANE, LAYOUT)
    else:
        levels = _integer_field(
            words,
            zero_point,
            PLANE,
            LAYOUT.bits,
            PTX=LAYOUT.ptx,
            SIGNED=LAYOUT.bits == 8,
            high_words=high_words,
            HIGH_BITS=LAYOUT.high_bits,
        )
    return levels


@triton.jit
def load_by_group(pointer, expert, columns, rows, GROUP_SIZE: tl.constexpr, LAYOUT: tl.constexpr):
    """Read from a tensor [groups, rows], which has one element for each GROUP_SIZE columns."""
    GROUPS: tl.constexpr = (LAYOUT.slabs * LAYOUT.slab_width + GROUP_SIZE - 1) // GROUP_SIZE
    pointer += expert * GROUPS * LAYOUT.padded_rows
    return tl.load(pointer + (columns // GROUP_SIZE * LAYOUT.padded_rows + rows))


@triton.jit
def _load_scaled(
    pointer, super_pointer, expert, slab, rows, in_span, START: tl.constexpr, LAYOUT: tl.constexpr
):
    """Return the scales or the offsets of the span that begins at column START of a slab, as float32."""
    slab_start = slab * LAYOUT.slab_width
    if LAYOUT.scale_bits == 0:
        columns = slab_start + START + in_span
        values = load_by_group(pointer, expert, columns, rows, LAYOUT.group_size, LAYOUT).to(tl.float32)
    else:
        # The spans whose scales lie in one word name the same address, and so share one load.
        WORD_WIDTH: tl.constexpr = 32 // LAYOUT.scale_bits * LAYOUT.group_size
        INDEX: tl.constexpr = START % WORD_WIDTH // LAYOUT.group_size
        columns = slab_start + START // WORD_WIDTH * WORD_WIDTH
        words = load_by_group(pointer, expert, columns, rows, WORD_WIDTH, LAYOUT)
        if LAYOUT.scale_type == "e4m3":
            values = from_e4m3(words >> (8 * INDEX)).to(tl.float32) * (E4M3_OVER_FP16 * LAYOUT.table_step)
        elif LAYOUT.scale_type == "e8m0":
            values = from_e8m0(words >> (8 * INDEX)) * LAYOUT.table_step
        elif LAYOUT.scale_type == "signed":
            values = _integer_field(words, 128, INDEX, LAYOUT.scale_bits, SIGNED=True)
        else:
            values = _integer_field(words, 0, INDEX, LAYOUT.scale_bits)
    if super_pointer is not None:
        supers = load_by_group(super_pointer, expert, slab_start, rows, LAYOUT.super_group_size, LAYOUT)
        values *= supers.to(tl.float32)
    return values


@triton.jit
def span_scales(w, slab, rows, in_span, START: tl.constexpr, LAYOUT: tl.constexpr):
    return _load_scaled(w.scales, w.super_scales, w.expert, slab, rows, in_span, START, LAYOUT)


@triton.jit
def span_offsets(w, slab, rows, in_span, START: tl.constexpr, LAYOUT: tl.constexpr):
    return _load_scaled(w.offsets, w.super_offsets, w.expert, slab, rows, in_span, START, LAYOUT)


@triton.jit
def span_zeros(w, slab, rows, in_span, START: tl.constexpr, LAYOUT: tl.constexpr):
    return _load_scaled(w.zeros, None, w.expert, slab, rows, in_span, START, LAYOUT)


@triton.jit
def dequantize_plane(w, words, high_words, slab, rows, in_plane, PLANE: tl.constexpr, LAYOUT: tl.constexpr):
    """Return one plane's weights, (level - zero) * scale - offset, as float32.

    `in_plane` counts the plane's columns from 0.
    """
    # All the planes of a span name the same address, and so share one load.
    START: tl.constexpr = PLANE * LAYOUT.plane_width // LAYOUT.span_width * LAYOUT.span_width
    # In a plane that crosses groups, each weight loads its own scale.
    IN_ONE_GROUP: tl.constexpr = LAYOUT.span_width % LAYOUT.plane_width == 0
    in_span = 0 if IN_ONE_GROUP else PLANE * LAYOUT.plane_width - START + in_plane
    if w.zeros is None:
        weights = plane_levels(words, high_words, LAYOUT.zero_point, PLANE, LAYOUT)
    else:
        zero_points = span_zeros(w, slab, rows, in_span, START, LAYOUT)
        weights = plane_levels(words, high_words, zero_points, PLANE, LAYOUT)
    if w.scales is not None:
        weights *= span_scales(w, slab, rows, in_span, START, LAYOUT)
    if w.offsets is not None:
        weights -= span_offsets(w, slab, rows, in_span, START, LAYOUT)
    return weights
