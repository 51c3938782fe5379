"""The compressed-tensors format, which vLLM and transformers load: a weight's tensors, and the config."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qtool.errors import InputError
from qtool.formats.shards import Stored
from qtool.spec.scheme import Activations, Scheme
from qtool.weight import FP8, QuantizedWeight, Weight, pack_bits, unpack_bits

PACKED, INTEGER, FLOAT = "pack-quantized", "int-quantized", "float-quantized"
SUFFIXES = ("_packed", "_scale", "_shape", "_zero_point")  # after a weight's name
KV_SCALES = (".k_scale", ".v_scale")  # after an attention module's name
BITS = (2, 3, 4, 8)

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


def shape_of(name: str, scheme: Scheme, stored: Mapping[str, Stored]) -> tuple[int, int]:
    """A quantized weight's shape, which its tensors and its scheme must all agree with."""
    names = (name, input_scale_name(name), *(name + suffix for suffix in SUFFIXES))
    found = {each: stored[each] for each in names if each in stored}
    size: Sequence[int] = found[name].shape if name in found else ()
    if (record := found.get(f"{name}_shape")) and record.shape == (2,):
        size = record.read().long().tolist()
    if len(size) == 2 and min(size) > 0 and size[1] % scheme.group(size[1]) == 0:
        expected = _tensors(name, scheme, *size)
        if found.keys() == expected.keys() and all(
            found[each].shape == shape and dtype in (None, found[each].dtype)
            for each, (dtype, shape) in expected.items()
        ):
            return size[0], size[1]
    raise InputError(
        f"The tensors of {name} do not fit together as {scheme}, which config.json says that they are. "
        "Quantize the original model again."
    )


def _tensors(
    name: str, scheme: Scheme, rows: int, width: int
) -> dict[str, tuple[str | None, tuple[int, ...]]]:
    """The dtype, where it is fixed, and the shape of each tensor that `encode` writes."""
    groups = width // scheme.group(width)
    tensors: dict[str, tuple[str | None, tuple[int, ...]]] = {f"{name}_scale": (None, (rows, groups))}
    if format_of(scheme) == PACKED:
        tensors[f"{name}_packed"] = "I32", (rows, -(-width * scheme.bits // 32))
        tensors[f"{name}_shape"] = None, (2,)
    else:
        tensors[name] = "F8_E4M3" if scheme.type == "fp" else "I8", (rows, width)
    if not scheme.symmetric:
        tensors[f"{name}_zero_point"] = "I32", (-(-rows * scheme.bits // 32), groups)
    if scheme.static:
        tensors[input_scale_name(name)] = None, (1,)
    return tensors


def decode(name: str, scheme: Scheme, stored: Mapping[str, Stored]) -> QuantizedWeight:
    rows, width = shape_of(name, scheme, stored)
    if format_of(scheme) == PACKED:
        codes = unpack_bits(stored[f"{name}_packed"].read(), scheme.bits, width)
    else:
        codes = stored[name].read().view(torch.uint8)
        if format_of(scheme) == INTEGER:
            codes ^= 128
    zeros = None
    if not scheme.symmetric:
        zeros = unpack_bits(stored[f"{name}_zero_point"].read().T, scheme.bits, rows).T.contiguous()
    input_scale = stored[input_scale_name(name)].read(torch.float32) if scheme.static else None
    return QuantizedWeight(codes, stored[f"{name}_scale"].read(), zeros, scheme, input_scale)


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
        "quant_method": "compressed-tensors",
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
                bool(re.match(target[3:], module)) if target.startswith("re:") else target in (module, kind)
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
        case {"quant_method": str(method)}:
            raise _UnreadableError(f"a checkpoint quantized by {method}")
        case _:
            raise _UnreadableError("an unknown quantization")
    for key in ("transform_config", "sparsity_config"):
        if settings.get(key):
            raise _UnreadableError(f"a checkpoint with a {key}")
    cache = settings.get("kv_cache_scheme")
    if cache and _activations(cache) != "fp8-static":
        raise _UnreadableError("a kv_cache_scheme other than FP8 with one stored scale a layer")
    targets: dict[str, Scheme] = {}
    for group in groups.values():
        scheme = _scheme(group)
        if (name := group.get("format") or settings.get("format")) != format_of(scheme):
            raise _UnreadableError(f"{scheme} in the {name} layout")
        targets |= dict.fromkeys(_targets(group.get("targets")), scheme)
    return Description(targets, _targets(settings.get("ignore") or []), bool(cache))


def _targets(targets: Any) -> list[str]:
    if not isinstance(targets, list) or not all(isinstance(target, str) for target in targets):
        raise _UnreadableError("modules by something other than a list of names")
    for target in targets:
        try:
            re.compile(target[3:] if target.startswith("re:") else "")
        except re.error:
            raise _UnreadableError(f"modules by the broken pattern '{target}'") from None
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
    if weights.get("actorder") in ("group", "dynamic", True):
        raise _UnreadableError("groups in activation order (g_idx)")
    match weights:
        case {"strategy": "channel"}:
            size = None
        case {"strategy": "group", "group_size": int(size)} if size > 0:
            pass
        case _:
            raise _UnreadableError("weight scales that are neither per channel nor per group")
    match weights:
        case {"type": "int", "num_bits": int(bits), "symmetric": bool(symmetric)} if bits in BITS:
            return Scheme(bits=bits, groupsize=size, symmetric=symmetric, activations=activations)
        case {"type": "float", "num_bits": 8, "symmetric": True}:
            return Scheme(bits=8, groupsize=size, type="fp", activations=activations)
    raise _UnreadableError("weights other than int2, int3, int4, int8 or FP8")
