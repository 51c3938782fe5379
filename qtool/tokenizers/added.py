"""Added tokens for SentencePiece and tiktoken, whose libraries know only plain text."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from qtool.errors import InputError
from qtool.tokenizers.backend import any_of
from qtool.tokenizers.settings import AddedToken, Settings


class AddedTokens:
    """A vocabulary's own special tokens, and those that the settings add, laid over its plain encoder."""

    def __init__(
        self,
        name: str,
        table: Mapping[int, bytes],
        own: Iterable[AddedToken],
        settings: Settings,
        encode_plain: Callable[[str, bool], list[int]],
    ) -> None:
        self._encode_plain = encode_plain
        self.by_id = {token.id: token for token in own if token.id is not None}
        self.size = max(table) + 1
        for token in settings.added:
            token_id = self._place(token, name, table)
            self.by_id[token_id] = token
            self.size = max(self.size, token_id + 1)
        self._ids = {token.content: i for i, token in self.by_id.items()}
        self.controls = {token.content: i for i, token in self.by_id.items() if token.special}
        self._any = any_of(self._ids)
        self._ordinary = any_of(self._ids.keys() - self.controls.keys())

    def _place(self, token: AddedToken, name: str, table: Mapping[int, bytes]) -> int:
        content = token.content.encode()
        if token.id is None:
            return next((i for i, piece in table.items() if piece == content), self.size)
        # A config may rename a reserved token, but not an ordinary one.
        if token.id not in self.by_id and table.get(token.id, content) != content:
            raise InputError(
                f"The tokenizer's config gives id {token.id} to {token.content!r}, but {name} has another "
                "token there. Use a vocabulary and config files of the same model."
            )
        return token.id

    def frame(self, named: Mapping[str, str], settings: Settings) -> tuple[list[int], list[int]]:
        """The ids that go before and after a text: BOS and nothing, unless the settings say otherwise."""

        def wanted(key: str, default: bool) -> list[int]:
            token_id = self.controls.get(settings.named.get(key) or named.get(key, ""))
            return [token_id] if token_id is not None and settings.options.get(f"add_{key}", default) else []

        return wanted("bos_token", True), wanted("eos_token", False)

    def encode(self, text: str) -> list[int]:
        pieces = self._any.split(text)
        return self.encode_parts([self._ids[piece] if i % 2 else piece for i, piece in enumerate(pieces)])

    def encode_parts(self, parts: Sequence[str | int]) -> list[int]:
        flat: list[str | int] = []
        for part in parts:
            if isinstance(part, int):
                flat.append(part)
            else:
                pieces = self._ordinary.split(part)
                flat += [self._ids[piece] if i % 2 else piece for i, piece in enumerate(pieces) if piece]
        ids: list[int] = []
        for before, part, after in zip([None, *flat], flat, [*flat[1:], None], strict=False):
            if isinstance(part, int):
                ids.append(part)
                continue
            if isinstance(before, int) and self.by_id[before].rstrip:
                part = part.lstrip()
            if isinstance(after, int) and self.by_id[after].lstrip:
                part = part.rstrip()
            ids += self._encode_plain(part, before is None)
        return ids


class WithAddedTokens:
    """What the backends that use AddedTokens share."""

    def _adopt(self, added: AddedTokens, named: Mapping[str, str], settings: Settings) -> None:
        self._added, self.size, self.named = added, added.size, named
        self.controls: Mapping[str, int] = added.controls
        self.added: Mapping[int, str] = {i: token.content for i, token in added.by_id.items()}
        self.added_tokens: Mapping[int, AddedToken] = added.by_id
        self._before, self._after = added.frame(named, settings)

    def encode(self, text: str, framed: bool) -> list[int]:
        ids = self._added.encode(text)
        return self._before + ids + self._after if framed else ids

    def encode_parts(self, parts: Sequence[str | int]) -> list[int]:
        return self._added.encode_parts(parts)
