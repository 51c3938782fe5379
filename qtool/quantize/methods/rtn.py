"""Round to nearest (RTN): each weight is rounded alone, with no calibration.

On integer and FP8 grids, each group's scale just spans its weights. On the others it is searched for.
"""

import torch
from torch import Tensor

from qtool.numerics.grids import grid_of
from qtool.numerics.weight import QuantizedWeight, Weight, row_chunks, stack
from qtool.quantize.methods import scale_search
from qtool.quantize.methods.interface import Method, Rows
from qtool.spec import Scheme
from qtool.spec.grids import FLOAT8

_LEAST_IMPORTANCE = 0.4  # A group's largest weight counts for 1 more than this.
_TINY = 1e-30


def solve(
    weight: Tensor,
    scheme: Scheme,
    scale_dtype: torch.dtype | None = None,
    value_range: Tensor | None = None,
) -> Weight:
    """Quantize a matrix. Scales are stored in the matrix's own dtype, unless `scale_dtype` is given.

    `value_range` holds the least and the greatest weight of all the rows that share a scale. In FP8 that is
    each group's scale, and on other grids it is what `Grid.prepare` chooses.
    """
    grid = grid_of(scheme, scale_dtype or weight.dtype)
    grid = grid.prepare(weight if value_range is None else value_range)
    parts = []
    for rows in row_chunks(weight.shape, multiple=scheme.grid_info.row_multiple):
        groups = grid.groups(weight[rows].float())
        spanned = groups
        if value_range is not None and scheme.type == FLOAT8:
            spanned = value_range.expand(*groups.shape[:2], 2)
        if grid.searches_to_round:
            params = scale_search.search(groups.flatten(1), _importance(groups).flatten(1), grid)
        else:
            params = grid.span(spanned)
        parts.append(QuantizedWeight.nearest(grid, groups, params))
    return stack(parts)


def _importance(groups: Tensor) -> Tensor:
    """Guess how much each weight matters. As llama.cpp does, this counts a larger weight for more."""
    sizes = groups.abs()
    return sizes.div_(sizes.amax(-1, keepdim=True).clamp_(min=_TINY)).add_(_LEAST_IMPORTANCE)


def _round_rows(rows: Rows) -> Weight:
    return solve(rows.weight, rows.recipe.scheme, rows.scale_dtype, rows.value_range)


METHOD = Method(round=_round_rows)
