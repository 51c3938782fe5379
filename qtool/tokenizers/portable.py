"""A tokenizer's files as an output carries them.

They name no local path, they agree on the stop tokens, and transformers 4 and 5 read them alike.
A file that needs no change keeps its bytes.
"""

import json
import logging
import re
from collections.abc import Mapping
from typing import Any

from qtool.system.text import decode_json
from qtool.tokenizers.files import find_vocabulary, template_name
from qtool.tokenizers.settings_file import stop_ids_in
from qtool.tokenizers.tokenizer import Tokenizer

log = logging.getLogger(__name__)

# Fields with these names hold text, and a token such as "/think" only looks like a path.
_TEXT_KEY = re.compile(r"(tokens?|tokens_decoder|template|schema|stop_strings)$")
_PATH_KEY = re.compile(r"(^|_)(path|files?|dir)$")
# A path starts like /a, ~/a, ./a, ../a, C:\a or \\server.
_PATH_START = re.compile(r"(~|\.{1,2})?/.|[A-Za-z]:[/\\]|\\\\\w")
_CLASSES_OF_VERSION_5 = ("TokenizersBackend", "SentencePieceBackend", "PythonBackend")
# In transformers 4, these classes add BOS unless add_bos_token is false, whatever tokenizer.json says.
_CLASSES_THAT_ADD_BOS = ("LlamaTokenizer", "GemmaTokenizer")


def json_file(values: Mapping[str, Any]) -> bytes:
    return (json.dumps(values, indent=2) + "\n").encode()


def _is_path(key: str, value: Any) -> bool:
    if isinstance(value, list):
        return any(_is_path(key, item) for item in value)
    return isinstance(value, str) and bool(_PATH_KEY.search(key) or _PATH_START.match(value))


def _without_inner_paths(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_inner_paths(item) for item in value]
    return without_local_paths(value) if isinstance(value, dict) else value


def without_local_paths(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config without the fields, at any depth, that name a file or folder of whoever saved it."""
    kept = {}
    for key, value in config.items():
        if _TEXT_KEY.search(key):
            kept[key] = value
        elif not _is_path(key, value):
            kept[key] = _without_inner_paths(value)
    return kept


def _with_stop_ids(config: Mapping[str, Any], tokenizer: Tokenizer) -> dict[str, Any]:
    stops = tokenizer.ordered_stop_ids
    return {**config, "eos_token_id": stops[0] if len(stops) == 1 else stops}


def portable_config(config: Mapping[str, Any], tokenizer: Tokenizer) -> dict[str, Any]:
    """Return config.json's fields without local paths, and with an `eos_token_id` that stops the model.

    Publishers often name only the main stop token here, and all in generation_config.json. That is kept.
    """
    fields = without_local_paths(config)
    if not tokenizer.stop_ids:
        return fields
    named = set(stop_ids_in(fields))
    # If the tokenizer's EOS is a stop token, then it is the main one.
    needed = tokenizer.stop_ids & {tokenizer.named_id("eos_token")}
    if named and needed.issubset(named) and named.issubset(tokenizer.stop_ids):
        return fields
    return _with_stop_ids(fields, tokenizer)


def _generation_config(config: Mapping[str, Any], tokenizer: Tokenizer) -> dict[str, Any]:
    fields = without_local_paths(config)
    if set(stop_ids_in(fields)) == tokenizer.stop_ids:
        return fields
    return _with_stop_ids(fields, tokenizer)


def template_field(templates: Mapping[str, str]) -> str | list[dict[str, str]]:
    """Return chat templates in the form that tokenizer_config.json holds them."""
    if list(templates) == ["default"]:
        return templates["default"]
    names = sorted(templates, key=lambda name: (name != "default", name))
    return [{"name": name, "template": templates[name]} for name in names]


def _needs_generic_class(config: Mapping[str, Any], files: Mapping[str, bytes]) -> bool:
    """Return whether transformers 4 would fail to load the class that the config names."""
    name = str(config.get("tokenizer_class")).removesuffix("Fast")
    if name in _CLASSES_OF_VERSION_5 or "auto_map" in config:
        return True
    # With this option, version 4 rebuilds Llama's tokenizer from a file that version 5 does not save.
    rebuilds = name == "LlamaTokenizer" and config.get("add_prefix_space") is not None
    return rebuilds and "tokenizer.model" not in files


def _tokenizer_config(
    config: Mapping[str, Any], files: Mapping[str, bytes], tokenizer: Tokenizer
) -> dict[str, Any]:
    fields = without_local_paths(config)
    if _needs_generic_class(fields, files):
        _, kind = find_vocabulary(files)
        fields["tokenizer_class"] = "LlamaTokenizer" if kind == "sentencepiece" else "PreTrainedTokenizerFast"
        # Version 4 would also return token_type_ids, which generate() refuses.
        fields.setdefault("model_input_names", ["input_ids", "attention_mask"])
    if fields.pop("auto_map", None):
        log.warning("The tokenizer's own code is not run, and the output's tokenizer drops its auto_map.")
    if str(fields.get("tokenizer_class")).removesuffix("Fast") in _CLASSES_THAT_ADD_BOS:
        fields.setdefault("add_bos_token", bool(tokenizer.prefix))
        fields.setdefault("add_eos_token", tokenizer.appends_eos)
    if isinstance(fields.get("extra_special_tokens"), list):  # Version 4 takes only a mapping here.
        listed = list(fields.get("additional_special_tokens") or [])
        extra = [token for token in fields.pop("extra_special_tokens") if token not in listed]
        fields["additional_special_tokens"] = listed + extra
    if tokenizer.chat_templates:  # TGI reads no Jinja file.
        fields["chat_template"] = template_field(tokenizer.chat_templates)
    return fields


def _warn_of_an_eos_that_does_not_stop(tokenizer: Tokenizer) -> None:
    eos = tokenizer.named_id("eos_token")
    if eos is not None and eos not in tokenizer.stop_ids:
        log.warning(
            "The tokenizer's eos_token %s is not among the model's stop tokens, so the output will not stop "
            "at it, as transformers does not. If it should, add %d to eos_token_id in the model's "
            "generation_config.json.",
            tokenizer.added[eos],
            eos,
        )


def portable_files(files: Mapping[str, bytes], tokenizer: Tokenizer) -> dict[str, bytes]:
    """Return the files for an output to carry. `tokenizer` is the one that `files` hold."""
    _warn_of_an_eos_that_does_not_stop(tokenizer)
    result = dict(files)
    for name in ("config.json", "generation_config.json", "tokenizer_config.json"):
        if name not in files:
            continue
        before = decode_json(files[name], name)
        if name == "config.json":
            after = portable_config(before, tokenizer)
        elif name == "generation_config.json":
            after = _generation_config(before, tokenizer)
        else:
            after = _tokenizer_config(before, files, tokenizer)
        if after != before:
            result[name] = json_file(after)
    # Beside any Jinja file, transformers ignores the templates in JSON.
    has_jinja_file = any(template_name(name) for name in files)
    if tokenizer.chat_template and has_jinja_file and not files.get("chat_template.jinja"):
        result["chat_template.jinja"] = tokenizer.chat_template.encode()
    return result
