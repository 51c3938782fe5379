"""The errors that users see, each with its exit code. A message gives the cause, then the remedy."""

import difflib
from collections.abc import Iterable, Mapping


class QtoolError(Exception):
    """A failure that is not a bug in qtool."""

    exit_code = 1

    def __init__(self, message: str) -> None:
        """A message may quote input of any length, so a long one loses its middle."""
        super().__init__(message if len(message) < 2000 else f"{message[:900]} [...] {message[-900:]}")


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


def missing_extra(purpose: str, package: str, extra: str) -> UnavailableError:
    return UnavailableError(
        f"{purpose} needs {package}, which is not installed. Run: pip install 'qtool[{extra}]'"
    )


def suggestion(name: str, valid: Iterable[str]) -> str:
    """A sentence that offers the nearest valid name, with a leading space; empty if none is near."""
    near = difflib.get_close_matches(name[:200], list(valid), n=1, cutoff=0.5)
    return f" Did you mean '{near[0]}'?" if near else ""


def cause_in(text: str) -> str | None:
    """The line of a traceback or a message that says what went wrong. CUDA's errors end in general advice."""
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    named = [line for line in lines if "CUDA error" in line or "qtool:" in line]
    return (named or lines)[-1] if lines else None
