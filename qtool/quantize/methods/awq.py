"""AWQ (Lin et al., 2023): scale up the channels that have large inputs, search the clipping, and round.

Both searches minimise the error of the linear's output. For a weight error E and inputs X, that is

    |X E'|^2 = trace(E H E'),  where H = X'X

so with the Hessian H at hand, neither search runs the calibration tokens again.
"""

import math

import torch
from torch import Tensor

from qtool.numerics.grids import grid_of
from qtool.numerics.weight import QuantizedWeight, dense
from qtool.quantize.calibration.input_statistics import Inputs
from qtool.quantize.methods import clipping, rtn, scaling
from qtool.quantize.methods.hessian import Hessian, regularize
from qtool.quantize.methods.interface import MakeFoldable, Method, Rows
from qtool.spec import Scheme

_SAMPLED_ROWS = 512  # These are enough to choose two exponents by.
_INPUT_EXPONENTS = [step / 10 for step in range(8)]
_WEIGHT_EXPONENTS = (0.0, 0.5, 1.0)


def search_channel_scales(rows: Rows, inputs: Inputs, make_foldable: MakeFoldable) -> Tensor:
    """Return the channel scales, among those of `scaling.Magnitudes`, that give the least output error."""
    H = regularize(inputs.gram, damping=0)
    sample = rows.weight[:: math.ceil(len(rows.weight) / _SAMPLED_ROWS)]

    def output_error(scales: Tensor) -> float:
        error = dense(rtn.solve(sample * scales, rows.recipe.scheme)) / scales - sample
        return float((error @ H * error).sum())

    magnitudes = scaling.Magnitudes(rows.weight, inputs.gram)
    candidates = (
        make_foldable(magnitudes.scales(input_exponent, weight_exponent))
        for input_exponent in _INPUT_EXPONENTS
        for weight_exponent in _WEIGHT_EXPONENTS
    )
    return min(candidates, key=output_error)


def solve(weight: Tensor, hessian: Hessian, scheme: Scheme, scale_dtype: torch.dtype) -> QuantizedWeight:
    """Clip each group so that its own share of the output errs least, and round."""
    grid = grid_of(scheme, scale_dtype)
    blocks = hessian.diagonal_blocks(scheme.group(weight.shape[1]))

    def output_error(error: Tensor) -> Tensor:
        """Return e B e' for each group's errors e, where B is that group's block of H."""
        by_group = error.transpose(0, 1)
        return (by_group @ blocks).mul_(by_group).sum(-1).T

    params = clipping.search(weight, output_error, grid)
    return QuantizedWeight.nearest(grid, grid.groups(weight), params)


def _solve_rows(rows: Rows, hessian: Hessian) -> QuantizedWeight:
    return solve(rows.weight, hessian, rows.recipe.scheme, rows.scale_dtype)


METHOD = Method(solve=_solve_rows, choose_channel_scales=search_channel_scales)
