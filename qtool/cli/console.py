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


def printable(text: str) -> str:
    """Text from a model or a file must not steer the terminal."""
    return re.sub(r"[\0-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


class Console(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.reset([])

    def reset(self, arguments: Sequence[str]) -> None:
        self.json, self.debug = "--json" in arguments, False  # a usage error comes before the flag is parsed
        self.warnings: list[str] = []
        self.meter = Meter(self.note)
        given = re.findall(r"\0--?\w*-?token[=\0]([^\0]+)", "\0".join(["", *arguments]))
        known = (*given, *(os.environ.get(name, "") for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")))
        self._tokens = [re.escape(token.strip()) for token in known if len(token.strip()) > 7]

    def without_tokens(self, text: str) -> str:
        """A token that was typed in the wrong place would come back in a message."""
        return re.sub("|".join([*self._tokens, r"\bhf_[A-Za-z0-9]{30,}"]), "***", text)

    def emit(self, record: logging.LogRecord) -> None:
        (self.note if record.levelno < logging.WARNING else self.warn)(record.getMessage())

    def warn(self, message: str) -> None:
        if (message := self.without_tokens(message)) not in self.warnings:
            self.warnings.append(message)
            self.note(f"Warning: {message}")

    def note(self, message: str) -> None:
        print(printable(self.without_tokens(message)), file=sys.stderr, flush=True)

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
        self.meter(printable(task), done, total)


console = Console()


def table(rows: Sequence[tuple[object, ...]]) -> str:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, map(str, row), widths)).rstrip() for row in rows)
