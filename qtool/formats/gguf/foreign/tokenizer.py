"""A tokenizer's files from a GGUF's metadata. They give the tokens that llama.cpp gives."""

import logging
import re
from enum import IntEnum
from typing import Annotated, Any

from pydantic import Field

from qtool.errors import InputError, option
from qtool.formats.gguf import pre_tokenizers, special_tokens
from qtool.formats.gguf.carried import MERGES_KEY, TOKENS_KEY, compact_json
from qtool.formats.gguf.foreign.settings import checked
from qtool.formats.gguf.header import Header
from qtool.tokenizers.convert import PIECE_DECODER, PREPEND_BAR, SPACE_TO_BAR, merges_by_score
from qtool.tokenizers.files import TEMPLATE_FOLDER

log = logging.getLogger(__name__)

_TEMPLATE_KEY = "tokenizer.chat_template"
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
# Each of these changes the text before it is split.
_REFUSED = (
    "remove_extra_whitespaces",
    "precompiled_charsmap",
    "normalizer.lowercase",
    "normalizer.strip_accents",
    "metaspace.prepend_scheme",
)


class _Type(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4


def _unknown(header: Header, what: str) -> InputError:
    return InputError(
        f"{header.path} has {what}, which qtool does not know, and a guess would give other tokens. "
        f"Name the original model's tokenizer with {option('tokenizer_path')}."
    )


def _is_filler(text: str, token_id: int) -> bool:
    """The converter makes up such a token for each row of the embedding that has none."""
    return text == f"[PAD{token_id}]"


class Vocabulary:
    def __init__(self, header: Header) -> None:
        self._header = header
        self._model = self._setting("model", str, "none")
        self._pre = self._setting("pre", str, "default")
        tokens = checked(header, TOKENS_KEY, list[str], [])
        self._types = self._for_each_token("token_type", int, _Type.NORMAL, len(tokens))
        while tokens and _is_filler(tokens[-1], len(tokens) - 1):
            tokens.pop()
        self._tokens: list[str] = tokens
        # llama.cpp makes these control tokens, because many files give them another type by mistake.
        ids = {text: token_id for token_id, text in enumerate(tokens)}
        self._stops_by_text = [ids[text] for text in special_tokens.stops_among(ids)]
        for token_id in self._stops_by_text:
            self._types[token_id] = _Type.CONTROL
        self._adds_space = self._model == "llama" and self._setting("add_space_prefix", bool, True)

    def _setting(self, key: str, annotation: Any, default: Any) -> Any:
        return checked(self._header, f"tokenizer.ggml.{key}", annotation, default)

    def _for_each_token(self, key: str, kind: type, default: float, count: int) -> list[Any]:
        annotation = Annotated[list[kind], Field(min_length=count)]  # type: ignore[valid-type]
        return list(self._setting(key, annotation, [default] * count))

    def _id(self, role: str) -> int | None:
        default = _SENTENCEPIECE_IDS.get(role) if self._model == "llama" else None
        token_id = self._setting(f"{role}_token_id", int, default)
        return token_id if token_id in range(len(self._tokens)) else None

    def special_ids(self) -> dict[str, Any]:
        """Return the ids as config.json and generation_config.json have them."""
        return {
            "bos_token_id": self._id("bos"),
            "eos_token_id": self._stop_ids() or None,
            "pad_token_id": self._id("padding"),
        }

    def _stop_ids(self) -> list[int]:
        stated = [*map(self._id, ("eos", "eot", "eom")), *self._setting("eos_token_ids", list[int], [])]
        ids = [token_id for token_id in [*stated, *self._stops_by_text] if token_id is not None]
        return list(dict.fromkeys(token_id for token_id in ids if 0 <= token_id < len(self._tokens)))

    def settings_files(self) -> dict[str, bytes]:
        """Return the files that do not depend on how text is split."""
        generation = self.special_ids()
        if suppressed := self._setting("suppress_tokens", list[int], []):
            generation["suppress_tokens"] = suppressed
        config: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast"}
        for key, role in _ROLES.items():
            token_id = self._id(role)
            # Naming a token here makes it special, which an ordinary one must become only if it is used so.
            if token_id is not None and (self._types[token_id] != _Type.NORMAL or role in ("bos", "eos")):
                config[key] = self._tokens[token_id]
        files = {
            "generation_config.json": compact_json(generation),
            "tokenizer_config.json": compact_json(config),
        }
        for key in self._header.metadata:
            if key == _TEMPLATE_KEY:
                files["chat_template.jinja"] = self._template(key).encode()
            elif named := re.fullmatch(rf"{_TEMPLATE_KEY}\.(\w+)", key):
                files[f"{TEMPLATE_FOLDER}/{named[1]}.jinja"] = self._template(key).encode()
        return files

    def _template(self, key: str) -> str:
        """llama.cpp puts BOS before a chat as before any text, so Unsloth takes it out of the template."""
        template: str = checked(self._header, key, str)
        bos_id = self._added_bos_id()
        if bos_id is None or "bos_token" in template or self._tokens[bos_id] in template:
            return template
        return "{{ bos_token }}" + template

    def _added_bos_id(self) -> int | None:
        """Return the id that goes before every text, if one does."""
        usually_adds_bos = self._model == "llama" or pre_tokenizers.adds_bos(self._pre)
        adds_bos = self._model == "gemma4" or self._setting("add_bos_token", bool, usually_adds_bos)
        return self._id("bos") if adds_bos else None

    def tokenizer_json(self) -> bytes:
        if self._model not in ("gpt2", "llama", "gemma4") or not self._tokens:
            raise _unknown(self._header, f"the tokenizer '{self._model}'")
        for key in _REFUSED:
            if self._setting(key, Any, None):
                raise _unknown(self._header, f"the setting tokenizer.ggml.{key}")
        texts = [self._spelling(token_id) for token_id in range(len(self._tokens))]
        if len(set(texts)) < len(texts):
            raise _unknown(self._header, "a vocabulary with two tokens that are spelled alike")
        vocabulary = {text: token_id for token_id, text in enumerate(texts) if not _is_filler(text, token_id)}
        steps = self._on_bytes() if self._model == "gpt2" else self._on_characters(vocabulary)
        steps["model"] |= {"type": "BPE", "vocab": vocabulary}
        around = {"added_tokens": self._added_tokens(texts), "post_processor": self._post_processor(texts)}
        return compact_json({"version": "1.0", **around, **steps})

    def _spelling(self, token_id: int) -> str:
        """The converter turns the bars of SentencePiece's added tokens into spaces."""
        text = self._tokens[token_id]
        has_bars = self._model != "gpt2" and not self._adds_space
        return text.replace(" ", "▁") if has_bars and self._types[token_id] == _Type.USER_DEFINED else text

    def _stated_merges(self) -> list[list[str]]:
        """As in llama.cpp, the left half is never empty, so it may be a space."""
        merges = checked(self._header, MERGES_KEY, list[str])
        cuts = (merge.index(" ", 1) for merge in merges)
        return [[merge[:cut], merge[cut + 1 :]] for merge, cut in zip(merges, cuts, strict=True)]

    def _on_bytes(self) -> dict[str, Any]:
        splitting = pre_tokenizers.splitting_of(self._pre)
        if splitting is None:
            raise _unknown(self._header, f"the pre-tokenizer '{self._pre}'")
        if self._pre == "default":
            log.warning(
                "%s does not say how its text is split, so that is guessed as llama.cpp guesses it. "
                "For the model's own tokens, name its tokenizer with %s.",
                self._header.path.name,
                option("tokenizer_path"),
            )
        pre_tokenizer, ignores_merges = splitting
        return {
            "normalizer": {"type": "NFC"} if self._setting("normalizer.nfc", bool, False) else None,
            "pre_tokenizer": pre_tokenizer,
            "decoder": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True},
            "model": {"merges": self._stated_merges(), "ignore_merges": ignores_merges},
        }

    def _on_characters(self, vocabulary: dict[str, int]) -> dict[str, Any]:
        if self._model == "gemma4":
            merges = self._stated_merges()
        else:
            scores = self._for_each_token("scores", float, 0.0, len(self._tokens))
            merged = (_Type.NORMAL, _Type.USER_DEFINED)
            pieces = {
                text: scores[index] for text, index in vocabulary.items() if self._types[index] in merged
            }
            merges = merges_by_score(pieces, vocabulary)
        unknown_id = self._id("unknown")
        unknown = None if unknown_id is None else self._spelling(unknown_id)
        normalizer: dict[str, Any] = SPACE_TO_BAR
        decoder: dict[str, Any] = PIECE_DECODER
        if self._adds_space:
            normalizer = {"type": "Sequence", "normalizers": [PREPEND_BAR, SPACE_TO_BAR]}
            strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
            decoder = {"type": "Sequence", "decoders": [*decoder["decoders"], strip]}
        return {
            "normalizer": normalizer,
            "decoder": decoder,
            "model": {"merges": merges, "byte_fallback": True, "fuse_unk": True, "unk_token": unknown},
        }

    def _added_tokens(self, texts: list[str]) -> list[dict[str, Any]]:
        strips = special_tokens.is_named_phi3(checked(self._header, "general.name", str, ""))
        return [
            {
                "id": token_id,
                "content": text,
                "special": kind != _Type.USER_DEFINED,
                "normalized": text != self._tokens[token_id],  # It is then found once the spaces are bars.
                "rstrip": strips and text not in special_tokens.PHI3_KEEPS_SPACE,
                "lstrip": False,
                "single_word": False,
            }
            for token_id, (text, kind) in enumerate(zip(texts, self._types, strict=False))
            if kind in (_Type.UNKNOWN, _Type.CONTROL, _Type.USER_DEFINED)
        ]

    def _post_processor(self, texts: list[str]) -> dict[str, Any] | None:
        bos_id = self._added_bos_id()
        eos_id = self._id("eos") if self._setting("add_eos_token", bool, False) else None
        ids = {texts[token_id]: token_id for token_id in (bos_id, eos_id) if token_id is not None}
        if not ids:
            return None

        def around(sequence: str) -> list[dict[str, Any]]:
            pieces = [{"Sequence": {"id": sequence, "type_id": 0}}]
            if bos_id is not None:
                pieces.insert(0, {"SpecialToken": {"id": texts[bos_id], "type_id": 0}})
            if eos_id is not None:
                pieces.append({"SpecialToken": {"id": texts[eos_id], "type_id": 0}})
            return pieces

        return {
            "type": "TemplateProcessing",
            "single": around("A"),
            "pair": around("A") + around("B"),
            "special_tokens": {
                text: {"id": text, "ids": [each], "tokens": [text]} for text, each in ids.items()
            },
        }
