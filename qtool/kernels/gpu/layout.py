"""How a weight lies in memory for the Triton kernels, and how it is packed.

A row's columns are cut into slabs, each of which fills 16 words, and the codes are stored as int32
[slabs, rows, 16]. Plane p of a slab is the p-th code of each of its words, and holds 16 neighbouring columns.
So one mask turns the words into a tensor core's operand, and nothing is shuffled. With 4-bit codes:

    word 0 holds columns 0, 16, 32, ..., 112
    word 1 holds columns 1, 17, 33, ..., 113

Codes of 3, 5 and 6 bits would not fill a word. Their low 2 or 4 bits are stored as above, and their high bits
follow in words of the same form. Two or four neighbouring rows share those, with the first row's bits lowest
in each field. A float weight is [slabs, rows, 64], as if each slab had one plane.

Scales, zeros, offsets and their second level are [groups, rows]. Where they are a byte or less, those of
neighbouring groups are packed in one int32, so that a thread gets four or eight with one load. Everything is
padded to whole tiles, so that loads need no mask.
"""

import functools
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from qtool.kernels.gpu.launch import is_nvidia
from qtool.kernels.packed import Packed, PackedExperts
from qtool.kernels.sizes import ceil_div, round_up
from qtool.numerics.grids.fp4 import E2M1_LEVELS
from qtool.numerics.grids.integer import symmetric_zero
from qtool.numerics.grids.iq4 import IQ4_LEVELS
from qtool.numerics.weight import Weight, scheme_of
from qtool.spec import grids
from qtool.spec.grids import SUPER_BLOCK, WORD_BITS
from qtool.spec.scheme import Scheme

ROW_MULTIPLE = 128  # The rows of every tile divide this.

_WORDS_PER_SLAB = 16
_FLOATS_PER_SLAB = 64
_HIGH_BITS = {3: 1, 5: 1, 6: 2}

ScaleType = Literal["float", "signed", "unsigned", "e4m3", "e8m0"]


class Table(NamedTuple):
    """Sixteen levels, as a byte of at most 127 for each, with the first in the lowest bits.

    Codes 0 to 7 stand for -step times their byte of `lower`, and 8 to 15 for step times theirs of `upper`.
    Only scales that are E4M3 or E8M0 apply a step.
    """

    lower: int = 0
    upper: int = 0
    step: float = 1.0

    @classmethod
    def of(cls, levels: Sequence[float], step: float) -> "Table":
        lower = bytes(round(-level / step) for level in levels[:8])
        upper = bytes(round(level / step) for level in levels[8:])
        return cls(int.from_bytes(lower, "little"), int.from_bytes(upper, "little"), step)


class _Storage(NamedTuple):
    """What the kernels must know of a grid, beyond its bits and groups."""

    scale_type: ScaleType = "float"
    scale_bits: int = 0
    table: Table = Table()
    fp8: bool = False
    centred: bool = False  # Whether the middle code stands for 0, unless there are zero points.


IQ4_TABLE = Table.of(IQ4_LEVELS, step=1.0)
E2M1_TABLE = Table.of(E2M1_LEVELS, step=-0.5)

_STORAGE = {
    grids.INTEGER: _Storage(centred=True),
    grids.AFFINE: _Storage(),
    grids.FLOAT8: _Storage(fp8=True),
    grids.FP8_BLOCK: _Storage(fp8=True),
    grids.IQ4_NL: _Storage(table=IQ4_TABLE),
    grids.IQ4_XS: _Storage("signed", 8, table=IQ4_TABLE),
    grids.Q2_K: _Storage("unsigned", 4),
    grids.Q3_K: _Storage("signed", 8, centred=True),
    grids.Q4_K: _Storage("unsigned", 8),
    grids.Q5_K: _Storage("unsigned", 8),
    grids.Q6_K: _Storage("signed", 8, centred=True),
    grids.NVFP4: _Storage("e4m3", 8, table=E2M1_TABLE),
    grids.MXFP4: _Storage("e8m0", 8, table=E2M1_TABLE),
}
GRIDS = tuple(_STORAGE)


class Layout(NamedTuple):
    """A packed weight's sizes and number formats, which the kernels are compiled for."""

    rows: int
    columns: int
    padded_rows: int
    slabs: int
    planes: int  # A slab has this many.
    plane_width: int
    slab_width: int
    data_rows: int  # The data is this many planes wide, with the high bits.
    bits: int  # A code has this many, apart from its high bits. It is 0 for floats.
    high_bits: int
    fp8: bool
    zero_point: int  # Every group has this one, unless each stores its own.
    lower_table: int  # These three are a `Table`. Both halves are 0 where levels are not looked up.
    upper_table: int
    table_step: float
    group_size: int
    span_width: int  # A span is a run of columns that is sure to lie in one slab and in one group.
    scale_type: ScaleType
    scale_bits: int  # This is the width of a packed scale or offset, and 0 for floats.
    super_group_size: int  # This many columns share the scale of their scales. It is whole slabs.
    ptx: bool  # Whether the kernels may use the instructions of ptx.py.


def has_ptx(device: torch.device) -> bool:
    return is_nvidia(device)


@functools.cache
def _layout(scheme: Scheme | None, rows: int, columns: int, ptx: bool) -> Layout:
    storage = _STORAGE[scheme.type] if scheme else _Storage()
    high_bits = _HIGH_BITS.get(scheme.bits, 0) if scheme else 0
    bits = scheme.bits - high_bits if scheme else 0
    planes = WORD_BITS // bits if scheme else 1
    plane_width = _WORDS_PER_SLAB if scheme else _FLOATS_PER_SLAB
    slab_width = planes * plane_width
    slabs = ceil_div(columns, slab_width)
    padded_rows = round_up(rows, ROW_MULTIPLE)
    data_rows = slabs * padded_rows
    if high_bits:
        data_rows += data_rows * high_bits // bits
    group_size = scheme.group(columns) if scheme else columns
    if group_size == columns and not storage.scale_bits:  # A row's only group takes in its padding too.
        group_size = slabs * slab_width
    return Layout(
        rows=rows,
        columns=columns,
        padded_rows=padded_rows,
        slabs=slabs,
        planes=planes,
        plane_width=plane_width,
        slab_width=slab_width,
        data_rows=data_rows,
        bits=bits,
        high_bits=high_bits,
        fp8=storage.fp8,
        zero_point=symmetric_zero(scheme.bits) if scheme and storage.centred else 0,
        lower_table=storage.table.lower,
        upper_table=storage.table.upper,
        table_step=storage.table.step,
        group_size=group_size,
        span_width=math.gcd(group_size, slab_width),
        scale_type=storage.scale_type,
        scale_bits=storage.scale_bits,
        super_group_size=slabs * slab_width if scheme and scheme.type == grids.NVFP4 else SUPER_BLOCK,
        ptx=ptx,
    )


def layout_of(w: Packed | PackedExperts) -> Layout:
    return _layout(w.scheme, w.rows, w.columns, has_ptx(w.data.device))


def multiplies_bytes(scheme: Scheme | None) -> bool:
    """Say whether both sides of the product are 8-bit codes, whose scales change at the same columns."""
    if scheme is None or scheme.bits != 8 or not scheme.symmetric:
        return False
    if scheme.type == grids.FP8_BLOCK:
        return scheme.activations == "fp8-group"
    if scheme.groupsize:
        return False
    if scheme.type == grids.FLOAT8:
        return scheme.activations in ("fp8", "fp8-static")
    return scheme.type == grids.INTEGER and scheme.activations == "int8"


def byte_dtype(layout: Layout) -> torch.dtype:
    """Return the dtype in which a product of bytes takes both its operands."""
    return torch.uint8 if layout.fp8 else torch.int8


def _pad(matrix: Tensor, layout: Layout, width: int) -> Tensor:
    return F.pad(matrix, (0, width - matrix.shape[1], 0, layout.padded_rows - layout.rows))


def _split_into_slabs(matrix: Tensor, layout: Layout) -> Tensor:
    """Turn [rows, columns] into [slabs, padded rows, slab width]."""
    padded = _pad(matrix, layout, layout.slabs * layout.slab_width)
    return padded.unflatten(1, (layout.slabs, layout.slab_width)).transpose(0, 1)


def _join_fields(fields: Sequence[Tensor], bits: int) -> Tensor:
    """Return int32 words of these fields, each `bits` above the one before it."""
    words = fields[0].new_zeros(fields[0].shape, dtype=torch.int32)
    for index, field in enumerate(fields):
        words |= field.int() << (index * bits)
    return words


def _pack_codes(codes: Tensor, layout: Layout) -> Tensor:
    def words_of(values: Tensor) -> Tensor:
        planes = _split_into_slabs(values, layout).split(layout.plane_width, dim=-1)
        return _join_fields(planes, layout.bits).flatten(0, 1)

    if layout.bits == 8 and not layout.fp8:
        return words_of(codes ^ 128)  # This makes them signed bytes, which a tensor core takes as they are.
    if not layout.high_bits:
        return words_of(codes)
    low_words = words_of(codes & ((1 << layout.bits) - 1))
    sharers = words_of(codes >> layout.bits).unflatten(0, (-1, layout.bits // layout.high_bits))
    return torch.cat([low_words, _join_fields(sharers.unbind(1), layout.high_bits)])


def _arrange_by_group(values: Tensor | None, layout: Layout, group_size: int) -> Tensor | None:
    if values is None:
        return None
    groups = ceil_div(layout.slabs * layout.slab_width, group_size)
    return _pad(values, layout, groups).T.contiguous()


def _pack_scales(scales_or_offsets: Tensor | None, layout: Layout) -> Tensor | None:
    if scales_or_offsets is None or not layout.scale_bits:
        return _arrange_by_group(scales_or_offsets, layout, layout.group_size)
    padded = _pad(
        scales_or_offsets.view(torch.uint8), layout, layout.slabs * layout.slab_width // layout.group_size
    )
    fields = padded.T.unflatten(0, (-1, WORD_BITS // layout.scale_bits))
    return _join_fields(fields.unbind(1), layout.scale_bits)


def pack(weight: Weight) -> Packed:
    layout = _layout(scheme_of(weight), *weight.shape, ptx=False)
    if isinstance(weight, Tensor):
        return Packed(weight, _split_into_slabs(weight, layout).contiguous())
    # The scales' dtype holds a zero point exactly, and a GPU widens it faster than it converts integers.
    zeros = None if weight.zeros is None else weight.zeros.to(weight.scales.dtype)
    return Packed(
        weight,
        _pack_codes(weight.codes, layout),
        scales=_pack_scales(weight.scales, layout),
        zeros=_arrange_by_group(zeros, layout, layout.group_size),
        offsets=_pack_scales(weight.offsets, layout),
        super_scales=_arrange_by_group(weight.super_scales, layout, layout.super_group_size),
        super_offsets=_arrange_by_group(weight.super_offsets, layout, layout.super_group_size),
    )
