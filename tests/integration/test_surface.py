"""What scripts and programs are written against. stored/surface.json may only grow."""

import dataclasses
import inspect
import io
import json
import sys
import typing

import pytest
import typer

from qtool import api, hub
from qtool.cli.app import app
from qtool.evaluate.scores import Scores
from qtool.runtime.generation import Completion
from qtool.spec import json_schema, presets
from tests.helpers.paths import STORED
from tests.helpers.quantizing import GPTQ

PINNED = json.loads((STORED / "surface.json").read_text())
_BY_NAME = (
    "layers",
    "plan",
    "spec",
    "worst_layers",
    "texts",
    "aliases",
    "presets",
    "schema",
    "devices",
    "schemes",
    "checksums",
)


def check(part, found):
    pinned = {name: set(words.split()) for name, words in PINNED[part].items()}
    lost = {name: gone for name, words in pinned.items() if (gone := words - set(found.get(name, ())))}
    assert not lost, "Scripts rely on these."
    new = {name: more for name, words in found.items() if (more := set(words) - pinned.get(name, set()))}
    assert not new, "Add these to stored/surface.json."


def commands(command, name="qtool"):
    def spellings(each):
        if each.param_type_name == "argument":
            return [f"{each.name.upper()}{'!' * each.required}"]
        return [
            f"{flag}{'!' * each.required}{'' if each.default in (None, False) else f'={each.default}'}"
            for flag in each.opts
        ]

    found = {name: [word for each in command.params for word in spellings(each)]}
    for word, inner in getattr(command, "commands", {}).items():
        found |= commands(inner, f"{name} {word}")
    return found


def members(thing):
    """A function's parameters in their order, or a class's public attributes."""
    if inspect.isclass(thing):
        fields = [each.name for each in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
        codes = [f"exit_code={thing.exit_code}"] if issubclass(thing, Exception) else []
        return sorted(name for name in {*fields, *codes, *vars(thing)} if not name.startswith("_"))
    words = []
    for at, each in enumerate(
        inspect.signature(thing).parameters.values() if inspect.isfunction(thing) else ()
    ):
        if each.kind == each.VAR_KEYWORD:
            words += typing.get_args(each.annotation)[0].__annotations__
        else:
            default = (
                "!" if each.default is each.empty else "" if callable(each.default) else f"={each.default}"
            )
            words.append(f"{'' if each.kind == each.KEYWORD_ONLY else f'{at}:'}{each.name}{default}")
    return words or ["exists"]


def fields(value, prefix=""):
    if isinstance(value, list):
        return [field for each in value for field in fields(each, prefix)]
    items = value.items() if isinstance(value, dict) else ()
    return [f for k, v in items for f in (prefix + k, *(() if k in _BY_NAME else fields(v, f"{prefix}{k}.")))]


def test_commands_and_flags():
    check("commands", commands(typer.main.get_command(app)))


def test_functions_and_classes():
    public = {name: getattr(api, name) for name in api.__all__} | {"Scores": Scores, "Completion": Completion}
    check("python", {name: members(thing) for name, thing in public.items()})


def test_names_in_specs():
    schema = json_schema()
    options = {
        name: each["properties"]
        for name, each in (schema["$defs"] | schema["properties"]).items()
        if "properties" in each
    }
    check("names", {"keys": schema["properties"], "presets": presets(), "aliases": hub.ALIASES, **options})


def test_json_fields(qtool, model, text, monkeypatch):
    source, cached = (
        hub.Source(model, "a/b", "c"),
        dict.fromkeys(f.name for f in dataclasses.fields(hub.CachedModel)),
    )
    for name, result in {"download": source, "where": source, "remove": 1}.items():
        monkeypatch.setattr(hub, name, lambda *_, result=result: result)
    monkeypatch.setattr(hub, "cached", lambda: [hub.CachedModel(**cached | {"revision": "c", "aliases": []})])
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Hello")))
    lines = {
        "download": ["download", "a/b"],
        "where": ["where", "a/b"],
        "remove": ["remove", "a/b"],
        "list": ["list"],
        "quantize": ["quantize", model, "--quant", GPTQ, "-o", "out"],
        "export": ["export", "out", "--format", "gptq"],
        "dry run": ["export", model, "--quant", GPTQ, "--dry-run"],
        "generate": ["generate", "out", "--prompt", "a", "--max-new-tokens", 2],
        "chat": ["chat", "out", "--max-new-tokens", 2],
        "eval": ["eval", "out", "--text", text, "--reference", model, "--limit", 1, "--report", "r.html"],
        "bench": ["bench", "out", "--prompt-tokens", 2, "--new-tokens", 2, "--repeats", 1],
        "inspect": ["inspect", STORED / "v1/model.pte"],
        "doctor": ["doctor"],
        "completion": ["completion", "bash"],
        "spec schema": ["spec", "schema"],
        "spec presets": ["spec", "presets"],
        "failure": ["inspect", "./absent"],
    }
    assert {f"qtool {name}" for name in lines} >= set(PINNED["commands"]) - {"qtool", "qtool spec"}
    results = {name: qtool(*line, "--json") for name, line in lines.items()}
    assert {name: result.code for name, result in results.items() if result.code} == {"failure": 2}
    found = {name: json.loads(result.out, parse_constant=pytest.fail) for name, result in results.items()}
    found["layer"] = next(iter(found["quantize"]["manifest"]["layers"].values()))
    check("json", {name: fields(value) for name, value in found.items()})
