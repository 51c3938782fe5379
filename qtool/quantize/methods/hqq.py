"""Half-quadratic quantization (Badri and Shaji, 2023), on a grid whose zero points are integers.

The original fits a fractional zero under a robust loss and leaves the scale alone. No format of ours holds
such a zero, so here the scale is fitted instead, from several starts. Each group keeps the grid with the
least squared error: judged by the robust loss, it would give up its largest weights.
"""

import torch
from torch import Tensor

from qtool.numerics.weight import Weight, fit_grid, from_grid, nearest, row_chunks, stack
from qtool.quantize.methods.interface import Method
from qtool.spec import Scheme

NORM = 0.7
BETA = 4.0  # for errors measured in steps of the grid
STEPS = 2
STARTS = (1.0, 0.95, 0.9, 1.05)


def solve(weight: Tensor, scheme: Scheme, dtype: torch.dtype | None = None) -> Weight:
    """`dtype` is that of the stored scales; by default, the weight's."""
    dtype = dtype or weight.dtype
    parts = []
    for rows in row_chunks(weight.shape, 1 << 17):
        groups = weight[rows].float().unflatten(1, (-1, scheme.group(weight.shape[1])))
        scales, zeros = _fit(groups, scheme, dtype)
        parts.append(from_grid(nearest(groups, scales, zeros, scheme), scales, zeros, scheme, dtype))
    return stack(parts)


def _fit(groups: Tensor, scheme: Scheme, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    best_scales, best_zeros = fit_grid(groups, scheme, dtype)
    least = torch.full_like(best_scales, torch.inf)
    for start in STARTS:
        scales, zeros = fit_grid(groups, scheme, dtype, start)
        for step in range(STEPS + 1):
            levels = nearest(groups, scales, zeros, scheme).sub_(zeros)
            error = groups - levels * scales
            loss = error.square().sum(-1, keepdim=True)
            better = loss < least
            least = loss.where(better, least)
            best_scales, best_zeros = scales.where(better, best_scales), zeros.where(better, best_zeros)
            if step == STEPS:
                break
            target = groups - _shrink(error / scales) * scales
            fitted = (target * levels).sum(-1, keepdim=True) / levels.square().sum(-1, keepdim=True)
            fitted = fitted.to(dtype).float()
            scales = fitted.where(fitted > 0, scales)
    return best_scales, best_zeros


def _shrink(error: Tensor) -> Tensor:
    """The part of each error that the robust loss writes off as an outlier."""
    size = error.abs()
    return (size - size.pow(NORM - 1) / BETA).clamp_(min=0).copysign_(error)


METHOD = Method(round=lambda rows: solve(rows.W, rows.recipe.scheme, rows.dtype))
