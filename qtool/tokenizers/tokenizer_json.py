"""tokenizer.json, run as it is written, but for truncation, padding and dropout."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property

import tokenizers

from qtool.errors import InputError
from qtool.system.text import decode_text
from qtool.tokenizers.files import REMEDY
from qtool.tokenizers.settings import AddedToken, Settings

# Byte-level vocabularies spell a printable byte as itself, and the others from U+0100 up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(i): byte for i, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)), 0x100)
}


def _decoder_steps(model: tokenizers.Tokenizer) -> set[str]:
    """Return the types of the decoder's steps. An empty tokenizer spells them without the vocabulary."""
    if model.decoder is None:
        return set()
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
            "read only format 1.0. Name the tokenizer.json that it was made from with --tokenizer-path."
        )


class JsonBackend:
    named: Mapping[str, str] = {}
    stop_ids: frozenset[int] = frozenset()
    chat_template: str | None = None

    def __init__(self, name: str, data: bytes, settings: Settings) -> None:
        self._name = name
        source = decode_text(data, name)
        try:
            self._model = model = tokenizers.Tokenizer.from_str(source)
        except Exception as error:  # the library raises nothing narrower
            _refuse_later_format(source, name)
            raise InputError(f"{name} is truncated, damaged or not a tokenizer: {error}. {REMEDY}") from None
        model.no_truncation()
        model.no_padding()
        if getattr(model.model, "dropout", None):
            model.model.dropout = None
        self._vocabulary: dict[str, int] = model.get_vocab()
        if not self._vocabulary:
            raise InputError(f"{name} holds no tokens. {REMEDY}")

        known = {token.content: token for token in model.get_added_tokens_decoder().values()}
        for token in settings.added:
            old = known.get(token.content)
            if old is None or token.id is not None:
                flags = token.flags | {"special": token.special or bool(old and old.special)}
                new = tokenizers.AddedToken(token.content, **flags)
                if repr(new) != repr(old):
                    model.add_tokens([new])
            elif not old.special:
                old.special = True
                model.add_tokens([old])
        self._added = model.get_added_tokens_decoder()
        self.controls: Mapping[str, int] = {t.content: i for i, t in self._added.items() if t.special}
        self.added: Mapping[int, str] = {i: token.content for i, token in self._added.items()}
        self.added_tokens: Mapping[int, AddedToken] = {
            i: AddedToken(
                token.content,
                i,
                special=token.special,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                single_word=token.single_word,
                normalized=token.normalized,
            )
            for i, token in self._added.items()
        }
        self.size: int = max(*self._vocabulary.values(), *self._added, 0) + 1

        steps = _decoder_steps(model)
        self._byte_level = "ByteLevel" in steps
        self._byte_fallback = "ByteFallback" in steps

    def _run(self, model: tokenizers.Tokenizer, text: str, framed: bool) -> list[int]:
        try:
            return model.encode(text, add_special_tokens=framed).ids
        except Exception as error:
            raise InputError(f"{self._name} cannot encode this text: {error}. {REMEDY}") from None

    def encode(self, text: str, framed: bool) -> list[int]:
        return self._run(self._model, text, framed)

    @cached_property
    def _aliased(self) -> tuple[tokenizers.Tokenizer, dict[int, str]]:
        """A copy that reads special tokens as text, and has an unguessable alias for each.

        Encoding the parts one by one instead would treat each as the start of a text, and add spaces.
        """
        model = tokenizers.Tokenizer.from_str(self._model.to_str())
        model.encode_special_tokens = True
        secret = secrets.token_hex(16)
        aliases = {i: f"<{secret}:{i}>" for i in self.controls.values()}
        for i, alias in aliases.items():
            old = self._added[i]
            new = tokenizers.AddedToken(alias, lstrip=old.lstrip, rstrip=old.rstrip, normalized=False)
            model.add_tokens([new])
        return model, aliases

    def encode_parts(self, parts: Sequence[str | int]) -> list[int]:
        model, aliases = self._aliased
        real = {model.token_to_id(alias): i for i, alias in aliases.items()}
        unknown = getattr(model.model, "unk_token", None)
        text = "".join(aliases[part] if isinstance(part, int) else part for part in parts)
        ids: list[int] = []
        for i in self._run(model, text, False):
            if i in aliases and self._added[i].content != unknown:
                # The vocabulary proper has the token too, and reached it from text: spell it out.
                ids += [j for char in self._added[i].content for j in self._run(model, char, False)]
            else:
                ids.append(real.get(i, i))
        return ids

    def _spelling(self, token: str) -> bytes:
        if self._byte_level and all(char in BYTES for char in token):
            return bytes(BYTES[char] for char in token)
        return token.encode()

    def token_bytes(self, token_id: int, first: bool) -> bytes | None:
        added = self._added.get(token_id)
        token = self._model.id_to_token(token_id) if 0 <= token_id < self.size else None
        if token is None or (added and added.special):
            return None
        if self._byte_level:
            return added.content.encode() if added else self._spelling(token)
        if self._byte_fallback and re.fullmatch("<0x[0-9A-Fa-f]{2}>", token):
            return bytes.fromhex(token[3:5])
        # Decoders treat the first token apart, so a later one is decoded behind a stand-in.
        decode = self._model.decoder.decode if self._model.decoder else " ".join
        return (decode([token]) if first else decode(["a", token]).removeprefix("a")).encode()

    def table(self) -> Mapping[int, bytes]:
        return {i: self._spelling(token) for token, i in self._vocabulary.items()}
