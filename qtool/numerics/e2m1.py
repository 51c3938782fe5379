"""E2M1, the 4-bit float of NVFP4 and MXFP4. Its magnitudes are 0, 0.5, 1, 1.5, 2, 3, 4 and 6."""

import torch
from torch import Tensor

E2M1_MAX = 6.0

_EXPONENT_BITS = 0x7F800000
_SMALLEST_MXFP4_SCALE = 2.0**-126


def power_of_two_below(values: Tensor) -> Tensor:
    """Return the largest power of two that is at most each float32's magnitude, or 0 for a subnormal."""
    return (values.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)


def power_of_two_above(values: Tensor) -> Tensor:
    """Return the smallest power of two that is at least each positive, normal float32."""
    below = power_of_two_below(values)
    return below.where(below == values, 2 * below)


def mxfp4_scales(peaks: Tensor) -> Tensor:
    """Return the power of two under which each group's peak lies from 3.5 up to, but not at, 7.

    This is the rule of compressed-tensors, and of vLLM on AMD's GPUs. On Blackwell, vLLM calls FlashInfer,
    which takes the next power of two where the peak would lie above 6.
    """
    below = power_of_two_below(peaks)
    return (below.where(peaks < 1.75 * below, 2 * below) / 4).clamp_(min=_SMALLEST_MXFP4_SCALE)


def to_e2m1(values: Tensor) -> Tensor:
    """Overwrite float32 values with the nearest E2M1 values. A tie goes to the even code."""
    values = values.clamp_(-E2M1_MAX, E2M1_MAX)
    # The levels lie 0.5 apart up to 2, then 1 apart up to 4, and then 2 apart.
    steps = power_of_two_below(values).clamp_(min=1).mul_(0.5)
    return values.div_(steps).round_().mul_(steps)
