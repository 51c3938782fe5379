"""Quantizes one input group at a time, by each module's method, and records what was really done.

For each input group, the solver

1. chooses channel scales and folds them into the group's producer (`methods/scaling.py`);
2. divides the rows into chunks, which are independent of each other, so that the ranks can take turns;
3. for a method that has `solve`, moves each chunk to undo earlier error (`Hessian.corrected_target`);
4. runs the method on each chunk, or rounds if the calibration data cannot be used;
5. measures each module's error.
"""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from qtool.checkpoint.channel_scales import Fold
from qtool.distributed.process_group import ProcessGroup
from qtool.errors import CheckError, InputError, option
from qtool.models.linears import InputGroup
from qtool.numerics.grids.fp8 import FP8_MAX
from qtool.numerics.weight import QuantizedWeight, Weight, dense, row_chunks, stack
from qtool.quantize.calibration.input_statistics import Inputs
from qtool.quantize.memory_settings import CHUNK
from qtool.quantize.methods import scaling
from qtool.quantize.methods.hessian import Hessian, UnsolvableError, factorize, squared_output
from qtool.quantize.methods.interface import Recipe, Rows
from qtool.quantize.methods.row_reader import Chunk, Reader, RowReader, end_to_end, places
from qtool.quantize.methods.table import METHODS
from qtool.quantize.solved import Solved, SquaredNorms, broadcast, relative_error

log = logging.getLogger(__name__)

Weights = dict[str, Weight]
Factorize = Callable[[float, bool], Hessian]
"""Gives a group's Hessian for a recipe's `percdamp` and `actorder`."""

_SMALLEST_FP8_SCALE = 1e-12
_MULTIPLIED_AT_ONCE = 1 << 22  # A product with the Gram matrix is slow on fewer weights.


def check_finite(peak: Tensor, module: str) -> None:
    if not peak.isfinite().all():
        raise InputError(
            f"The activations at {module} overflow float32 on the calibration text. "
            "The checkpoint is damaged: download it again, or use an earlier save."
        )


def fp8_scale(peak: Tensor) -> Tensor:
    """Return the static scale [1] under which the largest of these magnitudes just fits in FP8."""
    return (peak.max() / FP8_MAX).clamp(min=_SMALLEST_FP8_SCALE).reshape(1)


def scaling_recipes(group: InputGroup, recipes: Mapping[str, Recipe]) -> list[Recipe]:
    """Return the recipes that want to choose a group's channel scales. The first of them chooses.

    AWQ and SmoothQuant need such scales. GPTQ only gains from them, so it goes without if they would change
    a linear that stays float, or one whose recipe turns `equalize` off.
    """
    if not group.producer:  # Nothing could absorb the scales.
        return []
    able = [recipe for recipe in _recipes_of(group, recipes) if METHODS[recipe.method].choose_channel_scales]
    needing = [recipe for recipe in able if METHODS[recipe.method].needs_channel_scales]
    if needing:
        return needing
    changed = list(group.rows_by_module)
    if not group.producer_is_norm:
        changed.append(group.producer)
    all_agree = all(module in recipes and recipes[module].equalize for module in changed)
    return able if all_agree else []


def _recipes_of(group: InputGroup, recipes: Mapping[str, Recipe]) -> list[Recipe]:
    return [recipes[module] for module in group.rows_by_module if module in recipes]


class Solver:
    def __init__(
        self,
        recipes: Mapping[str, Recipe],
        dtype: torch.dtype,
        strict: bool,
        scale_dtype: torch.dtype,
        read: Reader,
        chunk_size: int,
        process_group: ProcessGroup,
    ) -> None:
        """A module without a recipe is stored in `dtype`. A chunk has about `chunk_size` weights.

        If `strict`, a module that its method cannot solve is an error, and is not rounded instead.
        """
        self.recipes = recipes
        self.dtype = dtype
        self.strict = strict
        self.scale_dtype = scale_dtype
        self.read = read
        self.chunk_size = chunk_size
        self.process_group = process_group
        self.records: dict[str, dict[str, Any]] = {}
        """The manifest's record of each module that has been quantized."""
        self.folds: dict[str, Fold] = {}
        """The channel scales that have been folded, by their producer."""

    def needs_inputs(self, group: InputGroup) -> bool:
        """Return whether the group needs any statistics of its inputs."""
        return any(recipe.calibrated for recipe in _recipes_of(group, self.recipes))

    def needs_gram(self, group: InputGroup) -> bool:
        """Return whether the group needs the Gram matrix of its inputs, and not only their peaks."""
        return any(METHODS[recipe.method].solve for recipe in _recipes_of(group, self.recipes))

    def raised_damping(self) -> list[str]:
        """Return the modules whose Hessian needed more damping than their recipe gave."""
        return [
            module
            for module, record in self.records.items()
            if record.get("damping", 0) > self.recipes[module].percdamp
        ]

    def solve(self, group: InputGroup, weights: Weights, inputs: Inputs | None = None) -> Tensor | None:
        """Quantize a group's linears in `weights`. Return the channel scales that its inputs now have."""
        channel_scales = self.fold_channel_scales(group, weights, inputs) if inputs else None
        self.solve_scaled(group, weights, inputs, channel_scales)
        return channel_scales

    def solve_scaled(
        self, group: InputGroup, weights: Weights, inputs: Inputs | None, channel_scales: Tensor | None
    ) -> None:
        """Quantize a group whose channel scales, if it has any, are in its producer and in `inputs`."""
        reader = RowReader(group, weights, self.read)
        reader.channel_scales = channel_scales
        hessian_for = cache(partial(factorize, inputs.gram)) if inputs else None

        # Neighbouring modules that have one recipe are solved as one matrix.
        for recipe, neighbours in groupby(group.rows_by_module, self.recipes.get):
            modules = list(neighbours)
            if recipe is None:
                for module in modules:
                    weights[f"{module}.weight"] = reader.whole(module, self.dtype)
                continue
            solved = self._solve_modules(reader, modules, recipe, inputs=inputs, hessian_for=hessian_for)
            result = stack([part.weight for part in solved])
            if inputs and recipe.scheme.static and isinstance(result, QuantizedWeight):
                result = replace(result, input_scale=fp8_scale(inputs.peak))
            row_counts = {module: group.rows_by_module[module] for module in modules}
            for module, rows in end_to_end(row_counts).items():
                weights[f"{module}.weight"] = result[rows]
                self.records[module] = _record(module, solved, scaled=channel_scales is not None)

    def fold_channel_scales(self, group: InputGroup, weights: Weights, inputs: Inputs) -> Tensor | None:
        """Choose and fold the one set of channel scales that a group can have, if it wants any.

        This divides the group's producer in `weights`, and `inputs`, by the scales.
        """
        reader = RowReader(group, weights, self.read)
        check_finite(inputs.peak, next(iter(group.rows_by_module)))
        candidates = scaling_recipes(group, self.recipes)
        if not candidates:
            return None
        recipe = candidates[0]
        method = METHODS[recipe.method]
        assert method.choose_channel_scales
        if method.needs_channel_scales and len({(each.method, each.alpha) for each in candidates}) > 1:
            log.warning(
                "Layers with one input share their channel scales, "
                "so where their methods or alphas differ, the first layer's are used."
            )
        modules = [module for module in group.rows_by_module if self.recipes.get(module) == recipe]
        sample = Rows(reader.sample(modules, CHUNK), self.scale_dtype, recipe)
        try:
            scales = method.choose_channel_scales(
                sample, inputs, partial(scaling.make_foldable, group=group, inputs=inputs)
            )
        except UnsolvableError:  # Solving meets the same cause, and reports it.
            return None
        scales = self.process_group.broadcast(scales)  # The ranks' CPUs may have chosen differently.
        folded = scaling.fold(scales, group, weights)
        self.folds[group.producer] = scaling.fold_record(folded, group)
        inputs.divide(folded)
        return folded

    def _solve_modules(
        self,
        reader: RowReader,
        modules: list[str],
        recipe: Recipe,
        *,
        inputs: Inputs | None,
        hessian_for: Factorize | None,
    ) -> list[Solved]:
        """Return a result for each chunk of these modules' rows."""
        chunks = reader.chunks(modules, self.chunk_size, self.process_group.size)
        value_range = _value_range(reader, chunks) if recipe.one_scale else None

        def solve_chunk(chunk: Chunk, record: dict[str, Any]) -> Solved:
            method = METHODS[record["method"]]
            rows = Rows(reader.read(chunk), self.scale_dtype, recipe, value_range=value_range)
            if method.round:
                result = method.round(rows)
                return Solved(result, _measure(chunk, rows.weight, result), record)
            assert method.solve and hessian_for and inputs
            hessian = hessian_for(recipe.percdamp, recipe.actorder)
            # Unlike in the papers, a method aims at a weight that is moved to undo earlier linears' error.
            # `target` is first the plain weight, and is rebound so that only one copy outlives the move.
            target = rows.weight.float()
            target = hessian.corrected_target(target, inputs.error_correlation(target, reader.span(chunk)))
            result = method.solve(replace(rows, weight=target), hessian)
            norms = _measure(chunk, rows.weight, result, gram=inputs.gram)
            return Solved(result, norms, record | {"damping": hessian.damping})

        record = {"method": recipe.method, "scheme": str(recipe.scheme)}
        try:
            return self._share_among_ranks(chunks, partial(solve_chunk, record=record))
        except UnsolvableError as error:
            cause = f"{recipe.method.upper()} cannot solve {', '.join(modules)}: {error}."
        if self.strict:
            raise CheckError(f"{cause} Calibrate on other text, or drop {option('strict')} to round instead.")
        log.warning("%s Rounding instead.", cause)
        record |= {"method": "rtn", "fallback": cause}
        return self._share_among_ranks(chunks, partial(solve_chunk, record=record))

    def _share_among_ranks(self, chunks: list[Chunk], solve: Callable[[Chunk], Solved]) -> list[Solved]:
        """Have each rank solve one chunk in each turn. Every rank gets all the results, or one failure."""
        process_group = self.process_group
        solved: list[Solved] = []
        for start in range(0, len(chunks), process_group.size):
            turn = chunks[start : start + process_group.size]
            own = None
            failure = None
            try:
                if process_group.rank < len(turn):
                    own = solve(turn[process_group.rank])
            except UnsolvableError as error:
                failure = str(error)
            for cause in process_group.all_gather_object(failure):
                if cause is not None:
                    raise UnsolvableError(cause)
            solved += [broadcast(own, sender, process_group) for sender in range(len(turn))]
        return solved


def _value_range(reader: RowReader, chunks: list[Chunk]) -> Tensor:
    """Return the least and the greatest weight in these chunks."""
    extremes = torch.stack([extreme for chunk in chunks for extreme in reader.read(chunk).aminmax()])
    return torch.stack(extremes.aminmax()).float()


def _measure(
    chunk: Chunk, original: Tensor, result: Weight, *, gram: Tensor | None = None
) -> dict[str, dict[str, SquaredNorms]]:
    """Measure the error of each module's weights, and with a Gram matrix, that of its outputs too."""
    norms = {}
    for module, rows in places(chunk).items():
        norms[module] = {"weight_error": _weight_norms(original[rows], result[rows])}
        if gram is not None:
            norms[module]["output_error"] = _output_norms(original[rows], result[rows], gram)
    return norms


def _weight_norms(original: Tensor, result: Weight) -> SquaredNorms:
    """Return |W - Q|^2 and |W|^2."""
    error = 0.0
    whole = 0.0
    for rows in row_chunks(original.shape):
        W = original[rows].float()
        error += float((W - dense(result[rows])).square().sum(dtype=torch.float64))
        whole += float(W.square().sum(dtype=torch.float64))
    return SquaredNorms(error, whole)


def _output_norms(original: Tensor, result: Weight, gram: Tensor) -> SquaredNorms:
    """Return |Z (W - Q)'|^2 and |Z W'|^2, where Z is the calibration input.

    For a linear that adds to the residual stream, each token of Z is divided by the RMS of its stream.
    """
    error = 0.0
    whole = 0.0
    for rows in row_chunks(original.shape, _MULTIPLIED_AT_ONCE):
        W = original[rows].float()
        error += squared_output(W - dense(result[rows]), gram)
        whole += squared_output(W, gram)
    return SquaredNorms(error, whole)


def _record(module: str, solved: list[Solved], *, scaled: bool) -> dict[str, Any]:
    """Return the manifest's record of a module, from the chunks among which its rows lie."""
    parts = [part.norms[module] for part in solved if module in part.norms]
    errors = {name: relative_error([part[name] for part in parts]) for name in parts[0]}
    return {**solved[0].record, "scaled": scaled, **errors}
