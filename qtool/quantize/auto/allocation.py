"""linear:auto: from a budget to an ordinary spec, with the bits where they lower the KL divergence most."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch

from qtool.errors import InputError
from qtool.models.config import EMBEDDING, HEAD
from qtool.models.layout import branch_layouts, matrix_shapes, stored_bytes
from qtool.models.pretrained import Pretrained
from qtool.quantize.auto import sensitivity
from qtool.quantize.auto.sensitivity import Losses, Unit
from qtool.quantize.plan import Shapes, auto_rule, make_plan, module_owners
from qtool.spec import QuantSpec, Scheme
from qtool.spec.constraints import ANY, FormatConstraints, Sizing
from qtool.spec.fields import Fields
from qtool.spec.keys import AUTO, BITS
from qtool.spec.options import Calibration
from qtool.spec.quantspec import Override
from qtool.spec.rule import Rule
from qtool.system.progress import Progress, silent

GROUPS = (None, 128, 64, 32)
# Upper bounds on the bytes of the shards' headers, their index, config.json and the manifest.
_RECORDS_PER_MATRIX = 2048
_RECORDS = 8192
_CELLS = 1 << 16

Costs = dict[Unit, dict[Scheme, int]]
_Options = TypeVar("_Options", bound=Fields)


@dataclass(frozen=True)
class _Budget:
    costs: Costs  # the bytes of each unit in each scheme that it can have
    free: int  # for the units
    fixed: int  # of all else in the checkpoint


def check(model: Pretrained, spec: QuantSpec, limits: FormatConstraints = ANY) -> None:
    """Refuse a budget that no choice of schemes meets. Reads no weight."""
    _budget(model, spec, model.config.tied, limits)


def budget_bytes(model: Pretrained, spec: QuantSpec, limits: FormatConstraints = ANY) -> int:
    """The most that the output will hold. Reads no weight."""
    budget = _budget(model, spec, model.config.tied, limits)
    return budget.free + budget.fixed


def resolve(
    model: Pretrained,
    spec: QuantSpec,
    sequences: Sequence[list[int]],
    device: torch.device,
    progress: Progress = silent,
    seed: int = 0,
    limits: FormatConstraints = ANY,
    scratch: Path | None = None,
) -> QuantSpec:
    """The spec with ordinary keys in the place of linear:auto."""
    assert spec.auto
    budget = _budget(model, spec, model.tied, limits)
    candidates = {unit: list(costs) for unit, costs in budget.costs.items()}
    gptq = spec.auto.method == "gptq"
    losses = sensitivity.measure(
        model, candidates, sequences, gptq, torch.device(device), progress, seed, scratch
    )
    return _spell(spec, allocate(budget.costs, losses, budget.free))


def _candidates(width: int, only_symmetric: bool) -> list[Scheme]:
    return [
        Scheme(bits=bits, groupsize=size, symmetric=symmetric)
        for bits in BITS
        for size in GROUPS
        if size is None or (width % size == 0 and size < width)
        for symmetric in ([True] if only_symmetric or bits == 8 else [True, False])
    ]


def _unit_candidates(unit: Unit, shapes: Shapes, symmetric: bool, limits: FormatConstraints) -> list[Scheme]:
    """The schemes that a unit may have: those within the most preferred limits that allow it any."""
    shape = shapes[unit[0]]
    useful = [scheme for scheme in _candidates(shape[1], symmetric) if scheme.bits >= limits.least_bits]
    for wanted in (*limits.preferred, limits):
        allowed = [scheme for scheme in useful if not wanted.obstacle(unit[0], scheme, shape)]
        if allowed:
            return allowed
    raise limits.refusal(f"any scheme that '{AUTO}' could choose for {unit[0]}")


def _checkpoint_sizing(model: Pretrained) -> Sizing:
    """Weights at their nominal size, which is what qtool's own folder takes."""
    itemsize = model.checkpoint.dtype.itemsize
    shapes = matrix_shapes(model.config)

    def output_bytes(schemes: Mapping[str, Scheme], tied: bool) -> int:
        records = _RECORDS + _RECORDS_PER_MATRIX * len(shapes) + len(str(model.checkpoint.config))
        files = sum(map(len, (model.tokenizer_files | model.licences).values()))
        return records + files + stored_bytes(model.config, schemes, itemsize, [HEAD] if tied else [])

    return Sizing(lambda module, scheme: scheme.bytes(shapes[module], itemsize), output_bytes)


def _budget(model: Pretrained, spec: QuantSpec, tied: bool, limits: FormatConstraints = ANY) -> _Budget:
    assert spec.auto
    shapes = matrix_shapes(model.config)
    recipes = make_plan(spec, shapes, limits).recipes
    governed = {module for module, owner in module_owners(spec, shapes).items() if owner == AUTO}
    groups = [group for branch in branch_layouts(model.config) for group in branch.groups]
    units = filter(None, (tuple(module for module in group.rows if module in governed) for group in groups))

    # A size is that of the real output, where a format may widen codes or scales. Bits are nominal.
    sizing = limits.sizing if spec.auto.size_bytes and limits.sizing else _checkpoint_sizing(model)
    costs = {
        unit: {
            scheme: sum(sizing.weight_bytes(module, scheme) for module in unit)
            for scheme in _unit_candidates(unit, shapes, spec.auto.symmetric, limits)
        }
        for unit in units
    }

    # What no choice changes is the size of any one choice, less the bytes of the units in it.
    sample = {unit: next(iter(each)) for unit, each in costs.items()}
    schemes = {module: recipe.scheme for module, recipe in recipes.items()}
    schemes |= {module: scheme for unit, scheme in sample.items() for module in unit}
    shared = tied and limits.ties and recipes.get(HEAD) == recipes.get(EMBEDDING)
    fixed = sizing.output_bytes(schemes, shared) - sum(costs[unit][scheme] for unit, scheme in sample.items())
    least, most = (sum(bound(each.values()) for each in costs.values()) for bound in (min, max))
    if spec.auto.size_bytes:
        free = spec.auto.size_bytes - fixed
        asked = f"'size' {spec.auto.size}"
        span = f"{_size(least + fixed, up=True)} to {_size(most + fixed, up=False)}"
        others = (
            f" {_size(fixed, up=True)} of that is not for '{AUTO}' to choose: see 'embedding' and 'head'."
        )
    else:
        weights = sum(math.prod(shapes[module]) for module in governed)
        free = math.floor(Fraction(str(spec.auto.bits)) * weights / 8)
        asked, others = f"'bits' {spec.auto.bits:g}", ""
        span = f"{-(-800 * least // weights) / 100:g} to {800 * most // weights / 100:g}"
    if not least <= free <= most:
        raise InputError(
            f"{asked} in '{AUTO}' is too {'small' if free < least else 'large'} for this model. "
            f"Give a budget from {span}.{others if free < least else ''}"
        )
    return _Budget(costs, free, fixed)


def _size(count: int, up: bool) -> str:
    """A size as the spec reads it, rounded so that it stays on the right side of a limit."""
    power = min(max((count.bit_length() - 1) // 10, 1), 3)
    hundredths = (math.ceil if up else math.floor)(Fraction(100 * count, 1024**power))
    return f"{hundredths / 100:g}{'KMG'[power - 1]}iB"


def allocate(costs: Costs, losses: Losses, budget: int) -> dict[Unit, Scheme]:
    """The schemes with the least loss in all: a knapsack, whose costs are rounded up to whole cells."""
    least = {unit: min(each.values()) for unit, each in costs.items()}
    spare = budget - sum(least.values())
    cell = spare // _CELLS + 1
    room = spare // cell

    def cells(unit: Unit, scheme: Scheme) -> int:
        return -((least[unit] - costs[unit][scheme]) // cell)

    best = np.zeros(room + 1)  # the loss of the units so far, by the cells that they may use
    picks = {}
    for unit, schemes in costs.items():
        totals = np.full((len(schemes), room + 1), np.inf)
        for row, scheme in zip(totals, schemes, strict=True):
            if (used := cells(unit, scheme)) <= room:
                row[used:] = best[: room + 1 - used] + losses[unit][scheme]
        best, picks[unit] = totals.min(0), totals.argmin(0).astype(np.uint8)
    chosen = {}
    for unit in reversed(costs):
        chosen[unit] = list(costs[unit])[picks[unit][room]]
        room -= cells(unit, chosen[unit])
    return dict(reversed(chosen.items()))


def _spell(spec: QuantSpec, chosen: Mapping[Unit, Scheme]) -> QuantSpec:
    """The commonest scheme as the key, and the others as overrides that the user's own still beat."""
    assert spec.auto
    [(commonest, _)] = Counter(chosen.values()).most_common(1)
    base = auto_rule(spec.auto, commonest)
    plain = spec.auto.model_copy(update=dict.fromkeys(Calibration.model_fields))
    digits: dict[tuple[str, str, Scheme], str] = defaultdict(str)
    for unit, scheme in chosen.items():
        if scheme != commonest:
            _, _, layer, branch, leaf = unit[0].split(".")
            initials = "".join(module.rpartition(".")[2][0] for module in unit)
            role = f"{branch}.{leaf}" if len(unit) == 1 else f"{branch}.[{initials}]*"
            digits[layer[:-1], role, scheme] += layer[-1]
    overrides = [
        Override(f"model.layers.{tens}{ones if len(ones) == 1 else f'[{ones}]'}.{role}", auto_rule(plain, s))
        for (tens, role, s), ones in digits.items()
    ]

    # Keys that round take no calibration options, so the keys that remain must carry them.
    shared = spec.auto.model_dump(include=set(Calibration.model_fields), exclude_none=True)

    def carry(options: _Options) -> _Options:
        takes = isinstance(options, Calibration) and not shared.keys() & options.idle().keys()
        return options.model_copy(update=shared) if takes else options

    def carried(rule: Rule | None) -> Rule | None:
        return rule and replace(rule, options=carry(rule.options))

    rules = {key: carried(rule) for key, rule in spec.rules.items()}
    if base.key in rules:  # the user's key of that name is for the head
        overrides = [Override("model.layers.*", base), *overrides]
    else:
        rules = {base.key: base, **rules}
    overrides += [replace(item, use=carried(item.use)) for item in spec.overrides]
    kv_cache = spec.kv_cache and carry(spec.kv_cache)
    changes = {"auto": None, "rules": rules, "overrides": tuple(overrides), "kv_cache": kv_cache}
    return spec.model_copy(update=changes)
