"""The JSON Schema of a spec's clean form, for editors and validators."""

from typing import Any

from qtool.spec.auto import Auto
from qtool.spec.keys import ALIASES, AUTO, KEYS, KV_CACHE
from qtool.spec.options import KvCache, LinearOptions
from qtool.spec.target import DEVICE_PATTERN, DTYPES


def json_schema() -> dict[str, Any]:
    definitions = {key.options.__name__: key.options.model_json_schema() for key in KEYS.values()}
    for definition in definitions.values():
        # A group size of null means per channel, which is not what leaving it out means.
        del definition["properties"]["groupsize"]["default"]

    keys = KEYS | {alias: KEYS[name] for alias, name in ALIASES.items()}
    rules = {name: {"$ref": f"#/$defs/{key.options.__name__}"} for name, key in keys.items()}
    one_rule = _object(rules, required=False) | {"minProperties": 1, "maxProperties": 1}
    override = _object({"match": {"type": "string", "minLength": 1}, "use": _or_null(one_rule)})
    # At the top of a spec, the embedding and the head may also be null, which keeps them float.
    top_rules = {
        name: rule if issubclass(keys[name].options, LinearOptions) else _or_null(rule)
        for name, rule in rules.items()
    }
    properties = {
        **top_rules,
        AUTO: Auto.model_json_schema() | {"oneOf": [{"required": ["bits"]}, {"required": ["size"]}]},
        KV_CACHE: _or_null(KvCache.model_json_schema()),
        "overrides": {"type": "array", "items": override},
        "rebalance": {"type": "boolean"},
        "precision": _object({"dtype": {"enum": list(DTYPES)}}),
        "executor": _object({"accelerator": {"type": "string", "pattern": DEVICE_PATTERN}}),
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "qtool spec",
        **_object(properties, required=False),
        "$defs": definitions,
    }


def _object(properties: dict[str, Any], required: bool = True) -> dict[str, Any]:
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    return schema | {"required": list(properties)} if required else schema


def _or_null(schema: dict[str, Any]) -> dict[str, Any]:
    return {"anyOf": [schema, {"type": "null"}]}
