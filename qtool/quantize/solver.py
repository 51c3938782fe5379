"""Runs each module's method, and records what was really done."""

import logging
import math
from collections.abc import Mapping
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from qtool.errors import CheckError
from qtool.quantize import gptq, rtn
from qtool.quantize.moments import Moments
from qtool.quantize.plan import Recipe
from qtool.weight import Weight, dense, row_chunks

log = logging.getLogger(__name__)


def relative_error(weight: Tensor, result: Weight, hessian: Tensor | None = None) -> float:
    """|W - Q| / |W|; with a Hessian, the same for the outputs on the calibration tokens."""
    lost = whole = 0.0
    for rows in row_chunks(weight.shape):
        W = weight[rows].float()
        error, total = (
            float((M * (M if hessian is None else M @ hessian)).sum(dtype=torch.float64))
            for M in (W - dense(result[rows]), W)
        )
        lost, whole = lost + error, whole + total
    return float(f"{math.sqrt(max(lost, 0) / whole):.4g}") if 0 < whole < math.inf else 0.0


class Solver:
    def __init__(self, recipes: Mapping[str, Recipe], strict: bool) -> None:
        self.recipes, self.strict = recipes, strict
        self.records: dict[str, dict[str, Any]] = {}

    def needs_moments(self, modules: Mapping[str, object]) -> bool:
        return any(self.recipes[module].calibrated for module in modules if module in self.recipes)

    def solve(self, weights: Mapping[str, Tensor], moments: Moments | None = None) -> dict[str, Weight]:
        """The weights of one input group, by module, in the order of the rows of `moments`."""
        hessian = moments.hessian() if moments else None
        factorize = cache(partial(gptq.factorize, hessian))  # type: ignore[arg-type]
        results: dict[str, Weight] = {}
        start = 0
        for module, weight in weights.items():
            rows, start = slice(start, start + len(weight)), start + len(weight)
            results[module] = weight
            if (recipe := self.recipes.get(module)) is None:
                continue
            record = self.records[module] = {"method": "rtn", "scheme": str(recipe.scheme)}
            if recipe.calibrated:
                assert moments is not None
                try:
                    factor = factorize(recipe.percdamp, recipe.actorder)
                    result = gptq.solve(weight, moments.drift(rows), factor, recipe.scheme, recipe.blocksize)
                    error = relative_error(weight, result, hessian)
                    record.update(method=recipe.method, damping=factor.damping, output_error=error)
                    results[module] = result
                except gptq.UnsolvableError as error:
                    record["fallback"] = self._fall_back(f"GPTQ cannot solve {module}: {error}.")
            if record["method"] == "rtn":
                results[module] = rtn.solve(weight, recipe.scheme)
            record["weight_error"] = relative_error(weight, results[module])
        return results

    def _fall_back(self, cause: str) -> str:
        if self.strict:
            raise CheckError(
                f"{cause} Calibrate on other text, or drop --strict to round that layer instead."
            )
        log.warning("%s It is rounded instead.", cause)
        return cause

    def raised_damping(self) -> list[str]:
        return [
            m for m, record in self.records.items() if record.get("damping", 0) > self.recipes[m].percdamp
        ]
