"""What tuning learns. Each parameter starts at zero, where it leaves its weight as the method made it.

The student always runs on values that can be stored. Gradients pass straight through that rounding.
"""

from dataclasses import replace

import torch
from torch import Tensor

from qtool.numerics.weight import QuantizedWeight

Rows = slice | Tensor


class TunedMatrix:
    """A quantized weight whose codes stay, while its scales and offsets are learnt.

    Let m be the middle of a group's range. Each of the group's weights w becomes

        (m + (w - m) exp(group_gain) + |scale| shift) exp(row_gain)

    Without offsets, m is zero and there is no shift. Float scales could express a row's gain through its
    groups, but one number that all of them share is learnt from far fewer tokens. Under two levels of scales
    it moves the super-scales, whose steps are much finer than the sub-scales'.
    """

    def __init__(self, weight: QuantizedWeight, *, is_frozen: bool = False) -> None:
        self.untuned = weight
        self.is_frozen = is_frozen
        self.grid = weight.grid
        self.group_gains = torch.zeros(*weight.scales.shape, 1, device=weight.codes.device)
        self.row_gains = self.group_gains.new_zeros(len(weight.codes))
        self.shifts = None if weight.offsets is None else torch.zeros_like(self.group_gains)
        self._middle_level = ((1 << weight.scheme.bits) - 1) / 2
        self._current: QuantizedWeight | None = weight

    def group_parameters(self) -> list[Tensor]:
        return [self.group_gains] if self.shifts is None else [self.group_gains, self.shifts]

    def forget(self) -> None:
        """Call this when the parameters have changed."""
        if not self.is_frozen:
            self._current = None

    @property
    def current(self) -> QuantizedWeight:
        if self._current is None:
            self._current = self._snapped()
        return self._current

    def _snapped(self) -> QuantizedWeight:
        stored = self.untuned.stored_params()
        gains = self.group_gains
        if self.untuned.scheme.grid_info.divides_rows:
            stored = self.grid.divide_rows(stored, (-self.row_gains).exp())
        else:
            gains = gains + self.row_gains[:, None, None]
        params = self.grid.expand(stored)
        scales = self.grid.snap(params.scales * gains.exp(), params)
        offsets = params.offsets
        if offsets is not None and self.shifts is not None:
            keeping_middle = offsets + self._middle_level * (scales - params.scales)
            offsets = self.grid.snap_offsets(keeping_middle - params.scales.abs() * self.shifts, params)
        stored = self.grid.store(replace(params, scales=scales, offsets=offsets))
        return replace(self.untuned, **stored._asdict())

    def add_gradient(self, rows: Rows, values: Tensor, gradient: Tensor) -> None:
        """Take the loss's gradient at some rows of the weight, whose current `values` are given too."""
        at_gains = self.grid.groups(gradient * values).sum(-1, keepdim=True).float()
        _gradient_of(self.row_gains)[rows] += at_gains.sum((1, 2))
        if self.shifts is not None:
            params = self.current[rows].params()
            assert params.offsets is not None
            sums = self.grid.groups(gradient).sum(-1, keepdim=True).float()
            at_gains -= sums * (self._middle_level * params.scales - params.offsets)
            _gradient_of(self.shifts)[rows] += sums * params.scales.abs()
        _gradient_of(self.group_gains)[rows] += at_gains


def _gradient_of(parameter: Tensor) -> Tensor:
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad


class TunedNorm:
    """A norm's weight. The norm multiplies by weight + `offset`, and that sum is multiplied by exp(gain)."""

    def __init__(self, weight: Tensor, offset: float) -> None:
        self.dtype = weight.dtype
        self.offset = offset
        self.untuned = weight.float()
        self.gains = torch.zeros_like(self.untuned, requires_grad=True)

    def values(self) -> Tensor:
        """Return the weight in float32, with a gradient."""
        wanted = self.untuned + (self.untuned + self.offset) * self.gains.expm1()
        return wanted.detach().to(self.dtype).float() + (wanted - wanted.detach())

    @property
    def current(self) -> Tensor:
        return self.values().detach().to(self.dtype)
