"""A tokenizer in llama.cpp's terms. It names its ways to split text, so ours must be one of them exactly."""

import logging
import re
from dataclasses import dataclass
from typing import Any

from qtool.errors import InputError
from qtool.models.pretrained import Pretrained
from qtool.system.text import decode_json
from qtool.tokenizers import Tokenizer
from qtool.tokenizers.tiktoken_ranks import PATTERN

log = logging.getLogger(__name__)

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _by_case(ending: str, digits: str) -> str:
    words = (rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}{a}{_LOWER}{b}{ending}" for a, b in ("*+", "+*"))
    return "|".join([*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"])


_SPLITS = {  # by the steps, and whether a word that is a token skips the merges
    (("gpt-2",), False): "gpt-2",
    (("digits", "gpt-2"), False): "smollm",
    ((PATTERN,), True): "llama-bpe",
    ((PATTERN,), False): "dbrx",
    ((PATTERN.replace("{1,3}", ""),), False): "qwen2",
    ((_by_case("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", r"\p{N}{1,3}"),), False): "gpt-4o",
    ((_by_case("", r"\p{N}"),), True): "tekken",
}

# llama.cpp's converter makes these control tokens, even where the tokenizer does not call them special.
_LOOKS_SPECIAL = re.compile(r"<\|.*\|>|<\uff5c.*\uff5c>|<unused.*>|<pad>|<mask>|<2mass>|\[@BOS@\]", re.DOTALL)
# llama.cpp stops at these by their text alone, so they need none of the file's three stop ids.
_STOPS_BY_TEXT = (
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
)


@dataclass
class Vocabulary:
    pieces: dict[int, tuple[str, int, float]]  # each token's text, kind and score
    split: str = "default"
    merges: list[str] | None = None  # without them, it is SentencePiece's


def _steps(step: Any) -> list[str]:
    match step:
        case {"type": "Sequence", "pretokenizers": list(steps)}:
            return [name for each in steps for name in _steps(each)]
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return ["gpt-2"] * step.get("use_regex", True)
        case {"type": "Digits", "individual_digits": True}:
            return ["digits"]
        case {"type": "Split", "pattern": {"Regex": str(pattern)}}:
            if (step.get("behavior"), step.get("invert", False)) in (("Isolated", False), ("Removed", True)):
                return [pattern]
    return ["unknown"]


def _from_json(data: bytes) -> Vocabulary:
    whole = decode_json(data, "tokenizer.json")
    model = whole["model"]
    pairs = [each.split(" ") if isinstance(each, str) else each for each in model.get("merges", [])]
    if model.get("type", "BPE") == "BPE" and model.get("byte_fallback"):
        scores = {"".join(pair): -float(rank) for rank, pair in reversed(list(enumerate(pairs)))}
        kinds = {f"<0x{byte:02X}>": BYTE for byte in range(256)} | {model.get("unk_token"): UNKNOWN}
        return Vocabulary(
            {i: (t, kinds.get(t, NORMAL), scores.get(t, -1e9)) for t, i in model["vocab"].items()}
        )
    split = _SPLITS.get((tuple(_steps(whole.get("pre_tokenizer"))), bool(model.get("ignore_merges"))))
    normalizer = whole.get("normalizer") or {
        "type": "NFC"
    }  # llama.cpp has none, and most text is NFC already
    if not split or not pairs or (normalizer.get("type") != "NFC" and normalizer.get("normalizers") != []):
        raise InputError(
            "This tokenizer splits text in a way whose name in llama.cpp is unknown, and a guess would give "
            "other tokens. Export another format, or name a known tokenizer with --tokenizer-path."
        )
    return Vocabulary(
        {i: (t, NORMAL, 0.0) for t, i in model["vocab"].items()}, split, list(map(" ".join, pairs))
    )


def _from_sentencepiece(data: bytes) -> Vocabulary:
    from sentencepiece import SentencePieceProcessor

    model = SentencePieceProcessor(model_proto=data)
    tests = {
        UNKNOWN: model.is_unknown,
        CONTROL: model.is_control,
        UNUSED: model.is_unused,
        BYTE: model.is_byte,
    }
    kinds = [
        next((kind for kind, test in tests.items() if test(i)), NORMAL) for i in range(model.vocab_size())
    ]
    return Vocabulary({i: (model.id_to_piece(i), kind, model.get_score(i)) for i, kind in enumerate(kinds)})


def read(model: Pretrained) -> Vocabulary:
    tokenizer = model.tokenizer
    files = model.standard_files
    if "tokenizer.json" in files:
        found = _from_json(files["tokenizer.json"])
    else:
        data = files["tokenizer.model"]
        found = _from_json(data) if data.lstrip().startswith(b"{") else _from_sentencepiece(data)
    taken = {text for text, _, _ in found.pieces.values()} | set(tokenizer.added.values())
    for i, text in tokenizer.added.items():
        if found.pieces.get(i, ("", 0, 0))[1] == UNKNOWN:
            continue
        if text in tokenizer.controls or _LOOKS_SPECIAL.fullmatch(text):
            found.pieces[i] = (text, CONTROL, 0.0)
            continue
        spelling = text if found.merges else _with_leading_spaces(text)
        found.pieces[i] = (text if spelling in taken else spelling, USER_DEFINED, 0.0)
    return found


def _with_leading_spaces(text: str) -> str:
    """SentencePiece spells a space as a low bar, but llama.cpp looks for added tokens in the raw text.

    Gemma's runs of spaces are such tokens. A bar inside a marker is a character like any other.
    """
    rest = text.lstrip("▁")
    return " " * (len(text) - len(rest)) + rest


def _write_framing(writer: Any, tokenizer: Tokenizer, rows: int) -> None:
    """Say what goes around a text. As in llama.cpp's converter, tokenizer_config.json's flags win."""
    has_bos = tokenizer.bos_id is not None and tokenizer.bos_id < rows
    if has_bos:
        writer.add_bos_token_id(tokenizer.bos_id)
    adds_bos = tokenizer.options.get("add_bos_token", tokenizer.prefix == [tokenizer.bos_id])
    writer.add_add_bos_token(has_bos and adds_bos)
    adds_eos = tokenizer.options.get("add_eos_token", tokenizer.appends_eos)
    writer.add_add_eos_token(adds_eos and tokenizer.named_id("eos_token") in tokenizer.stop_ids)


def _write_stops(writer: Any, tokenizer: Tokenizer, rows: int) -> None:
    stops = [i for i in tokenizer.ordered_stop_ids if i < rows]
    if not stops:
        return
    writer.add_eos_token_id(stops[0])
    writer.add_array("tokenizer.ggml.eos_token_ids", stops)  # Ollama reads this list.
    others = stops[1:]
    if len(others) > 2:
        others = [i for i in others if tokenizer.added.get(i) not in _STOPS_BY_TEXT]
    for add, token in zip((writer.add_eot_token_id, writer.add_eom_token_id), others, strict=False):
        add(token)
    if others[2:]:
        log.warning("GGUF names three stop tokens, so llama.cpp may not stop at the ids %s.", others[2:])


def _write_chat_templates(writer: Any, tokenizer: Tokenizer) -> None:
    """The gguf package would list the names in an order that changes from run to run."""
    named = {re.sub("[^A-Za-z0-9]", "_", name): text for name, text in tokenizer.chat_templates.items()}
    if default := named.pop("default", None):
        writer.add_chat_template(default)
    for name in sorted(named):
        writer.add_string(f"tokenizer.chat_template.{name}", named[name])
    if named:
        writer.add_array("tokenizer.chat_templates", sorted(named))


def write(writer: Any, model: Pretrained) -> None:
    found, tokenizer, rows = read(model), model.tokenizer, model.config.vocab_size
    texts, kinds, scores = zip(
        *(found.pieces.get(i, (f"[PAD{i}]", UNUSED, -1e9)) for i in range(rows)), strict=True
    )
    writer.add_tokenizer_model("gpt2" if found.merges else "llama")
    writer.add_tokenizer_pre(found.split)
    writer.add_token_list(texts)
    writer.add_token_types(kinds)
    if found.merges:
        writer.add_token_merges(found.merges)
    else:
        writer.add_token_scores(scores)
        writer.add_add_space_prefix(texts[tokenizer.encode("a", bos=False)[0]].startswith("▁"))
    if UNKNOWN in kinds:
        writer.add_unk_token_id(kinds.index(UNKNOWN))
    _write_framing(writer, tokenizer, rows)
    _write_stops(writer, tokenizer, rows)
    _write_chat_templates(writer, tokenizer)
