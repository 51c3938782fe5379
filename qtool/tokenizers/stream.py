"""Decoding one token at a time."""

import codecs
from collections.abc import Sequence

from qtool.tokenizers.backend import Backend


class TextStream:
    """The text that follows `context`. The bytes of an unfinished character wait for the rest."""

    def __init__(self, backend: Backend, context: Sequence[int] = ()) -> None:
        self._backend = backend
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._first = True
        for token_id in context:
            self.push(token_id)

    def push(self, token_id: int) -> str:
        """The text that this token completes, which may be none."""
        data = self._backend.token_bytes(int(token_id), self._first)
        if data is None:
            return ""
        self._first = False
        return self._utf8.decode(data)

    def flush(self) -> str:
        """U+FFFD if the tokens ended inside a character, else nothing."""
        return self._utf8.decode(b"", final=True)
