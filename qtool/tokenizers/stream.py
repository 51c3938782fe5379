"""Decoding one token at a time."""

import codecs
from collections.abc import Sequence

from qtool.tokenizers.backend import TokenizerBackend


class TextStream:
    """Turns the tokens that follow `context` into text.

    A token may end in the middle of a character, whose bytes then wait for the rest.
    """

    def __init__(self, backend: TokenizerBackend, context: Sequence[int] = ()) -> None:
        self._backend = backend
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._at_start = True
        for token_id in context:
            self.push(token_id)

    def push(self, token_id: int) -> str:
        """Return the text that this token completes, which may be none."""
        data = self._backend.token_bytes(int(token_id), starts_text=self._at_start)
        if data is None:
            return ""
        self._at_start = False
        return self._utf8.decode(data)

    def flush(self) -> str:
        """Return U+FFFD if the tokens ended inside a character, and otherwise no text."""
        return self._utf8.decode(b"", final=True)
