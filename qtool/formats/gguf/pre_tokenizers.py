"""llama.cpp's names for the ways that a BPE tokenizer splits text before it merges.

A GGUF holds only that name, and llama.cpp has the patterns in its code. So the tokenizer's own steps must be
exactly those of a known name.
"""

from typing import Any

from qtool.tokenizers.tiktoken_ranks import PATTERN as LLAMA3_PATTERN

_QWEN2_PATTERN = LLAMA3_PATTERN.replace("{1,3}", "")  # It takes digits one at a time, and not in threes.
# Qwen3.5 keeps combining marks with their letters.
_QWEN35_PATTERN = _QWEN2_PATTERN.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")

# GPT-4o and Mistral's Tekken split a word where its case changes.
_WORD_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_ENDS_IN_LOWER = f"{_WORD_PREFIX}{_UPPER}*{_LOWER}+"
_STARTS_IN_UPPER = f"{_WORD_PREFIX}{_UPPER}+{_LOWER}*"
_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_PUNCTUATION_OR_SPACE = r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT4O_PATTERN = "|".join(
    [_ENDS_IN_LOWER + _CONTRACTION, _STARTS_IN_UPPER + _CONTRACTION, r"\p{N}{1,3}", _PUNCTUATION_OR_SPACE]
)
_TEKKEN_PATTERN = "|".join([_ENDS_IN_LOWER, _STARTS_IN_UPPER, r"\p{N}", _PUNCTUATION_OR_SPACE])

_GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
# llama.cpp splits so where a file does not say how.
_GUESSED_STEPS = (r"[\p{P}\$\+<=>\^~\|]+", _GPT2_PATTERN, r"\p{N}+", "[0-9][0-9][0-9]")

# A key is the steps, and `ignore_merges`, which is whether a word that is a token skips the merges.
_NAMES = {
    (("gpt-2",), False): "gpt-2",
    (("digits", "gpt-2"), False): "smollm",
    ((LLAMA3_PATTERN,), True): "llama-bpe",
    ((LLAMA3_PATTERN,), False): "dbrx",
    ((_QWEN2_PATTERN,), False): "qwen2",
    ((_QWEN35_PATTERN,), False): "qwen35",
    ((_GPT4O_PATTERN,), False): "gpt-4o",
    ((_TEKKEN_PATTERN,), True): "tekken",
    (_GUESSED_STEPS, False): "default",
}
# These are llama.cpp's other names for each of those.
_SYNONYMS = {
    "gpt-2": "phi-2 mpt olmo jais trillion granite-docling gigachat a.x-4.0 mellum exaone4",
    "smollm": "starcoder refact command-r codeshell exaone minerva-7b mellum2",
    "llama-bpe": "llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 glm4 glm5",
    "dbrx": "smaug-bpe chatglm-bpe",
    "qwen2": "deepseek-r1-qwen kormo megrez stablelm2 hunyuan solar-open",
    "gpt-4o": "llama4 kanana2 minimax-m2",
    "tekken": "pixtral",
}


def _usual_name(name: str) -> str:
    return next((usual for usual, others in _SYNONYMS.items() if name in others.split()), name)


def adds_bos(name: str) -> bool:
    """Tell whether llama.cpp puts BOS before a text, where the file does not say."""
    return _usual_name(name) in ("llama-bpe", "tekken") and not name.startswith("glm")


def splitting_of(name: str) -> tuple[dict[str, Any], bool] | None:
    """Return tokenizer.json's `pre_tokenizer` and `ignore_merges` for one of llama.cpp's names."""
    found = next((key for key, known in _NAMES.items() if known == _usual_name(name)), None)
    if found is None:
        return None
    steps, ignores_merges = found
    parts: list[dict[str, Any]] = []
    for step in steps:
        if step == "digits":
            parts.append({"type": "Digits", "individual_digits": True})
        elif step != "gpt-2":
            parts.append(
                {"type": "Split", "pattern": {"Regex": step}, "behavior": "Isolated", "invert": False}
            )
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    parts.append(to_bytes | {"use_regex": "gpt-2" in steps})
    return {"type": "Sequence", "pretokenizers": parts}, ignores_merges


def llama_cpp_name(tokenizer_json: dict[str, Any]) -> str | None:
    """Return the value of `tokenizer.ggml.pre`, or None if llama.cpp cannot split text as this does."""
    # llama.cpp has no normalizer. NFC is let through, because most text is in that form already.
    normalizer = tokenizer_json.get("normalizer")
    if normalizer and normalizer.get("type") != "NFC" and normalizer.get("normalizers") != []:
        return None
    steps = tuple(_steps(tokenizer_json.get("pre_tokenizer")))
    ignores_merges = bool(tokenizer_json["model"].get("ignore_merges"))
    if (steps, ignores_merges) in _NAMES:
        return _NAMES[steps, ignores_merges]
    other = _NAMES.get((steps, not ignores_merges))
    return other if other and _merges_reach_every_token(tokenizer_json) else None


def merge_pairs(model: dict[str, Any]) -> list[tuple[str, str]]:
    """Return a BPE model's merges, which tokenizer.json spells in two ways."""
    pairs: list[Any] = [
        tuple(merge.split(" ") if isinstance(merge, str) else merge) for merge in model.get("merges", [])
    ]
    return pairs


def _merges_reach_every_token(tokenizer_json: dict[str, Any]) -> bool:
    """Tell whether merging a token's own text always gives that token. `ignore_merges` then changes nothing.

    That is true of gpt-oss's tokenizer, which sets the flag although llama.cpp's name for it does not.
    """
    from tokenizers.models import BPE

    model = tokenizer_json["model"]
    added = {token["content"] for token in tokenizer_json.get("added_tokens", [])}
    merging = BPE(model["vocab"], merge_pairs(model))
    return all(len(merging.tokenize(text)) == 1 for text in model["vocab"] if text not in added)


def only_marks_spaces(tokenizer_json: dict[str, Any]) -> bool:
    """Tell whether the merges see the whole text, with nothing changed but its spaces, as in Gemma 4."""
    marks_spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    match tokenizer_json.get("pre_tokenizer"):
        case None | {"type": "Split", "pattern": {"String": " "}}:  # No space is left for this to split at.
            return bool(tokenizer_json.get("normalizer") == marks_spaces)
    return False


def _steps(pre_tokenizer: Any) -> list[str]:
    """Return each step that splits text, as its pattern or as a name."""
    match pre_tokenizer:
        case {"type": "Sequence", "pretokenizers": list(parts)}:
            return [step for part in parts for step in _steps(part)]
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return ["gpt-2"] if pre_tokenizer.get("use_regex", True) else []
        case {"type": "Digits", "individual_digits": True}:
            return ["digits"]
        case {"type": "Split", "pattern": {"Regex": str(pattern)}}:
            behavior = (pre_tokenizer.get("behavior"), pre_tokenizer.get("invert", False))
            if behavior in (("Isolated", False), ("Removed", True)):  # Both make a piece of each match.
                return [pattern]
    return ["unknown"]
