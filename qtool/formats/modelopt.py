"""NVIDIA ModelOpt's unified checkpoint, which TensorRT-LLM loads, and for FP8 vLLM too."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

import qtool
from qtool.errors import InputError
from qtool.formats.packed import misfit
from qtool.formats.stored import Quantized, Stored
from qtool.numerics.grids.fp8 import FP8, FP8_MAX
from qtool.numerics.weight import QuantizedWeight, Weight
from qtool.spec import Scheme
from qtool.spec.constraints import FormatConstraints, Shape, in_order

NAME = "modelopt"
FILE = "hf_quant_config.json"
ALGORITHMS = {  # int4 has groups too
    "FP8": Scheme(bits=8, groupsize=None, type="fp", activations="fp8-static"),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme(bits=8, groupsize=None, type="fp", activations="fp8"),
    "W4A16_AWQ": Scheme(bits=4, groupsize=None),
    "W4A8_AWQ": Scheme(bits=4, groupsize=None, activations="fp8-static"),
    "W8A8_SQ_PER_CHANNEL_PER_TOKEN_PLUGIN": Scheme(bits=8, groupsize=None, activations="int8"),
    "W8A16": Scheme(bits=8, groupsize=None),
}
_PARTS = ("weight", "weight_scale", "input_scale", "weight_scale_2", "pre_quant_scale")


def _algorithm(scheme: Scheme) -> str | None:
    if (scheme.bits == 4) != bool(scheme.groupsize):
        return None
    bare = scheme.model_copy(update={"groupsize": None})
    return next((name for name, known in ALGORITHMS.items() if known == bare), None)


def _obstacle(module: str, scheme: Scheme, shape: Shape) -> str | None:
    if not scheme.symmetric:
        return "zero points"
    if scheme.bits == 4 and shape[0] % 2:
        return "int4 in an odd number of rows"
    others = "any scheme but FP8, int8 per channel, and int4 in groups with float or static FP8 inputs"
    return in_order(scheme) or (None if _algorithm(scheme) else others)


CONSTRAINTS = FormatConstraints(
    "ModelOpt's format",
    _obstacle,
    '{"linear:fp8": {}}',
    uniform=True,
    floats=True,
    tables=(),
    one_static_scale=True,
)


def encode(name: str, weight: Weight) -> dict[str, Tensor]:
    if isinstance(weight, Tensor):
        own = re.sub(r"\.([kv])_scale$", r".\1_proj.\1_scale", name)
        return {own: weight if own == name else weight.reshape(())}
    scheme, scales = weight.scheme, weight.scales.float()
    if scheme.bits == 4:
        nibbles = weight.codes ^ 8  # two's complement
        parts = {"weight": nibbles[0::2] | nibbles[1::2] << 4, "weight_scale": scales}
    else:
        codes = weight.codes.view(FP8) if scheme.type == "fp" else (weight.codes ^ 128).view(torch.int8)
        parts = {"weight": codes, "weight_scale": scales[:, 0]}
    if _algorithm(scheme) == "FP8":
        if (scales != scales[0]).any():
            raise CONSTRAINTS.refusal(
                f"static FP8 with a scale for each row, which {name} has", "Export the float model with"
            )
        parts["weight_scale"] = scales[0, 0].clone()
    if weight.input_scale is not None:
        parts["input_scale"] = weight.input_scale.reshape(()).clone()
    if _algorithm(scheme) == "W4A8_AWQ":  # the kernel widens int4 to FP8, on one scale
        parts["weight_scale_2"] = 8 * scales.abs().max() / FP8_MAX
    if scheme.bits == 4 or scheme.activations == "int8":  # ours are folded into the layer before
        parts["pre_quant_scale"] = weight.scales.new_ones(weight.shape[1])
    return {name.removesuffix("weight") + part: tensor for part, tensor in parts.items()}


def describe(
    schemes: Mapping[str, Scheme], ignored: Sequence[str], embedding: str, kv_cache: bool = False
) -> dict[str, Any]:
    scheme = next(iter(schemes.values()))
    groups = {"group_size": scheme.groupsize, "has_zero_point": False, "pre_quant_scale": True}
    return {
        "quant_method": NAME,
        "producer": {
            "name": NAME,
            "version": f"qtool {qtool.__version__}",
        },  # loaders know the format by this name
        "quant_algo": _algorithm(scheme),
        **(groups if scheme.groupsize else {}),
        "ignore": list(ignored),
        **({"kv_cache_scheme": {"dynamic": False, "num_bits": 8, "type": "float"}} if kv_cache else {}),
    }


def beside(settings: Mapping[str, Any]) -> dict[str, Any]:
    same = {
        k: v
        for k, v in settings.items()
        if k in ("quant_algo", "group_size", "has_zero_point", "pre_quant_scale")
    }
    cache = "FP8" if "kv_cache_scheme" in settings else None
    quantization = same | {"kv_cache_quant_algo": cache, "exclude_modules": settings["ignore"]}
    return {FILE: {"producer": settings["producer"], "quantization": quantization}}


def find(settings: Any, stored: dict[str, Stored], source: object) -> tuple[dict[str, Quantized], bool]:
    inner = settings["quantization"] if isinstance(settings.get("quantization"), dict) else settings
    algorithm, cache = str(inner.get("quant_algo")), inner.get("kv_cache_quant_algo")
    if algorithm not in ALGORITHMS or cache not in (None, "FP8"):
        found = algorithm if algorithm not in ALGORITHMS else f"a cache in {cache}"
        raise InputError(f"{source} describes {found}, which qtool cannot read. Use the float model.")
    scales = [name for name in stored if name.endswith(("k_proj.k_scale", "v_proj.v_scale"))]
    for name in scales:
        stored[re.sub(r"[kv]_proj\.", "", name)] = stored.pop(name)
    modules = [name.removesuffix(".weight_scale") for name in stored if name.endswith(".weight_scale")]
    return {f"{m}.weight": _find(m, ALGORITHMS[algorithm], stored, source) for m in modules}, bool(scales)


def _find(module: str, scheme: Scheme, stored: Mapping[str, Stored], source: object) -> Quantized:
    parts = {part: stored[f"{module}.{part}"] for part in _PARTS if f"{module}.{part}" in stored}
    codes, scales = parts.get("weight"), parts["weight_scale"]
    dtype = "U8" if scheme.bits == 4 else "F8_E4M3" if scheme.type == "fp" else "I8"
    if (
        not codes
        or len(codes.shape) != 2
        or codes.dtype != dtype
        or scheme.static != ("input_scale" in parts)
    ):
        raise misfit(module, source)
    rows, width = codes.shape[0] * 8 // scheme.bits, codes.shape[1]
    groups = scales.shape[-1] if scheme.bits == 4 and scales.shape else 1
    if (
        not groups
        or width % groups
        or scales.shape not in ((rows, groups), *[(), (1,), (rows,)] * (scheme.bits == 8))
    ):
        raise misfit(module, source)
    if "pre_quant_scale" in parts and (parts["pre_quant_scale"].read() != 1).any():
        raise InputError(
            f"{module} scales its inputs (pre_quant_scale), which qtool cannot run. Use the float model."
        )
    scheme = scheme.model_copy(update={"groupsize": width // groups if scheme.bits == 4 else None})

    def read() -> QuantizedWeight:
        data = codes.read().view(torch.uint8)
        if scheme.bits == 4:
            data = torch.stack([data & 15, data >> 4], 1).flatten(0, 1)
        data = data if scheme.type == "fp" else data ^ (1 << scheme.bits - 1)
        input_scale = parts["input_scale"].read(torch.float32).reshape(-1) if scheme.static else None
        grid = scales.read().reshape(-1, groups).expand(rows, groups).contiguous()
        return QuantizedWeight(data, grid, None, scheme, input_scale)

    return Quantized((rows, width), scheme, (scales, *(t for t in parts.values() if t is not scales)), read)
