"""Keeping special tokens that users type from becoming control tokens."""

import re
import secrets
from collections.abc import Mapping
from typing import Any

from qtool.tokenizers.backend import any_of


class Mask:
    """Hides special tokens in messages while a template runs, so that any in its output are its own."""

    def __init__(self, controls: Mapping[str, int]) -> None:
        self._controls = controls
        self._pattern = any_of(controls)
        self._secret = str(secrets.randbits(128))  # digits pass unchanged through trim, upper and tojson
        self.hidden: list[str] = []

    def _stand_in(self, match: re.Match[str]) -> str:
        self.hidden.append(match[0])
        return f"{self._secret}{len(self.hidden) - 1:012}"

    def hide(self, value: Any) -> Any:
        """A copy of the messages, with a stand-in for each special token."""
        if isinstance(value, str):
            return self._pattern.sub(self._stand_in, value)
        if isinstance(value, Mapping):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.hide(item) for item in value]
        return value

    def split(self, rendered: str) -> list[str | int]:
        """The template's control ids, and the text between them with what was hidden put back."""
        stand_in = re.compile(self._secret + r"(\d{12})")
        return [
            self._controls[piece] if i % 2 else stand_in.sub(lambda match: self.hidden[int(match[1])], piece)
            for i, piece in enumerate(self._pattern.split(rendered))
        ]
