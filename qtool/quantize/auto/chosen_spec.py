"""linear:auto's choice as a short ordinary spec, which is printed and recorded for a user to repeat."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from qtool.models.config import DecoderConfig
from qtool.models.structure import block_branches
from qtool.quantize.auto.sensitivity import Unit
from qtool.quantize.plan import auto_rule
from qtool.spec import QuantSpec, Scheme
from qtool.spec.fields import SpecObject
from qtool.spec.options import CalibrationOptions
from qtool.spec.quantspec import Override
from qtool.spec.rule import Rule

_BLOCKS = "model.layers"

_Options = TypeVar("_Options", bound=SpecObject)


def chosen_spec(spec: QuantSpec, chosen: Mapping[Unit, Scheme], config: DecoderConfig) -> QuantSpec:
    """Return `spec` with the commonest scheme in the place of linear:auto, and overrides for the rest.

    The user's own overrides come last, so they still win.
    """
    assert spec.auto
    [(commonest, _)] = Counter(chosen.values()).most_common(1)
    main_rule = auto_rule(spec.auto, commonest)
    exceptions = {unit: scheme for unit, scheme in chosen.items() if scheme != commonest}
    without_calibration = spec.auto.model_copy(update=dict.fromkeys(CalibrationOptions.model_fields))
    overrides = [
        Override(glob, auto_rule(without_calibration, scheme)) for glob, scheme in _globs(exceptions, config)
    ]

    # A key that only rounds takes no calibration options, so the user's other keys must carry them.
    calibration = spec.auto.model_dump(include=set(CalibrationOptions.model_fields), exclude_none=True)

    def carrying(rule: Rule | None) -> Rule | None:
        return replace(rule, options=_with_calibration(rule.options, calibration)) if rule else None

    rules = {key: carrying(rule) for key, rule in spec.rules.items()}
    if main_rule.key in rules:  # The user's key of that name is for the head.
        overrides.insert(0, Override(f"{_BLOCKS}.*", main_rule))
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


def _globs(schemes: Mapping[Unit, Scheme], config: DecoderConfig) -> list[tuple[str, Scheme]]:
    """Return globs that give each unit its scheme.

    Blocks whose numbers differ only in the last digit share one, as in `model.layers.1[024].mlp.down_proj`.
    """
    last_digits: dict[tuple[str, str, Scheme], str] = defaultdict(str)
    for block in range(config.layers):
        prefix = f"{_BLOCKS}.{block}."
        groups = [group for branch in block_branches(config, block) for group in branch.groups]
        others = {module.removeprefix(prefix) for group in groups for module in group.rows_by_module}
        for group in groups:
            unit = next((unit for unit in schemes if unit[0] in group.rows_by_module), None)
            if unit is None:
                continue
            names = [module.removeprefix(prefix) for module in unit]
            outside_group = others - {module.removeprefix(prefix) for module in group.rows_by_module}
            for pattern in _patterns(names, outside_group):
                last_digits[str(block)[:-1], pattern, schemes[unit]] += str(block)[-1]

    globs = []
    for (leading_digits, pattern, scheme), digits in last_digits.items():
        last_digit = digits if len(digits) == 1 else f"[{digits}]"
        globs.append((f"{_BLOCKS}.{leading_digits}{last_digit}.{pattern}", scheme))
    return globs


def _patterns(names: list[str], excluded: Collection[str]) -> list[str]:
    """Return patterns for these names within a block: one such as `self_attn.[qkv]*`, if that is exact."""
    parent = names[0].rpartition(".")[0]
    initials = "".join(name.rpartition(".")[2][0] for name in names)
    pattern = f"{parent}.[{initials}]*"
    matches_all = all(fnmatchcase(name, pattern) for name in names)
    matches_more = any(fnmatchcase(name, pattern) for name in excluded)
    return [pattern] if len(names) > 1 and matches_all and not matches_more else names
