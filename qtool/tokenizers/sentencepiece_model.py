"""SentencePiece models, as Llama 2 and Mistral have."""

from collections.abc import Mapping

from sentencepiece import SentencePieceProcessor

from qtool.errors import InputError
from qtool.tokenizers.added import AddedTokens, WithAddedTokens
from qtool.tokenizers.backend import fingerprint
from qtool.tokenizers.files import REMEDY
from qtool.tokenizers.settings import AddedToken, Settings

# Protobuf merges what is appended to a message. This is normalizer_spec { add_dummy_prefix: false }.
_NO_DUMMY_PREFIX = b"\x1a\x02\x18\x00"
_NORMALIZER_SPEC = 0x1A

_LLAMA2_FINGERPRINT = "1af836ce98b4b8e7d008cf224d400c23f6c6fe9b5338e699d11ea4cb511d701c"
_LLAMA2_CHAT = r"""
{%- set system = messages[0].role == 'system' %}
{%- for message in (messages[1:] if system else messages) %}
    {%- if message.role != loop.cycle('user', 'assistant') %}
        {{- raise_exception('after an optional system message, user and assistant must take turns') }}
    {%- elif message.role == 'assistant' %}
        {{- ' ' ~ message.content | trim ~ ' </s>' }}
    {%- else %}
        {%- set lead = '<<SYS>>\n' ~ messages[0].content ~ '\n<</SYS>>\n\n' if system and loop.first %}
        {{- '<s>[INST] ' ~ (lead ~ message.content) | trim ~ ' [/INST]' }}
    {%- endif %}
{%- endfor %}"""


def _is_whole(data: bytes) -> bool:
    """Whether the file reaches its normalizer_spec. Cut between two pieces, it would still parse."""
    position = 0
    while position < len(data) and data[position] != _NORMALIZER_SPEC:
        length = 0
        for count, byte in enumerate(data[position + 1 : position + 6]):
            length |= (byte & 0x7F) << 7 * count
            position += 1
            if byte < 0x80:
                break
        position += 1 + length
    return position < len(data)


class SentencePieceBackend(WithAddedTokens):
    stop_ids: frozenset[int] = frozenset()

    def __init__(self, name: str, data: bytes, settings: Settings) -> None:
        broken = InputError(f"{name} is a truncated or damaged SentencePiece model. {REMEDY}")
        if not _is_whole(data):
            raise broken
        try:
            model = SentencePieceProcessor(model_proto=data)
            unspaced = SentencePieceProcessor(model_proto=data + _NO_DUMMY_PREFIX)
            self._pieces: list[str] = model.id_to_piece(list(range(model.vocab_size())))
        except (RuntimeError, OSError, ValueError):
            raise broken from None
        options = settings.options
        # The model for the start of a text, and for what follows a special token.
        self._opening = model if options.get("add_prefix_space", True) else unspaced
        self._following = self._opening if options.get("legacy", True) else unspaced
        self._leading_space = self._opening.normalize("a").startswith("▁")

        own = [
            AddedToken(piece, i)
            for i, piece in enumerate(self._pieces)
            if model.is_control(i) or model.is_unknown(i)
        ]
        ids = {"bos_token": model.bos_id(), "eos_token": model.eos_id(), "unk_token": model.unk_id()}
        named = {key: self._pieces[i] for key, i in ids.items() if i >= 0}
        self._adopt(AddedTokens(name, self.table(), own, settings, self._encode_plain), named, settings)
        # The library finds user-defined pieces in plain text, also those that the settings make special.
        self._spelt_out: dict[int, list[int]] = {
            i: [j for char in text for j in unspaced.encode(char)]
            for text, i in self.controls.items()
            if i != model.unk_id() and unspaced.encode(text) == [i]
        }
        self.chat_template = _LLAMA2_CHAT if fingerprint(self.table()) == _LLAMA2_FINGERPRINT else None

    def _encode_plain(self, text: str, opening: bool) -> list[int]:
        ids = (self._opening if opening else self._following).encode(text)
        return [j for i in ids for j in self._spelt_out.get(i, (i,))]

    def token_bytes(self, token_id: int, first: bool) -> bytes | None:
        if added := self._added.by_id.get(token_id):
            return None if added.special else added.content.replace("▁", " ").encode()
        if not 0 <= token_id < len(self._pieces):
            return None
        piece = self._pieces[token_id]
        if self._opening.is_byte(token_id):
            return bytes.fromhex(piece[3:5])  # <0x0A>
        if first and self._leading_space:
            piece = piece.removeprefix("▁")
        return piece.replace("▁", " ").encode()

    def table(self) -> Mapping[int, bytes]:
        return {i: piece.encode() for i, piece in enumerate(self._pieces)}
