"""NVIDIA ModelOpt's unified checkpoint, which TensorRT-LLM loads, and for FP8 and NVFP4 vLLM too.

A module has these tensors:

    weight            int8 or E4M3 [rows, columns]; for int4, uint8 [rows / 2, columns], the even row low
    weight_scale      float32: [rows, groups] for int4, one number for static FP8, and otherwise [rows]
    input_scale       one number, if its activations are static
    weight_scale_2    for W4A8, the one scale on which the kernel widens int4 to FP8
    pre_quant_scale   [columns], by which AWQ and SmoothQuant linears multiply their input

NVFP4, MXFP4 and block FP8 have the codes and scales of `block_floats.py`. NVFP4's global scale is then
`weight_scale_2`, and block FP8's scales have the shape [blocks of rows, 1, blocks of columns, 1].
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

import qtool
from qtool.errors import InputError
from qtool.formats import block_floats
from qtool.formats.packed import flip_sign_bit, misfit
from qtool.formats.stored import Quantized, Stored
from qtool.numerics.grids.fp8 import FP8, FP8_MAX
from qtool.numerics.weight import QuantizedWeight, Weight
from qtool.spec import Scheme
from qtool.spec.constraints import FormatConstraints, Shape, in_order
from qtool.spec.grids import FLOAT8, FP8_BLOCK, INTEGER, NVFP4

NAME = "modelopt"
SETTINGS_FILE = "hf_quant_config.json"

ALGORITHMS = {
    "FP8": Scheme(bits=8, groupsize=None, type=FLOAT8, activations="fp8-static"),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme(bits=8, groupsize=None, type=FLOAT8, activations="fp8"),
    "W4A16_AWQ": Scheme(bits=4, groupsize=None),
    "W4A8_AWQ": Scheme(bits=4, groupsize=None, activations="fp8-static"),
    "W8A8_SQ_PER_CHANNEL_PER_TOKEN_PLUGIN": Scheme(bits=8, groupsize=None, activations="int8"),
    "W8A16": Scheme(bits=8, groupsize=None),
    "NVFP4": block_floats.NVFP4_W4A4,
    "W4A16_NVFP4": block_floats.NVFP4_WEIGHTS,
    "MXFP4": block_floats.MXFP4_W4A4,
    "W4A16_MXFP4": block_floats.MXFP4_WEIGHTS,
    # Its name says "weights only", but servers round its activations. Not every release of TensorRT-LLM
    # knows the name in capitals.
    "fp8_pb_wo": block_floats.FP8_BLOCK_W8A8,
}
"""The scheme of each quant_algo. Those of int4 also have a group size, which may be any."""

_MIXED = "MIXED_PRECISION"  # Each module then has its own quant_algo, under `quantized_layers`.

_PARTS = ("weight_scale", "weight", "input_scale", "weight_scale_2", "pre_quant_scale")
_INT4_MAGNITUDE = 8


def _algorithm(scheme: Scheme) -> str | None:
    if scheme.type not in block_floats.GRIDS:
        if (scheme.bits == 4) != bool(scheme.groupsize):
            return None
        scheme = scheme.model_copy(update={"groupsize": None})
    return next((name for name, known in ALGORITHMS.items() if known == scheme), None)


def _lacks(module: str, scheme: Scheme, shape: Shape) -> str | None:
    if not scheme.symmetric:
        return "zero points"
    if scheme.type == INTEGER and scheme.bits == 4 and shape[0] % 2:
        return "int4 in an odd number of rows"
    if lacking := in_order(scheme):
        return lacking
    if _algorithm(scheme):
        return None
    if scheme.type in block_floats.GRIDS:
        return f"{scheme.grid_title} with {scheme.activations or 'float'} activations"
    return "any scheme but FP8, FP4, int8 per channel, and int4 in groups with float or static FP8 inputs"


CONSTRAINTS = FormatConstraints(
    name="ModelOpt's format",
    lacks=_lacks,
    grids=(INTEGER, FLOAT8, *block_floats.GRIDS),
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

    is_block_float = weight.scheme.type in block_floats.GRIDS
    parts = _block_float_parts(name, weight) if is_block_float else _parts(name, weight)
    if weight.input_scale is not None:
        parts["input_scale"] = weight.input_scale.reshape(()).clone()
    module = name.removesuffix(".weight")
    return {f"{module}.{part}": tensor for part, tensor in parts.items()}


def _block_float_parts(name: str, weight: QuantizedWeight) -> dict[str, Tensor]:
    scales = block_floats.stored_scales(name, weight)
    if weight.scheme.type == FP8_BLOCK:
        scales = scales[:, None, :, None]
    parts = {"weight": block_floats.stored_codes(weight), "weight_scale": scales}
    if weight.scheme.type == NVFP4:
        parts["weight_scale_2"] = block_floats.global_scale(name, weight).reshape(())
    return parts


def _parts(name: str, weight: QuantizedWeight) -> dict[str, Tensor]:
    scheme = weight.scheme
    scales = weight.scales.float()
    parts = {"weight": _encode_codes(weight), "weight_scale": scales if scheme.bits == 4 else scales[:, 0]}
    if _algorithm(scheme) == "FP8":
        if (scales != scales[0]).any():
            raise CONSTRAINTS.refusal(
                f"static FP8 with a scale for each row, which {name} has", "Export the float model with"
            )
        parts["weight_scale"] = scales[0, 0].clone()
    if _algorithm(scheme) == "W4A8_AWQ":
        parts["weight_scale_2"] = _INT4_MAGNITUDE * scales.abs().max() / FP8_MAX
    if scheme.bits == 4 or scheme.activations == "int8":
        # qtool folds its channel scales into the producer, so these are all one.
        parts["pre_quant_scale"] = weight.scales.new_ones(weight.shape[1])
    return parts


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
        settings["group_size"] = scheme.groupsize
    if scheme.groupsize and scheme.type == INTEGER:
        settings |= {"has_zero_point": False, "pre_quant_scale": True}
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
    cache = settings.get("kv_cache_quant_algo")
    if cache not in (None, "FP8"):
        raise _unreadable(f"a cache in {cache}", source)
    if settings.get("weight_scale_encoding"):
        raise _unreadable(f"scales in the encoding {settings['weight_scale_encoding']}", source)

    cache_scales = [name for name in stored if name.endswith(("k_proj.k_scale", "v_proj.v_scale"))]
    for name in cache_scales:
        stored[re.sub(r"[kv]_proj\.", "", name)] = stored.pop(name)
    modules = [name.removesuffix(".weight_scale") for name in stored if name.endswith(".weight_scale")]
    has_input_scales = any(name.endswith(".input_scale") for name in stored)
    weights = {}
    for module in modules:
        scheme = _scheme_of(module, settings, source)
        if scheme == block_floats.NVFP4_W4A4 and not has_input_scales:  # Early versions name both so.
            scheme = block_floats.NVFP4_WEIGHTS
        find_weight = _find_block_floats if scheme.type in block_floats.GRIDS else _find_weight
        weights[f"{module}.weight"] = find_weight(module, scheme, stored, source)
    return weights, bool(cache_scales)


def _unreadable(found: str, source: object) -> InputError:
    return InputError(f"{source} describes {found}, which qtool cannot read. Use the float model.")


def _scheme_of(module: str, settings: Mapping[str, Any], source: object) -> Scheme:
    algorithm = str(settings.get("quant_algo")).upper()
    by_module = settings.get("quantized_layers")
    if algorithm == _MIXED and isinstance(by_module, dict):
        experts = re.sub(r"(?<=\.experts)\..*", "", module)  # One entry may stand for a block's experts.
        entry = by_module.get(module, by_module.get(experts))
        if not isinstance(entry, dict):
            raise misfit(module, source)
        algorithm = str(entry.get("quant_algo")).upper()
    scheme = ALGORITHMS.get(algorithm) or ALGORITHMS.get(algorithm.lower())
    if scheme is None:
        raise _unreadable(algorithm, source)
    return scheme


def _check_inputs_are_unscaled(module: str, factors: Stored | None) -> None:
    if factors and (factors.read() != 1).any():
        raise InputError(
            f"{module} scales its inputs (pre_quant_scale), which qtool cannot run. Use the float model."
        )


def _find_block_floats(
    module: str, scheme: Scheme, stored: Mapping[str, Stored], source: object
) -> Quantized:
    found = {part: stored.get(f"{module}.{part}") for part in _PARTS}
    _check_inputs_are_unscaled(module, found["pre_quant_scale"])
    # Some versions store an input scale for weights alone too, which no server reads.
    idle = [found["pre_quant_scale"], None if scheme.static else found["input_scale"]]
    parts = block_floats.Parts(
        codes=found["weight"],
        scales=found["weight_scale"],
        global_scale=found["weight_scale_2"],
        input_scale=found["input_scale"] if scheme.static else None,
        idle=tuple(filter(None, idle)),
    )
    weight = block_floats.find_weight(scheme, parts)
    if weight is None:
        raise misfit(module, source)
    return weight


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
    _check_inputs_are_unscaled(module, parts.get("pre_quant_scale"))

    def read() -> QuantizedWeight:
        return QuantizedWeight(
            codes=_decode_codes(codes.read(), scheme),
            scales=scales.read().reshape(-1, groups).expand(rows, groups).contiguous(),
            zeros=None,
            scheme=scheme,
            input_scale=parts["input_scale"].read(torch.float32).reshape(-1) if scheme.static else None,
        )

    return Quantized(shape=(rows, width), scheme=scheme, tensors=tuple(parts.values()), read=read)
