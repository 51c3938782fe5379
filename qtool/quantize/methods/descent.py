"""Coordinate descent on the scales and levels that GPTQ's sweep gave.

Each step lowers every row's loss e H e', where e is the row's target minus its quantized weights. As in
`gptq.py`, matrices are [batch, columns, rows], and parameters are [batch, groups, rows].
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter

import torch
from torch import Tensor

from qtool.numerics.grids import Grid, GridParams
from qtool.numerics.grids.affine import AffineGrid
from qtool.numerics.grids.two_level import TwoLevelParams
from qtool.quantize.methods.hessian import STRIP_WIDTH, Hessian
from qtool.quantize.methods.loops import Loops
from qtool.spec.grids import SUPER_BLOCK

_Directions = Callable[[slice], tuple[Tensor, Tensor | None]]
"""For some columns, gives how their weights change with their scale, and with any offset."""


@dataclass(frozen=True)
class Descent:
    """The methods change `levels` and `params` in place."""

    target: Tensor
    levels: Tensor
    params: GridParams
    hessians: Sequence[Hessian]
    grid: Grid
    loops: Loops

    @property
    def _group_size(self) -> int:
        return self.levels.shape[1] // self.params.scales.shape[1]

    def error(self) -> Tensor:
        """Return the target minus the quantized weights, in the dtype of the large products."""
        groups = self.levels.unflatten(1, (-1, self._group_size))
        quantized = self.params.map(lambda field: field.unsqueeze(2)).values(groups.clone()).flatten(1, 2)
        return torch.sub(self.target, quantized, out=quantized).to(self.hessians[0].operand_dtype)

    def refit_scales(self) -> None:
        """Give each group in turn the scale, and the offset, with the least loss."""

        def directions(own: slice) -> tuple[Tensor, Tensor | None]:
            centred = self._centred_levels(own).flatten(1, 2)
            if self.params.offsets is None:
                return centred, None
            return centred, centred.new_full((*centred.shape[:2], 1), -1)

        self._refit(self.params, directions, self.grid)

    def refit_super_scales(self) -> None:
        """With two levels of scales, give each super-block in turn the d and dmin with the least loss."""
        params = self.params
        if not isinstance(params, TwoLevelParams):
            return
        size = self._group_size
        groups_per_block = SUPER_BLOCK // size
        sub_scales = (params.scales / params.super_scales).round_()
        supers = GridParams(params.super_scales, params.zeros, params.super_offsets)
        supers = supers.map(lambda field: field[:, ::groups_per_block].clone())
        mins = None
        if params.offsets is not None and params.super_offsets is not None:
            mins = (params.offsets / params.super_offsets).round_()

        def directions(own: slice) -> tuple[Tensor, Tensor | None]:
            groups = slice(own.start // size, own.stop // size)
            by_scale = self._centred_levels(own).mul_(sub_scales[:, groups, None]).flatten(1, 2)
            return by_scale, None if mins is None else (-mins[:, groups]).repeat_interleave(size, dim=1)

        self._refit(supers, directions, AffineGrid(self.grid.scheme, torch.float16))
        supers = supers.map(lambda field: field.repeat_interleave(groups_per_block, dim=1))
        params.super_scales.copy_(supers.scales)
        params.scales.copy_(sub_scales * supers.scales)
        if mins is not None:
            assert params.offsets is not None and params.super_offsets is not None
            assert supers.offsets is not None
            params.super_offsets.copy_(supers.offsets)
            params.offsets.copy_(mins * supers.offsets)

    def refit_levels(self, blocksize: int) -> None:
        """Give each column in turn the levels with the least loss.

        With all the other columns fixed, the loss is least when the weight in column i grows by
        (H e)_i / H_ii. The loss is a parabola around that value, so the nearest level is the best.
        """
        error = self.error()
        levels = self.levels
        columns = levels.shape[1]
        group_of_column = torch.arange(columns, device=levels.device) // self._group_size
        diagonals = torch.stack([hessian.diagonal for hessian in self.hessians])
        for start in range(0, columns, blocksize):
            run = slice(start, min(start + blocksize, columns))
            H_rows = self._hessian_rows(run).div_(diagonals[:, run, None])
            scales = self.params.scales.index_select(1, group_of_column[run])
            # The loop takes each new weight from the old one here, which leaves what its error has gained.
            gains = levels[:, run] * scales
            wanted = (H_rows.to(error.dtype) @ error).float().add_(gains)
            levels[:, run] = self.loops.round_in_turn(
                wanted, gains, shares=H_rows[:, :, run], scales=scales, grid=self.grid
            )
            error[:, run] += gains

    def _refit(self, params: GridParams, directions: _Directions, grid: Grid) -> None:
        """Refit the scales and offsets of `params`, each of which governs an equal run of columns."""
        error = self.error()
        columns = error.shape[1]
        size = columns // params.scales.shape[1]
        strip_width = size * math.ceil(STRIP_WIDTH / size)
        for start in range(0, columns, strip_width):
            strip = slice(start, min(start + strip_width, columns))
            H_rows = self._hessian_rows(strip)
            error[:, strip] -= self.loops.refit_in_turn(
                *directions(strip),
                H=H_rows[:, :, strip],
                H_error=(H_rows.to(error.dtype) @ error).float(),
                params=params.map(itemgetter((slice(None), slice(start // size, strip.stop // size)))),
                grid=grid,
            )

    def _centred_levels(self, span: slice) -> Tensor:
        """Return the levels of some whole groups minus their zeros, as [batch, groups, group size, rows]."""
        size = self._group_size
        zeros = self.params.zeros[:, span.start // size : span.stop // size, None]
        return self.levels[:, span].unflatten(1, (-1, size)) - zeros

    def _hessian_rows(self, span: slice) -> Tensor:
        """Return these rows of each H, in a new tensor [batch, rows, columns]."""
        rows = [hessian.rows(span) for hessian in self.hessians]
        # With one scale for each row, the span is all of H, which is too large to copy for nothing.
        return rows[0].unsqueeze(0) if len(rows) == 1 else torch.stack(rows)
