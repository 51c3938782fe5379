"""The JSON Schema of a spec's clean form, for editors and validators."""

from typing import Any

from qtool.spec.keys import ALIASES, AUTO, KEYS, KV_CACHE
from qtool.spec.options import Auto, KvCache, Linear
from qtool.spec.target import DEVICE_PATTERN, DTYPES


def json_schema() -> dict[str, Any]:
    definitions = {key.options.__name__: key.options.model_json_schema() for key in KEYS.values()}
    for definition in definitions.values():
        del definition["properties"]["groupsize"]["default"]  # null means per channel, not the default
    entries = KEYS | {alias: KEYS[key] for alias, key in ALIASES.items()}
    rules = {name: {"$ref": f"#/$defs/{key.options.__name__}"} for name, key in entries.items()}
    use = _object(rules, required=False) | {"minProperties": 1, "maxProperties": 1}
    override = _object({"match": {"type": "string", "minLength": 1}, "use": _or_null(use)})
    properties = {
        **{n: ref if issubclass(entries[n].options, Linear) else _or_null(ref) for n, ref in rules.items()},
        AUTO: Auto.model_json_schema() | {"oneOf": [{"required": ["bits"]}, {"required": ["size"]}]},
        KV_CACHE: _or_null(KvCache.model_json_schema()),
        "overrides": {"type": "array", "items": override},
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
