"""Packs 4-bit weights for the CUDA kernel, as csrc/int4/layout.h describes."""

from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from qtool.kernels.gpu.layout import E2M1_TABLE, IQ4_TABLE, Table
from qtool.kernels.packed import Packed, PackedExperts
from qtool.kernels.sizes import ceil_div, round_up
from qtool.numerics.weight import QuantizedWeight
from qtool.spec import grids

# These constants must agree with those of layout.h.
STRIP_ROWS = 32
LANE_ROWS = 4
SLAB_COLUMNS = 64
CHUNK_COLUMNS = 32

_SIX_BIT_BIAS = 32
_E2M1_SIGN = 0x8
_E4M3_SIGN = 0x80


class ScaleType(IntEnum):
    FLOAT = 0
    SIX_BITS = 1
    E4M3 = 2
    E8M0 = 3


class _Storage(NamedTuple):
    scale_type: ScaleType
    table: Table = Table()


_STORAGE = {
    grids.INTEGER: _Storage(ScaleType.FLOAT),
    grids.IQ4_NL: _Storage(ScaleType.FLOAT, IQ4_TABLE),
    grids.IQ4_XS: _Storage(ScaleType.SIX_BITS, IQ4_TABLE),
    grids.NVFP4: _Storage(ScaleType.E4M3, E2M1_TABLE),
    grids.MXFP4: _Storage(ScaleType.E8M0, E2M1_TABLE),
}
GRIDS = tuple(_STORAGE)


def _pack_nibbles(values: Tensor) -> Tensor:
    """Put eight 4-bit values in each int32, with the first in the lowest bits."""
    pairs = values.reshape(-1, 2)
    return (pairs[:, 0] | (pairs[:, 1] << 4)).view(torch.int32)


def _split_into_strips(matrix: Tensor, width: int) -> Tensor:
    """Pad [row, column] to whole strips and to `width`, and view it as [strip, row, column]."""
    padded = F.pad(matrix, (0, width - matrix.shape[1], 0, -len(matrix) % STRIP_ROWS))
    return padded.unflatten(0, (-1, STRIP_ROWS))


def _arrange_codes(codes: Tensor, *, has_table: bool) -> Tensor:
    strips = _split_into_strips(codes, round_up(codes.shape[1], SLAB_COLUMNS))
    split = strips.unflatten(2, (-1, 2, 2, 4, 2)).unflatten(1, (8, 2, 2))
    strip, quad, fragment, upper, chunk, half, pair, lane_in_quad, element = range(split.dim())
    in_word = (pair, upper, element) if has_table else (element, pair, upper)
    return split.permute(strip, chunk, quad, lane_in_quad, half, fragment, *in_word)


def _arrange_by_group(values: Tensor, groups: int) -> Tensor:
    return _split_into_strips(values, groups).transpose(1, 2).contiguous()


def _pack_six_bit_scales(scales: Tensor) -> Tensor:
    """Turn the int8 scales [row, group] of IQ4_XS into the bytes of `SixBitScales`, [strip, slab, 48]."""
    split = (
        _split_into_strips(scales + _SIX_BIT_BIAS, scales.shape[1]).unflatten(2, (-1, 2)).unflatten(1, (8, 4))
    )
    strip, quad, row, slab, chunk = range(split.dim())
    fields = split.permute(strip, slab, quad, chunk, row).flatten(3).long()
    bits = (fields << 6 * torch.arange(8, device=scales.device)).sum(-1, keepdim=True)
    quad_bytes = bits.contiguous().view(torch.uint8)
    return torch.cat([quad_bytes[..., :4].flatten(2), quad_bytes[..., 4:6].flatten(2)], dim=2)


def _without_negative_scales(codes: Tensor, scale_bytes: Tensor) -> tuple[Tensor, Tensor]:
    """Move the signs of NVFP4's scales into their groups' codes, since the kernel reads none."""
    flips = (scale_bytes >= _E4M3_SIGN).to(torch.uint8) * _E2M1_SIGN
    flipped = codes.unflatten(1, (flips.shape[1], -1)) ^ flips[..., None]
    return flipped.flatten(1), scale_bytes & (_E4M3_SIGN - 1)


def pack(weight: QuantizedWeight) -> Packed:
    storage = _STORAGE[weight.scheme.type]
    codes = weight.codes
    groupsize = weight.scheme.groupsize
    groups = ceil_div(round_up(weight.shape[1], SLAB_COLUMNS), groupsize) if groupsize else 1
    if storage.scale_type == ScaleType.SIX_BITS:
        scales = _pack_six_bit_scales(weight.scales)
    elif storage.scale_type == ScaleType.E4M3:
        codes, scale_bytes = _without_negative_scales(codes, weight.scales.view(torch.uint8))
        scales = _arrange_by_group(scale_bytes, groups)
    else:
        scales = _arrange_by_group(weight.scales, groups)
    zeros = None if weight.zeros is None else _pack_nibbles(_arrange_by_group(weight.zeros, groups))
    super_scales = weight.super_scales
    if super_scales is not None:
        super_scales = _arrange_by_group(super_scales, super_scales.shape[1])
    return Packed(
        weight,
        _pack_nibbles(_arrange_codes(codes, has_table=storage.table != Table())),
        scales=scales,
        zeros=zeros,
        super_scales=super_scales,
    )


def tensors_of(w: Packed | PackedExperts) -> tuple[Tensor | None, ...]:
    """Return a weight's tensors, in the order of a kernel's arguments."""
    return w.data, w.scales, w.zeros, w.super_scales


def macros_of(w: Packed | PackedExperts, dtype: torch.dtype) -> dict[str, int]:
    """Return the macros of layout.h, for activations in `dtype`."""
    assert w.scheme is not None and w.scales is not None
    storage = _STORAGE[w.scheme.type]
    accepted = [w.scales.dtype] if storage.scale_type == ScaleType.FLOAT else [torch.float16, torch.bfloat16]
    if dtype not in accepted:
        raise ValueError(f"expected activations in {' or '.join(map(str, accepted))}, not {dtype}")
    return {
        "BF16": dtype == torch.bfloat16,
        "HAS_ZEROS": w.zeros is not None,
        "GROUP_SIZE": w.scheme.groupsize or 0,
        "SCALE_TYPE": int(storage.scale_type),
        "LOWER_TABLE": storage.table.lower,
        "UPPER_TABLE": storage.table.upper,
    }
