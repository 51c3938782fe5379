"""Rounding a linear's input, as a server does before it multiplies in int8, FP8 or FP4."""

from typing import assert_never

import torch
from torch import Tensor
from torch.nn import functional as F

from qtool.numerics.e2m1 import E2M1_MAX, mxfp4_scales, power_of_two_above, to_e2m1
from qtool.numerics.grids.fp8 import FP8_MAX, to_fp8
from qtool.numerics.grids.interface import range_with_zero
from qtool.spec.scheme import Activations

GROUP_SIZES = {"nvfp4": 16, "mxfp4": 32, "fp8-group": 128}
"""For the kinds that round in groups, how many neighbouring inputs of one token share a scale."""

FP4_ACTIVATIONS: tuple[Activations, ...] = ("nvfp4", "mxfp4")

_INT8_MAX = 127
_UINT8_MAX = 255
_SMALLEST_SCALE = 1e-30  # A token that is all zeros gets this scale.
_SMALLEST_FP8_GROUP_PEAK = 1e-10  # This is vLLM's epsilon.
_SMALLEST_STATIC_SCALE = 1e-12
_NVFP4_HEADROOM = 2  # Other text may have larger inputs, and the groups' scales have range to spare.


def round_activations(
    x: Tensor, activations: Activations | None, input_scale: Tensor | None = None
) -> Tensor:
    """Return the values that a product sees for x [..., columns], in x's dtype.

    "fp8-static" and "nvfp4" use the calibrated `input_scale`. The kinds in `GROUP_SIZES` take a scale from
    each group of a token's inputs, and the others from each token.
    """
    if activations is None:
        return x
    values = x.float()
    match activations:
        case "fp8-static":
            assert input_scale is not None
            rounded = to_fp8(values / input_scale) * input_scale
        case "fp8":
            scale = _symmetric_scale(values, FP8_MAX)
            rounded = to_fp8(values / scale) * scale
        case "int8":
            scale = _symmetric_scale(values, _INT8_MAX)
            rounded = (values / scale).round() * scale
        case "int8-asym":
            low, high = range_with_zero(values)
            scale = ((high - low) / _UINT8_MAX).clamp(min=_SMALLEST_SCALE)
            zero = (-low / scale).round()
            rounded = (values / scale).round().clamp(-zero, _UINT8_MAX - zero) * scale
        case "nvfp4":
            assert input_scale is not None
            rounded = _ungrouped(_round_nvfp4(_grouped(values, activations), input_scale), like=x)
        case "mxfp4":
            rounded = _ungrouped(_round_mxfp4(_grouped(values, activations)), like=x)
        case "fp8-group":
            groups = _grouped(values, activations)
            scale = _peaks(groups).clamp_(min=_SMALLEST_FP8_GROUP_PEAK) / FP8_MAX
            rounded = _ungrouped(to_fp8(groups / scale) * scale, like=x)
        case _:
            assert_never(activations)
    return rounded.to(x.dtype)


def static_scale(activations: Activations | None, peak: Tensor) -> Tensor:
    """Return the `input_scale` [1] for inputs that reached the largest of these magnitudes in calibration."""
    scale = (peak.max() / FP8_MAX).clamp(min=_SMALLEST_STATIC_SCALE).reshape(1)
    if activations == "nvfp4":
        return power_of_two_above(scale * (_NVFP4_HEADROOM / E2M1_MAX))
    return scale


def _symmetric_scale(values: Tensor, top_level: int) -> Tensor:
    """Return the scale that puts each token's largest magnitude on `top_level`."""
    low, high = range_with_zero(values)
    return (torch.maximum(high, -low) / top_level).clamp(min=_SMALLEST_SCALE)


def _round_nvfp4(groups: Tensor, input_scale: Tensor) -> Tensor:
    """A group's scale is the E4M3 number nearest to peak / 6 / input_scale, times `input_scale`.

    So a group whose scale would pass 448 is clipped, and one whose scale rounds to 0 becomes zeros.
    """
    scale = to_fp8(_peaks(groups) / E2M1_MAX / input_scale) * input_scale
    return to_e2m1(groups / scale.clamp(min=_SMALLEST_SCALE)).mul_(scale)


def _round_mxfp4(groups: Tensor) -> Tensor:
    scale = mxfp4_scales(_peaks(groups))
    return to_e2m1(groups / scale).mul_(scale)


def _peaks(groups: Tensor) -> Tensor:
    return groups.abs().amax(-1, keepdim=True)


def _grouped(values: Tensor, activations: Activations) -> Tensor:
    """Return [..., groups, group size]. Zeros fill a last group that is short."""
    size = GROUP_SIZES[activations]
    missing = -values.shape[-1] % size
    if missing:
        values = F.pad(values, (0, missing))
    return values.unflatten(-1, (-1, size))


def _ungrouped(groups: Tensor, *, like: Tensor) -> Tensor:
    return groups.flatten(-2)[..., : like.shape[-1]]
