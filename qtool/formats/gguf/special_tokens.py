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

# In the chats of gpt-oss and of Solar, a pair of these ends a turn, and <|end|> ends only the thoughts.
_GPT_OSS_STOPS = ("<|return|>", "<|call|>")
_SOLAR_STOPS = ("<|flush|>", "<|calls|>")
_GEMMA_STOPS = ("<eos>", "<turn|>", "<|tool_response>")
_LATER_STOPS = (*_GPT_OSS_STOPS, *_SOLAR_STOPS, *_GEMMA_STOPS, "<｜end▁of▁sentence｜>")


def stops_among(tokens: Collection[str]) -> list[str]:
    """Return the tokens at which a recent llama.cpp stops, whatever type the file gives them."""
    stops = [text for text in (*STOPS_BY_TEXT, *_LATER_STOPS) if text in tokens]
    if any(set(pair) <= set(stops) for pair in (_GPT_OSS_STOPS, _SOLAR_STOPS)):
        return [text for text in stops if text != "<|end|>"]
    return stops


def is_named_phi3(name: str) -> bool:
    return "phi-3" in name.lower() or "phi3" in name.lower()
