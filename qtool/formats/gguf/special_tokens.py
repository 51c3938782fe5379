"""What llama.cpp assumes of a token from its text, or from the model's name."""

from collections.abc import Collection

STOPS_BY_TEXT = (
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
)
"""Every build of llama.cpp stops at these, so they need none of the file's three stop ids."""

PHI3_KEEPS_SPACE = ("<unk>", "<s>", "<|endoftext|>")
"""With "phi3" in the model's name, every added token but these swallows the white space after it."""

_HARMONY_STOPS = ("<|return|>", "<|call|>")
_LATER_STOPS = (*_HARMONY_STOPS, "<eos>", "<turn|>", "<｜end▁of▁sentence｜>")


def stops_among(controls: Collection[str]) -> list[str]:
    """Return the control tokens at which a recent llama.cpp stops."""
    stops = [text for text in (*STOPS_BY_TEXT, *_LATER_STOPS) if text in controls]
    if set(_HARMONY_STOPS) <= set(stops):  # In gpt-oss's format, <|end|> ends only the model's thoughts.
        return [text for text in stops if text != "<|end|>"]
    return stops


def is_named_phi3(name: str) -> bool:
    return "phi-3" in name.lower() or "phi3" in name.lower()
