"""Channel scales, which make a linear easier to quantize without changing what it computes.

For any positive s with an entry for each input channel,

    x W' = (x / s) (W * s)'

A larger s_j gives column j finer steps in effect, and the other columns coarser ones. The division is
*folded* into the *producer*, which is the norm or linear whose outputs are these inputs. So the result is an
ordinary checkpoint.
"""

from collections.abc import Mapping, MutableMapping

import torch
from torch import Tensor

from qtool.checkpoint.channel_scales import Fold
from qtool.models.linears import InputGroup
from qtool.numerics.weight import QuantizedWeight, Weight
from qtool.quantize.calibration.input_statistics import Inputs
from qtool.quantize.methods.hessian import mean_diagonal

_LARGEST_SCALE = 32
_SAFE_IN_FLOAT16 = 8192  # An eighth of the range leaves room for text with larger activations.
_MEAN_SQUARE_OFFSET = 0.01  # Adding this keeps a dead channel from getting an extreme scale.
_TINY = 1e-30


class Magnitudes:
    """The root mean square of each channel's inputs and of its weights, relative to the average channel."""

    def __init__(self, weight: Tensor, gram: Tensor) -> None:
        self.inputs = (gram.diagonal() / mean_diagonal(gram) + _MEAN_SQUARE_OFFSET).sqrt()
        squares = weight.square()
        # Each row is quantized on scales of its own, so only sizes within a row matter.
        squares /= squares.mean(1, keepdim=True).clamp(min=_TINY)
        self.weights = (squares.mean(0) + _MEAN_SQUARE_OFFSET).sqrt()

    def scales(self, input_exponent: float, weight_exponent: float) -> Tensor:
        """Return s_j = rms(x_j)^input_exponent / rms(w_j)^weight_exponent for each channel j."""
        return self.inputs**input_exponent / self.weights**weight_exponent


def make_foldable(scales: Tensor, group: InputGroup, inputs: Inputs) -> Tensor:
    """Return `scales`, changed so that they can be folded and are safe in float16."""
    # Under grouped-query attention, one output of the producer feeds a channel in each of several heads.
    # Those channels lie along dimension 1 of this shape, and get the geometric mean of their scales.
    shape = (-1, *group.sharing)
    logs = scales.log().reshape(shape).mean(1, keepdim=True)
    # s = clamp(s / geometric_mean(s), 1 / _LARGEST_SCALE, _LARGEST_SCALE)
    scales = (logs - logs.mean()).exp().clamp(1 / _LARGEST_SCALE, _LARGEST_SCALE)

    # No input may grow beyond the largest that there was, and no output of the producer beyond what is safe.
    # The second needs s_j >= producer_peak_j / _SAFE_IN_FLOAT16, but never asks for more than 1.
    least = least_for_inputs(inputs.peak).reshape(shape).amax(1, keepdim=True)
    if inputs.producer_peak is not None:
        least = least.maximum((inputs.producer_peak / _SAFE_IN_FLOAT16).clamp(max=1).reshape(least.shape))
    return torch.maximum(scales, least).expand(-1, *group.sharing).flatten()


def least_for_inputs(peak: Tensor) -> Tensor:
    """Return the least scales under which no channel's inputs grow beyond the largest that there was."""
    return peak / peak.max().clamp(min=_TINY)


def fold(scales: Tensor, group: InputGroup, weights: MutableMapping[str, Weight]) -> Tensor:
    """Divide the producer's outputs by foldable `scales`. Return what the inputs are divided by.

    For a norm, that takes in the rounding of its stored weight. For a linear it is `scales`, which is exact
    only up to the rounding of the linear's stored weights or scales.
    """
    weight_name = f"{group.producer}.weight"
    bias_name = f"{group.producer}.bias"
    divisors = scales.reshape(-1, *group.sharing)[:, 0].flatten()
    weight = weights[weight_name]
    if isinstance(weight, QuantizedWeight):
        weights[weight_name] = weight.divide_rows(divisors)
    elif weight.dim() == 2:
        weights[weight_name] = _divide(weight, divisors[:, None])
    else:
        weights[weight_name], divisors = _fold_into_norm(weight, divisors, group.offset)
        scales = divisors
    bias = weights.get(bias_name)
    if isinstance(bias, Tensor):
        weights[bias_name] = _divide(bias, divisors)
    for name in group.float_readers:
        reader = weights[name]
        assert isinstance(reader, Tensor)
        weights[name] = _divide(reader, 1 / scales)
    return scales


def multiplied(scales: Tensor, group: InputGroup, weights: Mapping[str, Weight]) -> dict[str, Weight]:
    """Return the group's float weights with their columns multiplied by `scales`, each in its own dtype."""
    result: dict[str, Weight] = {}
    for module in group.rows_by_module:
        weight = weights[f"{module}.weight"]
        assert isinstance(weight, Tensor)
        result[f"{module}.weight"] = _divide(weight, 1 / scales)
    return result


def _fold_into_norm(stored: Tensor, divisors: Tensor, offset: float) -> tuple[Tensor, Tensor]:
    """Return a norm's new stored weight, and the divisors that remain once it is rounded to its dtype.

    The norm multiplies by `stored + offset`. A channel that would be rounded to zero is left as it was.
    """
    gains = stored.float() + offset
    divided = (gains / divisors - offset).to(stored.dtype)
    divided = divided.where(divided != -offset, stored)
    achieved = (gains / (divided.float() + offset)).where(gains != 0, 1)
    return divided, achieved


def fold_record(scales: Tensor, group: InputGroup) -> Fold:
    """Return what a folder keeps of the scales that `fold` returned."""
    shaped = scales.to("cpu", torch.float32, copy=True).reshape(-1, *group.sharing)
    float_readers = [name.removesuffix(".weight") for name in group.float_readers]
    return Fold(shaped, (*group.rows_by_module, *float_readers), group.offset)


def _divide(values: Tensor, divisors: Tensor) -> Tensor:
    return (values.float() / divisors).to(values.dtype)
