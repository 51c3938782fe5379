"""A tokenizer in llama.cpp's terms: its tokens, merges, special ids and chat templates."""

import logging
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from qtool.errors import InputError, option
from qtool.export.gguf.table import architecture_of
from qtool.formats.gguf.header import LENGTH_BYTES
from qtool.formats.gguf.library import library
from qtool.formats.gguf.pre_tokenizers import llama_cpp_name, merge_pairs, only_marks_spaces
from qtool.formats.gguf.special_tokens import STOPS_BY_TEXT
from qtool.models.native import NativeModel
from qtool.system.text import decode_json
from qtool.tokenizers import Tokenizer

if TYPE_CHECKING:
    from gguf import GGUFWriter, TokenType

log = logging.getLogger(__name__)

_NEVER_MERGED = -1e9  # llama.cpp merges the pair with the highest score first.
_SPACE_MARK = "▁"
_NUMBER_BYTES = 4

# llama.cpp's converter makes these control tokens, even where the tokenizer does not call them special.
_LOOKS_SPECIAL = re.compile(r"<\|.*\|>|<\uff5c.*\uff5c>|<unused.*>|<pad>|<mask>|<2mass>|\[@BOS@\]", re.DOTALL)
# The parsers of Gemma 4's thoughts and tool calls must see these, and llama.cpp prints no control token.
_PRINTED = re.compile(r'<\|(channel|tool_call|tool_response)>|<(channel|tool_call|tool_response)\|>|<\|"\|>')


@dataclass(frozen=True)
class Piece:
    text: str
    type: "TokenType"
    score: float = 0.0


@dataclass
class Vocabulary:
    pieces: dict[int, Piece]
    """The tokens by id."""
    model: Literal["llama", "gpt2", "gemma4"] = "llama"
    """llama.cpp's name for the algorithm: SentencePiece, BPE on bytes, or BPE on SentencePiece's spelling."""
    pre_tokenizer: str = "default"
    merges: list[str] | None = None
    """A BPE has merges. SentencePiece has its pieces' scores instead."""

    def padded(self, rows: int) -> list[Piece]:
        """Return a token for every row of the embedding, as llama.cpp wants."""
        unused = library().TokenType.UNUSED
        return [
            self.pieces.get(token_id) or Piece(f"[PAD{token_id}]", unused, _NEVER_MERGED)
            for token_id in range(rows)
        ]


def read(model: NativeModel) -> Vocabulary:
    files = model.standard_files
    architecture = architecture_of(model.config).name
    if "tokenizer.json" in files:
        vocabulary = _from_json(files["tokenizer.json"], architecture)
    elif files["tokenizer.model"].lstrip().startswith(b"{"):
        vocabulary = _from_json(files["tokenizer.model"], architecture)
    else:
        vocabulary = _from_sentencepiece(files["tokenizer.model"])
    _add_added_tokens(vocabulary, model.tokenizer)
    return vocabulary


def _from_json(data: bytes, architecture: str) -> Vocabulary:
    tokenizer_json = decode_json(data, "tokenizer.json")
    model = tokenizer_json["model"]
    pairs = merge_pairs(model)
    merges = [" ".join(pair) for pair in pairs]
    if model.get("type", "BPE") == "BPE" and model.get("byte_fallback"):
        pieces = _converted_pieces(model, pairs)
        if architecture == "gemma4" and only_marks_spaces(tokenizer_json):
            return Vocabulary(pieces, model="gemma4", pre_tokenizer="gemma4", merges=merges)
        return Vocabulary(pieces)
    pre_tokenizer = llama_cpp_name(tokenizer_json)
    if not pre_tokenizer or not pairs:
        raise InputError(
            "This tokenizer splits text in a way whose name in llama.cpp is unknown, and a guess would give "
            f"other tokens. Export another format, or name a known tokenizer with {option('tokenizer_path')}."
        )
    normal = library().TokenType.NORMAL
    pieces = {token_id: Piece(text, normal) for text, token_id in model["vocab"].items()}
    return Vocabulary(pieces, model="gpt2", pre_tokenizer=pre_tokenizer, merges=merges)


def _converted_pieces(model: dict[str, Any], pairs: list[tuple[str, str]]) -> dict[int, Piece]:
    """Recover SentencePiece's scores, which the JSON lacks. A piece scores minus its first merge's rank."""
    token_type = library().TokenType
    scores: dict[str, float] = {}
    for rank, pair in enumerate(pairs):
        scores.setdefault("".join(pair), -float(rank))
    types = {f"<0x{byte:02X}>": token_type.BYTE for byte in range(256)}
    if model.get("unk_token") is not None:
        types[model["unk_token"]] = token_type.UNKNOWN
    return {
        token_id: Piece(text, types.get(text, token_type.NORMAL), scores.get(text, _NEVER_MERGED))
        for text, token_id in model["vocab"].items()
    }


def _from_sentencepiece(data: bytes) -> Vocabulary:
    from sentencepiece import SentencePieceProcessor

    model = SentencePieceProcessor(model_proto=data)
    token_type = library().TokenType
    tests = {
        token_type.UNKNOWN: model.is_unknown,
        token_type.CONTROL: model.is_control,
        token_type.UNUSED: model.is_unused,
        token_type.BYTE: model.is_byte,
    }
    pieces = {}
    for token_id in range(model.vocab_size()):
        piece_type = next((kind for kind, test in tests.items() if test(token_id)), token_type.NORMAL)
        pieces[token_id] = Piece(model.id_to_piece(token_id), piece_type, model.get_score(token_id))
    return Vocabulary(pieces)


def _add_added_tokens(vocabulary: Vocabulary, tokenizer: Tokenizer) -> None:
    token_type = library().TokenType
    pieces = vocabulary.pieces
    taken = {piece.text for piece in pieces.values()} | set(tokenizer.added.values())
    for token_id, text in tokenizer.added.items():
        if token_id in pieces and pieces[token_id].type == token_type.UNKNOWN:
            continue
        is_special = text in tokenizer.controls or _LOOKS_SPECIAL.fullmatch(text)
        if is_special and not _PRINTED.fullmatch(text):
            pieces[token_id] = Piece(text, token_type.CONTROL)
            continue
        spelling = text if vocabulary.model == "gpt2" else _with_leading_spaces(text)
        pieces[token_id] = Piece(text if spelling in taken else spelling, token_type.USER_DEFINED)


def _with_leading_spaces(text: str) -> str:
    """SentencePiece spells a space as a low bar, but llama.cpp looks for added tokens in the raw text.

    Gemma's runs of spaces are such tokens. A bar inside a marker is a character like any other.
    """
    rest = text.lstrip(_SPACE_MARK)
    return " " * (len(text) - len(rest)) + rest


def least_bytes(model: NativeModel) -> int:
    """Return the bytes of the tokens, their merges or scores, and the chat templates, without their keys."""
    vocabulary = read(model)
    pieces = vocabulary.padded(model.config.vocab_size)
    texts = [piece.text for piece in pieces]
    texts += vocabulary.merges or []
    texts += model.tokenizer.chat_templates.values()
    numbers_per_token = 1 if vocabulary.merges else 2  # Each has a type, and in SentencePiece also a score.
    strings = len("".join(texts).encode()) + LENGTH_BYTES * len(texts)
    return strings + _NUMBER_BYTES * numbers_per_token * len(pieces)


def write(writer: "GGUFWriter", model: NativeModel) -> None:
    vocabulary = read(model)
    tokenizer = model.tokenizer
    vocab_size = model.config.vocab_size
    token_type = library().TokenType
    pieces = vocabulary.padded(vocab_size)
    types = [piece.type for piece in pieces]

    writer.add_tokenizer_model(vocabulary.model)
    writer.add_tokenizer_pre(vocabulary.pre_tokenizer)
    writer.add_token_list([piece.text for piece in pieces])
    writer.add_token_types(types)
    if vocabulary.merges:
        writer.add_token_merges(vocabulary.merges)
    else:
        writer.add_token_scores([piece.score for piece in pieces])
        first_piece = pieces[tokenizer.encode("a", special_tokens=False)[0]]
        writer.add_add_space_prefix(first_piece.text.startswith(_SPACE_MARK))
    if token_type.UNKNOWN in types:
        writer.add_unk_token_id(types.index(token_type.UNKNOWN))
    _write_bos_and_eos(writer, tokenizer, vocab_size)
    _write_stops(writer, tokenizer, vocab_size)
    _write_chat_templates(writer, tokenizer)


def _write_bos_and_eos(writer: "GGUFWriter", tokenizer: Tokenizer, vocab_size: int) -> None:
    """Say what goes around a text. As in llama.cpp's converter, tokenizer_config.json's flags win."""
    bos_id = tokenizer.bos_id
    adds_bos = False
    if bos_id is not None and bos_id < vocab_size:
        writer.add_bos_token_id(bos_id)
        adds_bos = tokenizer.options.get("add_bos_token", tokenizer.prefix[:1] == [bos_id])
    writer.add_add_bos_token(adds_bos)
    if len(tokenizer.prefix) > 1:
        log.warning(
            "The tokenizer puts %s before a text, and llama.cpp adds only one token. "
            "Outside a chat, put the rest before each prompt yourself.",
            "".join(tokenizer.added.get(token_id, str(token_id)) for token_id in tokenizer.prefix),
        )
    adds_eos = tokenizer.options.get("add_eos_token", tokenizer.appends_eos)
    writer.add_add_eos_token(adds_eos and tokenizer.named_id("eos_token") in tokenizer.stop_ids)


def _write_stops(writer: "GGUFWriter", tokenizer: Tokenizer, vocab_size: int) -> None:
    """GGUF has keys for three stop tokens: the end of the sequence, of a turn, and of a message."""
    stops = [token_id for token_id in tokenizer.ordered_stop_ids if token_id < vocab_size]
    if not stops:
        return
    writer.add_eos_token_id(stops[0])
    writer.add_array("tokenizer.ggml.eos_token_ids", stops)  # Ollama reads this list.
    other_keys = (writer.add_eot_token_id, writer.add_eom_token_id)
    others = stops[1:]
    if len(others) > len(other_keys):
        others = [token_id for token_id in others if tokenizer.added.get(token_id) not in STOPS_BY_TEXT]
    for add_key, token_id in zip(other_keys, others, strict=False):
        add_key(token_id)
    left_out = others[len(other_keys) :]
    if left_out:
        log.warning("GGUF names three stop tokens, so llama.cpp may not stop at the ids %s.", left_out)


def _write_chat_templates(writer: "GGUFWriter", tokenizer: Tokenizer) -> None:
    """Write them in order. The gguf package would list the names in one that changes from run to run."""
    keys = library().Keys.Tokenizer
    templates = {re.sub("[^A-Za-z0-9]", "_", name): text for name, text in tokenizer.chat_templates.items()}
    default = templates.pop("default", None)
    if default:
        writer.add_chat_template(default)
    for name in sorted(templates):
        writer.add_string(keys.CHAT_TEMPLATE_N.format(name=name), templates[name])
    if templates:
        writer.add_array(keys.CHAT_TEMPLATES, sorted(templates))
