"""SentencePiece models, as Llama 2 and Mistral have."""

from collections.abc import Mapping

from sentencepiece import SentencePieceProcessor

from qtool.errors import InputError
from qtool.tokenizers.added import AddedTokenBackend
from qtool.tokenizers.backend import fingerprint
from qtool.tokenizers.files import remedy
from qtool.tokenizers.settings import AddedToken, TokenizerSettings

# Protobuf merges what is appended to a message. This is normalizer_spec { add_dummy_prefix: false }.
_NO_DUMMY_PREFIX = b"\x1a\x02\x18\x00"
_NORMALIZER_SPEC_TAG = 0x1A
_LONGEST_VARINT = 5  # A length of 32 bits takes at most this many bytes.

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
    """Return whether the file reaches its normalizer_spec, which follows all the pieces.

    A file that was cut between two pieces would still parse. Each field of the protobuf is a tag of one byte,
    a length, and that many bytes.
    """
    position = 0
    while position < len(data) and data[position] != _NORMALIZER_SPEC_TAG:
        length, position = _read_varint(data, position + 1)
        position += length
    return position < len(data)


def _read_varint(data: bytes, position: int) -> tuple[int, int]:
    """Return a number and the position after it. Each byte has 7 of its bits, and a top bit for "more"."""
    value = 0
    for index, byte in enumerate(data[position : position + _LONGEST_VARINT]):
        value |= (byte & 0x7F) << (7 * index)
        position += 1
        if not byte & 0x80:
            break
    return value, position


class SentencePieceBackend(AddedTokenBackend):
    stop_ids: frozenset[int] = frozenset()

    def __init__(self, file_name: str, data: bytes, settings: TokenizerSettings) -> None:
        damaged = InputError(f"{file_name} is a truncated or damaged SentencePiece model. {remedy()}")
        if not _is_whole(data):
            raise damaged
        try:
            model = SentencePieceProcessor(model_proto=data)
            without_prefix_space = SentencePieceProcessor(model_proto=data + _NO_DUMMY_PREFIX)
            self._pieces: list[str] = model.id_to_piece(list(range(model.vocab_size())))
        except (RuntimeError, OSError, ValueError):
            raise damaged from None

        # SentencePiece puts a space before all that it encodes. In transformers, add_prefix_space says
        # whether a text gets that space, and legacy whether what follows an added token gets it too.
        options = settings.options
        self._model_at_start = model if options.get("add_prefix_space", True) else without_prefix_space
        self._model_after_token = (
            self._model_at_start if options.get("legacy", True) else without_prefix_space
        )
        self._adds_prefix_space = self._model_at_start.normalize("a").startswith("▁")

        own_tokens = {
            piece_id: AddedToken(piece, piece_id)
            for piece_id, piece in enumerate(self._pieces)
            if model.is_control(piece_id) or model.is_unknown(piece_id)
        }
        named_ids = {"bos_token": model.bos_id(), "eos_token": model.eos_id(), "unk_token": model.unk_id()}
        named = {key: self._pieces[piece_id] for key, piece_id in named_ids.items() if piece_id >= 0}
        super().__init__(file_name, own_tokens=own_tokens, named=named, settings=settings)

        self._spelled_out = self._spell_out_controls(without_prefix_space)
        is_llama2 = fingerprint(self.vocabulary()) == _LLAMA2_FINGERPRINT
        self.chat_template = _LLAMA2_CHAT if is_llama2 else None

    def _spell_out_controls(self, model: SentencePieceProcessor) -> dict[int, list[int]]:
        """Return, for each control token that plain text could give, the ids of its single characters.

        The library finds user-defined pieces in plain text, even those that the settings make special.
        """
        spelled_out = {}
        for text, token_id in self.controls.items():
            if token_id != model.unk_id() and model.encode(text) == [token_id]:
                spelled_out[token_id] = [
                    piece_id for character in text for piece_id in model.encode(character)
                ]
        return spelled_out

    def _encode_plain(self, text: str, *, starts_text: bool) -> list[int]:
        model = self._model_at_start if starts_text else self._model_after_token
        ids: list[int] = []
        for token_id in model.encode(text):
            ids += self._spelled_out.get(token_id, (token_id,))
        return ids

    def token_bytes(self, token_id: int, *, starts_text: bool) -> bytes | None:
        added = self.added_tokens.get(token_id)
        if added:
            return None if added.special else added.content.replace("▁", " ").encode()
        if not 0 <= token_id < len(self._pieces):
            return None
        piece = self._pieces[token_id]
        if self._model_at_start.is_byte(token_id):
            return bytes.fromhex(piece.removeprefix("<0x").removesuffix(">"))
        if starts_text and self._adds_prefix_space:
            piece = piece.removeprefix("▁")
        return piece.replace("▁", " ").encode()

    def vocabulary(self) -> Mapping[int, bytes]:
        return {piece_id: piece.encode() for piece_id, piece in enumerate(self._pieces)}
