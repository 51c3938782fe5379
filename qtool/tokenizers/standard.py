"""The files that servers expect of a tokenizer, for one that came without them, as Meta's do."""

import json
from collections.abc import Mapping

from qtool.tokenizers.files import find_vocabulary
from qtool.tokenizers.portable import template_field
from qtool.tokenizers.tokenizer import Tokenizer


def standard_files(files: Mapping[str, bytes], tokenizer: Tokenizer) -> dict[str, bytes]:
    """`files`, and any that are missing."""
    name, kind = find_vocabulary(files)
    stops = {"bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.ordered_stop_ids}
    named = {
        key: tokenizer.added[i]
        for key in ("bos_token", "eos_token")
        if (i := tokenizer.named_id(key)) is not None
    }
    reader = "LlamaTokenizer" if kind == "sentencepiece" else "PreTrainedTokenizerFast"
    settings = {"tokenizer_class": reader, "add_bos_token": bool(tokenizer.prefix), "legacy": True, **named}
    if tokenizer.chat_templates:
        settings["chat_template"] = template_field(tokenizer.chat_templates)
    made = {
        "generation_config.json": json.dumps(stops, indent=2),
        "tokenizer_config.json": json.dumps(settings, indent=2),
    }
    if tokenizer.chat_template and "tokenizer_config.json" not in files:
        made["chat_template.jinja"] = tokenizer.chat_template
    if kind == "tiktoken":
        made["tokenizer.json"] = _from_ranks(name, files[name], tokenizer)
    return {name: text.encode() for name, text in made.items()} | dict(files)


def _from_ranks(name: str, data: bytes, tokenizer: Tokenizer) -> str:
    """Any two tokens that make a third are a merge, at that one's rank."""
    import tokenizers
    from tokenizers import decoders, models, pre_tokenizers, processors

    from qtool.tokenizers.tiktoken_ranks import PATTERN, read_ranks
    from qtool.tokenizers.tokenizer_json import BYTES

    letters = {byte: letter for letter, byte in BYTES.items()}
    ranks = {"".join(map(letters.__getitem__, token)): rank for token, rank in read_ranks(name, data).items()}
    cuts = ((token[:at], token[at:]) for token in ranks for at in range(1, len(token)))
    merges = [(left, right) for left, right in cuts if left in ranks and right in ranks]
    merges.sort(key=lambda pair: (ranks[pair[0] + pair[1]], ranks[pair[0]], ranks[pair[1]]))
    made = tokenizers.Tokenizer(models.BPE(ranks, merges, ignore_merges=True))
    split = pre_tokenizers.Split(tokenizers.Regex(PATTERN), "isolated")
    made.pre_tokenizer = pre_tokenizers.Sequence(
        [split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    made.decoder = decoders.ByteLevel()
    made.add_special_tokens([text for _, text in sorted(tokenizer.added.items())])
    if first := [(tokenizer.added[i], i) for i in tokenizer.prefix]:
        made.post_processor = processors.TemplateProcessing(single=[first[0][0], "$A"], special_tokens=first)
    return made.to_str()
