"""What a vocabulary format must provide."""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

from qtool.tokenizers.settings import AddedToken


class Backend(Protocol):
    size: int  # highest id + 1
    controls: Mapping[str, int]  # the special tokens, by their text
    added: Mapping[int, str]  # those, and the others that are matched whole
    added_tokens: Mapping[int, AddedToken]  # the same, with their flags
    named: Mapping[str, str]  # bos_token and eos_token, where the format itself has them
    stop_ids: frozenset[int]
    chat_template: str | None  # the published format, where the vocabulary shows the model's family

    def encode(self, text: str, framed: bool) -> list[int]:
        """Ids of a text in which special tokens count; `framed` adds those the model puts around a text."""

    def encode_parts(self, parts: Sequence[str | int]) -> list[int]:
        """Ids of a mix of control ids and plain text, in which special tokens do not count."""

    def token_bytes(self, token_id: int, first: bool) -> bytes | None:
        """What a token adds to a text, or starts it with. None for a control token or an unused id."""

    def table(self) -> Mapping[int, bytes]:
        """The tokens of the vocabulary file alone, spelt the same whatever its format."""


def any_of(strings: Iterable[str]) -> re.Pattern[str]:
    """A pattern with one group, which matches the longest of the strings."""
    options = "|".join(map(re.escape, sorted(strings, key=len, reverse=True)))
    return re.compile(f"({options or '(?!)'})")


def fingerprint(table: Mapping[int, bytes]) -> str:
    rows = (b"%d %d %b" % (i, len(token), token) for i, token in sorted(table.items()))
    return hashlib.sha256(b"".join(rows)).hexdigest()
