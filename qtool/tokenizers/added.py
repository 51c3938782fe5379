"""Added tokens for SentencePiece and tiktoken, whose libraries know only plain text."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from qtool.errors import InputError
from qtool.tokenizers.backend import any_of, split_at_tokens
from qtool.tokenizers.settings import AddedToken, TokenizerSettings


class AddedTokenBackend(ABC):
    """The part of a `TokenizerBackend` that finds added tokens, and leaves the text between to a library.

    `own_tokens` are the control tokens of the vocabulary file, and the settings may add others.
    """

    def __init__(
        self,
        file_name: str,
        *,
        own_tokens: Mapping[int, AddedToken],
        named: Mapping[str, str],
        settings: TokenizerSettings,
    ) -> None:
        vocabulary = self.vocabulary()
        self.size = max(vocabulary) + 1
        added = dict(own_tokens)
        for token in settings.added:
            token_id = self._find_id(token, vocabulary) if token.id is None else token.id
            spelling = token.content.encode()
            # A config may rename a reserved token, but not an ordinary one.
            if token_id not in added and vocabulary.get(token_id, spelling) != spelling:
                raise InputError(
                    f"The tokenizer's config gives id {token_id} to {token.content!r}, but {file_name} has "
                    "another token there. Use a vocabulary and config files of the same model."
                )
            added[token_id] = token
            self.size = max(self.size, token_id + 1)

        self.named = named
        self.added_tokens: Mapping[int, AddedToken] = added
        self.controls: Mapping[str, int] = {
            token.content: token_id for token_id, token in added.items() if token.special
        }
        self._added_ids = {token.content: token_id for token_id, token in added.items()}
        self._added_pattern = any_of(self._added_ids)
        self._non_control_pattern = any_of(self._added_ids.keys() - self.controls.keys())
        self._prefix = self._automatic_ids("bos_token", settings, default=True)
        self._suffix = self._automatic_ids("eos_token", settings, default=False)

    @abstractmethod
    def vocabulary(self) -> Mapping[int, bytes]: ...

    @abstractmethod
    def _encode_plain(self, text: str, *, starts_text: bool) -> list[int]:
        """Return the ids of a stretch of text that holds no added token."""

    def _find_id(self, token: AddedToken, vocabulary: Mapping[int, bytes]) -> int:
        """Return the id of a token that the settings give none: its place in the vocabulary, or a new one."""
        spelling = token.content.encode()
        return next((token_id for token_id, piece in vocabulary.items() if piece == spelling), self.size)

    def _automatic_ids(self, key: str, settings: TokenizerSettings, *, default: bool) -> list[int]:
        """Return the id of `bos_token` or `eos_token` in a list if every text gets it, or else no ids."""
        token_id = self.controls.get(settings.named.get(key) or self.named.get(key, ""))
        if token_id is None or not settings.options.get(f"add_{key}", default):
            return []
        return [token_id]

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        ids = self.encode_parts(split_at_tokens(text, self._added_pattern, self._added_ids))
        return self._prefix + ids + self._suffix if add_special_tokens else ids

    def encode_parts(self, parts: Sequence[str | int]) -> list[int]:
        pieces = self._split_at_non_control_tokens(parts)
        ids: list[int] = []
        for index, piece in enumerate(pieces):
            if isinstance(piece, int):
                ids.append(piece)
                continue
            # An added token may swallow the white space on its right (rstrip) or on its left (lstrip).
            before = pieces[index - 1] if index > 0 else None
            after = pieces[index + 1] if index + 1 < len(pieces) else None
            if isinstance(before, int) and self.added_tokens[before].rstrip:
                piece = piece.lstrip()
            if isinstance(after, int) and self.added_tokens[after].lstrip:
                piece = piece.rstrip()
            ids += self._encode_plain(piece, starts_text=index == 0)
        return ids

    def _split_at_non_control_tokens(self, parts: Sequence[str | int]) -> list[str | int]:
        pieces: list[str | int] = []
        for part in parts:
            if isinstance(part, int):
                pieces.append(part)
            else:
                pieces += split_at_tokens(part, self._non_control_pattern, self._added_ids)
        return [piece for piece in pieces if piece != ""]
