"""Channel scales for linears whose inputs are rounded to FP4, as well as their weights.

A group of FP4 numbers shares a scale, so one large number coarsens the steps of its neighbours. That holds
for inputs and weights alike, and for most channels the sum of both errors is least near

    s_j = sqrt(rms(x_j) / rms(w_j))

Inside a mixer, a channel's size depends much on the text, so there the inputs get a lower exponent.

A norm's output also has a few channels that are large and nearly constant, and no formula suits those. NVFP4
stores a group's peak almost exactly, so such a channel does best if it just stays the peak. MXFP4's scales
are powers of two, so it matters where the channel falls between two levels. So a search goes on from the
formula, and rounds a sample of real inputs.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from qtool.numerics.activations import GROUP_SIZES, round_activations, static_scale
from qtool.quantize.calibration.input_statistics import Inputs
from qtool.quantize.methods import scaling
from qtool.quantize.methods.interface import MakeFoldable, Rows
from qtool.spec.scheme import Activations

_EXPONENT = 0.5
_INNER_INPUT_EXPONENT = 0.35

# The search multiplies scales by two to these powers.
_WHOLE_GROUP_SHIFTS = [step / 6 for step in range(6)]
_SHIFTS_BY_RANK = (
    [step / 6 for step in range(-6, 7)],  # These are for each group's most important channel.
    [step * 0.3 for step in range(-2, 3)],
    [step * 0.3 for step in range(-2, 3)],
)
_WEIGHT_NOISE = 0.005  # GPTQ leaves a squared error of about this share of a group's mean square.


def choose(rows: Rows, inputs: Inputs, make_foldable: MakeFoldable) -> Tensor:
    """Only the inputs that come from a norm have a sample."""
    magnitudes = scaling.Magnitudes(rows.weight, inputs.gram)
    activations = rows.recipe.scheme.activations
    if inputs.sample is None or activations is None:
        return make_foldable(magnitudes.scales(_INNER_INPUT_EXPONENT, _EXPONENT))
    first = make_foldable(magnitudes.scales(_EXPONENT, _EXPONENT))
    return _Search(activations, inputs, magnitudes).refine(first)


class _Search:
    """Each group of channels adds its own share to the output's error, so one trial serves all the groups.

    Every channel must be free to take a scale of its own, as it is behind a norm.
    """

    def __init__(self, activations: Activations, inputs: Inputs, magnitudes: scaling.Magnitudes) -> None:
        assert inputs.sample is not None
        self.activations = activations
        self.size = GROUP_SIZES[activations]
        self.peak = inputs.peak
        self.sample = inputs.sample.to(inputs.peak.device)
        self.input_squares = magnitudes.inputs.square() * self.sample.square().mean()
        self.weight_squares = magnitudes.weights.square()

    def refine(self, scales: Tensor) -> Tensor:
        if self.activations == "mxfp4":  # A factor that a whole group shares does nothing in NVFP4.
            scales = self._best(scales, torch.ones_like(scales), _WHOLE_GROUP_SHIFTS)
        ranking = self._grouped(self.input_squares * self.weight_squares).argsort(descending=True)
        for rank, shifts in enumerate(_SHIFTS_BY_RANK):
            scales = self._best(scales, F.one_hot(ranking[:, rank], self.size).flatten(), shifts)
        return scales

    def _best(self, scales: Tensor, moved: Tensor, shifts: Sequence[float]) -> Tensor:
        """Return the scales with each group's best shift, which applies where `moved` is 1."""
        least = scaling.least_for_inputs(self.peak)
        candidates = torch.stack([(scales * 2 ** (moved * shift)).maximum(least) for shift in shifts])
        best = torch.stack([self._errors(candidate) for candidate in candidates]).argmin(0)
        return candidates.gather(0, best.repeat_interleave(self.size)[None])[0]

    def _errors(self, scales: Tensor) -> Tensor:
        """Return each group's share of the output's squared error, taking all errors to be independent."""
        x = self.sample / scales
        input_scale = static_scale(self.activations, self.peak / scales)
        input_noise = round_activations(x, self.activations, input_scale).sub_(x).square_().mean(0)
        weight_squares = self._grouped(self.weight_squares * scales.square())
        from_inputs = (self._grouped(input_noise) * weight_squares).sum(1)
        # A group's larger weights set its steps, so they count for more than in a plain mean.
        weight_noise = _WEIGHT_NOISE * weight_squares.square().mean(1).sqrt()
        return from_inputs + weight_noise * self._grouped(self.input_squares / scales.square()).sum(1)

    def _grouped(self, by_channel: Tensor) -> Tensor:
        return by_channel.view(-1, self.size)
