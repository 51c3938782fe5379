"""The small files that a GGUF of qtool's carries, so that qtool reads it back exactly.

They are the manifest, config.json, the tokenizer, and a `Place` for each tensor, in a zip under the key
`qtool.files`. The zip is in base64, cut into an array of short strings. Early files have just one.

The vocabulary is not carried twice. tokenizer.json is stored without the tokens and merges that the file's
metadata has.
"""

import base64
import io
import json
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

from qtool.formats.artifact import bundle, unzip
from qtool.formats.gguf.header import Header
from qtool.formats.gguf.pre_tokenizers import merge_pairs
from qtool.system.text import decode_json

KEY = "qtool.files"
PLACES = "tensors.json"
TOKENS_KEY = "tokenizer.ggml.tokens"
MERGES_KEY = "tokenizer.ggml.merges"

_TOKENIZER = "tokenizer.json"
_SHORT_TOKENIZER = "tokenizer.short.json"
# Hugging Face's parser fails on a string much over 500 kB, and Ollama on one over 16 MiB.
_STRING_LENGTH = 1 << 15


def compact_json(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


def as_strings(files: Mapping[str, bytes]) -> list[str]:
    """Return the value of `KEY` that carries these files."""
    text = base64.b64encode(bundle(files)).decode()
    return [text[start : start + _STRING_LENGTH] for start in range(0, len(text), _STRING_LENGTH)]


def stored_files(header: Header) -> dict[str, bytes]:
    """Return the files as they are stored, where the tokenizer may be short."""
    return unzip(io.BytesIO(base64.b64decode("".join(header.metadata[KEY]))), header.path)


def with_short_tokenizer(
    files: Mapping[str, bytes], tokens: Sequence[str], merges: Sequence[str]
) -> dict[str, bytes]:
    """Return the files with a short tokenizer.json, if the metadata's tokens and merges give it back."""
    if _TOKENIZER not in files:
        return dict(files)
    whole = decode_json(files[_TOKENIZER], _TOKENIZER)
    try:
        short = whole | {"model": _short_model(whole["model"], tokens, merges)}
        if _whole_model(short["model"], tokens, merges) != whole["model"]:
            return dict(files)
    except (LookupError, AttributeError):  # The ids have gaps, or the model is no BPE.
        return dict(files)
    others = {name: data for name, data in files.items() if name != _TOKENIZER}
    return others | {_SHORT_TOKENIZER: compact_json(short)}


def whole_tokenizer(files: Mapping[str, bytes], header: Header) -> dict[str, bytes]:
    """Return the file that `with_short_tokenizer` shortened, if it did."""
    if _SHORT_TOKENIZER not in files:
        return {}
    short = decode_json(files[_SHORT_TOKENIZER], header.path)
    model = _whole_model(short["model"], header.metadata[TOKENS_KEY], header.metadata.get(MERGES_KEY, []))
    return {_TOKENIZER: compact_json(short | {"model": model})}


def _short_model(model: dict[str, Any], tokens: Sequence[str], merges: Sequence[str]) -> dict[str, Any]:
    """The metadata of SentencePiece has no merges. Each is then kept as the token it makes, and a cut."""
    ids = model["vocab"]
    respelled = [[token_id, text] for text, token_id in ids.items() if tokens[token_id] != text]
    short_merges: dict[str, Any] = {"joined": any(isinstance(merge, str) for merge in model["merges"])}
    if not merges:
        pairs = merge_pairs(model)
        made = [ids[left + right] for left, right in pairs]
        short_merges["steps"] = [later - earlier for earlier, later in pairwise([0, *made])]
        short_merges["cuts"] = [len(left) for left, _ in pairs]
    return model | {"vocab": {"count": len(ids), "respelled": respelled}, "merges": short_merges}


def _whole_model(model: dict[str, Any], tokens: Sequence[str], merges: Sequence[str]) -> dict[str, Any]:
    texts = list(tokens[: model["vocab"]["count"]])
    for token_id, text in model["vocab"]["respelled"]:
        texts[token_id] = text
    short_merges = model["merges"]
    if "steps" in short_merges:
        made = zip(accumulate(short_merges["steps"]), short_merges["cuts"], strict=True)
        pairs = [[texts[token_id][:cut], texts[token_id][cut:]] for token_id, cut in made]
    else:
        pairs = [merge.split(" ") for merge in merges]
    return model | {
        "vocab": {text: token_id for token_id, text in enumerate(texts)},
        "merges": [" ".join(pair) for pair in pairs] if short_merges["joined"] else pairs,
    }
