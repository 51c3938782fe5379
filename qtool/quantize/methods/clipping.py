"""AWQ's search for each group's scale, under a cost that need not be a sum over its weights.

A smaller scale clips the largest weights and rounds the rest better.
"""

import torch
from torch import Tensor

from qtool.numerics.grids.interface import Cost, Grid, GridParams
from qtool.numerics.weight import row_chunks
from qtool.quantize.methods.scale_search import weights_at_once


def search(weight: Tensor, cost: Cost, grid: Grid) -> GridParams:
    """Return the parameters [rows, groups, 1] under which a float32 matrix's rounding error costs least."""
    chunks = row_chunks(weight.shape, weights_at_once(weight), grid.scheme.grid_info.row_multiple)
    parts = [grid.fit(grid.groups(weight[rows]), cost) for rows in chunks]
    return GridParams.merge(parts, torch.cat)
