"""llama.cpp's grids with two levels of scales: the K-quants and IQ4_XS.

A *super-block* of 256 weights has a float16 *super-scale*, d. Each of its groups has a *sub-scale* of a few
bits, and the group's scale is the product of the two. Q2_K, Q4_K and Q5_K make an offset likewise, from the
super-offset dmin and the group's *min*. The other grids have no offsets, and their sub-scales are signed.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qtool.numerics.grids.affine import AffineGrid
from qtool.numerics.grids.integer import SignedIntegerGrid, symmetric_zero
from qtool.numerics.grids.interface import (
    Grid,
    GridParams,
    StoredParams,
    constant_like,
    divided_scales,
    range_with_zero,
)
from qtool.numerics.grids.iq4 import Iq4Grid
from qtool.spec.grids import IQ4_XS, SUPER_BLOCK
from qtool.spec.scheme import Scheme

_HALF_A_SUBNORMAL_STEP = 2.0**-25


def sub_scale_range(scheme: Scheme) -> tuple[int, int]:
    """Return the least and the greatest sub-scale. Where there are mins, they have the same range."""
    bits = scheme.grid_info.sub_scale_bits
    assert bits
    least = 0 if scheme.grid_info.has_offsets else -(1 << (bits - 1))
    return least, least + (1 << bits) - 1


@dataclass(frozen=True, kw_only=True)
class TwoLevelParams(GridParams):
    """Each super-block's d and dmin are repeated for all of its groups."""

    super_scales: Tensor
    super_offsets: Tensor | None = None


class TwoLevelGrid(Grid):
    searches_to_round = True

    def __init__(self, scheme: Scheme, scale_dtype: torch.dtype) -> None:
        super().__init__(scheme, torch.float16)
        self.least, self.greatest = sub_scale_range(scheme)
        self.groups_per_block = SUPER_BLOCK // scheme.group(SUPER_BLOCK)
        self.zero = 0
        self.plain: Grid
        """The grid that has the same levels, and float scales."""
        if scheme.grid_info.has_offsets:
            self.plain = AffineGrid(scheme, torch.float32)
        elif scheme.type == IQ4_XS:
            self.plain = Iq4Grid(scheme, torch.float32)
        else:
            self.plain = SignedIntegerGrid(scheme, torch.float32)
            self.zero = symmetric_zero(scheme.bits)

    def span(self, groups: Tensor, shrink: float | Tensor = 1.0) -> GridParams:
        wanted = self.plain.span(torch.cat(range_with_zero(groups), -1), shrink)
        super_offsets = None if wanted.offsets is None else self._spanning(wanted.offsets)
        return self._storable(wanted, self._spanning(wanted.scales), super_offsets)

    def candidates(self, extremes: Tensor, spanning: GridParams) -> GridParams:
        assert isinstance(spanning, TwoLevelParams)
        wanted = self.plain.candidates(torch.cat(range_with_zero(extremes), -1), spanning)
        return self._storable(wanted, spanning.super_scales, spanning.super_offsets).broadcast()

    def round(self, positions: Tensor) -> Tensor:
        return self.plain.round(positions)

    def nearest(self, values: Tensor, params: GridParams) -> Tensor:
        return self.plain.nearest(values, params)

    def nearest_centred(self, values: Tensor, params: GridParams) -> Tensor:
        return self.plain.nearest_centred(values, params)

    def codes(self, levels: Tensor) -> Tensor:
        return self.plain.codes(levels)

    def levels(self, codes: Tensor) -> Tensor:
        return self.plain.levels(codes)

    def snap(self, wanted: Tensor, params: GridParams) -> Tensor:
        assert isinstance(params, TwoLevelParams)
        sub_scales = (wanted / params.super_scales).round_().clamp_(self.least, self.greatest)
        scales = sub_scales.mul_(params.super_scales)
        return scales.where(scales * params.scales.sign() > 0, params.scales)

    def snap_offsets(self, wanted: Tensor, params: GridParams) -> Tensor:
        assert isinstance(params, TwoLevelParams) and params.super_offsets is not None
        return (wanted / params.super_offsets).round_().clamp_(0, self.greatest).mul_(params.super_offsets)

    def store(self, params: GridParams) -> StoredParams:
        assert isinstance(params, TwoLevelParams)
        scales, super_scales = self._split(params.scales, params.super_scales)
        if params.offsets is None or params.super_offsets is None:
            return StoredParams(scales, super_scales=super_scales)
        offsets, super_offsets = self._split(params.offsets, params.super_offsets)
        return StoredParams(scales, offsets=offsets, super_scales=super_scales, super_offsets=super_offsets)

    def expand(self, stored: StoredParams) -> GridParams:
        assert stored.super_scales is not None
        super_scales = self._repeated(stored.super_scales)
        offsets = None
        super_offsets = None
        if stored.offsets is not None and stored.super_offsets is not None:
            super_offsets = self._repeated(stored.super_offsets)
            offsets = stored.offsets.unsqueeze(-1) * super_offsets
        return TwoLevelParams(
            scales=stored.scales.unsqueeze(-1) * super_scales,
            zeros=constant_like(super_scales, self.zero),
            offsets=offsets,
            super_scales=super_scales,
            super_offsets=super_offsets,
        )

    def divide_rows(self, stored: StoredParams, divisors: Tensor) -> StoredParams:
        assert stored.super_scales is not None
        stored = stored._replace(super_scales=divided_scales(stored.super_scales, divisors))
        if stored.super_offsets is None:
            return stored
        return stored._replace(super_offsets=divided_scales(stored.super_offsets, divisors))

    def _repeated(self, by_block: Tensor) -> Tensor:
        """Turn [rows, super-blocks] into float32 [rows, groups, 1]."""
        return by_block.float().repeat_interleave(self.groups_per_block, dim=1).unsqueeze(-1)

    def _split(self, products: Tensor, supers: Tensor) -> tuple[Tensor, Tensor]:
        """Return scales or offsets as their stored integers, and the float16 of each super-block."""
        integers = (products / supers).nan_to_num_().round_().squeeze(-1)  # A dmin of zero gives 0 / 0.
        by_block = supers[:, :: self.groups_per_block, 0]
        return integers.to(torch.int8 if self.least else torch.uint8), by_block.half()

    def _spanning(self, wanted: Tensor) -> Tensor:
        """Return the super-scales under which each super-block's extreme is the largest integer."""
        low, high = range_with_zero(wanted.reshape(len(wanted), -1, self.groups_per_block))
        sizes = torch.maximum(high, -low) / -self.least if self.least else high / self.greatest
        # A subnormal float16 is coarse, and if it were rounded down, it would clip the largest group.
        sizes = self.positive_scales(sizes + _HALF_A_SUBNORMAL_STEP)
        return self._repeated((sizes.where(high <= -low, -sizes) if self.least else sizes).squeeze(-1))

    def _storable(self, wanted: GridParams, super_scales: Tensor, super_offsets: Tensor | None) -> GridParams:
        sub_scales = (wanted.scales / super_scales).round_().clamp_(self.least, self.greatest)
        # Weights are divided by their scale, so none is zero.
        scales = sub_scales.add_(sub_scales == 0).mul_(super_scales)
        params = TwoLevelParams(scales, wanted.zeros, super_scales=super_scales, super_offsets=super_offsets)
        if wanted.offsets is None:
            return params
        return replace(params, offsets=self.snap_offsets(wanted.offsets, params))
