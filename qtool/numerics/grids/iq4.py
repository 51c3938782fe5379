"""IQ4_NL, llama.cpp's grid of sixteen uneven levels, which lie closest together near zero."""

from functools import cache

import torch
from torch import Tensor

from qtool.numerics.grids.integer import both_signs
from qtool.numerics.grids.interface import Grid, GridParams, constant_like, range_with_zero

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

_SHRINKS = [0.88, 0.92, 0.96, 1.0, 1.04, 1.08, 1.12, 1.16]

# The point halfway between two levels is a multiple of a half. So all the numbers in one half of a unit have
# the same nearest level, and rounding is a lookup in a table of such halves.
_LAST_HALF = 2 * (IQ4_LEVELS[-1] - IQ4_LEVELS[0])


@cache
def _tables(device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the nearest code and the nearest level for each half of a unit, from the first level up."""
    levels = torch.tensor(IQ4_LEVELS, dtype=torch.float32)
    centres = (torch.arange(_LAST_HALF + 1) + 0.5) / 2 + IQ4_LEVELS[0]
    codes = (centres[:, None] - levels).abs().argmin(1)
    return codes.to(device, torch.uint8), levels[codes].to(device)


def _look_up(table: Tensor, positions: Tensor) -> Tensor:
    """This overwrites `positions`."""
    halves = positions.sub_(IQ4_LEVELS[0]).mul_(2).clamp_(0, _LAST_HALF).nan_to_num_().int()
    return table.index_select(0, halves.flatten()).view(positions.shape)


class Iq4Grid(Grid):
    searches_to_round = True

    def span(self, groups: Tensor, shrink: float | Tensor = 1.0) -> GridParams:
        """A group's largest magnitude lies on the first level, so a scale has either sign."""
        low, high = range_with_zero(groups)
        sizes = self.positive_scales(torch.maximum(high, -low) * (shrink / -IQ4_LEVELS[0]))
        return GridParams(sizes.where(high <= -low, -sizes), constant_like(sizes, 0))

    def candidates(self, extremes: Tensor, spanning: GridParams) -> GridParams:
        """Each group's largest magnitude lies near the first level or near the last."""
        mirrored = [shrink * -IQ4_LEVELS[0] / IQ4_LEVELS[-1] for shrink in _SHRINKS]
        return both_signs(self, extremes, _SHRINKS, mirrored)

    def round(self, positions: Tensor) -> Tensor:
        return _look_up(_tables(positions.device)[1], positions)

    def codes(self, levels: Tensor) -> Tensor:
        return _look_up(_tables(levels.device)[0], levels.clone())

    def levels(self, codes: Tensor) -> Tensor:
        table = torch.tensor(IQ4_LEVELS, dtype=torch.float32, device=codes.device)
        return table.index_select(0, codes.flatten().int()).view(codes.shape)
