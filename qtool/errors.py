"""The errors that users see, each with its exit code. A message gives the cause, then the remedy."""

import difflib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

_LONGEST_MESSAGE = 2000
_KEPT_AT_EACH_END = 900


class QtoolError(Exception):
    """A failure that is not a bug in qtool."""

    exit_code = 1

    def __init__(self, message: str) -> None:
        """A message may quote input of any length, so a long one loses its middle."""
        if len(message) >= _LONGEST_MESSAGE:
            message = f"{message[:_KEPT_AT_EACH_END]} [...] {message[-_KEPT_AT_EACH_END:]}"
        super().__init__(message)


class InputError(QtoolError):
    """Bad usage or input."""

    exit_code = 2


class UnavailableError(QtoolError):
    """The environment lacks something: a compiler, a device, the network, disk or memory."""

    exit_code = 3


class CheckError(QtoolError):
    """A quality gate, --strict or an artifact's verification failed."""

    exit_code = 4

    def __init__(self, message: str, found: Mapping[str, object] | None = None) -> None:
        """`found` holds the results that were checked, which --json gives beside the error."""
        super().__init__(message)
        self.found = found or {}


def _as_keyword(keyword: str, value: object) -> str:
    return f"`{keyword}`" if value is ... else f"`{keyword}={value!r}`"


# This belongs to the process and not to a context, because worker threads write messages too.
_spell_option: Callable[[str, object], str] = _as_keyword


def option(keyword: str, value: object = ...) -> str:
    """Return an option's name for a message, with its value if one is given.

    A program sees the keyword that it would pass, such as `dtype='bf16'`, and the command line shows
    its flag. So call this as the message is made, and not while a module is imported.
    """
    return _spell_option(keyword, value)


@contextmanager
def options_spelled_by(spell: Callable[[str, object], str]) -> Iterator[None]:
    """Make `option` return `spell(keyword, value)`. The value is `...` where there is none."""
    global _spell_option
    previous = _spell_option
    _spell_option = spell
    try:
        yield
    finally:
        _spell_option = previous


def option_speller_name() -> str:
    """Return the name by which a child process can import the function that spells options here."""
    return f"{_spell_option.__module__}:{_spell_option.__qualname__}"


def missing_extra(purpose: str, package: str, extra: str) -> UnavailableError:
    return UnavailableError(
        f"{purpose} needs {package}, which is not installed. Run: pip install 'qtool[{extra}]'"
    )


def suggestion(name: str, valid: Iterable[str]) -> str:
    """Return a sentence that offers the nearest valid name, with a leading space, or "" if none is near."""
    near = difflib.get_close_matches(name[:200], list(valid), n=1, cutoff=0.5)
    return f" Did you mean '{near[0]}'?" if near else ""


def first_line(error: BaseException) -> str:
    """Return another library's error as a cause that can stand inside a sentence."""
    return str(error).partition("\n")[0].rstrip(".") or type(error).__name__


def cause_in(text: str) -> str | None:
    """Return the line of a traceback that says what went wrong. CUDA's errors end in general advice."""
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    named = [line for line in lines if "CUDA error" in line or "qtool:" in line]
    return (named or lines)[-1] if lines else None
