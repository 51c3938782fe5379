"""The tensor-wide scales that linears must share, because a server multiplies them as one matrix."""

from collections.abc import Collection, Iterable, MutableMapping
from dataclasses import replace

import torch
from torch import Tensor

from qtool.errors import InputError, option
from qtool.numerics.weight import QuantizedWeight, Weight
from qtool.spec.grids import NVFP4


def share_fused_scales(weights: MutableMapping[str, Weight], fused: Iterable[Collection[str]]) -> None:
    """Give each group of modules in `fused` one input scale and one global scale. No weight's values change.

    An input scale only bounds a range that is rounded at run time, so the largest serves them all.
    """
    for modules in fused:
        names = [f"{module}.weight" for module in modules]
        members = {name: each for name in names if isinstance(each := weights.get(name), QuantizedWeight)}
        members |= _with_one_input_scale(members)
        members |= _with_one_global_scale(members)
        weights.update(members)


def share_widening_scales(tensors: MutableMapping[str, Tensor], fused: Iterable[Collection[str]]) -> None:
    """Give each group the largest of its members' `weight_scale_2` among these tensors of ModelOpt's.

    In W4A8 that only bounds the range of the FP8 to which the kernel widens int4. In NVFP4 it is the global
    scale, which `share_fused_scales` has made equal already.
    """
    for modules in fused:
        names = [name for module in modules if (name := f"{module}.weight_scale_2") in tensors]
        if len(names) < 2:
            continue
        largest = torch.stack([tensors[name] for name in names]).amax(dim=0)
        for name in names:
            tensors[name] = largest.clone()  # safetensors refuses tensors that share memory.


def with_global_scale(weight: QuantizedWeight, multiplier: float) -> QuantizedWeight | None:
    """Return the same NVFP4 values under another global scale, or None if E4M3 lacks the scales for that."""
    assert weight.super_scales is not None
    if (weight.super_scales == multiplier).all():
        return weight
    products = weight.scales.float() * weight.super_scales
    scales = (products / multiplier).to(weight.scales.dtype)
    if not torch.equal(scales.float() * multiplier, products):
        return None
    return replace(weight, scales=scales, super_scales=torch.full_like(weight.super_scales, multiplier))


def _with_one_input_scale(members: dict[str, QuantizedWeight]) -> dict[str, QuantizedWeight]:
    shared: dict[str, QuantizedWeight] = {}
    for kind in {weight.scheme.activations for weight in members.values() if weight.scheme.static}:
        alike = {name: weight for name, weight in members.items() if weight.scheme.activations == kind}
        scales = [weight.input_scale for weight in alike.values() if weight.input_scale is not None]
        largest = torch.stack(scales).amax(dim=0)
        shared |= {name: replace(weight, input_scale=largest) for name, weight in alike.items()}
    return shared


def _with_one_global_scale(members: dict[str, QuantizedWeight]) -> dict[str, QuantizedWeight]:
    in_nvfp4 = {name: weight for name, weight in members.items() if weight.scheme.type == NVFP4}
    if len(in_nvfp4) < 2:
        return {}
    largest = max(
        float(each.super_scales.max()) for each in in_nvfp4.values() if each.super_scales is not None
    )
    shared = {}
    for name, weight in in_nvfp4.items():
        rescaled = with_global_scale(weight, largest)
        if rescaled is None:
            modules = ", ".join(name.removesuffix(".weight") for name in in_nvfp4)
            raise InputError(
                f"{modules} have different global scales, and a server would use one of them for all. "
                f"Quantize the model again with {option('quant', 'nvfp4')}, which gives them the same."
            )
        shared[name] = rescaled
    return shared
