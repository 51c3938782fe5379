"""The table of grids. A new grid is a line here, and one in `GRID_INFO` (`qtool.spec.grids`)."""

import torch

from qtool.numerics.grids.fp8 import Fp8Grid
from qtool.numerics.grids.integer import IntegerGrid, SignedIntegerGrid
from qtool.numerics.grids.interface import Grid, GridParams
from qtool.spec.grids import FLOAT8, INTEGER
from qtool.spec.scheme import Scheme

__all__ = ["GRIDS", "Grid", "GridParams", "grid_of"]

GRIDS: dict[str, type[Grid]] = {
    INTEGER: IntegerGrid,
    FLOAT8: Fp8Grid,
}


def grid_of(scheme: Scheme, scale_dtype: torch.dtype, *, signed_scales: bool = False) -> Grid:
    """Return a scheme's grid, for a weight whose scales are stored in `scale_dtype`.

    `signed_scales` allows negative scales, which only a grid of symmetric integers has a use for.
    """
    # At 8 bits a sign gains nothing, and servers' kernels for rounded activations may assume positive scales.
    suits_signs = scheme.type == INTEGER and scheme.symmetric and scheme.bits < 8 and not scheme.activations
    if signed_scales and suits_signs:
        return SignedIntegerGrid(scheme, scale_dtype)
    return GRIDS[scheme.type](scheme, scale_dtype)
