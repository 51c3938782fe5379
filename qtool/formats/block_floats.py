"""NVFP4, MXFP4 and block FP8, which folder formats store alike under different names.

    Grid        Codes                                 Scales
    NVFP4       uint8 [rows, columns / 2]             E4M3 [rows, columns / 16], and one global scale
    MXFP4       uint8 [rows, columns / 2]             E8M0 in uint8 [rows, columns / 32]
    Block FP8   E4M3 [rows, columns]                  [ceil(rows / 128), columns / 128]

A byte of FP4 has an even column's code in its low four bits, and the next column's in its high four.
"""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from qtool.errors import InputError, option
from qtool.formats.stored import ALL, FLOATS, Quantized, Stored
from qtool.numerics.grids.fp8 import FP8
from qtool.numerics.weight import QuantizedWeight
from qtool.spec.grids import FP8_BLOCK, FP8_BLOCK_SIZE, MXFP4, NVFP4
from qtool.spec.scheme import Scheme

GRIDS = (NVFP4, MXFP4, FP8_BLOCK)

NVFP4_WEIGHTS = Scheme.on(NVFP4)
MXFP4_WEIGHTS = Scheme.on(MXFP4)
FP8_BLOCK_WEIGHTS = Scheme.on(FP8_BLOCK)
NVFP4_W4A4 = Scheme.on(NVFP4, "nvfp4")
MXFP4_W4A4 = Scheme.on(MXFP4, "mxfp4")
FP8_BLOCK_W8A8 = Scheme.on(FP8_BLOCK, "fp8-group")

E8M0 = ("U8", "F8_E8M0")
_SCALE_DTYPES = {NVFP4: ("F8_E4M3",), MXFP4: E8M0, FP8_BLOCK: (*FLOATS, *E8M0)}
_ONE_NUMBER = ((), (1,))


def e8m0_values(exponents: Tensor) -> Tensor:
    """Return 2^(byte - 127) for each byte. The byte 255 means NaN."""
    return exponents.view(torch.float8_e8m0fnu).float()


def unpack_fp4(data: Tensor) -> Tensor:
    return torch.stack([data & 0xF, data >> 4], -1).flatten(-2)


def stored_codes(weight: QuantizedWeight) -> Tensor:
    if weight.scheme.type == FP8_BLOCK:
        return weight.codes.view(FP8)
    return weight.codes[:, 0::2] | (weight.codes[:, 1::2] << 4)


def stored_scales(name: str, weight: QuantizedWeight) -> Tensor:
    """Return the groups' scales. In block FP8, one row of them serves all the rows of a block."""
    if weight.scheme.type != FP8_BLOCK:
        return weight.scales
    scales = weight.scales[::FP8_BLOCK_SIZE]
    if not torch.equal(scales[_block_of_each(weight.shape[0])], weight.scales):
        raise _cannot_hold(
            f"{name} has several scales within a block of {FP8_BLOCK_SIZE} rows", "fp8-dynamic"
        )
    return scales.contiguous()


def global_scale(name: str, weight: QuantizedWeight) -> Tensor:
    """Return the one number [1] that multiplies all of an NVFP4 weight."""
    assert weight.super_scales is not None
    if (weight.super_scales != weight.super_scales[0]).any():
        raise _cannot_hold(f"The rows of {name} have different global scales", "nvfp4")
    return weight.super_scales[0].clone()


def _cannot_hold(cause: str, spec: str) -> InputError:
    return InputError(
        f"{cause}, which this format cannot hold. Export the float model with {option('quant', spec)}."
    )


def _block_of_each(rows: int) -> Tensor:
    return torch.arange(rows) // FP8_BLOCK_SIZE


@dataclass(frozen=True, kw_only=True)
class Parts:
    """The tensors that a folder has for one weight. Those that it lacks are None."""

    codes: Stored | None
    scales: Stored | None
    global_scale: Stored | None = None
    input_scale: Stored | None = None
    divides: bool = False
    """Whether the global scale and the input's are stored as divisors, and not as multipliers."""
    idle: tuple[Stored, ...] = ()
    """Tensors that belong to the weight, and that change nothing."""


def find_weight(scheme: Scheme, parts: Parts) -> Quantized | None:
    """Return the weight that these tensors make, or None if they do not fit together as this scheme."""
    codes = parts.codes
    scales = parts.scales
    if codes is None or scales is None or len(codes.shape) != 2 or 0 in codes.shape:
        return None
    if codes.dtype != ("F8_E4M3" if scheme.type == FP8_BLOCK else "U8"):
        return None
    rows = codes.shape[0]
    width = codes.shape[1] * 8 // scheme.bits
    groups, remainder = divmod(width, scheme.group(width))
    scale_rows = math.ceil(rows / FP8_BLOCK_SIZE) if scheme.type == FP8_BLOCK else rows
    # ModelOpt gives block FP8's scales two more axes.
    if remainder or scales.shape not in ((scale_rows, groups), (scale_rows, 1, groups, 1)):
        return None
    if scales.dtype not in _SCALE_DTYPES[scheme.type]:
        return None
    if not _is_as_needed(parts.global_scale, needed=scheme.type == NVFP4):
        return None
    if not _is_as_needed(parts.input_scale, needed=scheme.static):
        return None

    decode = partial(_decode, scheme=scheme, parts=parts)
    tensors = (scales, codes, parts.global_scale, parts.input_scale, *parts.idle)
    return Quantized(
        shape=(rows, width),
        scheme=scheme,
        tensors=tuple(filter(None, tensors)),
        read=partial(decode, ALL),
        read_rows=decode,
    )


def _is_as_needed(number: Stored | None, *, needed: bool) -> bool:
    if number is None:
        return not needed
    return needed and number.shape in _ONE_NUMBER and number.dtype in FLOATS


def _decode(rows: slice, *, scheme: Scheme, parts: Parts) -> QuantizedWeight:
    assert parts.codes and parts.scales
    data = parts.codes.read(rows=rows)
    if scheme.type == FP8_BLOCK:
        codes = data.view(torch.uint8)
        by_block = parts.scales.read().flatten(1)
        by_block = e8m0_values(by_block) if parts.scales.dtype in E8M0 else by_block.float()
        scales = by_block[_block_of_each(parts.codes.shape[0])[rows]]
    else:
        codes = unpack_fp4(data)
        scales = parts.scales.read(rows=rows).flatten(1).view(FP8 if scheme.type == NVFP4 else torch.uint8)

    def multiplier(stored: Stored) -> Tensor:
        number = stored.read(torch.float32).reshape(1)
        return 1 / number if parts.divides else number

    return QuantizedWeight(
        codes=codes,
        scales=scales,
        zeros=None,
        scheme=scheme,
        super_scales=multiplier(parts.global_scale).repeat(len(codes), 1) if parts.global_scale else None,
        input_scale=multiplier(parts.input_scale) if parts.input_scale else None,
    )
