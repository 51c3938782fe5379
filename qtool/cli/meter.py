"""Progress and the time left: a bar on a terminal, and plain lines elsewhere."""

import os
import sys
import time
from collections.abc import Callable
from typing import Any

from qtool.system.output import human_time

_QUIET_SECONDS = 10  # between plain lines


class Meter:
    def __init__(self, say: Callable[[str], None], clock: Callable[[], float] = time.monotonic) -> None:
        self._say, self._clock, self._task, self._done = say, clock, "", 0
        self._bar: Any = None

    def __call__(self, task: str, done: int, total: int) -> None:
        now = self._clock()
        if new := (task != self._task or done < self._done):
            self.end()
            self._task, self._first, self._said = task, (now, done), now  # a resumed task starts part done
        self._done, (started, skipped), left = done, self._first, ""
        if skipped < done < total:
            left = f"about {human_time((now - started) * (total - done) / (done - skipped))} left"
        if sys.stderr.isatty() and os.environ.get("TERM") not in ("dumb", "unknown"):
            self._draw(done, total, left)
        elif new or done == total or now - self._said > _QUIET_SECONDS:
            self._say(f"{task}: {100 * done // max(total, 1)}%{left and ', '}{left}")
            self._said = now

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
