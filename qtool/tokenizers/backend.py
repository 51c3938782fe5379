"""What each format of vocabulary file must provide: tokenizer.json, SentencePiece and tiktoken."""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

from qtool.tokenizers.settings import AddedToken


class TokenizerBackend(Protocol):
    """A vocabulary, with the library that encodes and decodes by it.

    An added token is a string that is matched whole, before the rest of a text is split. A control token is
    an added token that is marked special, such as BOS. It is no part of decoded text.
    """

    size: int
    """The highest id, plus one."""
    added_tokens: Mapping[int, AddedToken]
    """All added tokens, by id."""
    controls: Mapping[str, int]
    """The ids of the control tokens, by their text."""
    named: Mapping[str, str]
    """The texts of `bos_token`, `eos_token` and the like, where the format itself defines them."""
    stop_ids: frozenset[int]
    """The ids that end an answer, where the vocabulary shows which family the model is of."""
    chat_template: str | None
    """The family's published chat format, where the vocabulary shows which family that is."""

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """Return the ids of a text, in which the text of a control token stands for that token.

        `add_special_tokens` adds those that the model puts around every text, such as BOS.
        """

    def encode_parts(self, parts: Sequence[str | int]) -> list[int]:
        """Return the ids of a mix of control tokens' ids and plain text. The text gives no control token."""

    def token_bytes(self, token_id: int, *, starts_text: bool) -> bytes | None:
        """Return what a token adds to a text, or None for a control token or an unused id."""

    def vocabulary(self) -> Mapping[int, bytes]:
        """Return the tokens of the vocabulary file alone, spelled the same whatever its format."""


def any_of(strings: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern with one group, which matches the longest of the strings."""
    longest_first = sorted(strings, key=len, reverse=True)
    alternatives = "|".join(re.escape(string) for string in longest_first)
    never = "(?!)"
    return re.compile(f"({alternatives or never})")


def split_at_tokens(text: str, pattern: re.Pattern[str], ids: Mapping[str, int]) -> list[str | int]:
    """Return the ids of the tokens that a pattern from `any_of` finds, and the texts between them."""
    # With one group in its pattern, split() puts the matches at the odd indices.
    return [ids[piece] if index % 2 else piece for index, piece in enumerate(pattern.split(text))]


def fingerprint(vocabulary: Mapping[int, bytes]) -> str:
    rows = (b"%d %d %b" % (token_id, len(token), token) for token_id, token in sorted(vocabulary.items()))
    return hashlib.sha256(b"".join(rows)).hexdigest()
