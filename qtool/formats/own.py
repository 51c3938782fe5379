"""qtool's own folder, which `quantize` writes and every export starts from. It holds weights on any grid.

A weight that compressed-tensors can describe is stored in that format, so most such folders are ordinary
compressed-tensors checkpoints. Any other weight NAME is stored field by field:

    NAME_codes          int32 [rows, words]     packed by `pack_bits`
    NAME_shape          int64 [2]               its rows and columns
    NAME_scales         [rows, groups]
    NAME_zeros          uint8 [rows, groups]    unless the scheme is symmetric
    NAME_offsets        [rows, groups]          if the grid has offsets
    NAME_super_scales   [rows, blocks]          with two levels of scales
    NAME_super_offsets  [rows, blocks]          with two levels of scales, if the grid has offsets
    NAME_input_scale    float32 [1]             if the scheme is static

With two levels of scales, `NAME_scales` and `NAME_offsets` are integers of a few bits. They are then packed
as one row, int32 [1, words], so that the weight is as small as in GGUF. A signed one is first raised by half
its range.

The quantization_config then gives those modules' schemes under `SCHEMES_KEY`.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from qtool.errors import InputError
from qtool.formats import compressed_tensors
from qtool.formats.names import PRIVATE_METHOD
from qtool.formats.packed import misfit
from qtool.formats.stored import FLOATS, Quantized, Stored
from qtool.numerics.grids import StoredParams
from qtool.numerics.grids.two_level import sub_scale_range
from qtool.numerics.packing import pack_bits, unpack_bits
from qtool.numerics.weight import QuantizedWeight, Weight
from qtool.spec import Scheme
from qtool.spec.constraints import ANY
from qtool.spec.grids import SUPER_BLOCK, packed_words

NAME = PRIVATE_METHOD
CONSTRAINTS = ANY
SCHEMES_KEY = "qtool_schemes"

_PARTS = (*StoredParams._fields, "codes", "shape", "input_scale")
_SUB_SCALES = ("scales", "offsets")
_WIDEST_CODE = 8


class _Form(NamedTuple):
    shape: tuple[int, ...]
    dtypes: Collection[str]


def _is_compressed_tensors(scheme: Scheme) -> bool:
    return scheme.type in compressed_tensors.GRIDS


def is_standard(schemes: Mapping[str, Scheme], embedding: str) -> bool:
    """Return whether other programs can load a folder whose modules have these schemes."""
    return embedding not in schemes and all(map(_is_compressed_tensors, schemes.values()))


def encode(name: str, weight: Weight) -> dict[str, Tensor]:
    if isinstance(weight, Tensor) or _is_compressed_tensors(weight.scheme):
        return compressed_tensors.encode(name, weight)
    parts = weight.tensors()
    parts["codes"] = pack_bits(weight.codes, weight.scheme.bits)
    if sub_scale_bits := weight.scheme.grid_info.sub_scale_bits:
        for part in parts.keys() & _SUB_SCALES:
            raised = parts[part].short() - _least_sub_scale(weight.scheme)
            parts[part] = pack_bits(raised.to(torch.uint8).reshape(1, -1), sub_scale_bits)
    parts["shape"] = torch.tensor(weight.shape)
    if weight.input_scale is not None:
        parts["input_scale"] = weight.input_scale.clone()  # safetensors refuses tensors that share memory.
    return {f"{name}_{part}": tensor for part, tensor in parts.items()}


def _least_sub_scale(scheme: Scheme) -> int:
    return sub_scale_range(scheme)[0]


def describe(
    schemes: Mapping[str, Scheme], ignored: Sequence[str], embedding: str, fp8_cache: bool = False
) -> dict[str, Any]:
    standard = {module: scheme for module, scheme in schemes.items() if _is_compressed_tensors(scheme)}
    others = {module: scheme.model_dump() for module, scheme in schemes.items() if module not in standard}
    settings = compressed_tensors.describe(standard, [*ignored, *others], embedding, fp8_cache)
    if others:
        settings |= {"quant_method": PRIVATE_METHOD, SCHEMES_KEY: others}
    return settings


def beside(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {}


def find(settings: Any, stored: dict[str, Stored], source: object) -> tuple[dict[str, Quantized], bool]:
    try:
        schemes = TypeAdapter(dict[str, Scheme]).validate_python(settings[SCHEMES_KEY])
    except ValidationError:
        raise InputError(
            f"{source} describes a scheme that this qtool does not know. Upgrade it, or use the float model."
        ) from None
    weights, fp8_cache = compressed_tensors.find(settings, stored, source)
    for module, scheme in schemes.items():
        name = f"{module}.weight"
        weights[name] = _find_weight(name, scheme, stored, source)
    return weights, fp8_cache


def _find_weight(name: str, scheme: Scheme, stored: Mapping[str, Stored], source: object) -> Quantized:
    parts = {part: stored[f"{name}_{part}"] for part in _PARTS if f"{name}_{part}" in stored}
    if "shape" not in parts or parts["shape"].shape != (2,):
        raise misfit(name, source)
    rows, width = parts["shape"].read().long().tolist()
    if not _fit_together(parts, scheme, rows, width):
        raise misfit(name, source)

    def read() -> QuantizedWeight:
        params = {part: parts[part].read() for part in StoredParams._fields if part in parts}
        if sub_scale_bits := scheme.grid_info.sub_scale_bits:
            least = _least_sub_scale(scheme)
            for part in params.keys() & _SUB_SCALES:
                raised = unpack_bits(params[part], sub_scale_bits, rows * width // scheme.group(width))
                integers = raised.reshape(rows, -1).short() + least
                params[part] = integers.to(torch.int8 if least else torch.uint8)
        return QuantizedWeight(
            codes=unpack_bits(parts["codes"].read(), scheme.bits, width),
            scheme=scheme,
            input_scale=parts["input_scale"].read(torch.float32) if scheme.static else None,
            **StoredParams(**params)._asdict(),
        )

    return Quantized(shape=(rows, width), scheme=scheme, tensors=tuple(parts.values()), read=read)


def _fit_together(parts: Mapping[str, Stored], scheme: Scheme, rows: int, width: int) -> bool:
    if min(rows, width, scheme.bits, scheme.group(width)) < 1 or scheme.bits > _WIDEST_CODE:
        return False
    if not scheme.fits(width) or scheme.ordered or _is_compressed_tensors(scheme):
        return False
    if not (scheme.symmetric or scheme.grid_info.has_zero_points):
        return False
    forms = _forms(scheme, rows, width)
    if parts.keys() != forms.keys():
        return False
    return all(
        parts[part].shape == form.shape and parts[part].dtype in form.dtypes for part, form in forms.items()
    )


def _forms(scheme: Scheme, rows: int, width: int) -> dict[str, _Form]:
    """Return the parts that a weight has, each with its shape and the dtypes that it may be."""
    info = scheme.grid_info
    groups = width // scheme.group(width)
    forms = {
        "shape": _Form((2,), ["I64"]),
        "codes": _Form((rows, packed_words(width, scheme.bits)), ["I32"]),
        "scales": _Form((rows, groups), FLOATS),
    }
    if info.sub_scale_bits:
        forms["scales"] = _Form((1, packed_words(rows * groups, info.sub_scale_bits)), ["I32"])
        forms["super_scales"] = _Form((rows, width // SUPER_BLOCK), ["F16"])
        if info.has_offsets:
            forms["super_offsets"] = forms["super_scales"]
    if info.has_offsets:
        forms["offsets"] = forms["scales"]
    if not scheme.symmetric:
        forms["zeros"] = _Form((rows, groups), ["U8"])
    if scheme.static:
        forms["input_scale"] = _Form((1,), FLOATS)
    return forms
