"""Runs each module's method, and records what was really done."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cache, partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qtool.checkpoint.channel_scales import Fold
from qtool.distributed.process_group import ProcessGroup
from qtool.errors import CheckError, InputError
from qtool.models.layout import InputGroup
from qtool.numerics.grids.fp8 import FP8_MAX
from qtool.numerics.weight import QuantizedWeight, Weight, dense, row_chunks, stack
from qtool.quantize.calibration.input_statistics import Inputs
from qtool.quantize.memory_settings import CHUNK
from qtool.quantize.methods import scaling
from qtool.quantize.methods.hessian import Hessian, UnsolvableError, factorize, squared_output
from qtool.quantize.methods.interface import Recipe, Rows, method_named
from qtool.quantize.methods.row_reader import Chunk, Reader, RowReader, places
from qtool.quantize.solved import Solved, broadcast

log = logging.getLogger(__name__)

Weights = dict[str, Weight]


def _squares(weight: Tensor, result: Weight, hessian: Tensor | None = None) -> list[float]:
    """|W - Q|^2 and |W|^2; with a Hessian, the same for the outputs on the calibration tokens."""
    sums = np.zeros(2)
    for rows in row_chunks(weight.shape, 1 << 20 if hessian is None else 1 << 22):
        W = weight[rows].float()
        sums += [
            float(M.square().sum(dtype=torch.float64)) if hessian is None else squared_output(M, hessian)
            for M in (W - dense(result[rows]), W)
        ]
    return sums.tolist()


def _ratio(lost: float, whole: float) -> float:
    return float(f"{math.sqrt(max(lost, 0) / whole):.4g}") if 0 < whole < math.inf else 0.0


def check_finite(peak: Tensor, module: str) -> None:
    if not peak.isfinite().all():
        raise InputError(
            f"The activations at {module} overflow float32 on the calibration text. "
            "The checkpoint is damaged: download it again, or use an earlier save."
        )


def fp8_scale(peak: Tensor) -> Tensor:
    return (peak.max() / FP8_MAX).clamp(min=1e-12).reshape(1)


def scaling_recipes(group: InputGroup, recipes: Mapping[str, Recipe]) -> list[Recipe]:
    """The recipes that want to choose a group's channel scales. The first one does.

    They are those of its AWQ and SmoothQuant layers, or else of its GPTQ layers if no layer would rather not.
    """
    own = [recipes[module] for module in group.rows if module in recipes]
    able = [recipe for recipe in own if method_named(recipe.method).scales]
    if needing := [recipe for recipe in able if method_named(recipe.method).needs_scales]:
        return needing
    touched = [*group.rows, *([] if "norm" in group.producer else [group.producer])]
    willing = all(module in recipes and recipes[module].equalize for module in touched)
    return able if willing else []


class Solver:
    def __init__(
        self,
        recipes: Mapping[str, Recipe],
        dtype: torch.dtype,
        strict: bool,
        scales: torch.dtype,
        read: Reader,
        chunk: int,
        team: ProcessGroup,
    ) -> None:
        """Floats are stored in `dtype`, and scales in `scales`.

        Rows are independent, so about `chunk` weights are solved at a time, and the ranks take turns.
        """
        self.recipes, self.dtype, self.strict, self.scales = recipes, dtype, strict, scales
        self.read, self.chunk, self.team = read, chunk, team
        self.records: dict[str, dict[str, Any]] = {}
        self.folds: dict[str, Fold] = {}

    def _of(self, modules: Iterable[str]) -> list[Recipe]:
        return [self.recipes[module] for module in modules if module in self.recipes]

    def needs_inputs(self, group: InputGroup) -> bool:
        return any(recipe.calibrated for recipe in self._of(group.rows))

    def needs_products(self, group: InputGroup) -> bool:
        return any(method_named(recipe.method).solve for recipe in self._of(group.rows))

    def solve(self, group: InputGroup, weights: Weights, inputs: Inputs | None = None) -> Tensor | None:
        """Quantize a group's linears in `weights`. Returns the scales that its inputs are now divided by."""
        floats = RowReader(group, weights, self.read)
        floats.scales = self._scale(floats, weights, inputs) if inputs else None
        if inputs and floats.scales is not None:
            inputs.divide(floats.scales)
        hessians = cache(partial(factorize, inputs.gram)) if inputs else None
        for recipe, run in groupby(group.rows, self.recipes.get):
            modules = list(run)
            if recipe is None:
                weights |= {f"{module}.weight": floats.whole(module, self.dtype) for module in modules}
                continue
            solved = self._run(floats, modules, recipe, inputs, hessians)
            result, start = stack([each.weight for each in solved]), 0
            if inputs and recipe.scheme.static and isinstance(result, QuantizedWeight):
                result = replace(result, input_scale=fp8_scale(inputs.peak))
            for module in modules:
                weights[f"{module}.weight"] = result[start : (start := start + group.rows[module])]
                squares = [each.squares[module] for each in solved if module in each.squares]
                errors = {name: _ratio(*np.sum([s[name] for s in squares], 0)) for name in squares[0]}
                self.records[module] = {**solved[0].record, "scaled": floats.scales is not None, **errors}
        return floats.scales

    def _scale(self, floats: RowReader, weights: Weights, inputs: Inputs) -> Tensor | None:
        """Choose and fold the one set of channel scales that a group can have."""
        group = floats.group
        check_finite(inputs.peak, next(iter(group.rows)))
        candidates = scaling_recipes(group, self.recipes)
        if not candidates:
            return None
        recipe = candidates[0]
        method = method_named(recipe.method)
        assert method.scales
        if method.needs_scales and len({(each.method, each.alpha) for each in candidates}) > 1:
            log.warning(
                "Layers with one input share their channel scales, "
                "so where their methods or alphas differ, the first layer's are used."
            )
        modules = [module for module in group.rows if self.recipes.get(module) == recipe]
        rows = Rows(floats.sample(modules, CHUNK), self.scales, recipe)
        try:
            scales = method.scales(rows, inputs, partial(scaling.make_foldable, group=group, inputs=inputs))
        except UnsolvableError:  # the solve meets the same cause, and reports it
            return None
        folded = scaling.fold(
            self.team.broadcast(scales), group, weights
        )  # ranks' CPUs may choose differently
        self.folds[group.producer] = scaling.fold_record(folded, group)
        return folded

    def _run(
        self,
        floats: RowReader,
        modules: list[str],
        recipe: Recipe,
        inputs: Inputs | None,
        hessians: Callable[[float, bool], Hessian] | None,
    ) -> list[Solved]:
        chunks, ends = floats.chunks(modules, self.chunk, self.team.size), None
        if recipe.one_scale:
            ends = torch.stack(
                torch.stack([e for c in chunks for e in floats.read(c).aminmax()]).aminmax()
            ).float()

        def solve(chunk: Chunk, record: dict[str, Any]) -> Solved:
            rows, method = Rows(floats.read(chunk), self.scales, recipe, ends), method_named(record["method"])
            measures: dict[str, Tensor | None] = {"weight_error": None}
            if method.round:
                result = method.round(rows)
            else:
                assert method.solve and hessians and inputs
                hessian, W = hessians(recipe.percdamp, recipe.actorder), rows.weight.float()
                W = hessian.corrected_target(W, inputs.error_correlation(W, floats.span(chunk)))
                result, record = (
                    method.solve(replace(rows, weight=W), hessian),
                    record | {"damping": hessian.damping},
                )
                measures["output_error"] = inputs.gram
            squares = {
                module: {name: _squares(rows.weight[at], result[at], H) for name, H in measures.items()}
                for module, at in places(chunk).items()
            }
            return Solved(result, squares, record)

        record = {"method": recipe.method, "scheme": str(recipe.scheme)}
        try:
            return self._divide(chunks, partial(solve, record=record))
        except UnsolvableError as error:
            cause = f"{recipe.method.upper()} cannot solve {', '.join(modules)}: {error}."
        if self.strict:
            raise CheckError(f"{cause} Calibrate on other text, or drop --strict to round instead.")
        log.warning("%s Rounding instead.", cause)
        return self._divide(chunks, partial(solve, record=record | {"method": "rtn", "fallback": cause}))

    def _divide(self, chunks: list[Chunk], solve: Callable[[Chunk], Solved]) -> list[Solved]:
        """Every rank gets all the results, or the same failure."""
        team = self.team
        solved: list[Solved] = []
        for start in range(0, len(chunks), team.size):
            turn = chunks[start : start + team.size]
            own = None
            failure = None
            try:
                if team.rank < len(turn):
                    own = solve(turn[team.rank])
            except UnsolvableError as error:
                failure = str(error)
            for cause in team.all_gather_object(failure):
                if cause is not None:
                    raise UnsolvableError(cause)
            solved += [broadcast(own, source, team) for source in range(len(turn))]
        return solved

    def raised_damping(self) -> list[str]:
        return [
            m for m, record in self.records.items() if record.get("damping", 0) > self.recipes[m].percdamp
        ]
