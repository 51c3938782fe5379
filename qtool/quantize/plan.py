"""Resolves a spec against a model's shapes into a recipe for each module, before any weight is read.

Each module has one *owner*, whose rule it follows: the last override that matches it, or else the spec's key
for its part of the model. Options that a rule leaves out are chosen to suit the modules that it owns, and the
constraints of the output's format.
"""

import logging
import math
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from fnmatch import fnmatchcase
from itertools import product
from typing import Any

from qtool.errors import InputError, suggestion
from qtool.models.config import EMBEDDING, HEAD
from qtool.models.linears import LinearInfo, Role
from qtool.quantize.methods.interface import Recipe
from qtool.spec import QuantSpec, Scheme, parse_spec
from qtool.spec.constraints import ANY, FormatConstraints
from qtool.spec.grids import FLOAT8
from qtool.spec.keys import AUTO, KEYS
from qtool.spec.names import q4_0_spec
from qtool.spec.options import PER_CHANNEL, SMALLEST_GROUP, Auto
from qtool.spec.rule import Rule, parse_rule

log = logging.getLogger(__name__)

Linears = Mapping[str, LinearInfo]
"""The embedding, the head and every linear, by module name, as `linear_infos` gives them."""
Shapes = Mapping[str, tuple[int, int]]
Owner = str | int
"""A key of the spec, the index of an override, or "" if nothing governs the module."""

_DEFAULT_GROUPS = (128, 64, 32)
# Groups of 16 are a last resort, as where tensor parallelism cuts a width so that 32 does not divide it. They
# are still far better than one scale for each row.
_FITTED_GROUPS = (*_DEFAULT_GROUPS, 16)
_AUTO_PLACEHOLDER = Scheme(bits=4, groupsize=None)  # This fits any width.
_MISFITS_LISTED = 3


@dataclass(frozen=True)
class Plan:
    recipes: dict[str, Recipe]
    """These are in the model's order. A module that stays float has none."""
    calibration_limit: int | None
    calibration_seq_length: int | None
    spec: dict[str, Any]
    """The spec as JSON data, with every default filled in, so that it gives these recipes again."""
    label: str
    """A name for the result that is safe in a file's name, such as "int4-gptq-g32"."""
    calibration_tasks: tuple[str, ...] = ()
    fp8_cache: bool = False
    """Whether the cache gets FP8 scales."""
    automatic: bool = False
    """Whether linear:auto has yet to choose. Until it does, its linears have a placeholder recipe."""

    @property
    def calibrated(self) -> bool:
        return self.fp8_cache or self.automatic or any(recipe.calibrated for recipe in self.recipes.values())


def make_plan(
    spec: QuantSpec, linears: Linears, constraints: FormatConstraints = ANY, *, tied: bool = False
) -> Plan:
    """Plan a model's quantization. `tied` says whether its head is its embedding."""
    shapes = {module: linear.shape for module, linear in linears.items()}
    if spec.is_q4_0:
        spec = parse_spec(q4_0_spec(shapes[HEAD][1], tied))
    spec = _with_own_head(spec, linears, constraints)
    owners = module_owners(spec, linears)
    spec = _with_defaults(spec, owners, shapes, constraints)
    if spec.auto and AUTO not in owners.values():
        raise InputError(f"The overrides leave '{AUTO}' no layer to choose for. Remove it, or narrow them.")

    recipes = {}
    for module, owner in owners.items():
        if rule := _rule_of(spec, owner):
            recipes[module] = _recipe(rule, constraints)
    _check_recipes(spec, recipes, owners)

    if spec.auto:
        if constraints.uniform:
            raise constraints.refusal(f"the mix of schemes that '{AUTO}' chooses")
        # Its linears have no scheme yet, and it will give all the linears of a fused group the same one.
        constraints = replace(constraints, fused=())
    chosen = {module: recipe.scheme for module, recipe in recipes.items() if owners[module] != AUTO}
    constraints.check(chosen, shapes, fp8_cache=spec.kv_cache is not None)

    return Plan(
        recipes=recipes,
        calibration_limit=spec.calibration("calibration_limit"),
        calibration_seq_length=spec.calibration("calibration_seq_length"),
        spec=spec.data(),
        label=_label(spec, recipes, linears),
        calibration_tasks=tuple(spec.calibration("calibration_tasks") or ()),
        fp8_cache=spec.kv_cache is not None,
        automatic=spec.auto is not None,
    )


def _part_of(linear: LinearInfo) -> str:
    """Return the part of the model that a linear is in, as `QuantSpec.owners` names it."""
    return {Role.EMBEDDING: "embedding", Role.HEAD: "head"}.get(linear.role, "blocks")


def module_owners(spec: QuantSpec, linears: Linears) -> dict[str, Owner]:
    key_of_part = spec.owners()
    owners: dict[str, Owner] = {
        name: key_of_part.get(_part_of(linear), "") for name, linear in linears.items()
    }
    for index, override in enumerate(spec.overrides):
        matched = [name for name in linears if fnmatchcase(name, override.match)]
        if not matched:
            raise _no_match(override.match, index, linears)
        owners.update(dict.fromkeys(matched, index))
    return owners


def auto_rule(auto: Auto, scheme: Scheme) -> Rule:
    """Return the ordinary rule that gives a linear this scheme, by the method that linear:auto names."""
    key = f"linear:int{scheme.bits}-gptq" if auto.method == "gptq" else f"linear:int{scheme.bits}"
    options = {name: value for name, value in auto.data().items() if name in KEYS[key].options.model_fields}
    return parse_rule(key, options | {"groupsize": scheme.groupsize, "symmetric": scheme.symmetric}, key)


def _rule_of(spec: QuantSpec, owner: Owner) -> Rule | None:
    if isinstance(owner, int):
        return spec.overrides[owner].use
    if spec.auto and owner == AUTO:
        return auto_rule(spec.auto, _AUTO_PLACEHOLDER)
    return spec.rules.get(owner)


def _recipe(rule: Rule, constraints: FormatConstraints) -> Recipe:
    scheme = rule.scheme
    settings = rule.options.model_dump(include={field.name for field in fields(Recipe)} - {"method"})
    # Only static FP8 is ever stored with one scale for a whole weight.
    one_scale = constraints.one_static_scale and scheme.static and scheme.type == FLOAT8
    return Recipe(scheme, rule.method, one_scale=one_scale, **settings)


def _check_recipes(spec: QuantSpec, recipes: Mapping[str, Recipe], owners: Mapping[str, Owner]) -> None:
    if not recipes and not spec.kv_cache:
        raise InputError(
            'The spec quantizes nothing. Give it a key such as {"linear:int4": {}}, '
            "and leave some modules that no null override matches."
        )
    embedding = recipes.get(EMBEDDING)
    if embedding and (embedding.calibrated or embedding.scheme.activations):
        wish = "calibrate" if embedding.calibrated else "round the activations of"
        raise InputError(
            f"overrides[{owners[EMBEDDING]}] asks to {wish} {EMBEDDING}, but an embedding's inputs are "
            "token ids. Narrow its glob, and quantize the embedding with the 'embedding' key."
        )


def _with_defaults(
    spec: QuantSpec, owners: Mapping[str, Owner], shapes: Shapes, constraints: FormatConstraints
) -> QuantSpec:
    """Return the spec with a value for every option that its rules leave out."""

    def complete(rule: Rule | None, owner: Owner) -> Rule | None:
        if rule is None:
            return None
        owned = {module: shape for module, shape in shapes.items() if owners[module] == owner}
        where = f"overrides[{owner}]" if isinstance(owner, int) else f"'{owner}'"
        return _fitted(rule, owned, where, constraints)

    rules = {key: complete(rule, key) for key, rule in spec.rules.items()}
    overrides = tuple(
        replace(override, use=complete(override.use, index)) for index, override in enumerate(spec.overrides)
    )
    return spec.model_copy(update={"rules": rules, "overrides": overrides})


def _fitted(rule: Rule, shapes: Shapes, where: str, constraints: FormatConstraints) -> Rule:
    """Return the rule with its defaults, or else with the nearest values that are within the constraints."""
    widths = {module: width for module, (_, width) in shapes.items()}
    usual = rule.with_groupsize(_groupsize(rule, widths, where))
    left_out = type(rule.options).model_fields.keys() - rule.options.model_fields_set
    variants = list(_variants(usual, left_out, widths))
    for wanted in (*constraints.one_of, constraints):
        for variant in variants:
            scheme = variant.scheme
            if not any(wanted.obstacle(module, scheme, shape) for module, shape in shapes.items()):
                return variant
    return usual


def _variants(usual: Rule, left_out: Collection[str], widths: Mapping[str, int]) -> Iterator[Rule]:
    """Yield the usual rule, and then that rule with other values for the options that were left out."""
    common_divisor = math.gcd(*widths.values())
    group_sizes = [size for size in _FITTED_GROUPS if common_divisor % size == 0]
    alternatives: dict[str, list[Any]] = {
        "symmetric": [True],
        "activations": ["static"],
        "groupsize": [*group_sizes, PER_CHANNEL],
    }
    choices = {
        name: [getattr(usual.options, name), *values]
        for name, values in alternatives.items()
        if name in left_out
    }
    for values in product(*choices.values()):
        changes = dict(zip(choices, values, strict=True))
        yield replace(usual, options=usual.options.model_copy(update=changes))


def _groupsize(rule: Rule, widths: Mapping[str, int], where: str) -> int:
    """Return the rule's group size, or its default, which must divide the width of each of its modules."""
    size = rule.options.groupsize
    if size == PER_CHANNEL or (size is None and rule.bits == 8):
        return PER_CHANNEL
    common_divisor = math.gcd(*widths.values())
    tried = (size,) if size else _DEFAULT_GROUPS
    for candidate in tried:
        if common_divisor % candidate == 0:
            return candidate

    smallest = tried[-1]
    misfits = [f"{module} ({width})" for module, width in widths.items() if width % smallest]
    listed = ", ".join(misfits[:_MISFITS_LISTED])
    if len(misfits) > _MISFITS_LISTED:
        listed += f" and {len(misfits) - _MISFITS_LISTED} more"
    subject = f"'groupsize' {size} in {where}" if size else f"No default 'groupsize' fits {where}: {smallest}"
    divisors = [str(each) for each in range(SMALLEST_GROUP, common_divisor + 1) if common_divisor % each == 0]
    raise InputError(
        f"{subject} does not divide the width of {listed}. "
        f"Sizes that work: {', '.join([*divisors, '0 (per channel)'])}."
    )


def _with_own_head(spec: QuantSpec, linears: Linears, constraints: FormatConstraints) -> QuantSpec:
    """Give the head a rule of its own, if it only follows the embedding's and the constraints forbid that.

    The head then keeps just the embedding's bits, or else stays float.
    """
    embedding = spec.rules.get("embedding")
    if embedding is None or module_owners(spec, linears).get(HEAD) != "embedding":
        return spec
    shapes = {module: linears[module].shape for module in (EMBEDDING, HEAD)}
    followed = _fitted(embedding, shapes, "'embedding'", ANY)
    wanted = constraints.one_of[0] if constraints.one_of else constraints
    lacking = wanted.obstacle(HEAD, followed.scheme, shapes[HEAD])
    if not lacking:
        return spec
    same_bits = parse_rule("head", {"bitwidth": embedding.bits}, "'head'")
    head = _fitted(same_bits, {HEAD: shapes[HEAD]}, "'head'", wanted)
    stays_float = wanted.obstacle(HEAD, head.scheme, shapes[HEAD]) is not None
    outcome = "float" if stays_float else head.scheme
    log.info("%s cannot multiply by %s, so the head is %s.", wanted.name, lacking, outcome)
    return spec.model_copy(update={"rules": spec.rules | {"head": None if stays_float else head}})


def _no_match(glob: str, index: int, linears: Linears) -> InputError:
    in_blocks = [name for name, linear in linears.items() if linear.block is not None]
    likely_globs = set(linears).union(*map(_globs_for, in_blocks))
    examples = [EMBEDDING, *in_blocks[-1:], HEAD]
    return InputError(
        f"The glob '{glob}' of overrides[{index}] matches no module.{suggestion(glob, likely_globs)} "
        f"It must match whole names, such as {', '.join(examples)}."
    )


def _globs_for(name: str) -> set[str]:
    """Return the globs that a user might write to match this linear."""
    in_every_block = re.sub(r"\.\d+\.", ".*.", name)
    globs = set()
    for form in (name, in_every_block):
        words = form.split(".")
        globs.add(form)
        globs.add(f"*.{words[-1]}")
        globs.update(".".join([*words[:count], "*"]) for count in range(2, len(words)))
    return globs


def _label(spec: QuantSpec, recipes: Mapping[str, Recipe], linears: Linears) -> str:
    words = []
    if spec.auto:
        words.append("auto")
    elif recipes:
        words.append(_weights_label(recipes, linears))
    if spec.kv_cache:
        words.append("kv-fp8")
    return "-".join(words)


def _weights_label(recipes: Mapping[str, Recipe], linears: Linears) -> str:
    """Name the recipe of most of the blocks' weights, or if those stay float, the embedding's or head's."""
    sizes = {name: math.prod(linear.shape) for name, linear in linears.items() if linear.block is not None}
    weights_by_recipe: Counter[str] = Counter()
    for module, size in sizes.items():
        if module in recipes:
            weights_by_recipe[str(recipes[module])] += size
    if not weights_by_recipe:
        table = EMBEDDING if EMBEDDING in recipes else HEAD
        return f"{_part_of(linears[table])}-{recipes[table]}"
    [(label, count)] = weights_by_recipe.most_common(1)
    return label if count == sum(sizes.values()) else f"{label}-mixed"
