"""Half-quadratic quantization (HQQ; Badri and Shaji, 2023), which needs no calibration.

HQQ minimises the robust loss |W - W_q|_p with p < 1, by alternating two steps:

    W_e = shrink(W - W_q)           the part of each error that the loss writes off as an outlier
    fit W_q to W - W_e              by least squares

The paper's second step fits a fractional zero point and leaves the scale alone. No format of ours holds such
a zero point, so here it fits the scale instead, from several starts. Each group keeps the scale that gave the
least squared error, because judged by the robust loss it would give up its largest weights.
"""

from dataclasses import replace

import torch
from torch import Tensor

from qtool.numerics.grids import Grid, GridParams, grid_of
from qtool.numerics.weight import QuantizedWeight, Weight, row_chunks, stack
from qtool.quantize.methods.interface import Method, Rows
from qtool.spec import Scheme

NORM = 0.7  # This is the paper's p.
BETA = 4.0  # This is the paper's beta, for errors that are measured in units of the scale.
STEPS = 2
STARTS = (1.0, 0.95, 0.9, 1.05)  # Each is a share of the scale that spans the group.
_WEIGHTS_AT_ONCE = 1 << 17


def solve(weight: Tensor, scheme: Scheme, scale_dtype: torch.dtype | None = None) -> Weight:
    """Quantize a matrix. Scales are stored in the matrix's own dtype, unless `scale_dtype` is given."""
    grid = grid_of(scheme, scale_dtype or weight.dtype)
    parts = []
    for rows in row_chunks(weight.shape, _WEIGHTS_AT_ONCE):
        groups = grid.groups(weight[rows].float())
        parts.append(QuantizedWeight.nearest(grid, groups, _fit(groups, grid)))
    return stack(parts)


def _fit(groups: Tensor, grid: Grid) -> GridParams:
    best = grid.span(groups)
    least_loss = torch.full_like(best.scales, torch.inf)
    for start in STARTS:
        params = grid.span(groups, start)
        for step in range(STEPS + 1):
            levels = grid.nearest(groups, params).sub_(params.zeros)
            error = groups - levels * params.scales
            loss = error.square().sum(-1, keepdim=True)
            is_better = loss < least_loss
            least_loss = loss.where(is_better, least_loss)
            best = _choose(is_better, params, best)
            if step == STEPS:
                break
            target = groups - _shrink(error / params.scales) * params.scales
            fitted = (target * levels).sum(-1, keepdim=True) / levels.square().sum(-1, keepdim=True)
            params = replace(params, scales=grid.snap(fitted, params))
    return best


def _choose(condition: Tensor, if_true: GridParams, if_false: GridParams) -> GridParams:
    return GridParams.merge([if_true, if_false], lambda pair: torch.where(condition, pair[0], pair[1]))


def _shrink(error: Tensor) -> Tensor:
    """Return sign(x) * max(|x| - |x|^(p - 1) / beta, 0) for each error x."""
    size = error.abs()
    return (size - size.pow(NORM - 1) / BETA).clamp_(min=0).copysign_(error)


def _round_rows(rows: Rows) -> Weight:
    return solve(rows.weight, rows.recipe.scheme, rows.scale_dtype)


METHOD = Method(round=_round_rows)
