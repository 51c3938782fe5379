"""The table of commands, and the one place where errors become messages and exit codes."""

import errno
import functools
import io
import logging
import os
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

import typer

import qtool
from qtool.cli import (
    bench,
    cache,
    chat,
    doctor,
    evaluate,
    export,
    generate,
    inspect,
    quantize,
    spec,
    torchrun,
)
from qtool.cli.console import console
from qtool.errors import CheckError, InputError, QtoolError, UnavailableError
from qtool.output import user_path

INTERRUPTED = 130

_SHARED = {
    "json": typer.Option("--json", help="Print one JSON object, also on failure."),
    "debug": typer.Option("--debug", help="Show the traceback of an error."),
}


def _expand(value: Any) -> Any:
    if isinstance(value, list):
        return [_expand(each) for each in value]
    return user_path(value) if isinstance(value, Path) else value


def _add(group: typer.Typer, command: Callable[..., None]) -> None:
    """Register a function, with the flags that every command has."""

    @functools.wraps(command)
    def run(json: bool, debug: bool, **arguments: Any) -> None:
        console.json, console.debug = json, debug
        torchrun.run(command, {name: _expand(value) for name, value in arguments.items()})

    own = signature(command).parameters.values()
    shared = [
        Parameter(name, Parameter.KEYWORD_ONLY, default=False, annotation=Annotated[bool, option])
        for name, option in _SHARED.items()
    ]
    run.__signature__ = Signature([*own, *shared])  # type: ignore[attr-defined]
    group.command(command.__name__.rstrip("_"))(run)


app = typer.Typer(add_completion=False, rich_markup_mode=None)
for _command in (
    cache.download,
    cache.list_,
    cache.where,
    cache.remove,
    quantize.quantize,
    export.export,
    generate.generate,
    chat.chat,
    evaluate.eval_,
    bench.bench,
    inspect.inspect,
    doctor.doctor,
):
    _add(app, _command)
_spec = typer.Typer(help="Show what a spec can hold.", rich_markup_mode=None)
_add(_spec, spec.schema)
_add(_spec, spec.presets)
app.add_typer(_spec, name="spec")


def _show_version(asked: bool) -> None:
    if asked:
        console.result({"version": qtool.__version__}, f"qtool {qtool.__version__}")
        raise typer.Exit


@app.callback(context_settings={"help_option_names": ["-h", "--help"]})
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Take an open language model to a small, fast file."""


def _explain(error: BaseException) -> tuple[int, str]:
    if isinstance(error, KeyboardInterrupt | typer.Abort):
        return INTERRUPTED, "Interrupted. No output is half written; run the same command to go on."
    if isinstance(error, QtoolError):
        return error.exit_code, str(error)
    if isinstance(error, typer.TyperException):
        context = getattr(error, "ctx", None)
        return (
            InputError.exit_code,
            f"{error.format_message()} See '{context.command_path if context else 'qtool'} --help'.",
        )
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        place = f" for {error.filename}" if error.filename else ""
        return (
            UnavailableError.exit_code,
            f"There is no room on the disk{place}. Free some, or use another disk.",
        )
    if isinstance(error, MemoryError) or any(
        words in str(error) for words in ("out of memory", "can't allocate memory", "bad_alloc")
    ):
        remedy = "Close other programs, lower --batch-size or --max-seq-length, or pass --max-memory."
        return UnavailableError.exit_code, f"There is not enough memory. {remedy}"
    line = next(iter(str(error).splitlines()), "")
    return 1, f"This is a bug in qtool ({type(error).__name__}: {line}). Pass --debug for the traceback."


def _run(arguments: list[str]) -> int:
    command = typer.main.get_command(app)
    try:
        with command.make_context("qtool", arguments) as context:
            command.invoke(context)
    except typer.Exit as stop:
        return stop.exit_code
    except BrokenPipeError:  # the reader has what it wanted, as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (Exception, KeyboardInterrupt) as error:
        console.end_progress()
        if console.debug:
            traceback.print_exc()
        code, message = _explain(error)
        with suppress(OSError):  # the failure may be that nothing can be written
            console.note(f"Error: {message}")
            found = error.found if isinstance(error, CheckError) else {}
            console.result({**found, "ok": False, "error": {"exit_code": code, "message": message}})
        return code
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None:  # this is the whole process
        arguments = sys.argv[1:]
        # OpenMP's idle threads spin for milliseconds, which on shared cores makes all work many times slower.
        if "OMP_WAIT_POLICY" not in os.environ:
            os.environ.setdefault("GOMP_SPINCOUNT", "5000")
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, signal.default_int_handler)
        sys.stdin = sys.stdin or Path(os.devnull).open()  # noqa: SIM115  (closed, as by <&-)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
    console.reset()
    console.json = "--json" in arguments  # a usage error comes before the flag is parsed
    logger = logging.getLogger("qtool")
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(console)
    try:
        return _run(list(arguments) or ["--help"])
    finally:
        logger.removeHandler(console)
        logger.setLevel(level)
