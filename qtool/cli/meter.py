"""Progress and the time left: a bar on a terminal, and plain lines elsewhere."""

import os
import sys
import time
from collections.abc import Callable
from typing import Any

from qtool.system.output import human_time

_QUIET_SECONDS = 10  # Between a task's first line and its last, plain lines come at most this often.


class Meter:
    def __init__(self, say: Callable[[str], None], clock: Callable[[], float] = time.monotonic) -> None:
        self._say = say
        self._clock = clock
        self._task = ""
        self._done = 0
        self._started_at = 0.0
        self._done_at_start = 0  # A resumed task starts part done.
        self._said_at = 0.0
        self._bar: Any = None

    def __call__(self, task: str, done: int, total: int) -> None:
        now = self._clock()
        is_new = task != self._task or done < self._done
        if is_new:
            self.end()
            self._task = task
            self._started_at = now
            self._done_at_start = done
        self._done = done
        left = ""
        if self._done_at_start < done < total:
            seconds_per_step = (now - self._started_at) / (done - self._done_at_start)
            left = f"about {human_time(seconds_per_step * (total - done))} left"
        if sys.stderr.isatty() and os.environ.get("TERM") not in ("dumb", "unknown"):
            self._draw(done, total, left)
        elif is_new or done == total or now - self._said_at > _QUIET_SECONDS:
            line = f"{task}: {100 * done // max(total, 1)}%"
            self._say(f"{line}, {left}" if left else line)
            self._said_at = now

    def _draw(self, done: int, total: int, left: str) -> None:
        from rich import console, progress

        if self._bar is None:
            self._bar = progress.Progress(
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(),
                progress.TaskProgressColumn(),
                progress.TimeElapsedColumn(),
                progress.TextColumn("{task.fields[left]}"),
                console=console.Console(file=sys.stderr),
                redirect_stdout=False,
            )
            self._bar.add_task(self._task, total=total, left="")
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=done, total=total, left=left)
        if done >= total:
            self.end()

    def end(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None
