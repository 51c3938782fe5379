"""Reading config.json: typed fields, and the rotary settings."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from qtool.errors import InputError
from qtool.models.config import Rope
from qtool.system import input_limits

_REQUIRED: Any = object()
# A setting in another letter case would be passed over, and its default would give another model.
_SETTING = re.compile(
    r"(model|rope|layer)_types?|type|(num|rope|rms|head|hidden|vocab|tie|use|max|original|no|beta)_\w+"
    r"|\w+_(size|bias|window|pattern|factor|multiplier|scalar|scaling|softcapping|config)|factor"
)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 1e-20 <= value <= 1e20


class Fields:
    """Typed access to one JSON object of config.json."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values
        if odd := next(
            (key for key in values if key != key.lower() and _SETTING.fullmatch(key.lower())), None
        ):
            raise InputError(f"config.json has {odd}, which no loader would read. Spell it {odd.lower()}.")

    def get(self, key: str, default: Any, valid: Callable[[Any], bool], wanted: str) -> Any:
        value = self.values.get(key)
        if value is None and default is not _REQUIRED:
            return default
        if value is None or not valid(value):
            found = "is missing" if value is None else f"is {value!r}"
            raise InputError(f"{key} in config.json {found}. Set it to {wanted}.")
        return value

    def count(
        self, key: str, default: Any = _REQUIRED, least: int = 1, most: int = input_limits.POSITIONS
    ) -> int:
        wanted = f"a whole number from {least} to {most:,}"
        return self.get(key, default, lambda v: type(v) is int and least <= v <= most, wanted)

    def number(self, key: str, default: Any = _REQUIRED) -> float:
        return self.get(key, default, _is_number, "a positive number, from 1e-20 to 1e20")

    def flag(self, key: str, default: bool = False) -> bool:
        return self.get(key, default, lambda v: type(v) is bool, "true or false")

    def refuse(self, *keys: str) -> None:
        """Fields that would change the result, if they were set."""
        for key in keys:
            if self.values.get(key):
                raise InputError(f"config.json sets {key}, which qtool cannot run. Use another model.")

    def part(self, key: str) -> "Fields":
        return Fields(self.get(key, {}, lambda v: isinstance(v, dict), "an object"))

    def window(self) -> int:
        """An absent sliding_window is 4096, and a null one is none."""
        return self.count("sliding_window", 0 if "sliding_window" in self.values else 4096)


def rope_fields(fields: Fields) -> Fields:
    key = "rope_scaling" if fields.values.get("rope_scaling") else "rope_parameters"
    given = fields.part(key)
    if given.values.keys() & {"full_attention", "sliding_attention"}:
        raise InputError(
            f"{key} in config.json has settings for each type of layer, which qtool runs only in "
            "Gemma 3's rope_parameters. Give one setting for all layers."
        )
    return given


def read_rope(fields: Fields, given: Fields, positions: int, dim: int) -> Rope:
    """`given` is the object of rotary settings, and `dim` the width that turns."""
    theta = given.number("rope_theta", fields.number("rope_theta", 10000.0))
    if theta <= 1:
        raise InputError(
            f"rope_theta in config.json is {theta}. Set it to the model's own, which is above 1."
        )
    kind = given.values.get("rope_type") or given.values.get("type") or "default"
    if kind in ("default", "dynamic"):  # dynamic scaling starts only past max_position_embeddings
        return Rope(theta)
    if kind == "linear":
        return Rope(theta, kind, given.number("factor"))
    length_key = "original_max_position_embeddings"
    original = fields.count(length_key, given.count(length_key, positions))
    if kind == "llama3":
        low, high = given.number("low_freq_factor"), given.number("high_freq_factor")
        return Rope(theta, kind, given.number("factor"), original, low, high)
    if kind == "longrope":
        given.refuse("short_mscale", "long_mscale")

        def valid(factors: Any) -> bool:
            return isinstance(factors, list) and all(map(_is_number, factors)) and len(factors) == dim // 2

        short, long = (
            given.get(f"{n}_factor", _REQUIRED, valid, f"{dim // 2} positive numbers")
            for n in ("short", "long")
        )
        stretch = math.log(max(given.number("factor", positions / original), 1)) / math.log(max(original, 2))
        gain = given.number("attention_factor", math.sqrt(1 + stretch))
        return Rope(
            theta, kind, original_length=original, attention_factor=gain, short=tuple(short), long=tuple(long)
        )
    if kind == "yarn":
        factor = given.number("factor", positions / original)
        mscale, every = (
            given.number(key) if given.values.get(key) else 0 for key in ("mscale", "mscale_all_dim")
        )
        stretch = 0.1 * math.log(max(factor, 1))
        gain = (1 + stretch * mscale) / (1 + stretch * every) if mscale and every else 1 + stretch
        low, high = given.number("beta_slow", 1), given.number("beta_fast", 32)
        gain = given.number("attention_factor", gain)
        return Rope(theta, kind, factor, original, low, high, given.flag("truncate", True), gain)
    raise InputError(
        f"config.json asks for the RoPE type {kind!r}, which qtool cannot run. "
        "Use a model with default, linear, dynamic, llama3, yarn or longrope."
    )
