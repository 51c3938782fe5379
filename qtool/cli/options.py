"""Flags, made from the declarations in `qtool/api/options.py`, and the arguments that commands share."""

import json
from collections.abc import Iterable, Mapping
from inspect import Parameter
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, get_args

import typer

from qtool import hub
from qtool.api.options import Arguments, Declaration, LoadOptions, Name, Names, Spec, Texts, Tools, declared
from qtool.api.speculating import KINDS
from qtool.cli.completion import among
from qtool.cli.flags import as_flag
from qtool.errors import InputError
from qtool.formats.consumers import CONSUMERS
from qtool.formats.names import FORMATS

# Where a program may pass several kinds of value, the command line parses one.
_PARSED_TYPES: dict[Any, Any] = {
    Arguments: list[str],
    Name | None: Path,
    Names: list[Path],
    Spec | None: str,
    Texts: list[str],
    Tools: Path,
    int | str | None: str,
    str | Path | None: str,
}
_METAVARS = {
    "adapter": "DIR",
    "calibration": "FILE",
    "consumer": "CONSUMER",
    "header": "FILE",
    "json_schema": "FILE",
    "keep": "DIR",
    "max_memory": "SIZE",
    "prompts": "TEXT",
    "quant": "SPEC",
    "size": "SIZE",
    "speculate": "DRAFTER",
    "stop": "TEXT",
    "tasks": "A,B",
    "template_args": "KEY=VALUE",
    "text": "FILE",
    "tools": "FILE",
}
_OTHER_SPELLINGS = {"quant": ["--quantize"]}


def _models() -> Iterable[str]:
    return [*hub.ALIASES, *(model.name for model in hub.cached())]


def _presets() -> Iterable[str]:
    from qtool.spec import names, presets

    return [*presets(), *names.LLAMA_CPP]


MODELS_OR_FILES = among(_models, files=True)
_COMPLETIONS = {
    "consumer": among(lambda: CONSUMERS),
    "device": among(lambda: ["cpu", "cuda", "xpu", "mps", "fast"]),
    "dtype": among(lambda: ["float32", "float16", "bfloat16", "fast"]),
    "format": among(lambda: FORMATS),
    "quant": among(_presets, files=True),
    "speculate": among(lambda: [*KINDS, *_models()], files=True),
}


def parameters_for(kind: type, *, without: Iterable[str] = ()) -> list[Parameter]:
    """Return a parameter, from which typer makes a flag, for each option that `kind` declares."""
    left_out = {"progress", *without}
    return [
        _parameter(keyword, declaration)
        for keyword, declaration in declared(kind).items()
        if keyword not in left_out
    ]


def as_keywords(arguments: Mapping[str, Any], kind: type) -> dict[str, Any]:
    """Return a command's parsed arguments as the library takes them. This undoes what `_parameter` does."""
    keywords = dict(arguments)
    for keyword, declaration in declared(kind).items():
        if declaration.option.default is True:
            keywords[keyword] = not keywords.pop(f"no_{keyword}")
        elif _takes_none(declaration):
            keywords[keyword] = _number_or_none(keyword, keywords[keyword])
        elif declaration.type == Arguments:
            keywords[keyword] = dict(_key_and_value(keyword, pair) for pair in keywords[keyword] or ())
    return keywords


def _key_and_value(keyword: str, pair: str) -> tuple[str, Any]:
    """A value is JSON if it can be, and otherwise a text. A template would take the text False as true."""
    key, equals, text = pair.partition("=")
    if not key or not equals:
        raise InputError(f"{as_flag(keyword, ...)} is '{pair}'. Give it as KEY=VALUE.")
    try:
        return key, json.loads(text.lower() if text.lower() in ("true", "false") else text)
    except (ValueError, RecursionError):
        return key, text


def keyword_parameter(name: str, parsed_type: Any, flag: Any, *, default: Any = None) -> Parameter:
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[parsed_type, flag])


def _parameter(keyword: str, declaration: Declaration) -> Parameter:
    option = declaration.option
    if option.default is True:
        flag = typer.Option(as_flag(keyword, False), help=option.help)
        return keyword_parameter(f"no_{keyword}", bool, flag, default=False)
    if _takes_none(declaration):
        flag = typer.Option(as_flag(keyword, ...), help=option.help, metavar="X")
        return keyword_parameter(keyword, str, flag, default=str(option.default))
    parsed_type = _PARSED_TYPES.get(declaration.type, declaration.type)
    return keyword_parameter(keyword, parsed_type, _flag(keyword, declaration), default=option.default)


def _flag(keyword: str, declaration: Declaration) -> Any:
    return typer.Option(
        as_flag(keyword, ...),
        *_OTHER_SPELLINGS.get(keyword, []),
        help=declaration.option.help,
        min=declaration.option.least,
        max=declaration.option.most,
        metavar=_METAVARS.get(keyword),
        autocompletion=_COMPLETIONS.get(keyword),
    )


def _takes_none(declaration: Declaration) -> bool:
    """Tell whether None is a value of the option but not its default, so that it needs a word."""
    return NoneType in get_args(declaration.type) and declaration.option.default is not None


def _number_or_none(keyword: str, text: str) -> float | None:
    if text.strip().lower() == "none":
        return None
    try:
        return float(text)
    except ValueError:
        raise InputError(
            f"{as_flag(keyword, ...)} is '{text}'. Give a number from 0 up, or none for no limit."
        ) from None


def _loading_flag(keyword: str) -> Any:
    return _flag(keyword, declared(LoadOptions)[keyword])


# Some commands take one of the options of loading by itself.
Revision = Annotated[str | None, _loading_flag("revision")]
Token = Annotated[str | None, _loading_flag("token")]
Device = Annotated[str | None, _loading_flag("device")]
Quant = Annotated[str | None, _loading_flag("quant")]

# These stand for the named parameters of the verbs.
HubModel = Annotated[
    str, typer.Argument(metavar="MODEL", help="A Hub id or an alias.", autocompletion=among(_models))
]
ModelArgument = Annotated[
    str | None,
    typer.Argument(
        metavar="MODEL",
        help="A Hub id, an alias, a checkpoint's folder or file, or anything that qtool wrote. "
        "Default: $QTOOL_MODEL, the current folder, or the last download.",
        autocompletion=MODELS_OR_FILES,
    ),
]
Output = Annotated[
    str | None,  # A Path would drop the final slash that asks for a folder.
    typer.Option(
        "-o",
        "--output",
        metavar="PATH",
        help="Default: named after the model and scheme.",
        autocompletion=among(list, files=True),
    ),
]
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Check everything and show the plan, but write nothing.")
]
