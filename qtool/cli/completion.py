"""The command `completion`, and the answers to a shell's questions."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument

from qtool.cli.console import console

VARIABLE = "_QTOOL_COMPLETE"


def completion(shell: Annotated[Literal["bash", "zsh", "fish"], Argument(case_sensitive=False)]) -> None:
    """Print the script that completes qtool's commands in a shell.

    Examples:
      qtool completion bash
      qtool completion fish
    """
    from typer.completion import get_completion_script

    script = get_completion_script(prog_name="qtool", complete_var=VARIABLE, shell=shell)
    script = script.replace(" --no-files", "")  # That would keep fish from completing paths.
    console.result({"shell": shell, "script": script}, script)


def answer(command: Any, instruction: str) -> int:
    """Print the completions that a shell asks for in `VARIABLE`, and return the exit code."""
    from typer.completion import completion_init, shell_complete

    completion_init()
    return shell_complete(command, {}, "qtool", VARIABLE, instruction)


def among(names: Callable[[], Iterable[str]], files: bool = False) -> Callable[[str], list[str]]:
    """Return a function that completes a word from `names`.

    With `files`, it offers nothing where a file's name fits, so that the shell offers that.
    """

    def complete(incomplete: str) -> list[str]:
        with suppress(OSError):
            if files and any(file.name.startswith(incomplete) for file in Path().iterdir()):
                return []
        return [name for name in names() if name.startswith(incomplete)]

    return complete
