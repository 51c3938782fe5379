"""Rule: one quantizing key with its options."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from qtool.errors import InputError, option
from qtool.spec import names
from qtool.spec.grids import GRID_INFO
from qtool.spec.keys import ALIASES, KEYS
from qtool.spec.options import LinearOptions, WeightOptions
from qtool.spec.scheme import Scheme


@dataclass(frozen=True)
class Rule:
    key: str
    options: WeightOptions

    @property
    def method(self) -> str:
        return getattr(self.options, "method", KEYS[self.key].method)

    @property
    def bits(self) -> int:
        return self.options.bitwidth or KEYS[self.key].bits

    @property
    def node_type(self) -> str | None:
        """torchchat's option that says whether a linear key also governs the head."""
        return self.options.node_type if isinstance(self.options, LinearOptions) else None

    @property
    def scheme(self) -> Scheme:
        """The scheme of the rule's weights. The group size must have been chosen."""
        assert self.options.groupsize is not None
        is_static = getattr(self.options, "activations", None) == "static"
        return Scheme(
            bits=self.bits,
            groupsize=self.options.groupsize or None,
            symmetric=self.options.symmetric,
            type=KEYS[self.key].grid,
            activations="fp8-static" if is_static else KEYS[self.key].activations,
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
    key = ALIASES.get(name, name)
    if key in KEYS:
        return key
    if alternative := names.unbuilt_alternative(name):
        raise InputError(
            f"qtool cannot write '{name}' yet. The nearest that it has is {option('quant', alternative)}."
        )
    valid = [*KEYS, *ALIASES, *others]
    offer = names.safe_suggestion(name, valid)
    raise InputError(f"Unknown key '{name}' in {where}.{offer} Valid keys: {', '.join(valid)}.")


def parse_rule(key: str, value: object, where: str) -> Rule:
    entry = KEYS[key]
    rule = Rule(key, entry.options.parse(value, where, '{} or {"groupsize": 32}'))
    if isinstance(rule.options, LinearOptions) and rule.bits != entry.bits:
        fitting = key.replace(f"int{entry.bits}", f"int{rule.bits}")
        other = f", or use '{fitting}'" if fitting != key and fitting in KEYS else ""
        raise InputError(f"'bitwidth' {rule.bits} contradicts {where}. Remove it{other}.")
    if not rule.options.symmetric and not GRID_INFO[entry.grid].has_zero_points:
        raise InputError(f"The weights of {where} have no zero point. Set 'symmetric' to true.")
    return rule
