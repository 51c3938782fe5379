"""The quantization_config of the compressed-tensors format: writing it, and reading other tools' too."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from qtool.errors import InputError
from qtool.formats.block_floats import FP8_BLOCK_WEIGHTS, MXFP4_WEIGHTS, NVFP4_WEIGHTS
from qtool.formats.module_patterns import is_expert, with_expert_patterns
from qtool.formats.names import PRIVATE_METHOD
from qtool.spec.grids import FLOAT8, FP8_BLOCK, FP8_BLOCK_SIZE, INTEGER, MXFP4, NVFP4
from qtool.spec.keys import INTEGER_BITS
from qtool.spec.scheme import Activations, Scheme
from qtool.system import input_limits

NAME = "compressed-tensors"

# A config calls each of these ways to store codes a "format".
PACKED_LAYOUT = "pack-quantized"
INT8_LAYOUT = "int-quantized"
FP8_LAYOUT = "float-quantized"
_LAYOUTS = {
    FLOAT8: FP8_LAYOUT,
    FP8_BLOCK: FP8_LAYOUT,
    NVFP4: "nvfp4-pack-quantized",
    MXFP4: "mxfp4-pack-quantized",
}
_READABLE_LAYOUTS = (PACKED_LAYOUT, INT8_LAYOUT, *_LAYOUTS.values(), "naive-quantized", "mixed-precision")

GRIDS = (INTEGER, *_LAYOUTS)
"""The grids that the format holds."""

_FP4 = {"type": "float", "num_bits": 4, "symmetric": True}
_NVFP4 = _FP4 | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"}
_MXFP4 = _FP4 | {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
_FP8 = {"type": "float", "num_bits": 8, "symmetric": True}
_FIXED_WEIGHTS: dict[Scheme, dict[str, Any]] = {
    NVFP4_WEIGHTS: _NVFP4,
    MXFP4_WEIGHTS: _MXFP4,
    FP8_BLOCK_WEIGHTS: _FP8 | {"strategy": "block", "block_structure": [FP8_BLOCK_SIZE, FP8_BLOCK_SIZE]},
}

_HEADS = ("lm_head", "embed_out")
_PER_TOKEN = {"num_bits": 8, "strategy": "token", "dynamic": True}
_ACTIVATIONS: dict[Activations, dict[str, Any]] = {
    "int8": {"type": "int", "symmetric": True, **_PER_TOKEN},
    "int8-asym": {"type": "int", "symmetric": False, **_PER_TOKEN},
    "fp8": {"type": "float", "symmetric": True, **_PER_TOKEN},
    "fp8-static": {"type": "float", "symmetric": True, "num_bits": 8, "strategy": "tensor", "dynamic": False},
    "fp8-group": _FP8 | {"strategy": "group", "group_size": 128, "dynamic": True},
    "nvfp4": _NVFP4 | {"dynamic": "local"},  # Its global scale is static, and its groups' scales are not.
    "mxfp4": _MXFP4 | {"dynamic": True},
}


def layout_of(scheme: Scheme) -> str:
    if scheme.type != INTEGER:
        return _LAYOUTS[scheme.type]
    is_w8a8 = scheme.bits == 8 and scheme.symmetric and scheme.activations in ("int8", "int8-asym")
    return INT8_LAYOUT if is_w8a8 else PACKED_LAYOUT


def is_packed(scheme: Scheme) -> bool:
    """Return whether a weight's codes are stored as NAME_packed, so that a loader finds no NAME."""
    return layout_of(scheme).endswith(PACKED_LAYOUT)


def describe(
    schemes: Mapping[str, Scheme], ignored: Sequence[str], embedding: str, fp8_cache: bool = False
) -> dict[str, Any]:
    targets = _targets_by_scheme(schemes, embedding)
    groups = {
        f"group_{index}": _describe_group(scheme, modules)
        for index, (scheme, modules) in enumerate(targets.items())
    }
    layouts = {layout_of(scheme) for scheme in targets} or {"dense"}
    settings = {
        "quant_method": PRIVATE_METHOD if embedding in schemes else NAME,
        "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": list(ignored),
    }
    if fp8_cache:
        settings["kv_cache_scheme"] = dict(_ACTIVATIONS["fp8-static"])
    return settings


def _targets_by_scheme(schemes: Mapping[str, Scheme], embedding: str) -> dict[Scheme, list[str]]:
    """Return the targets that have each scheme.

    Where all linears but the experts' share a scheme, their class stands for them.
    """
    modules_by_scheme: dict[Scheme, list[str]] = {}
    for module, scheme in schemes.items():
        modules_by_scheme.setdefault(scheme, []).append(module)
    dense_schemes = {
        scheme for module, scheme in schemes.items() if module != embedding and not is_expert(module)
    }
    targets = {}
    for scheme, modules in modules_by_scheme.items():
        if dense_schemes == {scheme}:
            # vLLM matches a head only by its name.
            named = [module for module in modules if module == embedding or module.endswith(_HEADS)]
            targets[scheme] = ["Linear", *named]
        else:
            others = [module for module in schemes if schemes[module] != scheme]
            targets[scheme] = with_expert_patterns(modules, others)
    return targets


def _describe_group(scheme: Scheme, targets: list[str]) -> dict[str, Any]:
    return {
        "targets": targets,
        "format": layout_of(scheme),
        "input_activations": dict(_ACTIVATIONS[scheme.activations]) if scheme.activations else None,
        "output_activations": None,
        "weights": _describe_weights(scheme) | {"dynamic": False},
    }


def _describe_weights(scheme: Scheme) -> dict[str, Any]:
    return _FIXED_WEIGHTS.get(scheme.model_copy(update={"activations": None})) or {
        "type": "int" if scheme.type == INTEGER else "float",
        "num_bits": scheme.bits,
        "symmetric": scheme.symmetric,
        "strategy": "group" if scheme.groupsize else "channel",
        "group_size": scheme.groupsize,
    }


@dataclass(frozen=True)
class Description:
    """What a quantization_config says. A target is a module's name, a class, or a pattern after "re:"."""

    targets: Mapping[str, Scheme]
    ignored: Sequence[str]
    fp8_cache: bool

    def scheme(self, module: str) -> Scheme | None:
        """Return a module's scheme. As in compressed-tensors, a name beats a pattern, which beats a class."""
        class_name = "Embedding" if module.endswith("embed_tokens") else "Linear"

        def matches(target: str) -> bool:
            if target.startswith("re:"):
                return input_limits.matches(target.removeprefix("re:"), module)
            return target in (module, class_name)

        def precedence(target: str) -> tuple[bool, bool, str]:
            return target == class_name, target != module, target

        matching = [target for target in self.targets if matches(target)]
        if not matching or any(map(matches, self.ignored)):
            return None
        return self.targets[min(matching, key=precedence)]


class _UnreadableError(Exception):
    """The config describes something that qtool cannot read. The error's text names it."""


def read_description(settings: Any, source: object) -> Description:
    """Read a quantization_config, and refuse one that means more than qtool would compute."""
    try:
        return _read_description(settings)
    except _UnreadableError as reason:
        raise InputError(
            f"{source} describes {reason}, which qtool cannot read. Use the float model."
        ) from None


def _read_description(settings: Any) -> Description:
    is_ours = isinstance(settings, dict) and settings.get("quant_method") == NAME
    if not is_ours or not isinstance(settings.get("config_groups"), dict):
        raise _UnreadableError("an unknown quantization")
    if settings.get("transform_config"):
        raise _UnreadableError("a checkpoint with a transform_config")
    if settings.get("sparsity_config") and "dense" not in str(settings["sparsity_config"]):
        raise _UnreadableError("a checkpoint with a sparsity_config")
    cache = settings.get("kv_cache_scheme")
    if cache and _read_activations(cache) != "fp8-static":
        raise _UnreadableError("a kv_cache_scheme other than FP8 with one stored scale a layer")

    targets: dict[str, Scheme] = {}
    for group in settings["config_groups"].values():
        # The layout comes first, since it is the name by which users know a format such as MXFP6.
        own_layout = group.get("format") if isinstance(group, dict) else None
        layout = own_layout or settings.get("format")
        if layout not in _READABLE_LAYOUTS:
            raise _UnreadableError(f"weights in the {layout} layout")
        scheme = _read_scheme(group)
        targets |= dict.fromkeys(_read_targets(group.get("targets")), scheme)
    return Description(targets, _read_targets(settings.get("ignore") or []), fp8_cache=bool(cache))


def _read_targets(targets: Any) -> list[str]:
    if not isinstance(targets, list) or not all(isinstance(target, str) for target in targets):
        raise _UnreadableError("modules by something other than a list of names")
    return targets


def _read_activations(arguments: Any) -> Activations | None:
    """Return the rounding that these quantization arguments mean, if it is one of qtool's."""
    given = {"type": "int", "num_bits": 8, "symmetric": True, "dynamic": False}
    if isinstance(arguments, dict):
        given |= arguments
    return next((name for name, known in _ACTIVATIONS.items() if _agrees(given, known)), None)


def _agrees(given: Mapping[str, Any], known: Mapping[str, Any]) -> bool:
    """Early versions of compressed-tensors state no scale_dtype."""
    return all(given.get(key) == value for key, value in known.items() if key != "scale_dtype")


def _read_scheme(group: Any) -> Scheme:
    if not isinstance(group, dict) or not isinstance(group.get("weights"), dict):
        raise _UnreadableError("a group without quantized weights")
    if group.get("output_activations"):
        raise _UnreadableError("quantized outputs")
    inputs = group.get("input_activations")
    activations = _read_activations(inputs)
    if inputs and not activations:
        raise _UnreadableError("activations other than int8 per token, FP8, NVFP4 or MXFP4")

    weights = {"type": "int", "symmetric": True} | group["weights"]
    fixed = next((scheme for scheme, known in _FIXED_WEIGHTS.items() if _agrees(weights, known)), None)
    if activations and (activations == "nvfp4") != (fixed == NVFP4_WEIGHTS):
        raise _UnreadableError("NVFP4 for only one of a linear's rounded weights and activations")
    ordered = weights.get("actorder") in ("group", "dynamic", True)
    if fixed and ordered:
        raise _UnreadableError(f"{fixed.grid_title} in activation order (g_idx)")
    if fixed:
        return fixed.model_copy(update={"activations": activations})
    groupsize = _read_groupsize(weights)
    match weights:
        case {"type": "int", "num_bits": int(bits), "symmetric": bool(symmetric)} if bits in INTEGER_BITS:
            return Scheme(
                bits=bits, groupsize=groupsize, symmetric=symmetric, activations=activations, ordered=ordered
            )
        case {"type": "float", "num_bits": 8, "symmetric": True}:
            return Scheme(bits=8, groupsize=groupsize, type=FLOAT8, activations=activations)
    raise _UnreadableError("weights other than integers of 2 to 6 or 8 bits, FP8, NVFP4 or MXFP4")


def _read_groupsize(weights: Mapping[str, Any]) -> int | None:
    match weights:
        case {"strategy": "channel" | "tensor"}:
            return None
        case {"strategy": "group", "group_size": int(size)} if size > 0:
            return size
    raise _UnreadableError("weight scales that are neither per channel nor per group or tensor")
