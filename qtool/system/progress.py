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
    """The Progress that shows nothing."""


def counted(progress: Progress, task: str, items: Sequence[_T]) -> Iterator[_T]:
    for done, item in enumerate(items):
        progress(task, done, len(items))
        yield item
    progress(task, len(items), len(items))


@contextmanager
def timed(progress: Progress, task: str, seconds: float) -> Iterator[None]:
    """For work that has no steps: a thread reports the seconds, against an estimate that grows if it must."""
    started, ended, total = time.monotonic(), threading.Event(), max(math.ceil(seconds), 1)

    def tick() -> None:
        while not ended.wait(1):
            done = int(time.monotonic() - started)
            progress(task, done, max(total, done + 1 + done // 10))

    progress(task, 0, total)
    (thread := threading.Thread(target=tick, daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
    progress(task, total, total)


class _Gatherer(logging.Handler):
    """Adds each warning to the lists that are open in the context that logged it."""

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        for found in _gathering.get():
            if message not in found:
                found.append(message)


_GATHERER = _Gatherer(logging.WARNING)
_gathering: ContextVar[tuple[list[str], ...]] = ContextVar("gathering", default=())


@contextmanager
def warnings_logged() -> Iterator[list[str]]:
    """A list that gathers qtool's warnings, so that a program without logging still learns of a fallback.

    It gets those of this thread alone. A worker thread that warns on its behalf must run in a copy of its
    context (`contextvars.copy_context`).
    """
    found: list[str] = []
    token = _gathering.set((*_gathering.get(), found))
    logging.getLogger("qtool").addHandler(_GATHERER)  # It stays, since other threads may need it.
    try:
        yield found
    finally:
        _gathering.reset(token)
