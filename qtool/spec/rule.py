"""Rule: one quantizing key with its options."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from qtool.errors import InputError
from qtool.spec import names
from qtool.spec.grids import GRID_INFO
from qtool.spec.keys import ALIASES, KEYS
from qtool.spec.options import PER_CHANNEL, LinearOptions, OnGrid, Table, WeightOptions
from qtool.spec.scheme import Activations, Scheme


@dataclass(frozen=True)
class Rule:
    key: str
    options: WeightOptions

    @property
    def method(self) -> str:
        return getattr(self.options, "method", KEYS[self.key].method)

    @property
    def grid(self) -> str:
        return self.options.grid if isinstance(self.options, Table) else KEYS[self.key].grid

    @property
    def bits(self) -> int:
        return self.options.bitwidth or GRID_INFO[self.grid].bits or KEYS[self.key].bits

    @property
    def activations(self) -> Activations | None:
        match getattr(self.options, "activations", None):
            case "static":
                return "fp8-static"
            case "float":
                return None
        return KEYS[self.key].activations

    @property
    def node_type(self) -> str | None:
        """torchchat's option that says whether a linear key also governs the head."""
        return self.options.node_type if isinstance(self.options, LinearOptions) else None

    @property
    def scheme(self) -> Scheme:
        """The scheme of the rule's weights. The group size must have been chosen."""
        assert self.options.groupsize is not None
        return Scheme(
            bits=self.bits,
            groupsize=self.options.groupsize or None,
            symmetric=self.options.symmetric,
            type=self.grid,
            activations=self.activations,
        )

    def with_groupsize(self, size: int) -> "Rule":
        return replace(self, options=self.options.model_copy(update={"groupsize": size}))

    def data(self, brief: bool = False) -> dict[str, Any]:
        """Return the rule as JSON data, with its defaults filled in unless `brief`."""
        options = self.options.data(brief)
        options.pop("bitwidth", None)
        if isinstance(self.options, LinearOptions):  # The key itself gives the bits.
            return {self.key: options}
        return {self.key: {"bitwidth": self.bits, **options}}


def canonical_key(name: str, where: str, others: Iterable[str] = ()) -> str:
    """Return the name in `KEYS` for `name`. `others` are the further keys that are valid in this place."""
    spelled = ALIASES.get(name, name).replace("_", "-")
    for key in KEYS:
        if key.replace("_", "-") == spelled:
            return key
    valid = [*KEYS, *ALIASES, *others]
    offer = names.safe_suggestion(name, valid)
    raise InputError(f"Unknown key '{name}' in {where}.{offer} Valid keys: {', '.join(valid)}.")


def parse_rule(key: str, value: object, where: str) -> Rule:
    entry = KEYS[key]
    rule = Rule(key, entry.options.parse(value, where, '{} or {"groupsize": 32}'))
    if isinstance(rule.options, LinearOptions) and rule.bits != entry.bits:
        fitting = key.replace(str(entry.bits), str(rule.bits), 1)
        other = f", or use '{fitting}'" if fitting != key and fitting in KEYS else ""
        raise InputError(f"'bitwidth' {rule.bits} contradicts {where}. Remove it{other}.")
    _check_grid(rule, where)
    return rule


def _check_grid(rule: Rule, where: str) -> None:
    """Refuse options that contradict what the rule's grid fixes."""
    info = GRID_INFO[rule.grid]
    if not rule.options.symmetric and not info.has_zero_points:
        raise InputError(f"The weights of {where} have no zero point. Set 'symmetric' to true.")
    if info.bits not in (None, rule.bits):
        raise InputError(f"'bitwidth' {rule.bits} contradicts the grid {rule.grid} of {where}. Remove it.")
    size = rule.options.groupsize
    if size is None or info.groupsize in (None, size):
        return
    if info.takes_larger_groups and size != PER_CHANNEL and size % info.width_multiple == 0:
        return
    multiples = ", or a multiple of that" if info.takes_larger_groups else ""
    raise InputError(
        f"{info.title} has groups of {info.groupsize}{multiples}. Remove 'groupsize' from {where}."
    )


def rule_for(
    scheme: Scheme, method: str, key: str | None = None, settings: Mapping[str, Any] | None = None
) -> Rule:
    """Return the rule that gives this scheme by this method. `key` may be "embedding" or "head".

    Of `settings`, such as `percdamp`, the rule gets those that have an effect in it.
    """
    key = key or _linear_key(scheme, method)
    options = KEYS[key].options
    given = {
        "method": method,
        "grid": scheme.type,
        "bitwidth": scheme.bits,
        "groupsize": scheme.groupsize,
        "symmetric": scheme.symmetric,
    }
    if KEYS[key].activations and not scheme.activations:
        given["activations"] = "float"
    data = {
        name: value for name, value in {**(settings or {}), **given}.items() if name in options.model_fields
    }
    unused = options.model_validate(data).without_effect()
    rule = parse_rule(key, {name: value for name, value in data.items() if name not in unused}, f"'{key}'")
    assert rule.scheme == scheme
    return rule


def _linear_key(scheme: Scheme, method: str) -> str:
    for name, key in KEYS.items():
        has_method = key.method == method or issubclass(key.options, OnGrid)
        has_activations = key.activations == scheme.activations or issubclass(key.options, OnGrid)
        is_linear = issubclass(key.options, LinearOptions)
        if (
            is_linear
            and (key.grid, key.bits) == (scheme.type, scheme.bits)
            and has_method
            and has_activations
        ):
            return name
    raise ValueError(f"No key gives {scheme} by {method}.")
