"""The search for each group's scale. A smaller scale clips the largest weights and rounds the rest better."""

import torch
from torch import Tensor

from qtool.numerics.grids.interface import Cost, Grid, GridParams
from qtool.numerics.weight import row_chunks

# The search reads the weights once for each candidate, so a CPU takes no more than its cache holds.
_WEIGHTS_AT_ONCE_ON_CPU = 1 << 17
_WEIGHTS_AT_ONCE_ON_GPU = 1 << 26


def search(weight: Tensor, cost: Cost, grid: Grid) -> GridParams:
    """Return the parameters [rows, groups, 1] under which a float32 matrix's rounding error costs least."""
    at_once = _WEIGHTS_AT_ONCE_ON_CPU if weight.is_cpu else _WEIGHTS_AT_ONCE_ON_GPU
    chunks = row_chunks(weight.shape, at_once, grid.scheme.grid_info.row_multiple)
    parts = [grid.fit(grid.groups(weight[rows]), cost) for rows in chunks]
    return GridParams.merge(parts, torch.cat)
