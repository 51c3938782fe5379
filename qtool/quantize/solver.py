"""Runs each module's method, and records what was really done."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cache, partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from qtool.errors import CheckError, InputError
from qtool.models.layout import InputGroup
from qtool.quantize import rtn, scaling
from qtool.quantize.hessian import Hessian, UnsolvableError, energy, factorize
from qtool.quantize.methods import METHODS, Rows
from qtool.quantize.moments import Inputs
from qtool.quantize.plan import Recipe
from qtool.weight import FP8_MAX, QuantizedWeight, Weight, dense, row_chunks

log = logging.getLogger(__name__)

Weights = dict[str, Weight]


def relative_error(weight: Tensor, result: Weight, hessian: Tensor | None = None) -> float:
    """|W - Q| / |W|; with a Hessian, the same for the outputs on the calibration tokens."""
    lost = whole = 0.0
    for rows in row_chunks(weight.shape):
        W = weight[rows].float()
        error, total = (
            float(M.square().sum(dtype=torch.float64)) if hessian is None else energy(M, hessian)
            for M in (W - dense(result[rows]), W)
        )
        lost, whole = lost + error, whole + total
    return float(f"{math.sqrt(max(lost, 0) / whole):.4g}") if 0 < whole < math.inf else 0.0


def check_finite(peak: Tensor, module: str) -> None:
    if not peak.isfinite().all():
        raise InputError(
            f"The activations at {module} overflow float32 on the calibration text. "
            "The checkpoint is damaged: download it again, or use an earlier save."
        )


def fp8_scale(peak: Tensor) -> Tensor:
    return (peak.max() / FP8_MAX).clamp(min=1e-12).reshape(1)


class Solver:
    def __init__(
        self,
        recipes: Mapping[str, Recipe],
        dtype: torch.dtype,
        strict: bool,
        scales: torch.dtype | None = None,
    ) -> None:
        """Floats are stored in `dtype`, and so are scales, unless `scales` names another."""
        self.recipes, self.dtype, self.strict, self.scales = recipes, dtype, strict, scales or dtype
        self.records: dict[str, dict[str, Any]] = {}

    def _of(self, modules: Iterable[str]) -> list[Recipe]:
        return [self.recipes[module] for module in modules if module in self.recipes]

    def needs_inputs(self, group: InputGroup) -> bool:
        return any(recipe.calibrated for recipe in self._of(group.rows))

    def needs_products(self, group: InputGroup) -> bool:
        return any(METHODS[recipe.method].solve for recipe in self._of(group.rows))

    def solve(self, group: InputGroup, weights: Weights, inputs: Inputs | None = None) -> Tensor | None:
        """Quantize a group's linears in `weights`. Returns the scales that its inputs are now divided by."""
        floats = {m: weight for m in group.rows if isinstance(weight := weights[f"{m}.weight"], Tensor)}
        scales = self._scale(group, floats, weights, inputs) if inputs else None
        if inputs and scales is not None:
            floats = {module: weight * scales for module, weight in floats.items()}
            inputs.divide(scales)
        drifts = (
            dict(zip(floats, inputs.drift.split(list(group.rows.values())), strict=True)) if inputs else {}
        )
        hessians = cache(partial(factorize, inputs.hessian)) if inputs else None
        for recipe, run in groupby(floats, self.recipes.get):
            modules = list(run)
            if recipe is None:
                weights |= {f"{module}.weight": floats[module].to(self.dtype) for module in modules}
                continue
            rows = Rows(_stack(floats, modules), self.scales, recipe)
            result, record = self._run(rows, modules, drifts, hessians)
            if inputs and recipe.scheme.static and isinstance(result, QuantizedWeight):
                result = replace(result, input_scale=fp8_scale(inputs.peak))
            start = 0
            for module in modules:
                weights[f"{module}.weight"] = part = result[start : (start := start + group.rows[module])]
                errors = {"weight_error": relative_error(floats[module], part)}
                if inputs and "damping" in record:
                    errors["output_error"] = relative_error(floats[module], part, inputs.hessian)
                self.records[module] = {**record, "scaled": scales is not None, **errors}
        return scales

    def _scaling_recipe(self, group: InputGroup) -> Recipe | None:
        """That of the group's first AWQ or SmoothQuant layer; else GPTQ's, if no layer would rather not."""
        able = [recipe for recipe in self._of(group.rows) if METHODS[recipe.method].scales]
        if needing := [recipe for recipe in able if recipe.method != "gptq"]:
            if len({(recipe.method, recipe.alpha) for recipe in needing}) > 1:
                log.warning(
                    "Layers with one input share their channel scales, "
                    "so where their methods or alphas differ, the first layer's are used."
                )
            return needing[0]
        touched = [*group.rows, *([] if "norm" in group.producer else [group.producer])]
        willing = all(module in self.recipes and self.recipes[module].equalize for module in touched)
        return able[0] if able and willing else None

    def _scale(
        self, group: InputGroup, floats: Mapping[str, Tensor], weights: Weights, inputs: Inputs
    ) -> Tensor | None:
        """Choose and fold the one set of channel scales that a group can have."""
        check_finite(inputs.peak, next(iter(floats)))
        recipe = self._scaling_recipe(group)
        if recipe is None or (choose := METHODS[recipe.method].scales) is None:
            return None
        modules = [module for module in floats if self.recipes.get(module) == recipe]
        rows = Rows(_stack(floats, modules).float(), self.scales, recipe)
        try:
            scales = choose(rows, inputs, partial(scaling.settle, group=group, inputs=inputs))
        except UnsolvableError:  # the solve meets the same cause, and reports it
            return None
        return scaling.fold(scales, group, weights)

    def _run(
        self,
        rows: Rows,
        modules: list[str],
        drifts: Mapping[str, Tensor],
        hessians: Callable[[float, bool], Hessian] | None,
    ) -> tuple[Weight, dict[str, Any]]:
        recipe = rows.recipe
        method, record = METHODS[recipe.method], {"method": recipe.method, "scheme": str(recipe.scheme)}
        if method.round:
            return method.round(rows), record
        assert method.solve and hessians
        try:
            hessian = hessians(recipe.percdamp, recipe.actorder)
            aimed = replace(rows, W=hessian.aim(rows.W.float(), _stack(drifts, modules)))
            return method.solve(aimed, hessian), record | {"damping": hessian.damping}
        except UnsolvableError as error:
            cause = f"{recipe.method.upper()} cannot solve {', '.join(modules)}: {error}."
        if self.strict:
            raise CheckError(f"{cause} Calibrate on other text, or drop --strict to round instead.")
        log.warning("%s Rounding instead.", cause)
        return rtn.solve(rows.W, recipe.scheme, self.scales), record | {"method": "rtn", "fallback": cause}

    def raised_damping(self) -> list[str]:
        return [
            m for m, record in self.records.items() if record.get("damping", 0) > self.recipes[m].percdamp
        ]


def _stack(tensors: Mapping[str, Tensor], modules: list[str]) -> Tensor:
    return tensors[modules[0]] if len(modules) == 1 else torch.cat([tensors[module] for module in modules])
