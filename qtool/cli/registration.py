"""Making a command from a function: its flags from the declared options, and its help from its docstring."""

import functools
import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from inspect import Parameter
from typing import Any

import typer
from typer.core import TyperCommand, TyperOption

from qtool.cli import torchrun
from qtool.cli.console import console
from qtool.cli.options import as_keywords, keyword_parameter, parameters_for
from qtool.cli.torchchat import with_file_as_model
from qtool.errors import InputError

_EVERY_COMMAND = [
    keyword_parameter(
        "json", bool, typer.Option("--json", help="Print one JSON object, also on failure."), default=False
    ),
    keyword_parameter(
        "debug", bool, typer.Option("--debug", help="Show the traceback of an error."), default=False
    ),
    Parameter("context", Parameter.KEYWORD_ONLY, annotation=typer.Context),
]


class _Command(TyperCommand):
    """A command that refuses a second value for an option, where the parser would keep only the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(given).items():
            takes_one_value = isinstance(option, TyperOption) and not option.multiple and not option.is_flag
            if count > 1 and takes_one_value and not ctx.resilient_parsing:
                name = next(name for name in option.opts if name.startswith("--"))
                raise InputError(
                    f"{name} was given {count} times, but it takes one value. "
                    f"Give it once, or run '{ctx.command_path}' once for each."
                )
        return super().parse_args(ctx, args)


def add_command(
    group: typer.Typer,
    command: Callable[..., None],
    options: type | None = None,
    *,
    without: Sequence[str] = (),
    hidden: Sequence[Parameter] = (),
) -> None:
    """Register a function, whose docstring is a summary and then some examples.

    Its named parameters are typer's. Its `**options` get the library's keywords, from a flag for each option
    that the class `options` declares, but for those in `without`.
    """

    @functools.wraps(command)
    def invoke(context: typer.Context, json: bool, debug: bool, **arguments: Any) -> None:
        console.json = json or context.find_root().params["json"]
        console.debug = debug
        if options:
            arguments = as_keywords(with_file_as_model(arguments), options)
            arguments["progress"] = console.progress
        torchrun.run(command, arguments)

    named = [
        each for each in inspect.signature(command).parameters.values() if each.kind != Parameter.VAR_KEYWORD
    ]
    flags = parameters_for(options, without=without) if options else []
    invoke.__signature__ = inspect.Signature([*named, *flags, *hidden, *_EVERY_COMMAND])  # type: ignore[attr-defined]
    summary, _, examples = (inspect.getdoc(command) or "").partition("\n\n")
    register = group.command(
        command.__name__.rstrip("_"),
        cls=_Command,
        help=summary,
        short_help=summary,
        epilog=verbatim(examples),
    )
    register(invoke)


def verbatim(paragraph: str) -> str:
    """Mark a paragraph of help so that its lines are not wrapped."""
    return f"\b\n{paragraph}"
