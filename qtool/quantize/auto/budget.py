"""The budget of linear:auto in bytes, and what each scheme would cost. This reads no weight.

A unit is the linears of one input group that linear:auto governs. They get one scheme, since they are fused.
All of a block's experts are one unit, since servers stack them. For transformers, all the model's are one.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

from qtool.errors import InputError
from qtool.models.config import EMBEDDING, HEAD
from qtool.models.outline import Outline
from qtool.models.pretrained import Pretrained
from qtool.quantize.auto.sensitivity import Unit
from qtool.quantize.fitting import aims, has_obstacle
from qtool.quantize.plan import Shapes, module_owners, plan_outline
from qtool.spec import QuantSpec, Scheme
from qtool.spec.constraints import ANY, FormatConstraints, Sizing
from qtool.spec.keys import AUTO, BITS

_GROUP_SIZES = (128, 64, 32)
# These are upper bounds on the bytes of the shards' headers, their index, config.json and the manifest.
_RECORD_BYTES_PER_MATRIX = 2048
_RECORD_BYTES = 8192

Costs = dict[Unit, dict[Scheme, int]]
"""The bytes of each unit in each scheme that it can have."""


@dataclass(frozen=True)
class Budget:
    costs: Costs
    free: int  # The units share these bytes.
    fixed: int  # All else in the output takes these.

    @property
    def total(self) -> int:
        return self.free + self.fixed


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
    # A size is that of the real output, where a format may widen codes or scales. Bits are nominal.
    sizing = constraints.sizing if auto.size_bytes and constraints.sizing else _checkpoint_sizing(model)
    costs: Costs = {}
    for unit in _units(model.outline, governed, constraints):
        candidates = _candidates(unit, shapes, only_symmetric=auto.symmetric, constraints=constraints)
        costs[unit] = {
            scheme: sum(sizing.weight_bytes(module, scheme) for module in unit) for scheme in candidates
        }

    # What no choice changes is the size of any one choice, less the bytes of the units in it.
    any_choice = {unit: next(iter(unit_costs)) for unit, unit_costs in costs.items()}
    schemes = {module: recipe.scheme for module, recipe in recipes.items()}
    schemes |= {module: scheme for unit, scheme in any_choice.items() for module in unit}
    shares_head = tied and constraints.ties and recipes.get(HEAD) == recipes.get(EMBEDDING)
    unit_bytes = sum(costs[unit][scheme] for unit, scheme in any_choice.items())
    fixed = sizing.output_bytes(schemes, shares_head) - unit_bytes

    least = sum(min(unit_costs.values()) for unit_costs in costs.values())
    most = sum(max(unit_costs.values()) for unit_costs in costs.values())
    note_if_too_small = ""
    if auto.size_bytes:
        free = auto.size_bytes - fixed
        asked = f"'size' {auto.size}"
        span = f"{_size_text(least + fixed, up=True)} to {_size_text(most + fixed, up=False)}"
        fixed_text = _size_text(fixed, up=True)
        note_if_too_small = (
            f" {fixed_text} of that is not for '{AUTO}' to choose: see 'embedding' and 'head'."
        )
    else:
        weights = sum(math.prod(shapes[module]) for unit in costs for module in unit)
        free = math.floor(Fraction(str(auto.bits)) * weights / 8)
        asked = f"'bits' {auto.bits:g}"
        least_bits = _to_hundredths(Fraction(8 * least, weights), up=True)
        most_bits = _to_hundredths(Fraction(8 * most, weights), up=False)
        span = f"{least_bits:g} to {most_bits:g}"
    if free < least:
        raise InputError(
            f"{asked} in '{AUTO}' is too small for this model. Give a budget from {span}.{note_if_too_small}"
        )
    if free > most:
        raise InputError(f"{asked} in '{AUTO}' is too large for this model. Give a budget from {span}.")
    return Budget(costs, free, fixed)


def _units(outline: Outline, governed: Collection[str], constraints: FormatConstraints) -> list[Unit]:
    units: list[Unit] = []
    experts_by_block: list[Unit] = []
    for block in outline.blocks:
        in_experts: list[str] = []
        for group in block.groups:
            unit = [module for module in group.rows_by_module if module in governed]
            if group.linears[0].expert is None:
                units.append(tuple(unit))
            else:
                in_experts += unit
        if in_experts:
            experts_by_block.append(tuple(in_experts))
    if _may_differ(experts_by_block, constraints):
        units += experts_by_block
    else:
        units.append(tuple(module for unit in experts_by_block for module in unit))
    return [unit for unit in units if unit]


def _may_differ(experts_by_block: Sequence[Unit], constraints: FormatConstraints) -> bool:
    """Tell whether the output's consumers take another scheme for each block's experts."""
    trial = {
        module: Scheme(bits=8 if place else 4, groupsize=None)
        for place, unit in enumerate(experts_by_block)
        for module in unit
    }
    return not any(wanted.lacks_together(trial) for wanted in aims(constraints)[0])


def _candidates(
    unit: Unit, shapes: Shapes, *, only_symmetric: bool, constraints: FormatConstraints
) -> list[Scheme]:
    """Return the schemes that a unit may have: those within the first constraints that allow it any."""
    module_by_shape = {shapes[module]: module for module in unit}
    widths = [width for _, width in module_by_shape]
    divisors = [size for size in _GROUP_SIZES if math.gcd(*widths) % size == 0 and size < max(widths)]
    group_sizes = [None, *divisors]  # None gives each row one scale.
    useful = []
    for bits in BITS:
        if bits < constraints.least_bits:
            continue
        symmetries = [True] if only_symmetric or bits == 8 else [True, False]
        for size in group_sizes:
            useful += [Scheme(bits=bits, groupsize=size, symmetric=symmetric) for symmetric in symmetries]
    for wanted in aims(constraints):
        allowed = [
            scheme
            for scheme in useful
            if not any(
                has_obstacle(wanted, module, scheme, shape) for shape, module in module_by_shape.items()
            )
        ]
        if allowed:
            return allowed
    raise constraints.refusal(f"any scheme that '{AUTO}' could choose for {unit[0]}")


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


def _size_text(size: int, *, up: bool) -> str:
    """Return a size as the spec reads it, in the largest unit that it fills."""
    unit_bytes, unit = 1 << 10, "KiB"
    if size >= 1 << 30:
        unit_bytes, unit = 1 << 30, "GiB"
    elif size >= 1 << 20:
        unit_bytes, unit = 1 << 20, "MiB"
    return f"{_to_hundredths(Fraction(size, unit_bytes), up=up):g}{unit}"


def _to_hundredths(value: Fraction, *, up: bool) -> float:
    """Round a limit in the direction in which it still works when the user types it."""
    return (math.ceil(100 * value) if up else math.floor(100 * value)) / 100
