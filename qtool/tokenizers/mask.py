"""Keeping the text of a control token, when a user types it, from becoming that token."""

import re
import secrets
from collections.abc import Mapping
from typing import Any

from qtool.tokenizers.backend import any_of, split_at_tokens

_INDEX_DIGITS = 12


class ControlTokenMask:
    """Hides control tokens in messages while a template runs, so that any in its output are its own.

    A placeholder is a secret number, followed by an index into `hidden`. It has only digits, since those
    pass unchanged through a template's filters, such as trim, upper and tojson.
    """

    def __init__(self, controls: Mapping[str, int]) -> None:
        self._controls = controls
        self._control_pattern = any_of(controls)
        self._secret = str(secrets.randbits(128))
        self.hidden: list[str] = []

    def hide(self, value: Any) -> Any:
        """Return a copy of some messages, with a placeholder for the text of each control token."""
        if isinstance(value, str):
            return self._control_pattern.sub(self._new_placeholder, value)
        if isinstance(value, Mapping):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.hide(item) for item in value]
        return value

    def split(self, rendered: str) -> list[str | int]:
        """Return the ids of the template's control tokens, and the texts between, with nothing hidden."""
        parts = split_at_tokens(rendered, self._control_pattern, self._controls)
        return [self._restore(part) if isinstance(part, str) else part for part in parts]

    def _new_placeholder(self, match: re.Match[str]) -> str:
        index = len(self.hidden)
        self.hidden.append(match[0])
        return self._secret + str(index).zfill(_INDEX_DIGITS)

    def _restore(self, text: str) -> str:
        placeholder = rf"{self._secret}(\d{{{_INDEX_DIGITS}}})"
        return re.sub(placeholder, lambda match: self.hidden[int(match[1])], text)
