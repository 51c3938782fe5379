"""The table of grids. A new grid is a line here, and one in `GRID_INFO` (`qtool.spec.grids`)."""

import torch

from qtool.numerics.grids.affine import AffineGrid
from qtool.numerics.grids.fp4 import Mxfp4Grid, Nvfp4Grid
from qtool.numerics.grids.fp8 import Fp8Grid
from qtool.numerics.grids.fp8_block import Fp8BlockGrid
from qtool.numerics.grids.integer import IntegerGrid, SignedIntegerGrid
from qtool.numerics.grids.interface import Grid, GridParams, StoredParams
from qtool.numerics.grids.iq4 import Iq4Grid
from qtool.numerics.grids.two_level import TwoLevelGrid
from qtool.spec.grids import AFFINE, FLOAT8, FP8_BLOCK, INTEGER, IQ4_NL, IQ4_XS, K_QUANTS, MXFP4, NVFP4
from qtool.spec.scheme import Scheme

__all__ = ["GRIDS", "Grid", "GridParams", "StoredParams", "grid_of"]

GRIDS: dict[str, type[Grid]] = {
    INTEGER: IntegerGrid,
    FLOAT8: Fp8Grid,
    AFFINE: AffineGrid,
    IQ4_NL: Iq4Grid,
    **dict.fromkeys((IQ4_XS, *K_QUANTS), TwoLevelGrid),
    NVFP4: Nvfp4Grid,
    MXFP4: Mxfp4Grid,
    FP8_BLOCK: Fp8BlockGrid,
}


def grid_of(scheme: Scheme, scale_dtype: torch.dtype, *, signed_scales: bool = False) -> Grid:
    """Return a scheme's grid, for a weight whose scales are stored in `scale_dtype`.

    A grid that fixes the type of its scales ignores `scale_dtype`. `signed_scales` lets symmetric integers
    have negative scales. GGUF's grids always may.
    """
    # At 8 bits a sign gains nothing, and servers' kernels for rounded activations may assume positive scales.
    suits_signs = scheme.type == INTEGER and scheme.symmetric and scheme.bits < 8 and not scheme.activations
    if signed_scales and suits_signs:
        return SignedIntegerGrid(scheme, scale_dtype)
    return GRIDS[scheme.type](scheme, scale_dtype)
