"""The table of commands, and running one."""

import functools
import logging
import os
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

import qtool
from qtool.cli import (
    bench,
    cache,
    chat,
    completion,
    doctor,
    evaluate,
    export,
    generate,
    inspect,
    quantize,
    spec,
    torchrun,
)
from qtool.cli import options as o
from qtool.cli.console import console
from qtool.cli.failures import explain
from qtool.cli.flags import as_flag
from qtool.cli.process import PIPE_CLOSED
from qtool.errors import CheckError, InputError, options_spelled_by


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


def _add(group: typer.Typer, command: Callable[..., None], shared: o.Group = {}) -> None:  # noqa: B006
    """Register a function. Its `**options` get the `shared` ones, as the library's keywords."""

    @functools.wraps(command)
    def invoke(context: typer.Context, json: bool, debug: bool, **arguments: Any) -> None:
        console.json, console.debug = json or context.find_root().params["json"], debug
        arguments = o.keywords(arguments) | ({"progress": console.progress} if shared else {})
        torchrun.run(command, arguments)

    own = [each for each in signature(command).parameters.values() if each.kind != Parameter.VAR_KEYWORD]
    more = [
        Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
        for name, (annotation, default) in {**shared, **o.EVERYWHERE}.items()
    ]
    more.append(Parameter("context", Parameter.KEYWORD_ONLY, annotation=typer.Context))
    invoke.__signature__ = Signature([*own, *more])  # type: ignore[attr-defined]
    group.command(command.__name__.rstrip("_"), cls=_Command, short_help=command.__doc__)(invoke)


app = typer.Typer(add_completion=False, rich_markup_mode=None)
_add(app, cache.download)
_add(app, cache.list_)
_add(app, cache.where)
_add(app, cache.remove)
_add(app, quantize.quantize, o.WRITING)
_add(app, export.export, o.WRITING)
_add(app, generate.generate, o.GENERATING)
_add(app, chat.chat, o.GENERATING)
_add(app, evaluate.eval_, o.EVALUATING)
_add(app, bench.bench, o.RUNNING)
_add(app, inspect.inspect, o.FINDING)
_add(app, doctor.doctor)
_add(app, completion.completion)

_spec = typer.Typer(help="Show what a spec can hold.", rich_markup_mode=None)
_add(_spec, spec.schema)
_add(_spec, spec.presets)
app.add_typer(_spec, name="spec")


def _show_version(context: typer.Context, asked: bool) -> None:
    if asked and not context.resilient_parsing:
        console.result({"version": qtool.__version__}, f"qtool {qtool.__version__}")
        raise typer.Exit


@app.callback(context_settings={"help_option_names": ["-h", "--help"]})
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
    json: Annotated[bool, typer.Option("--json", hidden=True)] = False,
) -> None:
    """Take an open language model to a small, fast file."""


def _dispatch(arguments: list[str]) -> int:
    command = typer.main.get_command(app)
    if instruction := os.environ.get(completion.VARIABLE):
        return completion.answer(command, instruction)
    try:
        with command.make_context("qtool", arguments) as context:
            command.invoke(context)
    except typer.Exit as stop:
        return stop.exit_code
    except BrokenPipeError:  # the reader has what it wanted, as with `| head`
        return PIPE_CLOSED
    except (Exception, KeyboardInterrupt) as error:
        code, message = explain(error)
        found = error.found if isinstance(error, CheckError) else {}
        with suppress(OSError):  # the failure may be that nothing can be written
            console.meter.end()
            console.note(f"{traceback.format_exc() if console.debug else ''}Error: {message}")
        with suppress(OSError):
            failure = {"exit_code": code, "message": console.without_tokens(message)}
            console.result({**found, "ok": False, "error": failure})
        return code
    return 0


def run(arguments: list[str]) -> int:
    console.reset(arguments)
    logger = logging.getLogger("qtool")
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(console)
    try:
        with options_spelled_by(as_flag):
            return _dispatch(arguments or ["--help"])
    finally:
        logger.removeHandler(console)
        logger.setLevel(level)
