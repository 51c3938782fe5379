"""tokenizer.json, run as it is written, but for truncation, padding and dropout."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property

import tokenizers

from qtool.errors import InputError, option
from qtool.system.text import decode_text
from qtool.tokenizers.files import remedy
from qtool.tokenizers.settings import AddedToken, TokenizerSettings

# Byte-level vocabularies spell a printable byte as itself, and the others from U+0100 up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
BYTE_OF_CHARACTER = {chr(byte): byte for byte in _PRINTABLE}
BYTE_OF_CHARACTER |= {chr(0x100 + index): byte for index, byte in enumerate(_UNPRINTABLE)}


def _decoder_steps(model: tokenizers.Tokenizer) -> set[str]:
    """Return the types of the decoder's steps. Only a whole tokenizer can be written as JSON."""
    if model.decoder is None:
        return set()
    # An empty tokenizer with the same decoder is far quicker to write than the real one.
    empty = tokenizers.Tokenizer(tokenizers.models.BPE())
    empty.decoder = model.decoder
    decoder = json.loads(empty.to_str())["decoder"]
    return {step["type"] for step in decoder.get("decoders", [decoder])}


def _refuse_later_format(source: str, name: str) -> None:
    """tokenizers 1.0 saves a new format, which earlier releases take for a damaged file."""
    try:
        version = json.loads(source)["version"]
    except (ValueError, LookupError, TypeError, RecursionError):
        return
    if isinstance(version, str) and re.fullmatch(r"[2-9]\.\d+", version):
        raise InputError(
            f"{name} is in format {version}, which tokenizers 1.0 and later save. qtool and transformers 5 "
            "read only format 1.0. Name the tokenizer.json that it was made from with "
            f"{option('tokenizer_path')}."
        )


def _parse(file_name: str, data: bytes) -> tokenizers.Tokenizer:
    source = decode_text(data, file_name)
    try:
        tokenizer = tokenizers.Tokenizer.from_str(source)
    except Exception as error:  # The library raises nothing narrower.
        _refuse_later_format(source, file_name)
        raise InputError(
            f"{file_name} is truncated, damaged or not a tokenizer: {error}. {remedy()}"
        ) from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if getattr(tokenizer.model, "dropout", None):
        tokenizer.model.dropout = None
    return tokenizer


def _add_tokens(tokenizer: tokenizers.Tokenizer, tokens: Sequence[AddedToken]) -> None:
    """Apply the settings' added tokens. One that tokenizer.json marks special stays special."""
    in_file = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}
    for token in tokens:
        old = in_file.get(token.content)
        if old is None or token.id is not None:
            is_special = token.special or (old is not None and old.special)
            flags = token.flags | {"special": is_special}
            new = tokenizers.AddedToken(token.content, **flags)
            if repr(new) != repr(old):  # Adding a token is slow, so one that is unchanged is skipped.
                tokenizer.add_tokens([new])
        elif not old.special:  # The settings only give this token a role, so it keeps its other flags.
            old.special = True
            tokenizer.add_tokens([old])


class JsonBackend:
    """The `TokenizerBackend` that runs on the tokenizers library."""

    named: Mapping[str, str] = {}
    stop_ids: frozenset[int] = frozenset()
    chat_template: str | None = None

    def __init__(self, file_name: str, data: bytes, settings: TokenizerSettings) -> None:
        self._file_name = file_name
        self._tokenizer = _parse(file_name, data)
        # A large vocabulary takes tens of megabytes as a dict, so it is not kept.
        last_id_in_file = max(self._tokenizer.get_vocab().values(), default=None)
        if last_id_in_file is None:
            raise InputError(f"{file_name} holds no tokens. {remedy()}")

        added_in_file = self._tokenizer.get_added_tokens_decoder()
        self._added_in_file = {token.content: token_id for token_id, token in added_in_file.items()}
        _add_tokens(self._tokenizer, settings.added)
        self.added_tokens: Mapping[int, AddedToken] = {
            token_id: AddedToken(
                token.content,
                token_id,
                special=token.special,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                single_word=token.single_word,
                normalized=token.normalized,
            )
            for token_id, token in self._tokenizer.get_added_tokens_decoder().items()
        }
        self.controls: Mapping[str, int] = {
            token.content: token_id for token_id, token in self.added_tokens.items() if token.special
        }
        self.size: int = max([last_id_in_file, *self.added_tokens]) + 1

        steps = _decoder_steps(self._tokenizer)
        self._is_byte_level = "ByteLevel" in steps
        self._has_byte_fallback = "ByteFallback" in steps

    def _encode_with(
        self, tokenizer: tokenizers.Tokenizer, text: str, *, add_special_tokens: bool = False
    ) -> list[int]:
        try:
            return tokenizer.encode(text, add_special_tokens=add_special_tokens).ids
        except Exception as error:
            raise InputError(f"{self._file_name} cannot encode this text: {error}. {remedy()}") from None

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return self._encode_with(self._tokenizer, text, add_special_tokens=add_special_tokens)

    @cached_property
    def _aliased(self) -> tuple[tokenizers.Tokenizer, dict[int, str]]:
        """A copy of the tokenizer that reads control tokens as plain text, and a secret alias for each id.

        With the aliases, a mix of ids and text is encoded as one string. Encoding the parts one by one would
        treat each as the start of a text, and add spaces.
        """
        tokenizer = tokenizers.Tokenizer.from_str(self._tokenizer.to_str())
        tokenizer.encode_special_tokens = True
        secret = secrets.token_hex(16)
        aliases = {token_id: f"<{secret}:{token_id}>" for token_id in self.controls.values()}
        for token_id, alias in aliases.items():
            control = self.added_tokens[token_id]
            token = tokenizers.AddedToken(
                alias, lstrip=control.lstrip, rstrip=control.rstrip, normalized=False
            )
            tokenizer.add_tokens([token])
        return tokenizer, aliases

    def encode_parts(self, parts: Sequence[str | int]) -> list[int]:
        tokenizer, aliases = self._aliased
        real_ids = {tokenizer.token_to_id(alias): token_id for token_id, alias in aliases.items()}
        unknown = getattr(tokenizer.model, "unk_token", None)
        text = "".join(aliases[part] if isinstance(part, int) else part for part in parts)
        ids: list[int] = []
        for token_id in self._encode_with(tokenizer, text):
            if token_id in aliases and self.added_tokens[token_id].content != unknown:
                # Plain text gave this control token, which the ordinary vocabulary has too. Spell it out.
                for character in self.added_tokens[token_id].content:
                    ids += self._encode_with(tokenizer, character)
            else:
                ids.append(real_ids.get(token_id, token_id))
        return ids

    def _bytes_of(self, token: str) -> bytes:
        if self._is_byte_level and all(character in BYTE_OF_CHARACTER for character in token):
            return bytes(BYTE_OF_CHARACTER[character] for character in token)
        return token.encode()

    def token_bytes(self, token_id: int, *, starts_text: bool) -> bytes | None:
        added = self.added_tokens.get(token_id)
        token = self._tokenizer.id_to_token(token_id) if 0 <= token_id < self.size else None
        if token is None or (added and added.special):
            return None
        if self._is_byte_level:
            return added.content.encode() if added else self._bytes_of(token)
        if self._has_byte_fallback and re.fullmatch("<0x[0-9A-Fa-f]{2}>", token):
            return bytes.fromhex(token.removeprefix("<0x").removesuffix(">"))
        decode = self._tokenizer.decoder.decode if self._tokenizer.decoder else " ".join
        if starts_text:
            return decode([token]).encode()
        # A decoder may drop the first token's leading space, so a later token is decoded behind a dummy.
        return decode(["a", token]).removeprefix("a").encode()

    def vocabulary(self) -> Mapping[int, bytes]:
        ids_in_file = self._tokenizer.get_vocab(with_added_tokens=False) | self._added_in_file
        return {token_id: self._bytes_of(token) for token, token_id in ids_in_file.items()}
