"""What the JSON files beside a vocabulary say: added tokens, stop ids and chat templates."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from qtool.system.text import decode_text
from qtool.tokenizers.files import template_name
from qtool.tokenizers.settings_file import (
    ADDED_TOKENS_FILE,
    ChatTemplates,
    Flag,
    SavedToken,
    SettingsFile,
    TokenId,
    TokenIds,
    TokensById,
)

_OPTIONS = ("add_bos_token", "add_eos_token", "add_prefix_space", "legacy")
_FLAGS = ("special", "lstrip", "rstrip", "single_word", "normalized")


@dataclass(frozen=True)
class AddedToken:
    """A string that is matched whole, before the rest of a text is split. Special ones are control tokens.

    The flags are those of the tokenizers library's AddedToken.
    """

    content: str
    id: int | None = None
    special: bool = True
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False
    normalized: bool = False

    @property
    def flags(self) -> dict[str, bool]:
        return {flag: getattr(self, flag) for flag in _FLAGS}


@dataclass(frozen=True)
class TokenizerSettings:
    has_config: bool
    """Whether there is a tokenizer_config.json. Meta's own releases have none."""
    named: dict[str, str]
    """The texts of the tokens that have a role, such as {"bos_token": "<s>"}."""
    added: list[AddedToken]
    options: dict[str, bool]
    """Those of add_bos_token, add_eos_token, add_prefix_space and legacy that the config sets."""
    bos_id: int | None
    eos_ids: list[int]
    chat_templates: dict[str, str]
    """The templates by name, such as "default" and "tool_use"."""


def read_settings(files: Mapping[str, bytes]) -> TokenizerSettings:
    config = SettingsFile(files, "tokenizer_config.json")
    special = _special_tokens(config)
    # As in transformers, this table supersedes special_tokens_map.json and added_tokens.json.
    has_table = config.values.get("added_tokens_decoder") is not None
    if has_table:
        numbered = _tokens_in_table(config)
    else:
        special |= _special_tokens(SettingsFile(files, "special_tokens_map.json"))
        numbered = _tokens_in_added_tokens_file(files)

    options = {key: config.values[key] for key in _OPTIONS if config.values.get(key) is not None}
    bos_ids = _model_ids(files, "bos_token_id")
    return TokenizerSettings(
        has_config=config.name in files,
        named={key: token.content for key, token in special.items() if key.isidentifier()},
        added=_merge_tokens(numbered, special.values(), numbered_have_flags=has_table),
        options=config.parse(options, Flag),
        bos_id=bos_ids[0] if bos_ids else None,
        eos_ids=read_stop_ids(files),
        chat_templates=read_chat_templates(files),
    )


def _tokens_in_table(config: SettingsFile) -> list[AddedToken]:
    if not config.values["added_tokens_decoder"]:
        return []
    table = config.field("added_tokens_decoder", TokensById)
    return [AddedToken(id=token_id, **token.model_dump()) for token_id, token in table.items()]


def _tokens_in_added_tokens_file(files: Mapping[str, bytes]) -> list[AddedToken]:
    file = SettingsFile(files, ADDED_TOKENS_FILE)
    ids = file.parse(file.values, TokenId)
    return [AddedToken(text, token_id, special=False, normalized=True) for text, token_id in ids.items()]


def _special_tokens(file: SettingsFile) -> dict[str, AddedToken]:
    """Return the special tokens of a file, under keys like `bos_token` and `extra_special_tokens[0]`."""
    found = {key: value for key, value in file.values.items() if key.endswith("_token")}
    for key in ("additional_special_tokens", "extra_special_tokens"):
        extra = file.values.get(key)
        if isinstance(extra, dict):
            found |= extra
        elif extra:
            found |= {f"{key}[{index}]": value for index, value in enumerate(file.field(key, list))}
    # A boolean is an option that only looks like a token, such as add_bos_token.
    present = {key: value for key, value in found.items() if value and not isinstance(value, bool)}
    return {key: AddedToken(**token.model_dump()) for key, token in file.parse(present, SavedToken).items()}


def _merge_tokens(
    numbered: Iterable[AddedToken], special: Iterable[AddedToken], *, numbered_have_flags: bool
) -> list[AddedToken]:
    """Return the tokens that have ids, in order, and then the other special tokens. Each text comes once."""
    by_text = {token.content: token for token in sorted(numbered, key=lambda token: token.id or 0)}
    for token in special:
        known = by_text.get(token.content)
        if known is None:
            merged = token
        elif numbered_have_flags:
            merged = known
        else:
            merged = replace(token, id=known.id)
        by_text[token.content] = replace(merged, special=True)
    return [token for token in by_text.values() if token.content]


def read_chat_templates(files: Mapping[str, bytes]) -> dict[str, str]:
    """Return the chat templates by name. As in transformers, Jinja files supersede those in JSON."""
    in_json = _templates_in(SettingsFile(files, "tokenizer_config.json"))
    processor_file = SettingsFile(files, "chat_template.json")
    if not in_json:
        in_json = _templates_in(processor_file)

    in_jinja_files = {}
    for file in sorted(files):
        name = template_name(file)
        if name is None:
            continue
        source = decode_text(files[file], file)
        if source:
            in_jinja_files[name] = source
    if not in_jinja_files:
        return in_json
    if "default" in in_json:
        in_jinja_files.setdefault("default", in_json["default"])
    return in_jinja_files


def _templates_in(file: SettingsFile) -> dict[str, str]:
    entries = file.field("chat_template", ChatTemplates)
    return {entry.name: entry.template for entry in entries if entry.template}


def read_stop_ids(files: Mapping[str, bytes]) -> list[int]:
    """Return the stop ids that the model's configs name, in their order, each once."""
    return list(dict.fromkeys(_model_ids(files, "eos_token_id")))


def _model_ids(files: Mapping[str, bytes], key: str) -> list[int]:
    """Return the ids that the model's configs give. As in transformers, generation_config.json wins."""
    config = SettingsFile(files, "config.json")
    in_config = config.field(key, TokenIds)
    if not in_config and config.values.get("text_config"):
        text_config = config.field("text_config", dict[str, Any])
        in_config = config.parse({key: text_config.get(key)}, TokenIds)[key]
    return SettingsFile(files, "generation_config.json").field(key, TokenIds) or in_config
