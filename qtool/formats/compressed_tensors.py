"""The compressed-tensors format, which vLLM and transformers load. A weight NAME has these tensors:

    NAME                     int8 or E4M3 [rows, columns]   for W8A8 and FP8
    NAME_packed, NAME_shape  int32 [rows, words], and [2]   for any other integer scheme
    NAME_scale               [rows, groups]
    NAME_zero_point          int32 [words, groups]          unless it is symmetric; packed along the rows
    NAME_g_idx               [columns]                      in some other tools' checkpoints
    MODULE.input_scale       [1]                            if its activations are static

NVFP4, MXFP4 and block FP8 have the codes and scales of `block_floats.py`, with FP4's codes in NAME_packed.
NVFP4 adds NAME_global_scale, and for its activations MODULE.input_global_scale. Both are divisors.

`compressed_tensors_config.py` writes and reads the config.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qtool.errors import InputError
from qtool.formats import block_floats
from qtool.formats.compressed_tensors_config import (
    FP8_LAYOUT,
    GRIDS,
    INT8_LAYOUT,
    NAME,
    Description,
    describe,
    is_packed,
    layout_of,
    read_description,
)
from qtool.formats.group_index import Grouping
from qtool.formats.packed import flip_sign_bit
from qtool.formats.stored import ALL, FLOATS, Quantized, Stored
from qtool.numerics.grids.fp8 import FP8
from qtool.numerics.grids.integer import symmetric_zero
from qtool.numerics.packing import pack_bits, unpack_bits
from qtool.numerics.weight import QuantizedWeight, Weight
from qtool.spec.constraints import FormatConstraints, Shape, in_order
from qtool.spec.grids import FLOAT8, INTEGER, NVFP4, WORD_BITS, packed_words
from qtool.spec.scheme import Scheme

__all__ = ["CONSTRAINTS", "GRIDS", "NAME", "Description", "beside", "describe", "encode", "find"]

KV_SCALES = (".k_scale", ".v_scale")  # These follow the name of an attention module.
_ALWAYS_LINEAR = ("_proj.weight", "lm_head.weight")


def _lacks(module: str, scheme: Scheme, shape: Shape) -> str | None:
    return in_order(scheme)


CONSTRAINTS = FormatConstraints(name=NAME, lacks=_lacks, grids=GRIDS, tables=("lm_head",))


class _Form(NamedTuple):
    """A shape that a tensor may have, with the dtype that it must then have, if that is fixed."""

    shape: tuple[int, ...]
    dtype: str | None = None

    def fits(self, tensor: Stored) -> bool:
        return tensor.shape == self.shape and self.dtype in (None, tensor.dtype)


_ONE_NUMBER = [_Form(()), _Form((1,))]


def input_scale_name(name: str) -> str:
    return f"{name.removesuffix('.weight')}.input_scale"


def _input_global_scale_name(name: str) -> str:
    return f"{name.removesuffix('.weight')}.input_global_scale"


def _input_zero_point_name(name: str) -> str:
    return f"{name.removesuffix('.weight')}.input_zero_point"


def encode(name: str, weight: Weight) -> dict[str, Tensor]:
    if isinstance(weight, Tensor):
        return {name: weight}
    scheme = weight.scheme
    if scheme.type in block_floats.GRIDS:
        return _encode_block_floats(name, weight)
    tensors = {f"{name}_scale": weight.scales}
    if layout_of(scheme) == FP8_LAYOUT:
        tensors[name] = weight.codes.view(FP8)
    elif layout_of(scheme) == INT8_LAYOUT:
        tensors[name] = flip_sign_bit(weight.codes, 8).view(torch.int8)
    else:
        tensors[f"{name}_packed"] = pack_bits(weight.codes, scheme.bits)
        tensors[f"{name}_shape"] = torch.tensor(weight.shape)
    if weight.zeros is not None:
        tensors[f"{name}_zero_point"] = pack_bits(weight.zeros.T, scheme.bits).T
    if scheme.static:
        assert weight.input_scale is not None
        # safetensors refuses tensors that share memory.
        tensors[input_scale_name(name)] = weight.input_scale.clone()
    return tensors


def _encode_block_floats(name: str, weight: QuantizedWeight) -> dict[str, Tensor]:
    scheme = weight.scheme
    tensors = {
        f"{name}_packed" if is_packed(scheme) else name: block_floats.stored_codes(weight),
        f"{name}_scale": block_floats.stored_scales(name, weight),
    }
    if scheme.type == NVFP4:
        tensors[f"{name}_global_scale"] = 1 / block_floats.global_scale(name, weight)
    if weight.input_scale is not None and scheme.activations == "nvfp4":
        tensors[_input_global_scale_name(name)] = 1 / weight.input_scale
    elif weight.input_scale is not None:
        tensors[input_scale_name(name)] = weight.input_scale.clone()
    return tensors


def beside(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {}


def find(settings: Any, stored: dict[str, Stored], source: object) -> tuple[dict[str, Quantized], bool]:
    description = read_description(settings, source)
    weights = {}
    for key, tensor in stored.items():
        name = key.removesuffix("_packed")
        if not name.endswith(".weight") or len(tensor.shape) != 2:
            continue
        # A config cannot show that a router or a table is no Linear, but then it has floats and no scales.
        is_float = key == name and tensor.dtype in FLOATS and f"{name}_scale" not in stored
        if is_float and not name.endswith(_ALWAYS_LINEAR):
            continue
        scheme = description.scheme(name.removesuffix(".weight"))
        if scheme and scheme.type in block_floats.GRIDS:
            weights[name] = _find_block_floats(name, scheme, stored)
        elif scheme:
            weights[name] = _find_weight(name, scheme, stored)
    return weights, description.fp8_cache


def _find_block_floats(name: str, scheme: Scheme, stored: Mapping[str, Stored]) -> Quantized:
    zero_points = [
        stored[key] for key in (f"{name}_zero_point", _input_zero_point_name(name)) if key in stored
    ]
    is_divided = scheme.activations == "nvfp4"
    parts = block_floats.Parts(
        codes=stored.get(f"{name}_packed" if is_packed(scheme) else name),
        scales=stored.get(f"{name}_scale"),
        global_scale=stored.get(f"{name}_global_scale"),
        input_scale=stored.get(_input_global_scale_name(name) if is_divided else input_scale_name(name)),
        divides=scheme.type == NVFP4,
        idle=tuple(zero_points),
    )
    weight = block_floats.find_weight(scheme, parts)
    if weight is None or any(map(_has_set_bits, zero_points)):
        raise _misfit(name, scheme)
    return weight


def _find_weight(name: str, scheme: Scheme, stored: Mapping[str, Stored]) -> Quantized:
    own_names = [name + suffix for suffix in ("_scale", "", "_packed", "_shape", "_zero_point", "_g_idx")]
    own_names += [input_scale_name(name), _input_zero_point_name(name)]
    parts = {key: stored[key] for key in own_names if key in stored}
    shape = _checked_shape(name, scheme, parts)
    decode = partial(_decode, name=name, scheme=scheme, shape=shape, parts=parts)
    return Quantized(
        shape=shape,
        scheme=_grouping(name, parts).regrouped(scheme) if scheme.ordered else scheme,
        tensors=tuple(parts.values()),
        read=partial(decode, ALL),
        read_rows=decode,
    )


def _checked_shape(name: str, scheme: Scheme, parts: Mapping[str, Stored]) -> Shape:
    """Return a quantized weight's shape, with which its tensors and its scheme must all agree."""
    size = _shape_from_groups(name, scheme, parts) or _recorded_shape(name, parts)

    # Some versions store zero points where there are none, with every byte zero.
    needless = [_input_zero_point_name(name)]
    if scheme.symmetric:
        needless.append(f"{name}_zero_point")
    needed = {key: part for key, part in parts.items() if key not in needless or _has_set_bits(part)}

    if len(size) == 2 and min(size) > 0 and size[1] % scheme.group(size[1]) == 0:
        shape = (size[0], size[1])
        allowed = _allowed_forms(name, scheme, shape, packed=name not in parts)
        if needed.keys() == allowed.keys() and all(
            any(form.fits(needed[key]) for form in forms) for key, forms in allowed.items()
        ):
            return shape
    raise _misfit(name, scheme)


def _shape_from_groups(name: str, scheme: Scheme, parts: Mapping[str, Stored]) -> tuple[int, ...]:
    """Return a packed weight's shape, if the headers show it.

    A large mixture of experts has tens of thousands of weights, and on the Hub each read is a request.
    """
    scales = parts.get(f"{name}_scale")
    if name in parts or scales is None or not scheme.groupsize or len(scales.shape) != 2:
        return ()
    rows, groups = scales.shape
    return (rows, groups * scheme.groupsize) if groups > 1 else ()


def _recorded_shape(name: str, parts: Mapping[str, Stored]) -> tuple[int, ...]:
    record = parts.get(f"{name}_shape")
    if record and record.shape == (2,):
        return tuple(record.read().long().tolist())
    return parts[name].shape if name in parts else ()


def _misfit(name: str, scheme: Scheme) -> InputError:
    with_g_idx = " (with g_idx)" if scheme.ordered else ""
    return InputError(
        f"The tensors of {name} do not fit together as {scheme}{with_g_idx}, "
        "which config.json says that they are. Quantize the original model again."
    )


def _has_set_bits(tensor: Stored) -> bool:
    return bool(tensor.read().view(-1).view(torch.uint8).any())


def _allowed_forms(name: str, scheme: Scheme, shape: Shape, *, packed: bool) -> dict[str, list[_Form]]:
    """Return the tensors that a weight must have, and the forms that each may take."""
    rows, width = shape
    groups = width // scheme.group(width)
    forms = {f"{name}_scale": [_Form((rows, groups))]}
    if groups == 1:
        forms[f"{name}_scale"] += _ONE_NUMBER
    if packed and scheme.type == INTEGER:
        forms[f"{name}_packed"] = [_Form((rows, words), "I32") for words in _word_counts(width, scheme.bits)]
        forms[f"{name}_shape"] = [_Form((2,))]
    else:
        forms[name] = [_Form(shape, "F8_E4M3" if scheme.type == FLOAT8 else "I8")]
    if not scheme.symmetric:
        packed_zeros = [_Form((words, groups), "I32") for words in _word_counts(rows, scheme.bits)]
        forms[f"{name}_zero_point"] = [_Form((rows, groups), "I8"), *packed_zeros]
    if scheme.ordered:
        forms[f"{name}_g_idx"] = [_Form((width,))]
    if scheme.static:
        forms[input_scale_name(name)] = _ONE_NUMBER
    return forms


def _word_counts(count: int, bits: int) -> tuple[int, int]:
    """Return the words that hold `count` codes: densely, and padded so that no code crosses a word's end.

    Versions of compressed-tensors before 0.18 pad.
    """
    return packed_words(count, bits), math.ceil(count / (WORD_BITS // bits))


def _unpack(data: Tensor, bits: int, count: int, *, padded: bool) -> Tensor:
    """Return the unsigned codes in rows of signed bytes, or of packed words."""
    if data.dtype == torch.int8:
        return data.view(torch.uint8) + symmetric_zero(bits)
    if not padded:
        return unpack_bits(data, bits, count)
    by_word = unpack_bits(data.reshape(-1, 1), bits, WORD_BITS // bits)
    return by_word.reshape(len(data), -1)[:, :count]


def _grouping(name: str, parts: Mapping[str, Stored]) -> Grouping:
    return Grouping.of(parts[f"{name}_g_idx"].read(), parts[f"{name}_scale"].shape[-1], name)


def _decode(
    rows: slice, *, name: str, scheme: Scheme, shape: Shape, parts: Mapping[str, Stored]
) -> QuantizedWeight:
    if _recorded_shape(name, parts) != shape:
        raise _misfit(name, scheme)
    row_count, width = shape
    data = parts[name if name in parts else f"{name}_packed"].read(rows=rows)
    padded = data.shape[1] != packed_words(width, scheme.bits)
    if scheme.type == FLOAT8:
        codes = data.view(torch.uint8)
    else:
        codes = _unpack(data, scheme.bits, width, padded=padded)

    stored_scales = parts[f"{name}_scale"]
    if len(stored_scales.shape) == 2:
        scales = stored_scales.read(rows=rows)
    else:  # One scale serves the whole weight.
        scales = stored_scales.read().reshape(1, 1).repeat(len(codes), 1)
    zeros = None
    if not scheme.symmetric:
        # The zeros are packed along the rows, so all of them are unpacked.
        by_group = _unpack(parts[f"{name}_zero_point"].read().T, scheme.bits, row_count, padded=padded)
        zeros = by_group.T[rows].contiguous()

    if scheme.ordered:
        grouping = _grouping(name, parts)
        weight = grouping.weight(codes, scales, zeros, grouping.regrouped(scheme))
    else:
        weight = QuantizedWeight(codes=codes, scales=scales, zeros=zeros, scheme=scheme)
    if scheme.static:
        return replace(weight, input_scale=parts[input_scale_name(name)].read(torch.float32).reshape(1))
    return weight
