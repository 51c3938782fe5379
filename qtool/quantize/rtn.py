"""Rounding to the nearest point of a grid that spans each group."""

import torch
from torch import Tensor

from qtool.spec import Scheme
from qtool.weight import Weight, fit_grid, from_grid, nearest, row_chunks, stack


def solve(
    weight: Tensor, scheme: Scheme, dtype: torch.dtype | None = None, ends: Tensor | None = None
) -> Weight:
    """`dtype` is that of the stored scales; by default, the weight's. `ends` gives all groups one grid."""
    dtype = dtype or weight.dtype
    parts = []
    for rows in row_chunks(weight.shape):
        groups = weight[rows].float().unflatten(1, (-1, scheme.group(weight.shape[1])))
        scales, zeros = fit_grid(groups if ends is None else ends.expand(*groups.shape[:2], 2), scheme, dtype)
        parts.append(from_grid(nearest(groups, scales, zeros, scheme), scales, zeros, scheme, dtype))
    return stack(parts)
