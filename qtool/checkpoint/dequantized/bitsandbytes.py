"""What bitsandbytes saves, read without that library.

In 8 bits, `weight` is an int8 matrix, and `SCB` has each row's largest magnitude. In 4 bits, `weight` is
the flattened matrix, with two codes in a byte, and each block of codes has a scale in `weight.absmax`. With
double quantization those scales are 8-bit codes in turn. The shape and the blocks' sizes are in the *state*,
which is JSON in a tensor of bytes.
"""

import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from pydantic import BaseModel, Field, PositiveInt, ValidationError
from torch import Tensor

from qtool.checkpoint import zeroed_tensors
from qtool.checkpoint.dequantized.tensor import (
    DOWNLOAD_AGAIN,
    Decode,
    Encoded,
    Found,
    checked_scales,
    lacking,
    misshapen,
)
from qtool.errors import InputError
from qtool.formats.stored import FLOATS, Stored, stored_bytes

_METHOD = "bitsandbytes"
_LARGEST_INT8 = 127
_CODES_PER_BYTE = 2
_4_BIT_CODES = 16
_8_BIT_CODES = 256
_STATE = ".quant_state.bitsandbytes__"
_CODE_TYPES = ("nf4", "fp4")
_PART_OF_4_BITS = re.compile(r"(?P<weight>.*)\.((nested_)?(absmax|quant_map)|quant_state\.bitsandbytes__\w+)")
_BLOCK_OR_EXPERT = re.compile(r"(layers?|blocks?|h|experts)\.\d+\.")
# GPT-2's Conv1D holds [inputs, outputs], and transformers turns it before bitsandbytes quantizes it.
_CONV1D = re.compile(r"(transformer\.)?h\.\d+\.(attn\.c_attn|attn\.c_proj|mlp\.c_fc|mlp\.c_proj)\.weight")
_CONV1D_FAMILIES = ("gpt2", "gpt-sw3", "openai-gpt")


class _State(BaseModel):
    shape: tuple[PositiveInt, ...] = Field(min_length=2)
    blocksize: PositiveInt
    nested_blocksize: PositiveInt | None = None
    nested_offset: float = 0.0


def find(settings: Mapping[str, Any], tensors: Mapping[str, Stored], family: object) -> Found | None:
    is_named = str(settings.get("quant_method")).lower().startswith(_METHOD)
    if not (is_named or settings.get("load_in_4bit") or settings.get("load_in_8bit")):
        return None
    weights = {}
    kinds = set()
    for name, stored in tensors.items():
        if name.endswith(".weight") and stored.dtype == "I8" and f"{name}.absmax" not in tensors:
            weights[name] = _eight_bits(name, tensors)
            kinds.add("int8")

    # Each read of a model that is still on the Hub is a request, so one state serves for all that are alike.
    states: dict[object, _State] = {}
    for name in _four_bit_names(tensors):
        weight = _FourBits(name, tensors)
        likeness = (_BLOCK_OR_EXPERT.sub("", name), *(part.shape for part in weight.parts[:2]))
        if likeness not in states:
            states[likeness] = weight.state
        weights[name] = weight.encoded(states[likeness])
        kinds.add(weight.code_type.upper())

    if family in _CONV1D_FAMILIES:
        weights |= {name: _transposed(each) for name, each in weights.items() if _CONV1D.fullmatch(name)}
    return Found(f"{_METHOD} {' and '.join(sorted(kinds))}", _METHOD, weights)


def _transposed(weight: Encoded) -> Encoded:
    def decoder() -> Decode:
        whole = weight.decoder()(0, weight.shape[0]).T
        return lambda start, stop: whole[start:stop]

    return replace(weight, shape=weight.shape[::-1], decoder=decoder)


def _eight_bits(name: str, tensors: Mapping[str, Stored]) -> Encoded:
    module = name.removesuffix(".weight")
    codes = tensors[name]
    scales = tensors.get(f"{module}.SCB")
    order = tensors.get(f"{module}.weight_format")
    if scales is None:
        raise lacking(codes, _METHOD, f"{module}.SCB")
    if len(codes.shape) != 2 or 0 in codes.shape:
        raise misshapen(codes, "a matrix")
    if scales.shape != codes.shape[:1] or scales.dtype not in FLOATS:
        raise misshapen(scales, f"a float for each of {codes.shape[0]} rows")

    def decode(start: int, stop: int) -> Tensor:
        if order and order.read().any():
            raise InputError(
                f"{codes.name} in {codes.file} is stored in the tiles of one kind of GPU, as early versions "
                "of bitsandbytes saved it. Use the float model."
            )
        rows = slice(start, stop)
        largest = checked_scales(scales.read(torch.float32, rows), scales)
        return codes.read(torch.float32, rows).mul_(largest[:, None]).div_(_LARGEST_INT8)

    parts = tuple(part for part in (codes, scales, order) if part)
    return Encoded(codes.shape, parts, decoder=lambda: decode)


def _four_bit_names(tensors: Mapping[str, Stored]) -> list[str]:
    """Return the weights that have any part of a 4-bit one. The codes may be stored under any dtype."""
    names = {match["weight"] for match in map(_PART_OF_4_BITS.fullmatch, tensors) if match}
    names |= {name for name, stored in tensors.items() if name.endswith(".weight") and stored.dtype == "U8"}
    return sorted(names & tensors.keys())


class _FourBits:
    """A value is quant_map[code] * scale.

    The scale is absmax, or with double quantization nested_quant_map[absmax] * nested_absmax + nested_offset.
    """

    def __init__(self, name: str, tensors: Mapping[str, Stored]) -> None:
        self._name = name
        self._tensors = tensors
        self._codes = tensors[name]
        self.code_type = next((each for each in _CODE_TYPES if name + _STATE + each in tensors), "nf4")
        self._absmax = self._part(".absmax")
        self._table = self._part(".quant_map")
        self._state = self._part(_STATE + self.code_type)
        self._nested: tuple[Stored, ...] = ()
        if self._absmax.dtype == "U8":
            self._nested = (self._part(".nested_absmax"), self._part(".nested_quant_map"))
        self.parts = (self._codes, self._absmax, self._table, self._state, *self._nested)

    def _part(self, suffix: str) -> Stored:
        if self._name + suffix not in self._tensors:
            raise lacking(self._codes, _METHOD, self._name + suffix)
        return self._tensors[self._name + suffix]

    @cached_property
    def state(self) -> _State:
        try:
            state = _State.model_validate_json(self._state.read(torch.uint8).numpy().tobytes())
        except ValidationError:
            raise InputError(
                f"{self._state.name} in {self._state.file} does not give a shape and a block size. "
                "The checkpoint is damaged: download it again."
            ) from None
        self._check_parts(state)
        return state

    def _check_parts(self, state: _State) -> None:
        elements = math.prod(state.shape)
        code_bytes = math.ceil(elements / _CODES_PER_BYTE)
        if stored_bytes(self._codes) != code_bytes or not self._codes.shape:
            raise misshapen(self._codes, f"the {code_bytes} bytes of {list(state.shape)} codes")
        blocks = math.ceil(elements / state.blocksize)
        _check_vector(self._table, _4_BIT_CODES, FLOATS)
        _check_vector(self._absmax, blocks, ("U8",) if state.nested_blocksize else FLOATS)
        if state.nested_blocksize:
            nested_absmax, nested_table = self._nested
            _check_vector(nested_absmax, math.ceil(blocks / state.nested_blocksize), FLOATS)
            _check_vector(nested_table, _8_BIT_CODES, FLOATS)

    def encoded(self, like: _State) -> Encoded:
        """`like` is the state of a weight that should have the same shape. Reading checks that it does."""
        self._check_parts(like)
        height, *row_shape = like.shape
        width = math.prod(row_shape)
        read_codes = self._code_reader(height, width)

        def decode(start: int, stop: int) -> Tensor:
            if self.state.shape != like.shape:
                raise InputError(
                    f"{self._codes.name} in {self._codes.file} is {list(self.state.shape)}, but the same "
                    f"weight of another block or expert is {list(like.shape)}. {DOWNLOAD_AGAIN}"
                )
            table = checked_scales(self._table.read(torch.float32), self._table)
            values = table.index_select(0, read_codes(start, stop).int())
            return values.mul_(self._scales(start * width, stop * width)).view(-1, *row_shape)

        return Encoded(like.shape, self.parts, decoder=lambda: decode)

    def _code_reader(self, height: int, width: int) -> Callable[[int, int], Tensor]:
        """Return a function that gives the codes of some rows. A byte's high four bits come first."""
        is_whole_bytes = width % _CODES_PER_BYTE == 0
        row_bytes = width // _CODES_PER_BYTE

        def fetch(rows: slice) -> Tensor:
            start, stop, _ = rows.indices(height)
            return self._bytes(start * row_bytes, stop * row_bytes).view(-1, row_bytes)

        # The holes of an interrupted download show only where the bytes are seen as the rows of a matrix.
        matrix = replace(self._codes, shape=(height, row_bytes), dtype="U8", fetch=fetch)
        guarded = zeroed_tensors.guarded_matrix(matrix, is_foreign=True)

        def read(start: int, stop: int) -> Tensor:
            first_byte, skipped = divmod(start * width, _CODES_PER_BYTE)
            if is_whole_bytes:
                packed = guarded.read(rows=slice(start, stop)).flatten()
            else:
                packed = self._bytes(first_byte, math.ceil(stop * width / _CODES_PER_BYTE))
            codes = torch.stack([packed >> 4, packed & 0xF], dim=1).flatten()
            return codes[skipped : skipped + (stop - start) * width]

        return read

    def _bytes(self, start: int, stop: int) -> Tensor:
        """Return some bytes of the codes, whichever dtype they are stored as."""
        row_bytes = stored_bytes(self._codes) // self._codes.shape[0]
        first_row, skipped = divmod(start, row_bytes)
        rows = self._codes.read(rows=slice(first_row, math.ceil(stop / row_bytes)))
        return rows.flatten().view(torch.uint8)[skipped : skipped + stop - start]

    def _scales(self, start: int, stop: int) -> Tensor:
        """Return the scale of each of these elements of the flattened weight."""
        state = self.state
        first_block, skipped = divmod(start, state.blocksize)
        last_block = math.ceil(stop / state.blocksize)
        absmax = self._absmax.read(rows=slice(first_block, last_block))
        if state.nested_blocksize:
            nested_absmax, nested_table = self._nested
            outer = checked_scales(nested_absmax.read(torch.float32), nested_absmax)
            outer = outer[torch.arange(first_block, last_block) // state.nested_blocksize]
            absmax = nested_table.read(torch.float32)[absmax.int()] * outer + state.nested_offset
        scales = checked_scales(absmax.float(), self._absmax)
        return scales[:, None].expand(-1, state.blocksize).flatten()[skipped : skipped + stop - start]


def _check_vector(part: Stored, length: int, dtypes: Collection[str]) -> None:
    if part.shape != (length,) or part.dtype not in dtypes:
        raise misshapen(part, f"{next(iter(dtypes))} [{length}]")
