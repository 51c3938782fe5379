"""A tokenizer.json for a tokenizer that was saved as vocab.json and merges.txt, as with `use_fast=False`.

Those two files do not say how text is split. The tokenizer's class does.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from qtool.errors import InputError
from qtool.system.text import decode_json, decode_text
from qtool.tokenizers.files import LOADABLE, remedy
from qtool.tokenizers.settings import TokenizerSettings, read_settings

if TYPE_CHECKING:
    import tokenizers

_QWEN = "Qwen2Tokenizer"
_CLASSES = (_QWEN, "GPT2Tokenizer")
_QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def with_tokenizer_json(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Return the files, with the tokenizer.json that transformers would make if they have no other."""
    has_parts = files.keys() >= {"vocab.json", "merges.txt", "tokenizer_config.json"}
    if not has_parts or any(name in files for name in LOADABLE):
        return dict(files)
    config = decode_json(files["tokenizer_config.json"], "tokenizer_config.json")
    class_name = str(config.get("tokenizer_class")).removesuffix("Fast")
    if class_name not in _CLASSES:
        return dict(files)
    settings = read_settings(files)
    tokenizer = _bpe_tokenizer(files)
    _set_splitting(tokenizer, settings, is_qwen=class_name == _QWEN)
    _add_tokens(tokenizer, settings)
    return {**files, "tokenizer.json": tokenizer.to_str().encode()}


def _bpe_tokenizer(files: Mapping[str, bytes]) -> "tokenizers.Tokenizer":
    from tokenizers import Tokenizer, models

    vocabulary = decode_json(files["vocab.json"], "vocab.json")
    lines = decode_text(files["merges.txt"], "merges.txt").splitlines()
    merges = []
    for line in lines:
        if line and not line.startswith("#version"):
            left, _, right = line.partition(" ")
            merges.append((left, right))
    try:
        return Tokenizer(models.BPE(vocabulary, merges))
    except Exception as error:  # The library raises nothing narrower.
        raise InputError(f"vocab.json and merges.txt make no tokenizer: {error}. {remedy()}") from None


def _set_splitting(tokenizer: "tokenizers.Tokenizer", settings: TokenizerSettings, *, is_qwen: bool) -> None:
    from tokenizers import Regex, decoders, normalizers, pre_tokenizers

    adds_space = settings.options.get("add_prefix_space", False)
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=adds_space, use_regex=not is_qwen)
    tokenizer.decoder = decoders.ByteLevel()
    if is_qwen:
        split = pre_tokenizers.Split(Regex(_QWEN_PATTERN), "isolated")
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    else:
        tokenizer.pre_tokenizer = to_bytes


def _add_tokens(tokenizer: "tokenizers.Tokenizer", settings: TokenizerSettings) -> None:
    """Add the settings' tokens, and put BOS and EOS around a text where the settings ask for them."""
    from tokenizers import AddedToken, processors

    tokenizer.add_tokens([AddedToken(token.content, **token.flags) for token in settings.added])
    around = {
        key: settings.named[key]
        for key in ("bos_token", "eos_token")
        if key in settings.named and settings.options.get(f"add_{key}")
    }
    if around:
        # In the library's templates, $A stands for the text.
        order = (around.get("bos_token"), "$A", around.get("eos_token"))
        tokenizer.post_processor = processors.TemplateProcessing(
            single=[piece for piece in order if piece],
            special_tokens=[(text, tokenizer.token_to_id(text)) for text in sorted(set(around.values()))],
        )
