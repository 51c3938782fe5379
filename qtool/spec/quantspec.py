"""QuantSpec: a whole spec, checked as far as it can be without a model."""

from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from qtool.errors import InputError
from qtool.spec.auto import EVERYTHING, Auto
from qtool.spec.fields import SpecObject, as_object, show
from qtool.spec.keys import AUTO, KV_CACHE
from qtool.spec.options import CalibrationOptions, KvCache
from qtool.spec.rule import Rule, canonical_key, parse_rule
from qtool.spec.target import parse_device, parse_dtype
from qtool.system.input_limits import OVERRIDES

_OTHER_KEYS = (AUTO, KV_CACHE, "overrides", "rebalance", "precision", "executor")
_OVERRIDE_EXAMPLE = '{"match": "model.layers.0.*", "use": {"linear:int8": {}}}'
# Each part of a model is governed by one key. The values are what messages call the parts.
_PARTS = {"blocks": "the blocks' linears", "embedding": "the embedding", "head": "the head"}
_PARTS_OF_NODE_TYPE = {None: ["blocks"], "!output": ["blocks"], "output": ["head"], "*": ["blocks", "head"]}


@dataclass(frozen=True)
class Override:
    """The modules whose names match the glob `match` follow the rule `use`, or stay float if it is None."""

    match: str
    use: Rule | None


class QuantSpec(BaseModel):
    """A spec, as `load_spec` or `parse_spec` makes it. A rule of None keeps its part of the model float."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    rules: dict[str, Rule | None] = {}
    overrides: tuple[Override, ...] = ()
    auto: Auto | None = None
    kv_cache: KvCache | None = None
    dtype: str | None = None
    device: str | None = None
    rebalance: bool = False
    """Whether linear:auto spends the rules' bytes anew, if the output is a file that holds its grids."""
    name: str | None = None
    """The name of llama.cpp's by which it was asked for, if any, such as "q4_0"."""

    @property
    def llama_cpp_name(self) -> str | None:
        """The name of llama.cpp's file that a GGUF of this spec is no larger than."""
        return self.auto.llama_cpp_name if self.auto else self.name

    @property
    def quantizes(self) -> bool:
        """Whether the spec says anything beyond the precision and the device."""
        return bool(self.rules or self.overrides or self.auto or self.kv_cache)

    def owners(self) -> dict[str, str]:
        """Return the key that governs each of "blocks", "embedding" and "head", where one does."""
        owners = {"blocks": AUTO} if self.auto else {}
        for key, rule in self.rules.items():
            node_type = rule.node_type if rule else None
            parts = [key] if key in _PARTS else _PARTS_OF_NODE_TYPE[node_type]
            for part in parts:
                if part in owners:
                    raise InputError(
                        f"'{owners[part]}' and '{key}' both apply to {_PARTS[part]}. "
                        "Keep one, and give the exceptions under 'overrides'."
                    )
                owners[part] = key
        if "embedding" in owners:
            owners.setdefault("head", "embedding")
        if self.auto and self.auto.tables:
            owners = dict.fromkeys(_PARTS, AUTO) | owners
        return owners

    def calibration(self, option: str) -> Any:
        """Return a calibration option's value. All keys share one calibration set, so they must agree."""
        rules = [*self.rules.values(), *(item.use for item in self.overrides)]
        all_options = [self.auto, self.kv_cache, *(rule.options for rule in rules if rule)]
        settings = [getattr(options, option, None) for options in all_options]
        values = {show(value): value for value in settings if value}  # A list cannot be a member of a set.
        if len(values) > 1:
            given = " and ".join(map(show, sorted(values.values())))
            raise InputError(f"'{option}' is given as {given}, but there is one calibration set. Keep one.")
        return next(iter(values.values()), None)

    def data(self, brief: bool = False) -> dict[str, Any]:
        """Return the spec as JSON data that `parse_spec` reads. `brief` leaves out the defaults."""
        data: dict[str, Any] = {AUTO: self.auto.data(brief)} if self.auto else {}
        for key, rule in self.rules.items():
            data |= rule.data(brief) if rule else {key: None}
        if self.overrides:
            data["overrides"] = [
                {"match": item.match, "use": item.use.data(brief) if item.use else None}
                for item in self.overrides
            ]
        if self.kv_cache:
            data[KV_CACHE] = self.kv_cache.data()
        if self.rebalance:
            data["rebalance"] = True
        if self.dtype:
            data["precision"] = {"dtype": self.dtype}
        if self.device:
            data["executor"] = {"accelerator": self.device}
        return data


class _Precision(SpecObject):
    dtype: str = Field(description='a dtype, such as "bfloat16"')


class _Executor(SpecObject):
    accelerator: str = Field(description='a device, such as "cuda"')


class _Rebalance(SpecObject):
    rebalance: bool = Field(description="true or false")


class _Override(SpecObject):
    match: str = Field(min_length=1, description='a glob over module names, such as "model.layers.0.*"')
    use: dict[str, Any] | None = Field(
        min_length=1, max_length=1, description='one key, such as {"linear:int8": {}}, or null to keep float'
    )


def parse_spec(data: object, size: int | str | None = None) -> QuantSpec:
    """Check a spec that is already JSON data. With a `size`, linear:auto chooses what it leaves open."""
    rules: dict[str, Rule | None] = {}
    overrides: tuple[Override, ...] = ()
    auto = None
    kv_cache = None
    dtype = None
    device = None
    rebalance = False
    for name, value in as_object(data, "the spec", '{"linear:int4": {"groupsize": 32}}').items():
        where = f"'{name}'"
        if name == "precision":
            dtype = parse_dtype(_Precision.parse(value, where, '{"dtype": "bfloat16"}').dtype)
        elif name == "executor":
            device = parse_device(_Executor.parse(value, where, '{"accelerator": "cpu"}').accelerator)
        elif name == "overrides":
            overrides = _parse_overrides(value)
        elif name == "rebalance":
            rebalance = _Rebalance.parse({name: value}, "the spec").rebalance
        elif name == AUTO:
            auto = _parse_auto(value, where, size)
        elif name == KV_CACHE:
            kv_cache = None if value is None else KvCache.parse(value, where, '{"dtype": "fp8"}')
        else:
            key = canonical_key(name, "the spec", _OTHER_KEYS)
            if key in rules:
                raise InputError(f"The key '{key}' is given twice in the spec, in two spellings. Keep one.")
            stays_float = value is None and key in _PARTS
            rules[key] = None if stays_float else parse_rule(key, value, where)
    spec = QuantSpec(
        rules=rules,
        overrides=overrides,
        auto=auto,
        kv_cache=kv_cache,
        dtype=dtype,
        device=device,
        rebalance=rebalance,
    )
    # These also refuse keys that contradict each other, which should not wait for a model's download.
    if "blocks" not in spec.owners() and size is not None:
        spec = spec.model_copy(update={"auto": _parse_auto({}, f"'{AUTO}'", size)})
    for option in CalibrationOptions.model_fields:
        spec.calibration(option)
    if rebalance:
        _check_can_rebalance(spec)
    return spec


def _check_can_rebalance(spec: QuantSpec) -> None:
    rule = spec.rules.get(spec.owners().get("blocks", ""))
    if rule is None or rule.method != "gptq" or rule.activations or rule.node_type == "*":
        raise InputError(
            "'rebalance' needs a key that solves only the blocks' weights by GPTQ, such as "
            "'linear:int4-gptq'. Add one, or remove 'rebalance'."
        )


def _parse_auto(value: object, where: str, size: int | str | None) -> Auto:
    example = '{"bits": 4.25} or {"size": "5GiB"}'
    given = as_object(value, where, example)
    if size is not None and given.keys().isdisjoint({"bits", "size"}):
        given = EVERYTHING | given | {"size": size}
    auto = Auto.parse(given, where, example)
    if (auto.bits is None) == (auto.size is None):
        raise InputError(f"{where} needs exactly one budget. Write, for example, {example}.")
    return auto


def _parse_overrides(value: object) -> tuple[Override, ...]:
    if not isinstance(value, list):
        raise InputError(
            f"'overrides' must be a list, not {show(value)}. Write, for example, [{_OVERRIDE_EXAMPLE}]."
        )
    if len(value) > OVERRIDES:
        raise InputError(
            f"The spec has {len(value)} overrides, and the most is {OVERRIDES}. Use wider globs."
        )
    return tuple(_parse_override(item, f"overrides[{index}]") for index, item in enumerate(value))


def _parse_override(value: object, where: str) -> Override:
    fields = _Override.parse(value, where, _OVERRIDE_EXAMPLE)
    if fields.use is None:
        return Override(fields.match, None)
    [(name, options)] = as_object(fields.use, where).items()
    if name in (AUTO, KV_CACHE):
        raise InputError(f"'{name}' concerns the whole model, not {where}. Move it to the top of the spec.")
    rule = parse_rule(canonical_key(name, f"'use' of {where}"), options, f"'{name}' of {where}")
    if rule.node_type:
        raise InputError(f"'node_type' has no meaning in {where}: 'match' chooses the modules. Remove it.")
    return Override(fields.match, rule)
