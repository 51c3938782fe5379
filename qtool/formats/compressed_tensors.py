"""The compressed-tensors `pack-quantized` format, which vLLM and transformers load."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from qtool.errors import InputError
from qtool.formats.shards import Stored
from qtool.spec import Scheme
from qtool.weight import QuantizedWeight, Weight, pack_bits, unpack_bits

FORMAT = "pack-quantized"
SUFFIXES = ("_packed", "_scale", "_shape", "_zero_point")  # after a weight's name
BITS = (4, 8)


def encode(name: str, weight: Weight) -> dict[str, Tensor]:
    if isinstance(weight, Tensor):
        return {name: weight}
    tensors = {
        f"{name}_packed": pack_bits(weight.codes, weight.scheme.bits),
        f"{name}_scale": weight.scales,
        f"{name}_shape": torch.tensor(weight.shape),
    }
    if weight.zeros is not None:
        tensors[f"{name}_zero_point"] = pack_bits(weight.zeros.T, weight.scheme.bits).T
    return tensors


def layout(name: str, stored: Mapping[str, Stored]) -> tuple[tuple[int, int], Scheme]:
    """A packed weight's shape and scheme, which its tensors must all agree with."""
    packed, scales, shape, zeros = (stored.get(name + suffix) for suffix in SUFFIXES)
    if packed and scales and shape and shape.shape == (2,) and len(scales.shape) == 2:
        rows, width = (int(size) for size in shape.read())
        groups = scales.shape[1]
        for bits in BITS:
            if (
                (packed.dtype, packed.shape) == ("I32", (rows, -(-width * bits // 32)))
                and scales.shape[0] == rows
                and groups > 0
                and width % groups == 0
                and (not zeros or (zeros.dtype, zeros.shape) == ("I32", (-(-rows * bits // 32), groups)))
            ):
                groupsize = width // groups if groups > 1 else None
                return (rows, width), Scheme(bits=bits, groupsize=groupsize, symmetric=zeros is None)
    raise InputError(f"The packed tensors of {name} do not fit together. Quantize the original model again.")


def decode(name: str, stored: Mapping[str, Stored]) -> QuantizedWeight:
    (rows, width), scheme = layout(name, stored)
    codes = unpack_bits(stored[f"{name}_packed"].read(), scheme.bits, width)
    zeros = None
    if not scheme.symmetric:
        zeros = unpack_bits(stored[f"{name}_zero_point"].read().T, scheme.bits, rows).T.contiguous()
    return QuantizedWeight(codes, stored[f"{name}_scale"].read(), zeros, scheme)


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
            "format": FORMAT,
            "input_activations": None,
            "output_activations": None,
            "weights": {
                "type": "int",
                "num_bits": scheme.bits,
                "symmetric": scheme.symmetric,
                "strategy": "group" if scheme.groupsize else "channel",
                "group_size": scheme.groupsize,
                "dynamic": False,
            },
        }
        for index, (scheme, modules) in enumerate(targets.items())
    }
    return {
        "quant_method": "compressed-tensors",
        "format": FORMAT,
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": list(ignored),
    }


def check(settings: Any, source: object) -> None:
    """Refuse a quantization_config that means more than `decode` would read."""
    if reason := _unreadable(settings):
        raise InputError(f"{source} describes {reason}, which qtool cannot read. Use the float model.")


def _unreadable(settings: Any) -> str | None:
    match settings:
        case {"quant_method": "compressed-tensors", "config_groups": dict(groups)}:
            pass
        case {"quant_method": str(method)}:
            return f"a checkpoint quantized by {method}"
        case _:
            return "an unknown quantization"
    for key in ("kv_cache_scheme", "transform_config", "sparsity_config"):
        if settings.get(key):
            return f"a checkpoint with a {key}"
    for group in groups.values():
        match group:
            case {"input_activations": dict()} | {"output_activations": dict()}:
                return "quantized activations"
            case {"weights": {"type": "int", "num_bits": bits}} if bits in BITS:
                if (name := group.get("format") or settings.get("format")) != FORMAT:
                    return f"the {name} layout"
            case _:
                return "weights that are not int4 or int8"
    return None
