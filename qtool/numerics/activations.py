"""Rounding a linear's input, as a server does before it multiplies in int8 or FP8."""

from typing import assert_never

import torch
from torch import Tensor

from qtool.numerics.grids.fp8 import FP8_MAX, to_fp8
from qtool.numerics.grids.interface import range_with_zero
from qtool.spec.scheme import Activations

_INT8_MAX = 127
_UINT8_MAX = 255
_SMALLEST_SCALE = 1e-30  # A token that is all zeros gets this scale.


def round_activations(
    x: Tensor, activations: Activations | None, input_scale: Tensor | None = None
) -> Tensor:
    """Return the values that a product sees for x [..., columns], in x's dtype.

    "fp8-static" uses the calibrated `input_scale`. The other kinds take a scale from each token.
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
        case _:
            assert_never(activations)
    return rounded.to(x.dtype)


def _symmetric_scale(values: Tensor, top_level: int) -> Tensor:
    """Return the scale that puts each token's largest magnitude on `top_level`."""
    low, high = range_with_zero(values)
    return (torch.maximum(high, -low) / top_level).clamp(min=_SMALLEST_SCALE)
