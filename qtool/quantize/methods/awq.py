"""AWQ (Lin et al., 2023): scale up the channels with large inputs, search each group's clipping, and round.

Both searches score the layer's output through the Hessian, so neither runs the calibration tokens again.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from qtool.numerics.weight import QuantizedWeight, dense, from_grid, nearest
from qtool.quantize.methods import clipping, rtn, scaling
from qtool.quantize.methods.hessian import Hessian, regularize
from qtool.quantize.methods.interface import Method
from qtool.spec import Scheme

_ROWS = 512  # enough to choose two exponents by
_INPUT_EXPONENTS = [step / 10 for step in range(8)]
_WEIGHT_EXPONENTS = (0.0, 0.5, 1.0)


def search_scales(W: Tensor, products: Tensor, scheme: Scheme, settle: Callable[[Tensor], Tensor]) -> Tensor:
    """The channel scales with the least output error. `settle` gives the nearest ones that can be folded."""
    H, sample = regularize(products, 0), W[:: -(-len(W) // _ROWS)]

    def cost(scales: Tensor) -> float:
        error = dense(rtn.solve(sample * scales, scheme)) / scales - sample
        return float((error @ H * error).sum())

    balance = scaling.Balance(W, products)
    return min((settle(balance.scales(a, b)) for a in _INPUT_EXPONENTS for b in _WEIGHT_EXPONENTS), key=cost)


def solve(W: Tensor, hessian: Hessian, scheme: Scheme, dtype: torch.dtype) -> QuantizedWeight:
    size = scheme.group(W.shape[1])
    groups, blocks = W.shape[1] // size, hessian.blocks(size)

    def cost(error: Tensor) -> Tensor:
        error = error.transpose(0, 1)
        return (error @ blocks).mul_(error).sum(-1).T

    scales, zeros = clipping.search(W, cost, scheme, dtype)
    return from_grid(
        nearest(W.unflatten(1, (groups, size)), scales, zeros, scheme), scales, zeros, scheme, dtype
    )


METHOD = Method(
    solve=lambda rows, hessian: solve(rows.W, hessian, rows.recipe.scheme, rows.dtype),
    scales=lambda rows, inputs, settle: search_scales(rows.W, inputs.hessian, rows.recipe.scheme, settle),
)
