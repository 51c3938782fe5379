"""How long work reports itself. The library prints nothing: it calls back, and logs notices."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

Progress = Callable[[str, int, int], None]
"""Called with a task's name, the steps done, and the steps in all."""

_T = TypeVar("_T")


def silent(task: str, done: int, total: int) -> None:
    """This is the Progress that shows nothing."""


def counted(progress: Progress, task: str, items: Sequence[_T]) -> Iterator[_T]:
    """Yield the items, and report each as one step of the task."""
    for done, item in enumerate(items):
        progress(task, done, len(items))
        yield item
    progress(task, len(items), len(items))


@contextmanager
def timed(progress: Progress, task: str, seconds: float) -> Iterator[None]:
    """Report work that has no steps by the seconds that pass, against an estimate that grows if it must."""
    started = time.monotonic()
    ended = threading.Event()
    total = max(math.ceil(seconds), 1)

    def report_each_second() -> None:
        while not ended.wait(1):
            elapsed = int(time.monotonic() - started)
            # When the work is late, the total stays a tenth ahead of it, so that it never looks finished.
            progress(task, elapsed, max(total, elapsed + 1 + elapsed // 10))

    progress(task, 0, total)
    thread = threading.Thread(target=report_each_second, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
    progress(task, total, total)


class _WarningCollector(logging.Handler):
    """Adds each warning to the lists that are open in the context that logged it."""

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        for found in _open_lists.get():
            if message not in found:
                found.append(message)


_COLLECTOR = _WarningCollector(logging.WARNING)
_open_lists: ContextVar[tuple[list[str], ...]] = ContextVar("open_lists", default=())


@contextmanager
def warnings_logged() -> Iterator[list[str]]:
    """Yield a list that gathers qtool's warnings, so that a program without logging learns of a fallback.

    The list gets the warnings of this thread alone. A worker thread that warns on its behalf must run in a
    copy of its context (`contextvars.copy_context`).
    """
    found: list[str] = []
    token = _open_lists.set((*_open_lists.get(), found))
    logging.getLogger("qtool").addHandler(_COLLECTOR)  # It stays, since other threads may need it.
    try:
        yield found
    finally:
        _open_lists.reset(token)
