"""SmoothQuant (Xiao et al., 2023): move part of each input channel's range into the weights, and round."""

from torch import Tensor

from qtool.quantize.methods import rtn
from qtool.quantize.methods.interface import Method


def smooth(W: Tensor, peak: Tensor, alpha: float) -> Tensor:
    return peak.clamp(min=1e-5) ** alpha / W.abs().amax(0).clamp(min=1e-5) ** (1 - alpha)


METHOD = Method(
    round=rtn.METHOD.round,
    scales=lambda rows, inputs, settle: settle(smooth(rows.W, inputs.peak, rows.recipe.alpha)),
)
