"""Resolves a spec against a model's shapes into a recipe for each module, before any weight is read.

Each module has one *owner*, whose rule it follows: the last override that matches it, or else the spec's key
for its part of the model. Options that a rule leaves out are chosen to suit the modules that it owns, and the
constraints of the output's format.
"""

import logging
import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from fnmatch import fnmatchcase
from typing import Any

from qtool.errors import InputError, suggestion
from qtool.models.config import EMBEDDING, HEAD
from qtool.models.linears import LinearInfo, Role
from qtool.models.outline import Outline
from qtool.quantize.auto.candidates import candidates, kind_of
from qtool.quantize.fitting import Shapes, aims, fitted, misfits
from qtool.quantize.methods.interface import Recipe
from qtool.spec import QuantSpec, Scheme, parse_spec
from qtool.spec.auto import Auto
from qtool.spec.constraints import ANY, FormatConstraints, in_block
from qtool.spec.grids import FLOAT8, Q6_K
from qtool.spec.keys import AUTO
from qtool.spec.names import q4_0_spec
from qtool.spec.options import Table
from qtool.spec.rule import Rule, parse_rule, rule_for

log = logging.getLogger(__name__)

Linears = Mapping[str, LinearInfo]
"""The embedding, the head and every linear, by module name, as `linear_infos` gives them."""
Owner = str | int
"""A key of the spec, the index of an override, or "" if nothing governs the module."""

NO_SCHEME_FITS = "linear of a shape that none of the output's grids takes"

_AUTO_PLACEHOLDER = Scheme(bits=4, groupsize=None)  # This fits any width.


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
    left_float: dict[str, str] = field(default_factory=dict)
    """The matrices that stay float although the spec does not say so, each with what it is."""

    @property
    def calibrated(self) -> bool:
        is_solved = any(recipe.calibrated for recipe in self.recipes.values())
        return is_solved or self.fp8_cache or self.automatic or self.tunes

    @property
    def tunes(self) -> bool:
        """Whether tuning follows the block loop. One key that asks for it has the whole model tuned."""
        return any(recipe.tune for recipe in self.recipes.values())


def plan_outline(spec: QuantSpec, outline: Outline, constraints: FormatConstraints = ANY) -> Plan:
    """Plan a model's quantization."""
    return make_plan(
        spec,
        outline.linears,
        constraints,
        tied=outline.tied,
        always_float=outline.left_float,
        leaves_misfits=outline.leaves_misfits,
    )


def make_plan(
    spec: QuantSpec,
    linears: Linears,
    constraints: FormatConstraints = ANY,
    *,
    tied: bool = False,
    always_float: Mapping[str, str] | None = None,
    leaves_misfits: bool = False,
) -> Plan:
    """Plan the quantization of these linears. `Outline` describes the other arguments."""
    always_float = always_float or {}
    shapes = {module: linear.shape for module, linear in linears.items()}
    if spec.name == "q4_0":
        data = q4_0_spec(shapes[HEAD][1], tied, has_q6_k=Q6_K in (constraints.grids or ()))
        spec = spec.model_copy(update={"rules": parse_spec(data).rules})
    _check_overrides(spec, linears, always_float, constraints)
    spec = _with_own_head(spec, linears, constraints)
    owners = module_owners(spec, linears)
    spared = _spared(spec, owners, linears, constraints=constraints, leaves_misfits=leaves_misfits)
    owners |= dict.fromkeys(spared, "")
    if spec.auto:
        beyond = _beyond_auto(spec.auto, owners, shapes, constraints=constraints, tied=tied)
        owners |= dict.fromkeys(beyond, "")
        spared |= dict.fromkeys(filter(in_block, beyond), NO_SCHEME_FITS)
    spec = _with_defaults(spec, owners, shapes, constraints)
    if spec.auto and not any(owner == AUTO and in_block(module) for module, owner in owners.items()):
        raise InputError(f"The overrides leave '{AUTO}' no layer to choose for. Remove it, or narrow them.")

    by_owner = {}
    for owner in dict.fromkeys(owners.values()):
        if rule := _rule_of(spec, owner):
            by_owner[owner] = _recipe(rule, constraints)
    recipes = {module: by_owner[owner] for module, owner in owners.items() if owner in by_owner}
    _check_recipes(spec, recipes, owners)

    if spec.auto:
        if constraints.uniform and spec.auto.grids == "int":
            raise constraints.refusal(f"the mix of schemes that '{AUTO}' chooses")
        # Its linears have no scheme yet, so `with_schemes` checks the model as a whole.
        constraints = replace(constraints, fused=(), uniform=False, one_of=())
    chosen = {module: recipe.scheme for module, recipe in recipes.items() if owners[module] != AUTO}
    constraints.check(chosen, shapes, fp8_cache=spec.kv_cache is not None)

    return Plan(
        recipes=recipes,
        calibration_limit=spec.calibration("calibration_limit"),
        calibration_seq_length=spec.calibration("calibration_seq_length"),
        spec=spec.model_copy(update={"rebalance": False}).data(),
        label=_label(spec, recipes, linears),
        calibration_tasks=tuple(spec.calibration("calibration_tasks") or ()),
        fp8_cache=spec.kv_cache is not None,
        automatic=spec.auto is not None,
        left_float=spared | dict(always_float),
    )


def with_schemes(
    plan: Plan, schemes: Mapping[tuple[str, ...], Scheme], outline: Outline, constraints: FormatConstraints
) -> Plan:
    """Return the plan with another scheme for each of these sets of modules."""
    recipes = dict(plan.recipes)
    for modules, scheme in schemes.items():
        recipes |= {module: replace(recipes[module], scheme=scheme) for module in modules}
    by_module = {module: recipe.scheme for module, recipe in recipes.items()}
    constraints.check(by_module, outline.matrix_shapes, plan.fp8_cache)
    return replace(plan, recipes=recipes)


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
        owners.update(dict.fromkeys(matched, index))
    return owners


def _check_overrides(
    spec: QuantSpec, linears: Linears, always_float: Mapping[str, str], constraints: FormatConstraints
) -> None:
    """Refuse an override that matches nothing, or that would quantize only what must stay float."""
    floats = {**always_float, **constraints.float_only}
    for index, override in enumerate(spec.overrides):
        matched = [name for name in (*linears, *always_float) if fnmatchcase(name, override.match)]
        if not matched:
            raise _no_match(override.match, index, linears)
        if override.use and all(name in floats for name in matched):
            raise InputError(
                f"The glob '{override.match}' of overrides[{index}] matches only what must stay float: "
                f"{matched[0]} is a {floats[matched[0]]}. Remove that override."
            )


def _spared(
    spec: QuantSpec,
    owners: Mapping[str, Owner],
    linears: Linears,
    *,
    constraints: FormatConstraints,
    leaves_misfits: bool,
) -> dict[str, str]:
    """Return the blocks' linears that stay float although they have a rule, each with what it is."""
    spared = {}
    for owner in dict.fromkeys(owners.values()):
        rule = _rule_of(spec, owner)
        if rule is None:
            continue
        shapes = {}
        for module, linear in linears.items():
            if owners[module] != owner or linear.block is None:
                continue
            if module in constraints.float_only:
                spared[module] = constraints.float_only[module]
            else:
                shapes[module] = linear.shape
        if leaves_misfits and owner != AUTO:
            spared |= misfits(rule, shapes, constraints)
    return spared


def _beyond_auto(
    auto: Auto, owners: Mapping[str, Owner], shapes: Shapes, *, constraints: FormatConstraints, tied: bool
) -> list[str]:
    """Return the modules that linear:auto owns, but that the output can hold only as floats."""
    takes_tables = not any(wanted.uniform for wanted in (constraints, *aims(constraints)[0]))
    fits: dict[object, bool] = {}
    beyond = []
    for module, owner in owners.items():
        if owner != AUTO or (in_block(module) and auto.grids == "int"):
            continue
        kind = kind_of(module, shapes[module])
        if kind not in fits:
            is_held = in_block(module) or (takes_tables and constraints.holds(module))
            fits[kind] = is_held and bool(candidates(auto, {module: shapes[module]}, constraints))
        if not fits[kind]:
            beyond.append(module)
    if tied and constraints.ties and not {EMBEDDING, HEAD}.isdisjoint(beyond):
        # Quantizing only one of a tied pair would store the table twice.
        beyond += [module for module in (EMBEDDING, HEAD) if owners[module] == AUTO]
    return beyond


def auto_rule(auto: Auto, scheme: Scheme, key: str | None = None) -> Rule:
    """Return the ordinary rule that gives this scheme, by linear:auto's method. `key` may name a table."""
    return rule_for(scheme, auto.method, key, auto.data())


def _rule_of(spec: QuantSpec, owner: Owner) -> Rule | None:
    if isinstance(owner, int):
        return spec.overrides[owner].use
    if spec.auto and owner == AUTO:
        return auto_rule(spec.auto, _AUTO_PLACEHOLDER)
    return spec.rules.get(owner)


def _recipe(rule: Rule, constraints: FormatConstraints) -> Recipe:
    scheme = rule.scheme
    settings = rule.options.model_dump(include={each.name for each in fields(Recipe)} - {"method"})
    # Only static FP8 is ever stored with one scale for a whole weight.
    one_scale = constraints.one_static_scale and scheme.static and scheme.type == FLOAT8
    signed_scales = constraints.signed_scales and rule.method == "gptq"
    return Recipe(
        scheme,
        rule.method,
        one_scale=one_scale,
        signed_scales=signed_scales,
        global_scale=constraints.global_scales,
        **settings,
    )


def _check_recipes(spec: QuantSpec, recipes: Mapping[str, Recipe], owners: Mapping[str, Owner]) -> None:
    if not recipes and not spec.kv_cache:
        raise InputError(
            'The spec quantizes nothing. Give it a key such as {"linear:int4": {}}, '
            "and leave some modules that no null override matches."
        )
    embedding = recipes.get(EMBEDDING)
    owner = owners[EMBEDDING] if embedding else ""
    rule = _rule_of(spec, owner) if isinstance(owner, int) else None
    has_linear_key = rule is not None and not isinstance(rule.options, Table)
    if embedding and has_linear_key and (embedding.calibrated or embedding.scheme.activations):
        wish = "calibrate" if embedding.calibrated else "round the activations of"
        raise InputError(
            f"overrides[{owner}] asks to {wish} {EMBEDDING}, but an embedding's inputs are "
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
        return fitted(rule, owned, where, constraints)

    rules = {key: complete(rule, key) for key, rule in spec.rules.items()}
    overrides = tuple(
        replace(override, use=complete(override.use, index)) for index, override in enumerate(spec.overrides)
    )
    return spec.model_copy(update={"rules": rules, "overrides": overrides})


def _with_own_head(spec: QuantSpec, linears: Linears, constraints: FormatConstraints) -> QuantSpec:
    """Give the head a rule of its own, if it only follows the embedding's and the constraints forbid that.

    The head then keeps just the embedding's bits, or else stays float.
    """
    embedding = spec.rules.get("embedding")
    if embedding is None or module_owners(spec, linears).get(HEAD) != "embedding":
        return spec
    shapes = {module: linears[module].shape for module in (EMBEDDING, HEAD)}
    followed = fitted(embedding, shapes, "'embedding'", ANY)
    wanted = constraints.one_of[0] if constraints.one_of else constraints
    lacking = wanted.obstacle(HEAD, followed.scheme, shapes[HEAD])
    if not lacking:
        return spec
    same_bits = parse_rule("head", {"bitwidth": embedding.bits}, "'head'")
    head = fitted(same_bits, {HEAD: shapes[HEAD]}, "'head'", wanted)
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
        words.append(spec.auto.llama_cpp_name or "auto")
    elif recipes:
        label = _weights_label(recipes, linears)
        words.append(label.removesuffix("-mixed") if spec.name else label)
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
