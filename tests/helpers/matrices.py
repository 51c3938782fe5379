"""Matrices that are hard to quantize, and their dtypes."""

import torch
from torch import Tensor

from qtool.numerics.weight import QuantizedWeight, rounded
from qtool.spec import Scheme

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def awkward_matrix(rows: int, columns: int) -> Tensor:
    """Random, but for rows that are zero, tiny, constant, all positive and all negative, and a tiny group."""
    w = torch.randn(rows, columns, generator=torch.Generator().manual_seed(rows + columns))
    w[0], w[1], w[2], w[3], w[4] = 0, w[1] * 1e-8, 0.5, w[3].abs() + 1, -w[4].abs() - 1
    w[5, :64] *= 1e-8
    return w


def quantize(w: Tensor, scheme: Scheme, dtype: torch.dtype = torch.float16) -> QuantizedWeight:
    return rounded(w, scheme, dtype)
