"""The short text on which every output is measured.

It is model-written, and lies outside the calibration corpus so that no model is ever calibrated on it. Its
passages are a story, code, a chat, arithmetic, an explanation, and sentences in five other languages.
"""

import datetime
import json
from pathlib import Path
from typing import Any

from qtool.errors import InputError
from qtool.models.pretrained import Pretrained
from qtool.tokenizers import Tokenizer

FILE = Path(__file__).with_name("held_out.jsonl")
PASSAGES = 6
PASSAGE_TOKENS = 128

# Some chat templates write the date. A fixed one keeps the measurement the same from day to day.
_TODAY = datetime.date(2025, 1, 1)


def sequences(model: Pretrained) -> list[list[int]]:
    """Return the token ids of each passage, leaving out any token that the embedding has no row for."""
    length = min(PASSAGE_TOKENS, model.outline.max_positions)
    found = []
    for line in FILE.read_text(encoding="utf-8").splitlines():
        ids = _encode(json.loads(line), model.tokenizer)
        known = [token for token in ids if token < model.outline.vocab_size]
        if known:
            found.append(known[:length])
    return found


def _encode(passage: dict[str, Any], tokenizer: Tokenizer) -> list[int]:
    if "text" in passage:
        return tokenizer.encode(passage["text"])
    try:
        return tokenizer.encode_chat(passage["messages"], add_generation_prompt=False, today=_TODAY)
    except InputError:
        # A base model has no chat template, so it reads the same words as plain text.
        return tokenizer.encode("\n\n".join(message["content"] for message in passage["messages"]))
