"""Reading what the user says in `chat`, a turn at a time."""

import select
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress

from qtool.cli.console import console
from qtool.system.text import stream_lines

BYE = "/bye"
CLEAR = "/clear"
_PASTE_SECONDS = 0.05  # Nobody types a line so soon after the one before.


def read_turns(longest: int) -> Iterator[str]:
    """Yield each line of a pipe, or each thing that was typed or pasted at once on a terminal.

    Of a line that has more than `longest` characters, only enough may be kept to show that it is too long.
    """
    if not sys.stdin.isatty():
        return _stdin_lines(longest)
    if console.json or not sys.stdout.isatty():
        return _join_pasted_lines(_stdin_lines(longest), _stdin_has_more)
    return _prompted_turns()


def _stdin_lines(longest: int) -> Iterator[str]:
    # A fragment has room for a line of the greatest length, its newline, and one character too many.
    fragments = stream_lines(sys.stdin.buffer, "stdin", longest + 2)
    for line in fragments:
        if len(line) > longest and not line.endswith("\n"):
            _discard_rest_of_line(fragments)
        yield line.removesuffix("\n")


def _discard_rest_of_line(fragments: Iterator[str]) -> None:
    for fragment in fragments:
        if fragment.endswith("\n"):
            return


def _prompted_turns() -> Iterator[str]:
    """Read turns at a prompt that has line editing and a history."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.input.typeahead import get_typeahead, store_typeahead

    session: PromptSession[str] = PromptSession("> ")

    def lines() -> Iterator[str]:
        with suppress(EOFError):
            while True:
                yield session.prompt()

    def has_more() -> bool:
        # prompt_toolkit keeps the keys that it read past Enter. Looking at them removes them.
        keys = get_typeahead(session.input)
        store_typeahead(session.input, keys)
        return bool(keys) or _stdin_has_more()

    console.note("/clear starts a new conversation. /bye or Ctrl-D ends. Ctrl-C stops an answer.")
    return _join_pasted_lines(lines(), has_more)


def _join_pasted_lines(lines: Iterator[str], has_more: Callable[[], bool]) -> Iterator[str]:
    """A terminal that does not mark a paste sends its lines as if they were typed, but with no pause."""
    pasted: list[str] = []
    for line in lines:
        if line.strip() in (BYE, CLEAR):
            yield "\n".join(pasted)
            pasted.clear()
            yield line
            continue
        pasted.append(line)
        if not has_more():
            yield "\n".join(pasted)
            pasted.clear()
    yield "\n".join(pasted)


def _stdin_has_more() -> bool:
    readable, _, _ = select.select([sys.stdin], [], [], _PASTE_SECONDS)
    return bool(readable)
