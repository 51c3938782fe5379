"""GGML's blocks of weights, to and from `QuantizedWeight`.

A row is a run of blocks, and a block is a few fields, which `_LAYOUTS` lists in the file's order. Each field
holds some bits of one of the weight's tensors. The layouts are those of llama.cpp's ggml-common.h.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from qtool.formats.gguf.types import SCHEMES, block_bytes, block_weights, kind_of
from qtool.numerics.grids.integer import symmetric_zero
from qtool.numerics.weight import QuantizedWeight, Weight
from qtool.spec import Scheme
from qtool.spec.grids import INTEGER

_Parts = dict[str, Tensor]
"""A weight's tensors by their names in `QuantizedWeight`, each as [rows, blocks, numbers in a block]."""


def _bytes(values: Tensor) -> Tensor:
    return values.contiguous().view(torch.uint8)


@dataclass(frozen=True)
class _Numbers:
    """Whole numbers of one dtype."""

    part: str
    dtype: torch.dtype = torch.float16
    count: int = 1

    @property
    def size(self) -> int:
        return self.count * self.dtype.itemsize

    def write(self, parts: _Parts) -> Tensor:
        return _bytes(parts[self.part].to(self.dtype))

    def read(self, data: Tensor, parts: _Parts) -> None:
        parts[self.part] = data.clone(memory_format=torch.contiguous_format).view(self.dtype)


@dataclass(frozen=True)
class _Bits:
    """`bits` bits of each of `count` unsigned numbers, from bit `shift` up.

    The first `span` numbers fill the lowest bits of `span` bytes, and the next `span` the bits above those.
    When these bytes are full, the next ones begin.
    """

    part: str
    count: int
    bits: int
    span: int
    shift: int = 0

    @property
    def size(self) -> int:
        return self.count * self.bits // 8

    def _places(self) -> Tensor:
        return torch.arange(0, 8, self.bits, dtype=torch.uint8).unsqueeze(1)

    def write(self, parts: _Parts) -> Tensor:
        fields = (parts[self.part] >> self.shift) & (2**self.bits - 1)
        placed = fields.unflatten(2, (-1, 8 // self.bits, self.span)) << self._places()
        return placed.sum(3, dtype=torch.uint8).flatten(2)

    def read(self, data: Tensor, parts: _Parts) -> None:
        fields = (data.unflatten(2, (-1, 1, self.span)) >> self._places()) & (2**self.bits - 1)
        placed = fields.flatten(2) << self.shift
        parts[self.part] = parts[self.part] | placed if self.part in parts else placed


class _NibblePairs:
    """Q2_K's 16 scales and offsets. A byte has a scale in its low nibble, and an offset in its high one."""

    size = 16

    def write(self, parts: _Parts) -> Tensor:
        return parts["scales"] | (parts["offsets"] << 4)

    def read(self, data: Tensor, parts: _Parts) -> None:
        parts["scales"] = data & 0xF
        parts["offsets"] = data >> 4


class _SixBitPairs:
    """The 8 scales and 8 offsets of Q4_K and Q5_K, of six bits each.

    Bytes 0 to 3 hold the first four scales, under the top two bits of the last four. Bytes 4 to 7 hold the
    offsets likewise. Bytes 8 to 11 hold the low four bits of the last scales, under the last offsets' four.
    """

    size = 12

    def write(self, parts: _Parts) -> Tensor:
        first_scales, last_scales = parts["scales"].chunk(2, 2)
        first_offsets, last_offsets = parts["offsets"].chunk(2, 2)
        thirds = [
            first_scales | (last_scales >> 4 << 6),
            first_offsets | (last_offsets >> 4 << 6),
            (last_scales & 0xF) | (last_offsets << 4),
        ]
        return torch.cat(thirds, 2)

    def read(self, data: Tensor, parts: _Parts) -> None:
        scales, offsets, nibbles = data.chunk(3, 2)
        parts["scales"] = torch.cat([scales & 0x3F, (scales >> 6 << 4) | (nibbles & 0xF)], 2)
        parts["offsets"] = torch.cat([offsets & 0x3F, (offsets >> 6 << 4) | (nibbles >> 4)], 2)


_SCALE = _Numbers("scales")
_BIAS = _Numbers("biases")  # This is minus the weight's offset.
_SUPER_SCALE = _Numbers("super_scales")
_SUPER_OFFSET = _Numbers("super_offsets")
_NIBBLES = _Bits("codes", 32, bits=4, span=16)
_FIFTH_BITS = _Bits("codes", 32, bits=1, span=1, shift=4)
_K_PAIRS = _Bits("codes", 256, bits=2, span=32)
_K_NIBBLES = _Bits("codes", 256, bits=4, span=32)

_LAYOUTS: Mapping[str, tuple[_Numbers | _Bits | _NibblePairs | _SixBitPairs, ...]] = {
    "Q4_0": (_SCALE, _NIBBLES),
    "Q5_0": (_SCALE, _FIFTH_BITS, _NIBBLES),
    "Q8_0": (_SCALE, _Numbers("codes", torch.uint8, 32)),
    "Q4_1": (_SCALE, _BIAS, _NIBBLES),
    "Q5_1": (_SCALE, _BIAS, _FIFTH_BITS, _NIBBLES),
    "Q2_K": (_NibblePairs(), _K_PAIRS, _SUPER_SCALE, _SUPER_OFFSET),
    "Q3_K": (
        _Bits("codes", 256, bits=1, span=32, shift=2),
        _K_PAIRS,
        _Bits("scales", 16, bits=4, span=8),
        _Bits("scales", 16, bits=2, span=4, shift=4),
        _SUPER_SCALE,
    ),
    "Q4_K": (_SUPER_SCALE, _SUPER_OFFSET, _SixBitPairs(), _K_NIBBLES),
    "Q5_K": (
        _SUPER_SCALE,
        _SUPER_OFFSET,
        _SixBitPairs(),
        _Bits("codes", 256, bits=1, span=32, shift=4),
        _K_NIBBLES,
    ),
    "Q6_K": (
        _Bits("codes", 256, bits=4, span=64),
        _Bits("codes", 256, bits=2, span=32, shift=4),
        _Numbers("scales", torch.int8, 16),
        _SUPER_SCALE,
    ),
    "IQ4_NL": (_SCALE, _NIBBLES),
    "IQ4_XS": (
        _SUPER_SCALE,
        _Bits("scales", 8, bits=2, span=1, shift=4),
        _Bits("scales", 8, bits=4, span=1),
        _Bits("codes", 256, bits=4, span=16),
    ),
    "MXFP4": (_Numbers("scales", torch.uint8), _NIBBLES),
    "NVFP4": (_Numbers("scales", torch.float8_e4m3fn, 4), _Bits("codes", 64, bits=4, span=8)),
}
# These types store a signed scale of six bits with 32 added to it.
_SHIFTED_SCALES = ("Q3_K", "IQ4_XS")
_SCALE_SHIFT = 32


def _code_shift(scheme: Scheme) -> int:
    """Return what is added to a code, modulo 256. Each type of integers has a zero point of its own."""
    if scheme.type != INTEGER or not scheme.symmetric:
        return 0
    kind = kind_of(scheme)
    zero = 0 if kind == "Q8_0" else symmetric_zero(SCHEMES[kind].bits)
    return (zero - symmetric_zero(scheme.bits)) % 256


def _repeats(scheme: Scheme, width: int) -> int:
    """Return how many of the file's groups make one of the scheme's."""
    return scheme.group(width) // SCHEMES[kind_of(scheme)].group(width)


def encode(weight: Weight) -> Tensor:
    """Return each row's bytes. They lack NVFP4's global scale, which is a tensor of its own."""
    if isinstance(weight, Tensor):
        return _bytes(weight)
    scheme = weight.scheme
    kind = kind_of(scheme)
    width = weight.shape[1]
    tensors = weight.tensors()
    tensors["codes"] = weight.codes + _code_shift(scheme)
    if kind in _SHIFTED_SCALES:
        tensors["scales"] = (weight.scales + _SCALE_SHIFT).to(torch.uint8)
    if weight.zeros is not None:
        tensors["biases"] = -weight.scales.half().float() * weight.zeros
    elif weight.offsets is not None and _BIAS in _LAYOUTS[kind]:
        tensors["biases"] = -weight.offsets
    if kind == "NVFP4":
        del tensors["super_scales"]
    repeats = _repeats(scheme, width)
    blocks = width // block_weights(kind)
    parts = {}
    for name, tensor in tensors.items():
        is_repeated = repeats > 1 and name != "codes"
        repeated = tensor.repeat_interleave(repeats, 1) if is_repeated else tensor
        parts[name] = repeated.unflatten(1, (blocks, -1))
    return torch.cat([field.write(parts) for field in _LAYOUTS[kind]], 2).flatten(1)


def decode(data: Tensor, scheme: Scheme, global_scale: float = 1.0) -> QuantizedWeight:
    """Undo `encode`. Only NVFP4 has a `global_scale`."""
    kind = kind_of(scheme)
    layout = _LAYOUTS[kind]
    blocks = data.unflatten(1, (-1, block_bytes(kind)))
    parts: _Parts = {}
    for field, field_data in zip(layout, blocks.split([field.size for field in layout], 2), strict=True):
        field.read(field_data, parts)

    codes = parts.pop("codes").flatten(1) - _code_shift(scheme)
    repeats = _repeats(scheme, codes.shape[1])
    tensors = {name: part.flatten(1)[:, ::repeats].contiguous() for name, part in parts.items()}
    scales = tensors["scales"]
    zeros = None
    offsets = tensors.get("offsets")
    super_scales = tensors.get("super_scales")
    if kind in _SHIFTED_SCALES:
        scales = scales.to(torch.int8) - _SCALE_SHIFT
    if not scheme.symmetric:
        zeros = (-tensors["biases"].float() / scales).nan_to_num().round().to(torch.uint8)
    elif "biases" in tensors:
        offsets = -tensors["biases"]
    if kind == "NVFP4":
        super_scales = torch.full((len(data), 1), global_scale, dtype=torch.float32)
    return QuantizedWeight(
        codes=codes,
        scales=scales,
        zeros=zeros,
        scheme=scheme,
        offsets=offsets,
        super_scales=super_scales,
        super_offsets=tensors.get("super_offsets"),
    )
