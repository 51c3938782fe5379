"""The compressed-tensors format, which vLLM and transformers load: a weight's tensors, and the config."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from qtool.errors import InputError
from qtool.formats.group_index import Grouping
from qtool.formats.names import PRIVATE_METHOD
from qtool.formats.stored import Quantized, Stored
from qtool.numerics.grids.fp8 import FP8
from qtool.numerics.packing import pack_bits, unpack_bits
from qtool.numerics.weight import QuantizedWeight, Weight
from qtool.spec.constraints import FormatConstraints, in_order
from qtool.spec.keys import BITS
from qtool.spec.scheme import Activations, Scheme
from qtool.system import input_limits

NAME = "compressed-tensors"
CONSTRAINTS = FormatConstraints(NAME, lambda module, scheme, shape: in_order(scheme), tables=("lm_head",))
PACKED, INTEGER, FLOAT = "pack-quantized", "int-quantized", "float-quantized"
KV_SCALES = (".k_scale", ".v_scale")  # after an attention module's name

_TOKENS = {"num_bits": 8, "strategy": "token", "dynamic": True}
_ACTIVATIONS: dict[Activations, dict[str, Any]] = {
    "int8": {"type": "int", "symmetric": True, **_TOKENS},
    "int8-asym": {"type": "int", "symmetric": False, **_TOKENS},
    "fp8": {"type": "float", "symmetric": True, **_TOKENS},
    "fp8-static": {"type": "float", "symmetric": True, "num_bits": 8, "strategy": "tensor", "dynamic": False},
}


def format_of(scheme: Scheme) -> str:
    if scheme.type == "fp":
        return FLOAT
    w8a8 = scheme.bits == 8 and scheme.symmetric and scheme.activations in ("int8", "int8-asym")
    return INTEGER if w8a8 else PACKED


def input_scale_name(name: str) -> str:
    return f"{name.removesuffix('.weight')}.input_scale"


def encode(name: str, weight: Weight) -> dict[str, Tensor]:
    if isinstance(weight, Tensor):
        return {name: weight}
    scheme, tensors = weight.scheme, {f"{name}_scale": weight.scales}
    if format_of(scheme) == FLOAT:
        tensors[name] = weight.codes.view(FP8)
    elif format_of(scheme) == INTEGER:
        tensors[name] = (weight.codes ^ 128).view(torch.int8)
    else:
        tensors[f"{name}_packed"] = pack_bits(weight.codes, scheme.bits)
        tensors[f"{name}_shape"] = torch.tensor(weight.shape)
    if weight.zeros is not None:
        tensors[f"{name}_zero_point"] = pack_bits(weight.zeros.T, scheme.bits).T
    if scheme.static:
        assert weight.input_scale is not None
        tensors[input_scale_name(name)] = weight.input_scale.clone()  # safetensors refuses shared memory
    return tensors


def find(settings: Any, stored: dict[str, Stored], source: object) -> tuple[dict[str, Quantized], bool]:
    description, found = read_description(settings, source), {}
    for key, tensor in stored.items():
        name = key.removesuffix("_packed")
        if (
            name.endswith(".weight")
            and len(tensor.shape) == 2
            and (scheme := description.scheme(name.removesuffix(".weight")))
        ):
            found[name] = _find(name, scheme, stored)
    return found, description.kv_cache


def _find(name: str, scheme: Scheme, stored: Mapping[str, Stored]) -> Quantized:
    shape = shape_of(name, scheme, stored)
    parts = tuple(stored[each] for each in _names(name) if each in stored)
    return Quantized(shape, _regrouped(name, scheme, stored)[0], parts, lambda: decode(name, scheme, stored))


def _names(name: str) -> list[str]:
    own = [name + suffix for suffix in ("_scale", "", "_packed", "_shape", "_zero_point", "_g_idx")]
    return [*own, input_scale_name(name), input_scale_name(name).replace("_scale", "_zero_point")]


def shape_of(name: str, scheme: Scheme, stored: Mapping[str, Stored]) -> tuple[int, int]:
    """A quantized weight's shape, which its tensors and its scheme must all agree with."""
    found = {each: stored[each] for each in _names(name) if each in stored}
    size: Sequence[int] = found[name].shape if name in found else ()
    if (record := found.get(f"{name}_shape")) and record.shape == (2,):
        size = record.read().long().tolist()
    for each in [
        each for each in found if each.endswith("_zero_point") and (scheme.symmetric or ".input_" in each)
    ]:
        if not found[each].read().view(-1).view(torch.uint8).any():  # some versions store them needlessly
            del found[each]
    if len(size) == 2 and min(size) > 0 and size[1] % scheme.group(size[1]) == 0:
        expected = _forms(name, scheme, size[0], size[1], packed=name not in found)
        if found.keys() == expected.keys() and all(
            {(found[each].dtype, found[each].shape), (None, found[each].shape)} & forms
            for each, forms in expected.items()
        ):
            return size[0], size[1]
    raise InputError(
        f"The tensors of {name} do not fit together as {scheme}{' (with g_idx)' * scheme.ordered}, "
        "which config.json says that they are. Quantize the original model again."
    )


def _forms(
    name: str, scheme: Scheme, rows: int, width: int, packed: bool
) -> dict[str, set[tuple[str | None, tuple[int, ...]]]]:
    """For each tensor, the dtypes (where they are fixed) and shapes that it may have."""
    groups = width // scheme.group(width)
    single: set[tuple[str | None, tuple[int, ...]]] = {(None, ()), (None, (1,))}
    forms = {f"{name}_scale": {(None, (rows, groups)), *(single if groups == 1 else ())}}
    if packed and scheme.type == "int":
        forms[f"{name}_packed"] = {("I32", (rows, words)) for words in _words(width, scheme.bits)}
        forms[f"{name}_shape"] = {(None, (2,))}
    else:
        forms[name] = {("F8_E4M3" if scheme.type == "fp" else "I8", (rows, width))}
    if not scheme.symmetric:
        forms[f"{name}_zero_point"] = {
            ("I8", (rows, groups)),
            *(("I32", (n, groups)) for n in _words(rows, scheme.bits)),
        }
    if scheme.ordered:
        forms[f"{name}_g_idx"] = {(None, (width,))}
    if scheme.static:
        forms[input_scale_name(name)] = single
    return forms


def _words(count: int, bits: int) -> tuple[int, int]:
    """Densely packed, and as before version 0.18, when no code crossed a word's end."""
    return -(-count * bits // 32), -(-count // (32 // bits))


def _unpacked(data: Tensor, bits: int, count: int, padded: bool) -> Tensor:
    if data.dtype == torch.int8:
        return data.view(torch.uint8) + (1 << bits - 1)
    if not padded:
        return unpack_bits(data, bits, count)
    return unpack_bits(data.reshape(-1, 1), bits, 32 // bits).reshape(len(data), -1)[:, :count]


def _regrouped(name: str, scheme: Scheme, stored: Mapping[str, Stored]) -> tuple[Scheme, Grouping | None]:
    if not scheme.ordered:
        return scheme, None
    grouping = Grouping.of(stored[f"{name}_g_idx"].read(), stored[f"{name}_scale"].shape[-1], name)
    return grouping.regrouped(scheme), grouping


def decode(name: str, scheme: Scheme, stored: Mapping[str, Stored]) -> QuantizedWeight:
    rows, width = shape_of(name, scheme, stored)
    data = stored[name if name in stored else f"{name}_packed"].read()
    padded = data.shape[1] != _words(width, scheme.bits)[0]
    codes = data.view(torch.uint8) if scheme.type == "fp" else _unpacked(data, scheme.bits, width, padded)
    scales, zeros = stored[f"{name}_scale"].read(), None
    scales = scales if scales.dim() == 2 else scales.reshape(1, 1).repeat(rows, 1)
    if not scheme.symmetric:
        zeros = _unpacked(stored[f"{name}_zero_point"].read().T, scheme.bits, rows, padded).T.contiguous()
    input_scale = stored[input_scale_name(name)].read(torch.float32).reshape(1) if scheme.static else None
    scheme, grouping = _regrouped(name, scheme, stored)
    weight = (
        grouping.weight(codes, scales, zeros, scheme)
        if grouping
        else QuantizedWeight(codes, scales, zeros, scheme)
    )
    return replace(weight, input_scale=input_scale)


def beside(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {}


def describe(
    schemes: Mapping[str, Scheme], ignored: Sequence[str], embedding: str, kv_cache: bool = False
) -> dict[str, Any]:
    """config.json's quantization_config, for modules with these schemes and linears that stay float."""
    targets: dict[Scheme, list[str]] = {}
    for module, scheme in schemes.items():
        targets.setdefault(scheme, []).append(module)
    if len({scheme for module, scheme in schemes.items() if module != embedding}) == 1:
        for modules in targets.values():
            if modules != [embedding]:  # vLLM matches a head only by its name
                modules[:] = ["Linear", *(name for name in modules if name in (embedding, "lm_head"))]
    groups = {
        f"group_{index}": {
            "targets": modules,
            "format": format_of(scheme),
            "input_activations": scheme.activations and dict(_ACTIVATIONS[scheme.activations]),
            "output_activations": None,
            "weights": {
                "type": "float" if scheme.type == "fp" else "int",
                "num_bits": scheme.bits,
                "symmetric": scheme.symmetric,
                "strategy": "group" if scheme.groupsize else "channel",
                "group_size": scheme.groupsize,
                "dynamic": False,
            },
        }
        for index, (scheme, modules) in enumerate(targets.items())
    }
    formats = {format_of(scheme) for scheme in targets} or {"dense"}
    return {
        "quant_method": PRIVATE_METHOD if embedding in schemes else NAME,
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": list(ignored),
        **({"kv_cache_scheme": dict(_ACTIVATIONS["fp8-static"])} if kv_cache else {}),
    }


@dataclass(frozen=True)
class Description:
    """What a quantization_config says."""

    targets: Mapping[str, Scheme]
    ignored: Sequence[str]
    kv_cache: bool

    def scheme(self, module: str) -> Scheme | None:
        """As in compressed-tensors, a name beats a pattern, and a pattern beats a class."""
        kind = "Embedding" if module.endswith("embed_tokens") else "Linear"

        def matches(target: str) -> bool:
            return (
                input_limits.matches(target[3:], module)
                if target.startswith("re:")
                else target in (module, kind)
            )

        found = sorted(filter(matches, self.targets), key=lambda each: (each == kind, each != module, each))
        return self.targets[found[0]] if found and not any(map(matches, self.ignored)) else None


class _UnreadableError(Exception):
    """Its text names what was found."""


def read_description(settings: Any, source: object) -> Description:
    """Refuses a quantization_config that means more than `decode` would read."""
    try:
        return _description(settings)
    except _UnreadableError as reason:
        raise InputError(
            f"{source} describes {reason}, which qtool cannot read. Use the float model."
        ) from None


def _description(settings: Any) -> Description:
    match settings:
        case {"quant_method": "compressed-tensors", "config_groups": dict(groups)}:
            pass
        case _:
            raise _UnreadableError("an unknown quantization")
    for key in ("transform_config", "sparsity_config"):
        if settings.get(key) and (key == "transform_config" or "dense" not in str(settings[key])):
            raise _UnreadableError(f"a checkpoint with a {key}")
    cache = settings.get("kv_cache_scheme")
    if cache and _activations(cache) != "fp8-static":
        raise _UnreadableError("a kv_cache_scheme other than FP8 with one stored scale a layer")
    targets: dict[str, Scheme] = {}
    for group in groups.values():
        scheme = _scheme(group)
        if (name := group.get("format") or settings.get("format")) not in (
            PACKED,
            INTEGER,
            FLOAT,
            "naive-quantized",
            "mixed-precision",
        ):
            raise _UnreadableError(f"{scheme} in the {name} layout")
        targets |= dict.fromkeys(_targets(group.get("targets")), scheme)
    return Description(targets, _targets(settings.get("ignore") or []), bool(cache))


def _targets(targets: Any) -> list[str]:
    if not isinstance(targets, list) or not all(isinstance(target, str) for target in targets):
        raise _UnreadableError("modules by something other than a list of names")
    return targets


def _activations(block: Any) -> Activations | None:
    """The rounding that an argument block means, if it is one of ours."""
    given = {"type": "int", "num_bits": 8, "symmetric": True, "dynamic": False}
    given |= block if isinstance(block, dict) else {}
    return next((name for name, known in _ACTIVATIONS.items() if known.items() <= given.items()), None)


def _scheme(group: Any) -> Scheme:
    if not isinstance(group, dict) or not isinstance(group.get("weights"), dict):
        raise _UnreadableError("a group without quantized weights")
    if group.get("output_activations"):
        raise _UnreadableError("quantized outputs")
    activations = _activations(inputs := group.get("input_activations"))
    if inputs and not activations:
        raise _UnreadableError("activations other than int8 or FP8 per token, or FP8 with one stored scale")
    weights = {"type": "int", "symmetric": True} | group["weights"]
    ordered = weights.get("actorder") in ("group", "dynamic", True)
    match weights:
        case {"strategy": "channel" | "tensor"}:
            size = None
        case {"strategy": "group", "group_size": int(size)} if size > 0:
            pass
        case _:
            raise _UnreadableError("weight scales that are neither per channel nor per group or tensor")
    match weights:
        case {"type": "int", "num_bits": int(bits), "symmetric": bool(symmetric)} if bits in BITS:
            return Scheme(
                bits=bits, groupsize=size, symmetric=symmetric, activations=activations, ordered=ordered
            )
        case {"type": "float", "num_bits": 8, "symmetric": True}:
            return Scheme(bits=8, groupsize=size, type="fp", activations=activations)
    raise _UnreadableError("weights other than int2, int3, int4, int8 or FP8")
