"""A spec resolved against a model's shapes: a recipe for each module, before any weight is read."""

import logging
import math
import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import product
from typing import Any

from qtool.errors import InputError, suggestion
from qtool.models.config import EMBEDDING, HEAD
from qtool.quantize.methods.interface import Recipe
from qtool.spec import QuantSpec, Scheme, parse_spec
from qtool.spec.constraints import ANY, FormatConstraints
from qtool.spec.keys import AUTO, KEYS
from qtool.spec.names import q4_0_spec
from qtool.spec.options import PER_CHANNEL, SMALLEST_GROUP, Auto
from qtool.spec.rule import Rule, parse_rule

log = logging.getLogger(__name__)

_PARTS = {EMBEDDING: "embedding", HEAD: "head"}
_DEFAULT_GROUPS = (128, 64, 32)
_FITTED_GROUPS = (*_DEFAULT_GROUPS, 16)  # The last is for ranks, and is still far better than per channel.

Shapes = Mapping[str, tuple[int, int]]


@dataclass(frozen=True)
class Plan:
    recipes: dict[str, Recipe]  # in the model's order; modules that stay float are absent
    calibration_limit: int | None
    calibration_seq_length: int | None
    spec: dict[str, Any]  # JSON data with every default filled in, which gives these recipes again
    label: str  # safe in a file name
    calibration_tasks: tuple[str, ...] = ()
    kv_cache: bool = False  # whether the cache gets FP8 scales
    automatic: bool = False  # whether linear:auto has yet to choose; its layers hold a placeholder

    @property
    def calibrated(self) -> bool:
        return self.kv_cache or self.automatic or any(recipe.calibrated for recipe in self.recipes.values())


def make_plan(
    spec: QuantSpec, shapes: Shapes, limits: FormatConstraints = ANY, *, tied: bool = False
) -> Plan:
    """`shapes` gives (rows, width) of the embedding, the head and every linear, by module name."""
    if spec.is_q4_0:
        spec = parse_spec(q4_0_spec(shapes[HEAD][1], tied))
    spec = _with_own_head(spec, shapes, limits)
    owners = module_owners(spec, shapes)

    def resolve(rule: Rule | None, owner: str | int) -> Rule | None:
        governed = {name: shape for name, shape in shapes.items() if owners[name] == owner}
        where = f"overrides[{owner}]" if isinstance(owner, int) else f"'{owner}'"
        return rule and _fitted(rule, governed, where, limits)

    rules = {key: resolve(rule, key) for key, rule in spec.rules.items()}
    overrides = tuple(replace(item, use=resolve(item.use, i)) for i, item in enumerate(spec.overrides))
    if spec.auto and AUTO not in owners.values():
        raise InputError(f"The overrides leave '{AUTO}' no layer to choose for. Remove it, or narrow them.")
    keys = rules | ({AUTO: auto_rule(spec.auto, Scheme(bits=4, groupsize=None))} if spec.auto else {})
    recipes = {}
    for name, owner in owners.items():
        if rule := overrides[owner].use if isinstance(owner, int) else keys.get(owner):
            one_scale = limits.one_static_scale and rule.scheme.static and rule.scheme.type == "fp"
            recipes[name] = replace(_recipe(rule), one_scale=one_scale)
    if not recipes and not spec.kv_cache:
        raise InputError(
            'The spec quantizes nothing. Give it a key such as {"linear:int4": {}}, '
            "and leave some modules that no null override matches."
        )
    if (embedding := recipes.get(EMBEDDING)) and (embedding.calibrated or embedding.scheme.activations):
        wish = "calibrate" if embedding.calibrated else "round the activations of"
        raise InputError(
            f"overrides[{owners[EMBEDDING]}] asks to {wish} {EMBEDDING}, but an embedding's inputs are "
            "token ids. Narrow its glob, and quantize the embedding with the 'embedding' key."
        )
    if spec.auto and limits.uniform:
        raise limits.refusal(f"the mix of schemes that '{AUTO}' chooses")
    chosen = {name: recipe.scheme for name, recipe in recipes.items() if owners[name] != AUTO}
    if spec.auto:  # Its layers have no scheme yet, and it gives each fused group one.
        limits = replace(limits, fused=())
    limits.check(chosen, shapes, spec.kv_cache is not None)
    label = "auto" if spec.auto else _label(recipes, shapes) if recipes else ""
    return Plan(
        recipes=recipes,
        calibration_limit=spec.calibration("calibration_limit"),
        calibration_seq_length=spec.calibration("calibration_seq_length"),
        spec=spec.model_copy(update={"rules": rules, "overrides": overrides}).data(),
        label=f"{label}-kv-fp8".lstrip("-") if spec.kv_cache else label,
        calibration_tasks=tuple(spec.calibration("calibration_tasks") or ()),
        kv_cache=spec.kv_cache is not None,
        automatic=spec.auto is not None,
    )


def _fitted(rule: Rule, shapes: Shapes, where: str, limits: FormatConstraints) -> Rule:
    """The rule with its defaults, or else with the nearest values for them that are within the limits."""
    widths = {name: width for name, (_, width) in shapes.items()}
    usual = rule.with_groupsize(_groupsize(rule, widths, where))
    sizes = [size for size in _FITTED_GROUPS if math.gcd(*widths.values()) % size == 0]
    alternatives: dict[str, list[Any]] = {
        "symmetric": [True],
        "activations": ["static"],
        "groupsize": [*sizes, PER_CHANNEL],
    }
    left_out = type(rule.options).model_fields.keys() - rule.options.model_fields_set
    choices = {
        name: [getattr(usual.options, name), *values]
        for name, values in alternatives.items()
        if name in left_out
    }
    variants = [
        replace(rule, options=usual.options.model_copy(update=dict(zip(choices, values, strict=True))))
        for values in product(*choices.values())
    ]
    for wanted in (*limits.preferred, limits):
        for variant in variants:
            scheme = variant.scheme
            if not any(wanted.obstacle(name, scheme, shape) for name, shape in shapes.items()):
                return variant
    return usual


def _with_own_head(spec: QuantSpec, shapes: Shapes, limits: FormatConstraints) -> QuantSpec:
    """A head that only follows the embedding keeps just its bits, or stays float, if the limits need it."""
    rule = spec.rules.get("embedding")
    if rule is None or module_owners(spec, shapes).get(HEAD) != "embedding":
        return spec
    followed = _fitted(rule, {name: shapes[name] for name in _PARTS}, "'embedding'", ANY)
    wanted = limits.preferred[0] if limits.preferred else limits
    lacking = wanted.obstacle(HEAD, followed.scheme, shapes[HEAD])
    if not lacking:
        return spec
    plain = parse_rule("head", {"bitwidth": rule.bits}, "'head'")
    head = _fitted(plain, {HEAD: shapes[HEAD]}, "'head'", wanted)
    stays_float = wanted.obstacle(HEAD, head.scheme, shapes[HEAD]) is not None
    outcome = "float" if stays_float else head.scheme
    log.info("%s cannot multiply by %s, so the head is %s.", wanted.name, lacking, outcome)
    return spec.model_copy(update={"rules": spec.rules | {"head": None if stays_float else head}})


def auto_rule(auto: Auto, scheme: Scheme) -> Rule:
    """The ordinary key that gives a layer this scheme by the method that linear:auto was asked for."""
    key = f"linear:int{scheme.bits}" + ("-gptq" if auto.method == "gptq" else "")
    options = {name: value for name, value in auto.data().items() if name in KEYS[key].options.model_fields}
    return parse_rule(key, options | {"groupsize": scheme.groupsize, "symmetric": scheme.symmetric}, key)


def module_owners(spec: QuantSpec, names: Collection[str]) -> dict[str, str | int]:
    """What governs each module: a key, an override's index, or "" for nothing."""
    keys = spec.owners()
    owners: dict[str, str | int] = {name: keys.get(_PARTS.get(name, "blocks"), "") for name in names}
    for index, override in enumerate(spec.overrides):
        matched = [name for name in names if fnmatchcase(name, override.match)]
        if not matched:
            raise _no_match(override.match, index, names)
        owners.update(dict.fromkeys(matched, index))
    return owners


def _no_match(glob: str, index: int, names: Collection[str]) -> InputError:
    globs = set(names)
    for name in [name for name in names if name not in _PARTS]:
        for form in (name, re.sub(r"\.\d+\.", ".*.", name)):
            parts = form.split(".")
            globs |= {form, f"*.{parts[-1]}", *(".".join([*parts[:n], "*"]) for n in range(2, len(parts)))}
    last = [name for name in names if name not in _PARTS][-1:]
    return InputError(
        f"The glob '{glob}' of overrides[{index}] matches no module.{suggestion(glob, globs)} "
        f"It must match whole names, such as {', '.join([EMBEDDING, *last, HEAD])}."
    )


def _groupsize(rule: Rule, widths: Mapping[str, int], where: str) -> int:
    """The rule's group size, or its default, checked against the widths of the modules it governs."""
    size = rule.options.groupsize
    common = math.gcd(*widths.values())
    if size == PER_CHANNEL or (size is None and rule.bits == 8):
        return PER_CHANNEL
    tried = (size,) if size else _DEFAULT_GROUPS
    for candidate in tried:
        if common % candidate == 0:
            return candidate
    misfits = [f"{name} ({width})" for name, width in widths.items() if width % tried[-1]]
    more = f" and {len(misfits) - 3} more" if len(misfits) > 3 else ""
    working = [str(n) for n in range(SMALLEST_GROUP, common + 1) if common % n == 0]
    subject = (
        f"'groupsize' {size} in {where}" if size else f"No default 'groupsize' fits {where}: {tried[-1]}"
    )
    raise InputError(
        f"{subject} does not divide the width of {', '.join(misfits[:3])}{more}. "
        f"Sizes that work: {', '.join([*working, '0 (per channel)'])}."
    )


def _recipe(rule: Rule) -> Recipe:
    settings = rule.options.model_dump(include=set(Recipe.__dataclass_fields__) - {"method"})
    return Recipe(rule.scheme, rule.method, **settings)


def _label(recipes: Mapping[str, Recipe], shapes: Shapes) -> str:
    """The recipe of most of the blocks' weights; the embedding's or head's if the blocks stay float."""
    weights: Counter[str] = Counter()
    for name, recipe in recipes.items():
        if name not in _PARTS:
            weights[str(recipe)] += math.prod(shapes[name])
    if not weights:
        name = EMBEDDING if EMBEDDING in recipes else HEAD
        return f"{_PARTS[name]}-{recipes[name]}"
    [(label, count)] = weights.most_common(1)
    total = sum(math.prod(shape) for name, shape in shapes.items() if name not in _PARTS)
    return label if count == total else f"{label}-mixed"
