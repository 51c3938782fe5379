"""Reading `quant_method: fp8`, as AutoFP8, transformers and DeepSeek write it.

It has a scale for each tensor, row or block of 128 x 128. `qtool.checkpoint.dequantized` takes other blocks.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from qtool.errors import InputError
from qtool.formats import block_floats
from qtool.formats.packed import misfit
from qtool.formats.stored import Quantized, Stored
from qtool.numerics.weight import QuantizedWeight
from qtool.spec.grids import FLOAT8
from qtool.spec.scheme import Activations, Scheme

NAME = "fp8"

# Each pair has AutoFP8's name and then transformers'. `weight_scale_inv` multiplies, despite its name.
_WEIGHT_SCALES = ("weight_scale", "weight_scale_inv")
_INPUT_SCALES = ("input_scale", "activation_scale")
# A cache's scale is named after the attention module, or else after its k_proj or v_proj.
_CACHE_SCALE = re.compile(
    r"(?P<attention>.*\.self_attn)\.(?:(?P<projection>[kv])_proj\.(?:output|[kv])|(?P<letters>k|v|kv))_scale"
)
_OTHER_ATTENTION_TENSOR = re.compile(r".*\.self_attn\.((q|prob)_scale|[qkv]_zero_point)")


def is_for_attention(name: str) -> bool:
    """Return whether a tensor only says how a server should round the cache, or what attention multiplies."""
    return bool(_CACHE_SCALE.fullmatch(name) or _OTHER_ATTENTION_TENSOR.fullmatch(name))


def find(settings: Any, stored: dict[str, Stored], source: object) -> tuple[dict[str, Quantized], bool]:
    activations = settings.get("activation_scheme") or "dynamic"
    if activations not in ("dynamic", "static"):
        raise InputError(
            f"{source} describes the activation_scheme {activations}, which qtool cannot read. "
            "Use the float model."
        )
    rounding: Activations = "fp8-static" if activations == "static" else "fp8"
    scheme = Scheme(bits=8, groupsize=None, type=FLOAT8, activations=rounding)
    has_cache = _rename_cache_scales(stored)
    names = [
        name for name, tensor in stored.items() if name.endswith(".weight") and tensor.dtype == "F8_E4M3"
    ]
    find_weight = _find_weight
    if settings.get("weight_block_size"):
        scheme = block_floats.FP8_BLOCK_W8A8
        find_weight = _find_blocks
    weights = {name: find_weight(name.removesuffix(".weight"), scheme, stored, source) for name in names}
    return weights, has_cache


def _rename_cache_scales(stored: dict[str, Stored]) -> bool:
    """Give an FP8 cache's scales our names. Early files have one, `kv_scale`, for keys and values alike."""
    matches = [match for match in map(_CACHE_SCALE.fullmatch, stored) if match]
    for match in matches:
        scale = stored.pop(match[0])
        for letter in match["projection"] or match["letters"]:
            stored[f"{match['attention']}.{letter}_scale"] = replace(scale)
    return bool(matches)


def _part(module: str, spellings: tuple[str, ...], stored: Mapping[str, Stored]) -> Stored | None:
    return next((stored[f"{module}.{name}"] for name in spellings if f"{module}.{name}" in stored), None)


def _find_blocks(module: str, scheme: Scheme, stored: Mapping[str, Stored], source: object) -> Quantized:
    parts = block_floats.Parts(codes=stored[f"{module}.weight"], scales=_part(module, _WEIGHT_SCALES, stored))
    weight = block_floats.find_weight(scheme, parts)
    if weight is None:
        raise misfit(module, source)
    return weight


def _find_weight(module: str, scheme: Scheme, stored: Mapping[str, Stored], source: object) -> Quantized:
    codes = stored[f"{module}.weight"]
    scales = _part(module, _WEIGHT_SCALES, stored)
    input_scale = _part(module, _INPUT_SCALES, stored)
    if len(codes.shape) != 2 or scales is None or scheme.static != (input_scale is not None):
        raise misfit(module, source)
    rows, width = codes.shape
    if scales.shape not in ((), (1,), (1, 1), (rows,), (rows, 1)):
        raise misfit(module, source)

    def read() -> QuantizedWeight:
        return QuantizedWeight(
            codes=codes.read().view(torch.uint8),
            scales=scales.read().reshape(-1, 1).expand(rows, 1).contiguous(),
            zeros=None,
            scheme=scheme,
            input_scale=input_scale.read(torch.float32).reshape(-1) if input_scale else None,
        )

    tensors = tuple(part for part in (scales, codes, input_scale) if part)
    return Quantized(shape=(rows, width), scheme=scheme, tensors=tensors, read=read)
