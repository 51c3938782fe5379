"""The budget of linear:auto in bytes, and what each scheme would cost. This reads no weight."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction

from qtool.errors import InputError
from qtool.models.config import EMBEDDING, HEAD
from qtool.models.pretrained import Pretrained
from qtool.quantize.auto.candidates import candidates, without_dominated
from qtool.quantize.auto.knapsack import Choice, Costs, fill
from qtool.quantize.auto.units import Unit, find_units
from qtool.quantize.plan import module_owners, plan_outline
from qtool.spec import QuantSpec, Scheme
from qtool.spec.auto import Auto
from qtool.spec.constraints import ANY, FormatConstraints, Sizing
from qtool.spec.keys import AUTO

# These are upper bounds on the bytes of the shards' headers, their index, config.json and the manifest.
_RECORD_BYTES_PER_MATRIX = 2048
_RECORD_BYTES = 8192


class TooSmallError(InputError):
    """No choice of schemes is as small as the budget."""


@dataclass(frozen=True)
class Budget:
    costs: Costs
    weights: dict[Unit, int]  # These count each unit's weights, and a tied table's once.
    free: int  # The units share these bytes.
    fixed: int  # All else in the output takes these.
    excess: int = 0  # Even the smallest choice is larger than llama.cpp's file by these.

    @property
    def limit(self) -> int:
        return self.free + self.fixed

    @property
    def least(self) -> int:
        return sum(min(own.values()) for own in self.costs.values())

    @property
    def most(self) -> int:
        return sum(max(own.values()) for own in self.costs.values())

    def even_choice(self) -> Choice:
        """Return a choice that fills the budget, with about as many bits a weight in every unit."""
        return fill(self.costs, self.weights, self.free, lead={})


def make_budget(
    model: Pretrained, spec: QuantSpec, constraints: FormatConstraints = ANY, *, tied: bool
) -> Budget:
    """Turn the spec's `size` or `bits` into bytes, and refuse a budget that no choice of schemes meets."""
    auto = spec.auto
    assert auto
    shapes = model.outline.matrix_shapes
    recipes = plan_outline(spec, model.outline, constraints).recipes
    owners = module_owners(spec, model.outline.linears)
    governed = {module for module in recipes if owners[module] == AUTO}
    is_nominal = auto.bits is not None and auto.grids == "int"
    sizing = _checkpoint_sizing(model) if is_nominal else real_sizing(model, constraints)
    costs: Costs = {}
    weights = {}
    for unit in find_units(model, governed, auto=auto, constraints=constraints, tied=tied):
        schemes = candidates(auto, {module: shapes[module] for module in unit}, constraints)
        if not schemes:
            raise constraints.refusal(f"any scheme that '{AUTO}' could choose for {unit[0]}")
        stored = (EMBEDDING,) if unit == (EMBEDDING, HEAD) else unit
        weights[unit] = sum(math.prod(shapes[module]) for module in stored)
        costs[unit] = without_dominated(
            {scheme: sum(sizing.weight_bytes(module, scheme) for module in stored) for scheme in schemes}
        )

    # What no choice changes is the size of any one choice, less the bytes of the units in it.
    any_choice = {unit: next(iter(own)) for unit, own in costs.items()}
    by_module = {module: recipe.scheme for module, recipe in recipes.items()}
    by_module |= {module: scheme for unit, scheme in any_choice.items() for module in unit}
    is_same_recipe = recipes.get(HEAD) == recipes.get(EMBEDDING)
    shares_head = tied and constraints.ties and is_same_recipe
    fixed = sizing.output_bytes(by_module, shares_head)
    fixed -= sum(costs[unit][scheme] for unit, scheme in any_choice.items())

    if auto.llama_cpp_name:
        if sizing.llama_cpp_bytes is None:
            raise constraints.refusal(f"the types of {auto.llama_cpp_name}")
        free = sizing.llama_cpp_bytes(auto.llama_cpp_name, tied) - fixed
    elif auto.size_bytes:
        free = auto.size_bytes - fixed
    else:
        free = math.floor(Fraction(str(auto.bits)) * sum(weights.values()) / 8)
    budget = Budget(costs=costs, weights=weights, free=free, fixed=fixed)
    if auto.llama_cpp_name and free < budget.least:  # Only a toy model is so small beside its records.
        return replace(budget, free=budget.least, excess=budget.least - free)
    _check_range(budget, auto)
    return budget


def _check_range(budget: Budget, auto: Auto) -> None:
    """Over all grids, a budget is only a limit, so one that is too large gives the largest choice."""
    is_too_large = budget.free > budget.most and auto.grids == "int"
    if budget.free >= budget.least and not is_too_large:
        return
    note = ""
    if auto.size:
        is_decimal = auto.grids != "int" and "i" not in str(auto.size).lower()
        least = _size_text(budget.least + budget.fixed, up=True, is_decimal=is_decimal)
        most = _size_text(budget.most + budget.fixed, up=False, is_decimal=is_decimal)
        asked = f"The size {auto.size}" if auto.tables else f"'size' {auto.size} in '{AUTO}'"
        if not auto.tables:
            fixed = _size_text(budget.fixed, up=True, is_decimal=is_decimal)
            note = f" {fixed} of that is not for '{AUTO}' to choose: see 'embedding' and 'head'."
    else:
        weights = sum(budget.weights.values())
        least = f"{_to_hundredths(Fraction(8 * budget.least, weights), up=True):g}"
        most = f"{_to_hundredths(Fraction(8 * budget.most, weights), up=False):g}"
        asked = f"'bits' {auto.bits:g} in '{AUTO}'"
    if is_too_large:
        raise InputError(f"{asked} is too large for this model. Give a budget from {least} to {most}.")
    raise TooSmallError(f"{asked} is too small for this model. Give a budget from {least} to {most}.{note}")


def real_sizing(model: Pretrained, constraints: FormatConstraints) -> Sizing:
    """Return the sizes in the output itself, whose format may widen codes or repeat scales."""
    return constraints.sizing or _checkpoint_sizing(model)


def _checkpoint_sizing(model: Pretrained) -> Sizing:
    """Count weights at their nominal size, which is what qtool's own folder takes."""
    itemsize = model.checkpoint.dtype.itemsize
    shapes = model.outline.matrix_shapes

    def weight_bytes(module: str, scheme: Scheme) -> int:
        return scheme.bytes(shapes[module], itemsize)

    def output_bytes(schemes: Mapping[str, Scheme], tied: bool) -> int:
        records = _RECORD_BYTES + _RECORD_BYTES_PER_MATRIX * len(shapes) + len(str(model.checkpoint.config))
        files = sum(map(len, model.tokenizer_files.values())) + model.extra_files.size()
        return records + files + model.outline.stored_bytes(schemes, itemsize, [HEAD] if tied else [])

    return Sizing(weight_bytes, output_bytes)


def _size_text(size: int, *, up: bool, is_decimal: bool) -> str:
    """Return a size as the spec reads it, in the largest unit that it fills."""
    base, units = (1000, ("kB", "MB", "GB")) if is_decimal else (1024, ("KiB", "MiB", "GiB"))
    power = max((power for power in (2, 3) if size >= base**power), default=1)
    return f"{_to_hundredths(Fraction(size, base**power), up=up):g}{units[power - 1]}"


def _to_hundredths(value: Fraction, *, up: bool) -> float:
    """Round a limit in the direction in which it still works when the user types it."""
    return (math.ceil(100 * value) if up else math.floor(100 * value)) / 100
