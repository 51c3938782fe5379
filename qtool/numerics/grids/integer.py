"""The integer grid. Its levels are 0, 1, ..., 2^bits - 1, and each level is its own code."""

import torch
from torch import Tensor

from qtool.numerics.grids.interface import (
    Grid,
    GridParams,
    StoredParams,
    constant_like,
    extremes_of,
    range_with_zero,
)
from qtool.spec.scheme import Scheme


def symmetric_zero(bits: int) -> int:
    """Return the zero point that every group has on a symmetric integer grid, where none is stored."""
    return 1 << (bits - 1)


class IntegerGrid(Grid):
    def __init__(self, scheme: Scheme, scale_dtype: torch.dtype) -> None:
        super().__init__(scheme, scale_dtype)
        self.top_level = (1 << scheme.bits) - 1

    def span(self, groups: Tensor, shrink: float = 1.0) -> GridParams:
        """The scale is (high - low) * shrink / (2^bits - 1).

        A symmetric grid takes 2 max|w| for high - low, so a positive peak lies half a step past its top.
        """
        low, high = range_with_zero(groups)
        width = 2 * torch.maximum(high, -low) if self.scheme.symmetric else high - low
        scales = self.positive_scales(width * (shrink / self.top_level))
        if self.scheme.symmetric:
            return GridParams(scales, torch.full_like(scales, symmetric_zero(self.scheme.bits)))
        return GridParams(scales, self.round(-low * shrink / scales))

    def round(self, positions: Tensor) -> Tensor:
        return positions.round_().clamp_(0, self.top_level)

    def codes(self, levels: Tensor) -> Tensor:
        return levels.to(torch.uint8)

    def levels(self, codes: Tensor) -> Tensor:
        return codes.float()

    def nearest(self, values: Tensor, params: GridParams) -> Tensor:
        return (values / params.scales).round_().add_(params.zeros).clamp_(0, self.top_level)

    def candidates(self, groups: Tensor) -> list[GridParams]:
        candidates = super().candidates(groups)
        if self.scheme.symmetric:
            return candidates
        # The zero point that would centre the grid on the group is a fraction, so both neighbours are tried.
        centres = extremes_of(groups).mean(-1, keepdim=True)
        with_zeros = []
        for params in candidates:
            centring = self.top_level / 2 - centres / params.scales
            for zeros in (centring.floor(), centring.ceil()):
                with_zeros.append(GridParams(params.scales, zeros.clamp(0, self.top_level)))
        return with_zeros

    def store(self, params: GridParams) -> StoredParams:
        zeros = None if self.scheme.symmetric else params.zeros.squeeze(-1).to(torch.uint8)
        return super().store(params)._replace(zeros=zeros)

    def expand(self, stored: StoredParams) -> GridParams:
        scales = stored.scales.float().unsqueeze(-1)
        if stored.zeros is None:
            return GridParams(scales, constant_like(scales, symmetric_zero(self.scheme.bits)))
        return GridParams(scales, stored.zeros.float().unsqueeze(-1))


class SignedIntegerGrid(IntegerGrid):
    """A symmetric grid whose scales may be negative. It is stored and read like any symmetric grid.

    Such a grid has one more level below zero than above: -8 to 7, for int4. A negative scale mirrors it, so
    each group's largest magnitude can lie on the longer side, and the steps are finer.
    """

    def span(self, groups: Tensor, shrink: float = 1.0) -> GridParams:
        low, high = range_with_zero(groups)
        zero = symmetric_zero(self.scheme.bits)
        sizes = self.positive_scales(torch.maximum(high, -low) * (shrink / zero))
        scales = sizes.where(high <= -low, -sizes)
        return GridParams(scales, torch.full_like(scales, zero))

    def candidates(self, groups: Tensor) -> list[GridParams]:
        """These ranges give the scales that a grid with positive scales would try."""
        extremes = extremes_of(groups)
        widening = (self.top_level + 1) / self.top_level
        return [self.span(extremes, shrink * widening) for shrink in self.shrinks(groups.shape[-1])]
