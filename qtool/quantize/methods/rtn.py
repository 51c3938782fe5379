"""Rounding to the nearest point of a grid that spans each group."""

import torch
from torch import Tensor

from qtool.numerics.weight import Weight, rounded, row_chunks, stack
from qtool.quantize.methods.interface import Method
from qtool.spec import Scheme


def solve(
    weight: Tensor, scheme: Scheme, dtype: torch.dtype | None = None, ends: Tensor | None = None
) -> Weight:
    """`dtype` is that of the stored scales; by default, the weight's. `ends` gives all groups one grid."""
    return stack(
        [rounded(weight[rows], scheme, dtype or weight.dtype, ends) for rows in row_chunks(weight.shape)]
    )


METHOD = Method(round=lambda rows: solve(rows.W, rows.recipe.scheme, rows.dtype, rows.ends))
