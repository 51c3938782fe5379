"""The files that servers expect of a tokenizer, for one that came without them, as Meta's do."""

import json
from collections.abc import Mapping
from typing import Any

from qtool.tokenizers.files import find_vocabulary
from qtool.tokenizers.portable import template_field
from qtool.tokenizers.tokenizer import Tokenizer


def standard_files(files: Mapping[str, bytes], tokenizer: Tokenizer) -> dict[str, bytes]:
    """Return the files, with any that are missing. `tokenizer` is the one that they hold."""
    vocabulary_file, kind = find_vocabulary(files)
    generation_config = {"bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.ordered_stop_ids}
    tokenizer_config = _tokenizer_config(tokenizer, is_sentencepiece=kind == "sentencepiece")
    made = {
        "generation_config.json": json.dumps(generation_config, indent=2),
        "tokenizer_config.json": json.dumps(tokenizer_config, indent=2),
    }
    if tokenizer.chat_template and "tokenizer_config.json" not in files:
        made["chat_template.jinja"] = tokenizer.chat_template
    if kind == "tiktoken":
        made["tokenizer.json"] = _tokenizer_json_from_ranks(
            vocabulary_file, files[vocabulary_file], tokenizer
        )
    return {name: text.encode() for name, text in made.items()} | dict(files)


def _tokenizer_config(tokenizer: Tokenizer, *, is_sentencepiece: bool) -> dict[str, Any]:
    config: dict[str, Any] = {
        "tokenizer_class": "LlamaTokenizer" if is_sentencepiece else "PreTrainedTokenizerFast",
        "add_bos_token": bool(tokenizer.prefix),
        "legacy": True,
    }
    for key in ("bos_token", "eos_token"):
        token_id = tokenizer.named_id(key)
        if token_id is not None:
            config[key] = tokenizer.added[token_id]
    if tokenizer.chat_templates:
        config["chat_template"] = template_field(tokenizer.chat_templates)
    return config


def _tokenizer_json_from_ranks(file_name: str, data: bytes, tokenizer: Tokenizer) -> str:
    """Return the text of a tokenizer.json that encodes as Llama 3's tiktoken file does."""
    import tokenizers
    from tokenizers import decoders, models, pre_tokenizers, processors

    from qtool.tokenizers.tiktoken_ranks import PATTERN, read_ranks
    from qtool.tokenizers.tokenizer_json import BYTE_OF_CHARACTER

    character_of_byte = {byte: character for character, byte in BYTE_OF_CHARACTER.items()}
    ranks = {}
    for token, rank in read_ranks(file_name, data).items():
        spelling = "".join([character_of_byte[byte] for byte in token])
        ranks[spelling] = rank

    converted = tokenizers.Tokenizer(models.BPE(ranks, _merges(ranks), ignore_merges=True))
    split = pre_tokenizers.Split(tokenizers.Regex(PATTERN), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    converted.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    converted.decoder = decoders.ByteLevel()
    converted.add_special_tokens([text for _, text in sorted(tokenizer.added.items())])
    if tokenizer.prefix:
        bos_id = tokenizer.prefix[0]
        bos = tokenizer.added[bos_id]
        converted.post_processor = processors.TemplateProcessing(
            single=[bos, "$A"], special_tokens=[(bos, bos_id)]
        )
    return converted.to_str()


def _merges(ranks: Mapping[str, int]) -> list[tuple[str, str]]:
    """Return BPE's merges. Any two tokens that make a third are a merge, ranked as that third is."""
    merges = []
    for token in ranks:
        for cut in range(1, len(token)):
            left = token[:cut]
            right = token[cut:]
            if left in ranks and right in ranks:
                merges.append((left, right))
    return sorted(merges, key=lambda pair: (ranks[pair[0] + pair[1]], ranks[pair[0]], ranks[pair[1]]))
