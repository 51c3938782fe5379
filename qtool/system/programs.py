"""Running other programs, and setting the environment in which native libraries run."""

import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from qtool.errors import UnavailableError

STDIN = 0
STDOUT = 1
STDERR = 2


def run_tool(command: Sequence[str], folder: Path, remedy: str) -> None:
    """Run a compiler or a like tool in `folder`. A failure is reported by its most telling line."""
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    except OSError as error:
        cause = str(error.strerror)
    else:
        if done.returncode == 0:
            return
        lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
        cause = next((line for line in lines if "error" in line or "fatal" in line), lines[-1])
    raise UnavailableError(f"{command[0]} failed ({cause}). {remedy}")


def is_noexec(path: Path) -> bool:
    """Return whether this file or folder lies on a disk from which no code may run. Only Linux says."""
    return sys.platform == "linux" and bool(os.statvfs(path).f_flag & os.ST_NOEXEC)


def check_executable(path: Path, remedy: str) -> None:
    if is_noexec(path):
        raise UnavailableError(f"{path} is on a disk that is mounted noexec, where no code can run. {remedy}")


@contextmanager
def environment(**values: str) -> Iterator[None]:
    """Set environment variables for the length of the block."""
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextmanager
def redirected(descriptor: int, target: int) -> Iterator[None]:
    """Send what is written to one file descriptor to another, even if a native library writes it."""
    sys.stdout.flush()
    sys.stderr.flush()
    original = os.dup(descriptor)
    os.dup2(target, descriptor)
    try:
        yield
    finally:
        os.dup2(original, descriptor)
        os.close(original)
