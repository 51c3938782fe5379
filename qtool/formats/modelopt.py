"""NVIDIA ModelOpt's unified checkpoint, which TensorRT-LLM loads, and for FP8 vLLM too.

A module has these tensors:

    weight            int8 or E4M3 [rows, columns]; for int4, uint8 [rows / 2, columns], the even row low
    weight_scale      float32: [rows, groups] for int4, one number for static FP8, and otherwise [rows]
    input_scale       one number, if its activations are static
    weight_scale_2    for W4A8, the one scale on which the kernel widens int4 to FP8
    pre_quant_scale   [columns], by which AWQ and SmoothQuant linears multiply their input
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

import qtool
from qtool.errors import InputError
from qtool.formats.packed import flip_sign_bit, misfit
from qtool.formats.stored import Quantized, Stored
from qtool.numerics.grids.fp8 import FP8, FP8_MAX
from qtool.numerics.weight import QuantizedWeight, Weight
from qtool.spec import Scheme
from qtool.spec.constraints import FormatConstraints, Shape, in_order
from qtool.spec.grids import FLOAT8, INTEGER

NAME = "modelopt"
SETTINGS_FILE = "hf_quant_config.json"

ALGORITHMS = {
    "FP8": Scheme(bits=8, groupsize=None, type=FLOAT8, activations="fp8-static"),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme(bits=8, groupsize=None, type=FLOAT8, activations="fp8"),
    "W4A16_AWQ": Scheme(bits=4, groupsize=None),
    "W4A8_AWQ": Scheme(bits=4, groupsize=None, activations="fp8-static"),
    "W8A8_SQ_PER_CHANNEL_PER_TOKEN_PLUGIN": Scheme(bits=8, groupsize=None, activations="int8"),
    "W8A16": Scheme(bits=8, groupsize=None),
}
"""The scheme of each quant_algo. Those of four bits also have a group size, which may be any."""

_PARTS = ("weight_scale", "weight", "input_scale", "weight_scale_2", "pre_quant_scale")
_INT4_MAGNITUDE = 8


def _algorithm(scheme: Scheme) -> str | None:
    if (scheme.bits == 4) != bool(scheme.groupsize):
        return None
    ungrouped = scheme.model_copy(update={"groupsize": None})
    return next((name for name, known in ALGORITHMS.items() if known == ungrouped), None)


def _lacks(module: str, scheme: Scheme, shape: Shape) -> str | None:
    if not scheme.symmetric:
        return "zero points"
    if scheme.bits == 4 and shape[0] % 2:
        return "int4 in an odd number of rows"
    if lacking := in_order(scheme):
        return lacking
    if _algorithm(scheme) is None:
        return "any scheme but FP8, int8 per channel, and int4 in groups with float or static FP8 inputs"
    return None


CONSTRAINTS = FormatConstraints(
    name="ModelOpt's format",
    lacks=_lacks,
    grids=(INTEGER, FLOAT8),
    example='{"linear:fp8": {}}',
    uniform=True,
    floats=True,
    tables=(),
    one_static_scale=True,
    signed_scales=False,
)


def encode(name: str, weight: Weight) -> dict[str, Tensor]:
    if isinstance(weight, Tensor):
        # A cache's scale belongs to the projection, as in self_attn.k_proj.k_scale.
        renamed = re.sub(r"\.([kv])_scale$", r".\1_proj.\1_scale", name)
        return {name: weight} if renamed == name else {renamed: weight.reshape(())}

    scheme = weight.scheme
    scales = weight.scales.float()
    parts = {"weight": _encode_codes(weight), "weight_scale": scales if scheme.bits == 4 else scales[:, 0]}
    if _algorithm(scheme) == "FP8":
        if (scales != scales[0]).any():
            raise CONSTRAINTS.refusal(
                f"static FP8 with a scale for each row, which {name} has", "Export the float model with"
            )
        parts["weight_scale"] = scales[0, 0].clone()
    if weight.input_scale is not None:
        parts["input_scale"] = weight.input_scale.reshape(()).clone()
    if _algorithm(scheme) == "W4A8_AWQ":
        parts["weight_scale_2"] = _INT4_MAGNITUDE * scales.abs().max() / FP8_MAX
    if scheme.bits == 4 or scheme.activations == "int8":
        # qtool folds its channel scales into the producer, so these are all one.
        parts["pre_quant_scale"] = weight.scales.new_ones(weight.shape[1])
    module = name.removesuffix(".weight")
    return {f"{module}.{part}": tensor for part, tensor in parts.items()}


def _encode_codes(weight: QuantizedWeight) -> Tensor:
    if weight.scheme.type == FLOAT8:
        return weight.codes.view(FP8)
    signed = flip_sign_bit(weight.codes, weight.scheme.bits)
    if weight.scheme.bits == 4:
        return signed[0::2] | (signed[1::2] << 4)
    return signed.view(torch.int8)


def _decode_codes(data: Tensor, scheme: Scheme) -> Tensor:
    data = data.view(torch.uint8)
    if scheme.type == FLOAT8:
        return data
    if scheme.bits == 4:
        data = torch.stack([data & 0xF, data >> 4], 1).flatten(0, 1)
    return flip_sign_bit(data, scheme.bits)


def _codes_dtype(scheme: Scheme) -> str:
    if scheme.type == FLOAT8:
        return "F8_E4M3"
    return "U8" if scheme.bits == 4 else "I8"


def describe(
    schemes: Mapping[str, Scheme], ignored: Sequence[str], embedding: str, fp8_cache: bool = False
) -> dict[str, Any]:
    scheme = next(iter(schemes.values()))
    settings: dict[str, Any] = {
        "quant_method": NAME,
        # Loaders know the format by the producer's name.
        "producer": {"name": NAME, "version": f"qtool {qtool.__version__}"},
        "quant_algo": _algorithm(scheme),
    }
    if scheme.groupsize:
        settings |= {"group_size": scheme.groupsize, "has_zero_point": False, "pre_quant_scale": True}
    settings["ignore"] = list(ignored)
    if fp8_cache:
        settings["kv_cache_scheme"] = {"dynamic": False, "num_bits": 8, "type": "float"}
    return settings


def beside(settings: Mapping[str, Any]) -> dict[str, Any]:
    repeated = ("quant_algo", "group_size", "has_zero_point", "pre_quant_scale")
    quantization = {key: settings[key] for key in repeated if key in settings}
    quantization["kv_cache_quant_algo"] = "FP8" if "kv_cache_scheme" in settings else None
    quantization["exclude_modules"] = settings["ignore"]
    return {SETTINGS_FILE: {"producer": settings["producer"], "quantization": quantization}}


def find(settings: Any, stored: dict[str, Stored], source: object) -> tuple[dict[str, Quantized], bool]:
    if isinstance(settings.get("quantization"), dict):  # This is the form that SETTINGS_FILE has.
        settings = settings["quantization"]
    algorithm = str(settings.get("quant_algo"))
    cache = settings.get("kv_cache_quant_algo")
    if algorithm not in ALGORITHMS or cache not in (None, "FP8"):
        found = algorithm if algorithm not in ALGORITHMS else f"a cache in {cache}"
        raise InputError(f"{source} describes {found}, which qtool cannot read. Use the float model.")

    cache_scales = [name for name in stored if name.endswith(("k_proj.k_scale", "v_proj.v_scale"))]
    for name in cache_scales:
        stored[re.sub(r"[kv]_proj\.", "", name)] = stored.pop(name)
    modules = [name.removesuffix(".weight_scale") for name in stored if name.endswith(".weight_scale")]
    scheme = ALGORITHMS[algorithm]
    weights = {f"{module}.weight": _find_weight(module, scheme, stored, source) for module in modules}
    return weights, bool(cache_scales)


def _find_weight(module: str, scheme: Scheme, stored: Mapping[str, Stored], source: object) -> Quantized:
    parts = {part: stored[f"{module}.{part}"] for part in _PARTS if f"{module}.{part}" in stored}
    codes = parts.get("weight")
    scales = parts["weight_scale"]
    if codes is None or len(codes.shape) != 2 or codes.dtype != _codes_dtype(scheme):
        raise misfit(module, source)
    if scheme.static != ("input_scale" in parts):
        raise misfit(module, source)

    rows = codes.shape[0] * 8 // scheme.bits
    width = codes.shape[1]
    if scheme.bits == 4:
        groups = scales.shape[-1] if scales.shape else 0
        if groups == 0 or width % groups or scales.shape != (rows, groups):
            raise misfit(module, source)
        scheme = scheme.model_copy(update={"groupsize": width // groups})
    else:
        groups = 1
        if scales.shape not in ((), (1,), (rows,), (rows, 1)):
            raise misfit(module, source)
    if "pre_quant_scale" in parts and (parts["pre_quant_scale"].read() != 1).any():
        raise InputError(
            f"{module} scales its inputs (pre_quant_scale), which qtool cannot run. Use the float model."
        )

    def read() -> QuantizedWeight:
        return QuantizedWeight(
            codes=_decode_codes(codes.read(), scheme),
            scales=scales.read().reshape(-1, groups).expand(rows, groups).contiguous(),
            zeros=None,
            scheme=scheme,
            input_scale=parts["input_scale"].read(torch.float32).reshape(-1) if scheme.static else None,
        )

    return Quantized(shape=(rows, width), scheme=scheme, tensors=tuple(parts.values()), read=read)
