"""Chooses the options that a rule leaves out, to suit its modules' shapes and the output's constraints."""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from qtool.errors import InputError, option
from qtool.spec import Scheme
from qtool.spec.constraints import ROUND_SHAPE, FormatConstraints, Shape
from qtool.spec.grids import AFFINE, GRID_INFO, INTEGER
from qtool.spec.options import PER_CHANNEL, SMALLEST_GROUP, OnGrid, Table
from qtool.spec.rule import Rule, parse_rule

log = logging.getLogger(__name__)

Shapes = Mapping[str, Shape]

_DEFAULT_GROUPS = (128, 64, 32)
_AFFINE_GROUPS = (64, 32)  # The first is MLX's own default.
# Groups of 16 are a last resort, as where tensor parallelism cuts a width so that 32 does not divide it. They
# are still far better than one scale for each row.
_FITTED_GROUPS = (*_DEFAULT_GROUPS, 16)
_MISFITS_LISTED = 3


def fitted(rule: Rule, shapes: Shapes, where: str, constraints: FormatConstraints) -> Rule:
    """Return the rule with its defaults, or else with the nearest values that are within the constraints."""
    rule = _with_free_offsets(rule, constraints)
    widths = {module: width for module, (_, width) in shapes.items()}
    usual = rule.with_groupsize(_groupsize(rule, widths, where))
    common_divisor = math.gcd(*widths.values())
    group_sizes = [size for size in _FITTED_GROUPS if common_divisor % size == 0]
    variants = list(_variants(rule, usual, [*group_sizes, PER_CHANNEL]))
    for wanted in aims(constraints):
        for variant in variants:
            scheme = variant.scheme
            if not any(has_obstacle(wanted, module, scheme, shape) for module, shape in shapes.items()):
                if rule.activations and not variant.activations:
                    log.info(
                        "To suit %s, %s quantizes only the weights, and activations stay float.",
                        " and ".join(each.name for each in wanted),
                        where,
                    )
                return variant
    return usual


def misfits(rule: Rule, shapes: Shapes, constraints: FormatConstraints) -> dict[str, str]:
    """Return the few linears whose shapes keep a rule from suiting the rest, each with what it is.

    A rule that suits under half of its weights has none, so that it is fitted or refused as a whole.
    """
    rule = _with_free_offsets(rule, constraints)
    first_size = rule.options.groupsize
    if first_size is None:
        first_size = _default_groups(rule)[0]
    variants = _variants(rule, rule.with_groupsize(first_size), _DEFAULT_GROUPS)
    schemes = list(dict.fromkeys(variant.scheme for variant in variants))

    def weights(modules: Iterable[str]) -> int:
        return sum(math.prod(shapes[module]) for module in modules)

    for wanted in aims(constraints):
        candidates = [
            _unsuited(scheme, shapes, wanted)
            for scheme in schemes
            if not any(has_obstacle(wanted, module, scheme, ROUND_SHAPE) for module in shapes)
        ]
        if candidates:
            fewest = min(candidates, key=weights)
            if 2 * weights(fewest) <= weights(shapes):
                return fewest
    return {}


def _with_free_offsets(rule: Rule, constraints: FormatConstraints) -> Rule:
    """Move a rule for integers to the affine grid, if that costs nothing and the rule leaves it open."""
    given = rule.options.model_fields_set
    is_open = rule.grid == INTEGER and not rule.activations and not given & {"symmetric", "grid"}
    # A spec cannot have a key twice, so a linear key for the head alone must not become the blocks' key.
    can_move = rule.method in ("rtn", "gptq") and rule.node_type != "output"
    if not (constraints.free_offsets and is_open and can_move):
        return rule
    options = rule.options.model_dump(include=given)
    if isinstance(rule.options, Table):
        return parse_rule(rule.key, options | {"grid": AFFINE}, f"'{rule.key}'")
    return parse_rule(f"linear:{AFFINE}{rule.bits}", options | {"method": rule.method}, f"'{rule.key}'")


def _unsuited(scheme: Scheme, shapes: Shapes, wanted: Sequence[FormatConstraints]) -> dict[str, str]:
    """Return the linears whose shapes rule out a scheme, and those that are fused with them."""
    found = {}
    for module, (rows, width) in shapes.items():
        if not scheme.fits(width):
            multiple = scheme.grid_info.width_multiple
            unit = multiple if width % multiple else "the group size"
            found[module] = f"linear whose width, {width}, is not a multiple of {unit}"
            continue
        for constraints in wanted:
            if constraints.obstacle(module, scheme, (rows, width)):
                found[module] = f"linear of a shape that {constraints.name} cannot {constraints.verb}"
    for constraints in wanted:
        for fused in constraints.fused:
            cause = next((found[module] for module in fused if module in found), None)
            if cause:
                found |= {module: cause for module in fused if module in shapes}
    return found


def aims(constraints: FormatConstraints) -> list[Sequence[FormatConstraints]]:
    """Return the sets of constraints that omitted options should meet together, best first."""
    found: list[Sequence[FormatConstraints]] = [(each,) for each in (*constraints.one_of, constraints)]
    if constraints.also_suit:
        found.insert(0, (*found[0], *constraints.also_suit))
    return found


def has_obstacle(wanted: Sequence[FormatConstraints], module: str, scheme: Scheme, shape: Shape) -> bool:
    return any(constraints.obstacle(module, scheme, shape) for constraints in wanted)


def _variants(rule: Rule, usual: Rule, group_sizes: Sequence[int]) -> Iterator[Rule]:
    """Yield the usual rule, and then that rule with other values for the options that `rule` leaves out.

    No variant takes the effect away from an option that `rule` gives.
    """
    given = rule.options.model_fields_set
    left_out = type(rule.options).model_fields.keys() - given
    alternatives: dict[str, list[Any]] = {
        "symmetric": [True],
        "activations": ["float" if isinstance(rule.options, OnGrid) else "static"],
        "groupsize": [] if GRID_INFO[rule.grid].groupsize else list(group_sizes),
    }
    choices = {
        name: [getattr(usual.options, name), *values]
        for name, values in alternatives.items()
        if name in left_out
    }
    for values in product(*choices.values()):
        options = usual.options.model_copy(update=dict(zip(choices, values, strict=True)))
        if given.isdisjoint(options.without_effect()):
            yield replace(usual, options=options)


def _default_groups(rule: Rule) -> Sequence[int]:
    """Return the group sizes that a rule takes if it gives none, best first."""
    if fixed := GRID_INFO[rule.grid].groupsize:
        return (fixed,)
    if rule.grid == AFFINE:
        return _AFFINE_GROUPS
    return (PER_CHANNEL,) if rule.bits == 8 else _DEFAULT_GROUPS


def _undivided(widths: Mapping[str, int], divisor: int) -> str:
    """Name the modules whose widths are not multiples of a number."""
    undivided = [f"{module} ({width})" for module, width in widths.items() if width % divisor]
    listed = ", ".join(undivided[:_MISFITS_LISTED])
    if len(undivided) > _MISFITS_LISTED:
        listed += f" and {len(undivided) - _MISFITS_LISTED} more"
    return listed


def _groupsize(rule: Rule, widths: Mapping[str, int], where: str) -> int:
    """Return the rule's group size, or its default, which must divide the width of each of its modules."""
    size = rule.options.groupsize
    info = GRID_INFO[rule.grid]
    if listed := _undivided(widths, info.width_multiple):
        raise InputError(
            f"{info.title} in {where} needs widths that are multiples of {info.width_multiple}, unlike that "
            f"of {listed}. Give those modules another key under 'overrides', or let {option('size')} choose."
        )
    common_divisor = math.gcd(*widths.values())
    tried = _default_groups(rule) if size is None else (size,)
    for candidate in tried:
        if candidate == PER_CHANNEL or common_divisor % candidate == 0:
            return candidate

    smallest = tried[-1]
    subject = f"'groupsize' {size} in {where}" if size else f"No default 'groupsize' fits {where}: {smallest}"
    sizes = range(info.groupsize or SMALLEST_GROUP, common_divisor + 1, info.width_multiple)
    working = [str(each) for each in sizes if common_divisor % each == 0]
    if info.groupsize is None:
        working.append("0 (per channel)")
    raise InputError(
        f"{subject} does not divide the width of {_undivided(widths, smallest)}. "
        f"Sizes that work: {', '.join(working)}."
    )
