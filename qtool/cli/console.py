"""Results go to stdout; notices and progress go to stderr."""

import json
import logging
import re
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

SCHEMA_VERSION = 1
_QUIET_SECONDS = 10  # between plain progress lines


def printable(text: str) -> str:
    """Text from a model or a file must not steer the terminal."""
    return re.sub(r"[\0-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


class Console(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.reset()

    def reset(self) -> None:
        self.json = self.debug = False
        self.warnings: list[str] = []
        self._bar: Any = None
        self._task = ""
        self._said = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        (self.note if record.levelno < logging.WARNING else self.warn)(record.getMessage())

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)
            self.note(f"Warning: {message}")

    def note(self, message: str) -> None:
        print(printable(message), file=sys.stderr, flush=True)

    def stream(self, text: str) -> None:
        """Generated text, as it comes."""
        if not self.json:
            print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)

    def result(self, fields: Mapping[str, Any], text: str | None = None) -> None:
        if self.json:
            result = {"schema_version": SCHEMA_VERSION, "ok": True, **fields, "warnings": self.warnings}
            print(json.dumps(result, allow_nan=False), flush=True)
        elif text is not None:
            self.stream(text + "\n")

    def progress(self, task: str, done: int, total: int) -> None:
        if sys.stderr.isatty():
            self._draw(task, done, total)
        elif task != self._task or done == total or time.monotonic() - self._said > _QUIET_SECONDS:
            self.note(f"{task}: {100 * done // max(total, 1)}%")
            self._said = time.monotonic()
        self._task = task

    def _draw(self, task: str, done: int, total: int) -> None:
        import rich.console
        import rich.markup
        import rich.progress

        if task != self._task or self._bar is None:
            self.end_progress()
            console = rich.console.Console(file=sys.stderr)
            self._bar = rich.progress.Progress(console=console, redirect_stdout=False)
            self._bar.add_task(rich.markup.escape(task), total=total)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=done, total=total)
        if done >= total:
            self.end_progress()

    def end_progress(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None


console = Console()


def table(rows: Sequence[tuple[object, ...]]) -> str:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, map(str, row), widths)).rstrip() for row in rows)
