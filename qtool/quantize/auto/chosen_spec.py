"""linear:auto's choice as a short ordinary spec, which is printed and recorded for a user to repeat."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import groupby
from typing import Any, TypeVar

from qtool.models.config import EMBEDDING, HEAD
from qtool.models.outline import Outline
from qtool.quantize.auto.units import Unit
from qtool.quantize.plan import NO_SCHEME_FITS, auto_rule
from qtool.spec import QuantSpec, Scheme
from qtool.spec.constraints import in_block
from qtool.spec.fields import SpecObject
from qtool.spec.keys import AUTO
from qtool.spec.options import CalibrationOptions
from qtool.spec.quantspec import Override
from qtool.spec.rule import Rule

_NAME_IN_BLOCK = re.compile(r"(|.*?\.)(\d+)\.(.+)")

_Options = TypeVar("_Options", bound=SpecObject)


def chosen_spec(
    spec: QuantSpec, chosen: Mapping[Unit, Scheme], outline: Outline, left_float: Mapping[str, str]
) -> QuantSpec:
    """Return `spec` with the commonest scheme in the place of linear:auto, and overrides for the rest.

    The user's own overrides come last, so they still win. `left_float` is the plan's.
    """
    assert spec.auto
    in_blocks = {unit: scheme for unit, scheme in chosen.items() if in_block(unit[0])}
    [(commonest, _)] = Counter(in_blocks.values()).most_common(1)
    main_rule = auto_rule(spec.auto, commonest)
    exceptions = {unit: scheme for unit, scheme in in_blocks.items() if scheme != commonest}
    without_calibration = spec.auto.model_copy(update=dict.fromkeys(CalibrationOptions.model_fields))
    schemes = {module: scheme for unit, scheme in chosen.items() for module in unit}
    overrides = [
        Override(glob, auto_rule(without_calibration, scheme))
        for glob, scheme in _globs(exceptions, outline, governed=schemes)
    ]
    overrides += [Override(module, None) for module, kind in left_float.items() if kind == NO_SCHEME_FITS]

    # A key that only rounds takes no calibration options, so the user's other keys must carry them.
    calibration = spec.auto.model_dump(include=set(CalibrationOptions.model_fields), exclude_none=True)

    def carrying(rule: Rule | None) -> Rule | None:
        return replace(rule, options=_with_calibration(rule.options, calibration)) if rule else None

    rules = {key: carrying(rule) for key, rule in spec.rules.items()}
    for key, module in (("embedding", EMBEDDING), ("head", HEAD)):
        if spec.owners().get(key) == AUTO:
            rules[key] = auto_rule(without_calibration, schemes[module], key) if module in schemes else None
    if main_rule.key in rules:  # The user's key of that name is for the head.
        before_number, _, _ = _split_name(next(iter(in_blocks))[0])
        overrides.insert(0, Override(f"{before_number}*", main_rule))
    else:
        rules = {main_rule.key: main_rule, **rules}
    overrides += [replace(override, use=carrying(override.use)) for override in spec.overrides]
    kv_cache = _with_calibration(spec.kv_cache, calibration) if spec.kv_cache else None
    return spec.model_copy(
        update={"auto": None, "rules": rules, "overrides": tuple(overrides), "kv_cache": kv_cache}
    )


def _with_calibration(options: _Options, calibration: dict[str, Any]) -> _Options:
    """Return the options with these calibration options added, if they have a use for them."""
    if isinstance(options, CalibrationOptions) and not calibration.keys() & options.without_effect().keys():
        return options.model_copy(update=calibration)
    return options


def _split_name(module: str) -> tuple[str, str, str]:
    """Return what comes before the first number in a name, such as its block's, that number, and the rest."""
    match = _NAME_IN_BLOCK.fullmatch(module)
    return (match[1], match[2], match[3]) if match else ("", "", module)


def _globs(
    schemes: Mapping[Unit, Scheme], outline: Outline, *, governed: Collection[str]
) -> list[tuple[str, Scheme]]:
    """Return globs that give each unit its scheme.

    Blocks whose numbers differ only in the last digit share one, as in `model.layers.1[024].mlp.down_proj`.
    """
    globs = []
    last_digits: dict[tuple[str, str, Scheme], str] = defaultdict(str)
    for index, unit, scheme in _by_block(schemes, outline):
        prefix, number, _ = _split_name(unit[0])
        block = f"{prefix}{number}."
        if not number or not all(module.startswith(block) for module in unit):
            globs += [(module, scheme) for module in unit]
            continue
        # A glob may match linears that are not governed, since later overrides own those.
        neighbours = {module for group in outline.blocks[index].groups for module in group.rows_by_module}
        excluded = [module.removeprefix(block) for module in neighbours - set(unit) if module in governed]
        for pattern in _patterns([module.removeprefix(block) for module in unit], excluded):
            last_digits[f"{prefix}{number[:-1]}", pattern, scheme] += number[-1]

    for (beginning, pattern, scheme), digits in last_digits.items():
        last_digit = digits if len(digits) == 1 else f"[{digits}]"
        globs.append((f"{beginning}{last_digit}.{pattern}", scheme))
    return globs


def _by_block(schemes: Mapping[Unit, Scheme], outline: Outline) -> Iterator[tuple[int, Unit, Scheme]]:
    """Yield each unit's modules in each block, with that block's index. Only experts are in several."""
    for unit, scheme in schemes.items():
        for index, modules in groupby(unit, lambda module: outline.linears[module].block):
            assert index is not None
            yield index, tuple(modules), scheme


def _patterns(names: list[str], excluded: Collection[str]) -> list[str]:
    """Return patterns for these names within a block: as few as match them and no others."""
    if len(names) == 1:
        return names
    parent = names[0].rpartition(".")[0]
    initials = "".join(name.rpartition(".")[2][0] for name in names)
    before_number, _, _ = _split_name(names[0])
    in_any_expert = list(dict.fromkeys(re.sub(r"\.\d+\.", ".*.", name) for name in names))
    # These are such as `self_attn.[qkv]*`, `mlp.experts.*` and `mlp.experts.*.down_proj`.
    for patterns in ([f"{parent}.[{initials}]*"], [f"{before_number}*"], in_any_expert):
        matched = {name for name in (*names, *excluded) for each in patterns if fnmatchcase(name, each)}
        if matched == set(names):
            return patterns
    return names
