"""Channel scales: a group's inputs are divided by them and its columns multiplied, which changes no output.

The division is folded into whatever produces the inputs, so the result is an ordinary checkpoint.
"""

from collections.abc import MutableMapping
from dataclasses import replace

import torch
from torch import Tensor

from qtool.checkpoint.channel_scales import Fold
from qtool.models.layout import InputGroup
from qtool.numerics.weight import QuantizedWeight, Weight
from qtool.quantize.calibration.input_statistics import Inputs
from qtool.quantize.methods.hessian import mean_energy

_LIMIT = 32
_SAFE = 8192  # an eighth of fp16's range, which leaves room for text with larger activations


class Balance:
    """Scales from each channel's typical input and typical weight."""

    def __init__(self, W: Tensor, products: Tensor) -> None:
        self.inputs = (products.diagonal() / mean_energy(products) + 0.01).sqrt()
        squares = W.square()
        squares /= squares.mean(1, keepdim=True).clamp(min=1e-30)  # a row has scales of its own
        self.weights = (squares.mean(0) + 0.01).sqrt()

    def scales(self, input_exponent: float, weight_exponent: float) -> Tensor:
        return self.inputs**input_exponent / self.weights**weight_exponent


def settle(scales: Tensor, group: InputGroup, inputs: Inputs) -> Tensor:
    """The nearest scales that can be folded: equal where channels have one producer, and safe in fp16."""
    shape, peak = (-1, *group.sharing), inputs.peak
    logs = scales.log().reshape(shape).mean(1, keepdim=True)
    scales = (logs - logs.mean()).exp().clamp(1 / _LIMIT, _LIMIT)
    least = peak.reshape(shape).amax(1, keepdim=True) / peak.max().clamp(min=1e-30)  # no new largest input
    if inputs.produced is not None:
        least = least.maximum((inputs.produced / _SAFE).clamp(max=1).reshape(least.shape))
    return torch.maximum(scales, least).expand(-1, *group.sharing).flatten()


def fold(scales: Tensor, group: InputGroup, weights: MutableMapping[str, Weight]) -> Tensor:
    """Divide the producer's outputs by settled `scales`. Returns those that rounding to its dtype leaves."""
    name, bias = f"{group.producer}.weight", f"{group.producer}.bias"
    own, old = scales.reshape(-1, *group.sharing)[:, 0].flatten(), weights[name]
    if isinstance(old, QuantizedWeight):
        weights[name] = replace(old, scales=_divide(old.scales, own[:, None]).maximum(_least(old.scales)))
    elif old.dim() == 2:
        weights[name] = _divide(old, own[:, None])
    else:  # a norm's gains
        gains = old.float() + group.offset
        new = (gains / own - group.offset).to(old.dtype)
        weights[name] = new = new.where(new != -group.offset, old)
        return (gains / (new.float() + group.offset)).where(gains != 0, 1)
    if isinstance(offsets := weights.get(bias), Tensor):
        weights[bias] = _divide(offsets, own)
    return scales


def fold_record(scales: Tensor, group: InputGroup) -> Fold:
    """What a folder keeps of the scales that `fold` returned."""
    shaped = scales.to("cpu", torch.float32, copy=True).reshape(-1, *group.sharing)
    return Fold(shaped, tuple(group.rows), group.offset)


def _divide(values: Tensor, scales: Tensor) -> Tensor:
    return (values.float() / scales).to(values.dtype)


def _least(scales: Tensor) -> Tensor:
    info = torch.finfo(scales.dtype)
    return scales.new_tensor(info.smallest_normal * (info.eps if scales.dtype == torch.float16 else 1))
