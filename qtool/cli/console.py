"""Results go to stdout; notices and progress go to stderr."""

import json
import logging
import os
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from qtool.cli.meter import Meter

SCHEMA_VERSION = 1
_SHORTEST_TOKEN = 8  # Hiding a shorter one would also hide ordinary words.


def printable(text: str) -> str:
    """Escape control characters, since text from a model or a file must not steer the terminal."""
    return re.sub(r"[\0-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


class Console(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.reset([])

    def reset(self, arguments: Sequence[str]) -> None:
        """Start afresh for a command line that has not been parsed yet."""
        self.json = "--json" in arguments  # A usage error comes before the flag is parsed, and is JSON too.
        self.debug = False
        self.warnings: list[str] = []
        self.meter = Meter(self.note)
        # The arguments are joined by NUL, so that one pattern finds `--hf-token X` and `--hf-token=X`.
        given = re.findall(r"\0--?\w*-?token[=\0]([^\0]+)", "\0".join(["", *arguments]))
        known = (*given, *(os.environ.get(name, "") for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")))
        self._tokens = [re.escape(token.strip()) for token in known if len(token.strip()) >= _SHORTEST_TOKEN]

    def without_tokens(self, text: str) -> str:
        """Hide the Hub's tokens, since one that was typed in the wrong place would come back in a message."""
        return re.sub("|".join([*self._tokens, r"\bhf_[A-Za-z0-9]{30,}"]), "***", text)

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.WARNING:
            self.note(record.getMessage())
        else:
            self.warn(record.getMessage())

    def warn(self, message: str) -> None:
        """Print a warning the first time that it comes, and keep it for the JSON result."""
        message = self.without_tokens(message)
        if message not in self.warnings:
            self.warnings.append(message)
            self.note(f"Warning: {message}")

    def note(self, message: str) -> None:
        print(printable(self.without_tokens(message)), file=sys.stderr, flush=True)

    def stream(self, text: str) -> None:
        """Print text on stdout as it comes, unless stdout is for the JSON result."""
        if not self.json:
            print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)

    def result(self, fields: Mapping[str, Any], text: str | None = None) -> None:
        """Print a command's result: `fields` with --json, and otherwise `text`."""
        if self.json:
            result = {"schema_version": SCHEMA_VERSION, "ok": True, **fields, "warnings": self.warnings}
            print(json.dumps(result, allow_nan=False), flush=True)
        elif text is not None:
            self.stream(text + "\n")

    def progress(self, task: str, done: int, total: int) -> None:
        self.meter(printable(task), done, total)


console = Console()


def table(rows: Sequence[tuple[object, ...]]) -> str:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [str(cell).ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)
