"""What the user says in `chat`, a turn at a time."""

import select
import sys
from collections.abc import Iterator
from contextlib import suppress

from qtool.cli.console import console
from qtool.system.text import stream_lines

BYE = "/bye"
CLEAR = "/clear"
_PASTE_SECONDS = 0.05  # Nobody types a line so soon after the one before.


def read_turns(longest: int) -> Iterator[str]:
    """A turn is a line of a pipe, or what was typed or pasted at once on a terminal.

    Of a line that has more than `longest` characters, only enough may be kept to show that it has.
    """
    if not sys.stdin.isatty():
        return _stdin_lines(longest)
    if console.json or not sys.stdout.isatty():
        return _joining_pastes(_stdin_lines(longest))
    return _joining_pastes(_edited_lines())


def _stdin_lines(longest: int) -> Iterator[str]:
    fragments = stream_lines(sys.stdin.buffer, "stdin", longest + 2)
    for line in fragments:
        last = line
        while last and not last.endswith("\n") and len(line) > longest:
            last = next(fragments, "")
        yield line.removesuffix("\n")


def _edited_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # Importing it gives input() its line editing.

        readline.parse_and_bind("set enable-bracketed-paste on")
    console.note("/clear starts a new conversation. /bye or Ctrl-D ends. Ctrl-C stops an answer.")
    with suppress(EOFError):
        while True:
            yield input("> ")
    print()


def _joining_pastes(lines: Iterator[str]) -> Iterator[str]:
    """A terminal that does not mark a paste sends its lines as if they were typed, but with no pause."""
    pasted: list[str] = []
    for line in lines:
        is_command = line.strip() in (BYE, CLEAR)
        if not is_command:
            pasted.append(line)
        if is_command or not _more_is_waiting():
            yield "\n".join(pasted)
            pasted.clear()
        if is_command:
            yield line
    yield "\n".join(pasted)


def _more_is_waiting() -> bool:
    readable, _, _ = select.select([sys.stdin], [], [], _PASTE_SECONDS)
    return bool(readable)
