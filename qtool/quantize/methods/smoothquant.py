"""SmoothQuant (Xiao et al., 2023): move part of each input channel's range into the weights, and round."""

from torch import Tensor

from qtool.quantize.calibration.input_statistics import Inputs
from qtool.quantize.methods import rtn
from qtool.quantize.methods.interface import MakeFoldable, Method, Rows

_SMALLEST_PEAK = 1e-5


def _channel_scales(rows: Rows, inputs: Inputs, make_foldable: MakeFoldable) -> Tensor:
    """Return s_j = max|X_j|^alpha / max|W_j|^(1 - alpha) for each input channel j."""
    alpha = rows.recipe.alpha
    input_peaks = inputs.peak.clamp(min=_SMALLEST_PEAK)
    weight_peaks = rows.weight.abs().amax(0).clamp(min=_SMALLEST_PEAK)
    return make_foldable(input_peaks**alpha / weight_peaks ** (1 - alpha))


METHOD = Method(round=rtn.METHOD.round, choose_channel_scales=_channel_scales)
