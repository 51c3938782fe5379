"""qtool's own folder, which `quantize` writes and every export starts from. It holds weights on any grid.

A weight that compressed-tensors can describe is stored in that format, so most such folders are ordinary
compressed-tensors checkpoints. Any other weight NAME is stored field by field:

    NAME_codes        int32 [rows, words]     packed by `pack_bits`
    NAME_shape        int64 [2]               its rows and columns
    NAME_scales       [rows, groups]
    NAME_zeros        uint8 [rows, groups]    unless the scheme is symmetric
    NAME_input_scale  float32 [1]             if the scheme is static

The quantization_config then gives those modules' schemes under `SCHEMES_KEY`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from qtool.errors import InputError
from qtool.formats import compressed_tensors
from qtool.formats.names import PRIVATE_METHOD
from qtool.formats.packed import misfit
from qtool.formats.stored import Quantized, Stored
from qtool.numerics.packing import pack_bits, unpack_bits
from qtool.numerics.weight import QuantizedWeight, Weight
from qtool.spec import Scheme
from qtool.spec.constraints import ANY
from qtool.spec.grids import packed_words

NAME = PRIVATE_METHOD
CONSTRAINTS = ANY
SCHEMES_KEY = "qtool_schemes"

_PARTS = ("scales", "codes", "shape", "zeros", "input_scale")
_WIDEST_CODE = 8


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
    parts["shape"] = torch.tensor(weight.shape)
    if weight.input_scale is not None:
        parts["input_scale"] = weight.input_scale.clone()  # safetensors refuses tensors that share memory.
    return {f"{name}_{part}": tensor for part, tensor in parts.items()}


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
        return QuantizedWeight(
            codes=unpack_bits(parts["codes"].read(), scheme.bits, width),
            scales=parts["scales"].read(),
            zeros=None if scheme.symmetric else parts["zeros"].read(torch.uint8),
            scheme=scheme,
            input_scale=parts["input_scale"].read(torch.float32) if scheme.static else None,
        )

    return Quantized(shape=(rows, width), scheme=scheme, tensors=tuple(parts.values()), read=read)


def _fit_together(parts: Mapping[str, Stored], scheme: Scheme, rows: int, width: int) -> bool:
    if min(rows, width, scheme.bits, scheme.group(width)) < 1 or scheme.bits > _WIDEST_CODE:
        return False
    if width % scheme.group(width) or scheme.ordered:
        return False
    groups = width // scheme.group(width)
    expected = {"shape": (2,), "codes": (rows, packed_words(width, scheme.bits)), "scales": (rows, groups)}
    if not scheme.symmetric:
        expected["zeros"] = (rows, groups)
    if scheme.static:
        expected["input_scale"] = (1,)
    shapes = {part: tensor.shape for part, tensor in parts.items()}
    return shapes == expected and parts["codes"].dtype == "I32"
