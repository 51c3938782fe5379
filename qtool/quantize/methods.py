"""The table of methods. A new one is a file, and a line here."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from qtool.quantize import awq, gptq, hqq, rtn, scaling
from qtool.quantize.hessian import Hessian
from qtool.quantize.moments import Inputs
from qtool.quantize.plan import Recipe
from qtool.weight import Weight

GPTQ_EXPONENTS = (0.25, 0.75)


@dataclass(frozen=True)
class Rows:
    """Linears of one input and one recipe, stacked. `dtype` is that of their stored scales."""

    W: Tensor
    dtype: torch.dtype
    recipe: Recipe
    ends: Tensor | None = None  # the least and greatest weight, where one scale serves these rows and others


@dataclass(frozen=True)
class Method:
    """Has `round` if it needs no Hessian, else `solve`. `scales` chooses the input channels' scales."""

    round: Callable[[Rows], Weight] | None = None
    solve: Callable[[Rows, Hessian], Weight] | None = None
    scales: Callable[[Rows, Inputs, Callable[[Tensor], Tensor]], Tensor] | None = None


def _round(rows: Rows) -> Weight:
    return rtn.solve(rows.W, rows.recipe.scheme, rows.dtype, rows.ends)


METHODS = {
    "rtn": Method(round=_round),
    "hqq": Method(round=lambda r: hqq.solve(r.W, r.recipe.scheme, r.dtype)),
    "smoothquant": Method(
        round=_round,
        scales=lambda r, inputs, settle: settle(scaling.smooth(r.W, inputs.peak, r.recipe.alpha)),
    ),
    "awq": Method(
        solve=lambda r, hessian: awq.solve(r.W, hessian, r.recipe.scheme, r.dtype),
        scales=lambda r, inputs, settle: awq.search_scales(r.W, inputs.hessian, r.recipe.scheme, settle),
    ),
    "gptq": Method(
        solve=lambda r, hessian: gptq.solve(r.W, hessian, r.recipe.scheme, r.dtype, r.recipe.blocksize),
        scales=lambda r, inputs, settle: settle(scaling.Balance(r.W, inputs.hessian).scales(*GPTQ_EXPONENTS)),
    ),
}
