"""Gives XNNPACK, which takes only positive scales, an integer weight whose scales have either sign.

With m for the middle code, (code - m) * -s = (top - code - m) * s + s, where top = 2m - 1. So a group with a
negative scale becomes its mirrored codes on the positive scale, plus an offset of one step. Those offsets are
a narrow second weight, which multiplies the mean of each group of inputs.
"""

from dataclasses import replace

import torch

from qtool.numerics.grids.integer import symmetric_zero
from qtool.numerics.weight import QuantizedWeight
from qtool.spec import Scheme

_OFFSETS_SCHEME = Scheme(bits=8, groupsize=None)
_INT8_MAX = 127


def widened(weight: QuantizedWeight) -> QuantizedWeight:
    """Return the same values as int4 or int8. Narrower codes move to the middle of the wider ones."""
    bits = 4 if weight.scheme.bits <= 4 else 8
    codes = weight.codes + (symmetric_zero(bits) - symmetric_zero(weight.scheme.bits))
    return replace(weight, codes=codes, scheme=weight.scheme.model_copy(update={"bits": bits}))


def needs_offsets(weight: QuantizedWeight) -> bool:
    """Codes that are widened have room to be negated, and so need none."""
    return weight.scheme.bits in (4, 8) and bool((weight.scales < 0).any())


def with_positive_scales(weight: QuantizedWeight) -> tuple[QuantizedWeight, QuantizedWeight | None]:
    """Return an int4 or int8 weight with no negative scale, and any offsets [rows, groups] that it needs.

    The offsets are int8, so each is within 1/254 of its row's largest step.
    """
    wide = widened(weight)
    is_negative = weight.scales < 0
    if not is_negative.any():
        return wide, None
    has_offsets = needs_offsets(weight)
    groups = wide.codes.unflatten(1, (weight.scales.shape[1], -1))
    mirrored = groups ^ (2**wide.scheme.bits - 1)
    if not has_offsets:
        mirrored += 1
    codes = mirrored.where(is_negative[..., None], groups).flatten(1)
    positive = replace(wide, codes=codes, scales=weight.scales.abs())
    if not has_offsets:
        return positive, None

    offsets = positive.scales.float() * is_negative * groups.shape[-1]
    steps = offsets.amax(1, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny) / _INT8_MAX
    offset_codes = (offsets / steps).round().add(symmetric_zero(8)).to(torch.uint8)
    return positive, QuantizedWeight(offset_codes, steps, None, _OFFSETS_SCHEME)
