"""Rule: one quantizing key with its options."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from qtool.errors import InputError
from qtool.spec.keys import ALIASES, KEYS, NOT_BUILT, Method
from qtool.spec.options import Grid, Linear, unknown_key
from qtool.spec.scheme import Scheme


@dataclass(frozen=True)
class Rule:
    key: str
    options: Grid

    @property
    def method(self) -> Method:
        return KEYS[self.key].method

    @property
    def bits(self) -> int:
        return self.options.bitwidth or KEYS[self.key].bits

    @property
    def node_type(self) -> str | None:
        return self.options.node_type if isinstance(self.options, Linear) else None

    @property
    def scheme(self) -> Scheme:
        """The grid, once the group size has been chosen."""
        assert self.options.groupsize is not None
        groupsize = self.options.groupsize or None
        return Scheme(bits=self.bits, groupsize=groupsize, symmetric=self.options.symmetric)

    def with_groupsize(self, size: int) -> "Rule":
        return replace(self, options=self.options.model_copy(update={"groupsize": size}))

    def data(self) -> dict[str, Any]:
        """The rule as JSON data, with its defaults filled in."""
        width = {} if isinstance(self.options, Linear) else {"bitwidth": self.bits}
        return {self.key: width | self.options.model_dump(exclude_none=True, exclude={"bitwidth"})}


def canonical_key(name: str, where: str, others: Iterable[str] = ()) -> str:
    """The name in KEYS for `name`. `others` are the further keys that are valid in this place."""
    key = ALIASES.get(name, name)
    if key in KEYS:
        return key
    if key in NOT_BUILT:
        raise InputError(f"'{name}' is not built yet. Remove it; '{NOT_BUILT[key]}' is a key that works.")
    raise unknown_key(name, where, [*KEYS, *ALIASES, *others])


def parse_rule(key: str, value: object, where: str) -> Rule:
    entry = KEYS[key]
    rule = Rule(key, entry.options.parse(value, where, '{} or {"groupsize": 32}'))
    if isinstance(rule.options, Linear) and rule.bits != entry.bits:
        fitting = key.replace(f"int{entry.bits}", f"int{rule.bits}")
        raise InputError(f"'bitwidth' {rule.bits} contradicts {where}. Remove it, or use '{fitting}'.")
    return rule
