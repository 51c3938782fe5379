"""Laying the tokenizer that was saved with an adapter, or named by the user, over a model's own."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from qtool.errors import InputError
from qtool.system.text import decode_json
from qtool.tokenizers.files import LOADABLE, MODEL_CONFIGS, VOCABULARY_FILES, template_name, with_replacement
from qtool.tokenizers.merges import with_tokenizer_json
from qtool.tokenizers.portable import json_file, template_field
from qtool.tokenizers.settings import read_chat_templates, read_settings, read_stop_ids
from qtool.tokenizers.tokenizer import load


def _with_field(files: Mapping[str, bytes], name: str, key: str, value: object) -> dict[str, bytes]:
    """Return the files, with one field of the JSON file `name` set."""
    fields = decode_json(files[name], name) if name in files else {}
    return {**files, name: json_file({**fields, key: value})}


def with_adapter_files(base: Mapping[str, bytes], adapter: Mapping[str, bytes]) -> dict[str, bytes]:
    """Return the tokenizer files of a model and its adapter.

    An adapter that holds a whole tokenizer gives what transformers would load from its folder, with nothing
    of the base's. One that holds a part takes the rest from the base.
    """
    adapter = with_tokenizer_json(adapter)
    has_vocabulary = any(name in adapter for name in LOADABLE)
    has_config = "tokenizer_config.json" in adapter
    has_template = "default" in read_chat_templates(adapter)
    is_whole = has_config and (has_vocabulary or "vocab.json" in adapter)

    stale: set[str] = set()  # These files of the base would contradict the adapter's.
    if has_vocabulary:
        stale.update(VOCABULARY_FILES)
    if has_vocabulary and has_config:
        stale.add("added_tokens.json")
    if has_config:
        stale.add("special_tokens_map.json")
    if has_template or is_whole:
        stale.update(filter(template_name, base))
        stale.add("chat_template.json")
    files = {name: data for name, data in base.items() if name not in stale}
    files.update({name: data for name, data in adapter.items() if name != "config.json"})

    # The adapter's configs have replaced the base's, but what they leave unsaid still comes from the base.
    if has_config and not has_template and not is_whole:
        templates = read_chat_templates(base)
        if templates:
            files = _with_field(files, "tokenizer_config.json", "chat_template", template_field(templates))
    if "generation_config.json" in adapter:
        own_stops = read_stop_ids({"generation_config.json": adapter["generation_config.json"]})
        if not own_stops and read_stop_ids(base):
            files = _with_field(files, "generation_config.json", "eos_token_id", read_stop_ids(base))
    return _with_new_eos(with_tokenizer_json(files), base)


def replace_files(files: Mapping[str, bytes], tokenizer_path: Path | None) -> dict[str, bytes]:
    """Return a model's tokenizer files, with the tokenizer that the user named, if any, in their place."""
    replaced = with_tokenizer_json(with_replacement(files, tokenizer_path))
    if tokenizer_path is None:
        return replaced
    if "generation_config.json" not in files and read_stop_ids(files):
        replaced.pop("generation_config.json", None)  # It would overrule the model's config.json.
    return _with_new_eos(replaced, files)


def _eos_token(files: Mapping[str, bytes]) -> str | None:
    """Return the text of the tokenizer's EOS. Settings that were replaced need not be readable."""
    with suppress(InputError):
        settings = read_settings({name: data for name, data in files.items() if name not in MODEL_CONFIGS})
        return settings.named.get("eos_token")
    return None


def _with_new_eos(files: Mapping[str, bytes], original: Mapping[str, bytes]) -> dict[str, bytes]:
    """If `files` name another EOS than the model's `original` files do, make it a stop token.

    The earlier stop tokens stay. That is what transformers' Trainer does to the model that it trains, and
    PEFT does not save the result.
    """
    stops = read_stop_ids(files)
    if not stops or _eos_token(files) in (None, _eos_token(original)):
        return dict(files)
    eos = load(files).named_id("eos_token")
    if eos is None or eos in stops:
        return dict(files)
    return _with_field(files, "generation_config.json", "eos_token_id", [eos, *stops])
