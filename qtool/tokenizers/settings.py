"""What the JSON files beside a vocabulary say: special tokens, stop ids and the chat template."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from qtool.errors import InputError
from qtool.system.input_limits import VOCABULARY
from qtool.system.text import decode_json, decode_text
from qtool.tokenizers.files import template_name

T = TypeVar("T")

_OPTIONS = ("add_bos_token", "add_eos_token", "add_prefix_space", "legacy")
_FLAGS = ("special", "lstrip", "rstrip", "single_word", "normalized")


@dataclass(frozen=True)
class AddedToken:
    """A string that is matched whole, before the rest of a text is split. Special ones are control tokens."""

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


@dataclass
class Settings:
    bare: bool  # there is no tokenizer_config.json
    named: dict[str, str] = field(default_factory=dict)  # "bos_token" -> "<s>"
    added: list[AddedToken] = field(default_factory=list)
    options: dict[str, bool] = field(default_factory=dict)  # add_bos_token, legacy, ...
    bos_id: int | None = None
    eos_ids: list[int] = field(default_factory=list)
    chat_templates: dict[str, str] = field(default_factory=dict)  # by name: "default", "tool_use", ...


@contextmanager
def _reading(files: Mapping[str, bytes], name: str) -> Iterator[dict[str, Any]]:
    """A file's JSON, empty if it is absent. A field of the wrong shape is blamed on that file."""
    try:
        values = decode_json(files[name], name) if name in files else {}
        for key in values if name != "added_tokens.json" else ():  # whose keys are tokens
            if key != key.lower() and key.lower().endswith(("_token", "_token_id", "_tokens", "_template")):
                raise InputError(f"{name} has {key}, which no loader would read. Spell it {key.lower()}.")
        yield values
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{name} has a malformed field: {error}. Mend it, or download it again.") from None


def _expect(value: Any, kind: type[T], key: str) -> T:
    if type(value) is not kind:
        raise TypeError(f"'{key}' holds {value!r:.60}, which is not of type {kind.__name__}")
    return value


def _id(value: Any, key: str) -> int:
    if not 0 <= _expect(value, int, key) < VOCABULARY:
        raise ValueError(f"'{key}' has the id {value}")
    return value


def _flag(value: Any, key: str) -> bool:
    if value not in (None, True, False):
        raise TypeError(f"'{key}' holds {value!r:.60}, which is not true or false")
    return bool(value)


def _token(value: Any, key: str, token_id: int | None = None) -> AddedToken:
    if not isinstance(value, dict):
        return AddedToken(_expect(value, str, key))
    flags = {"special": token_id is None} | {
        flag: _flag(value[flag], flag) for flag in _FLAGS if flag in value
    }
    return AddedToken(_expect(value.get("content"), str, key), token_id, **flags)


def _special_tokens(config: Mapping[str, Any]) -> dict[str, AddedToken]:
    """The tokens that a config names (bos_token, ...) or lists (under made-up names)."""
    found = {key: value for key, value in config.items() if key.endswith("_token")}
    for key in ("additional_special_tokens", "extra_special_tokens"):
        extra = config.get(key) or []
        found |= extra if isinstance(extra, dict) else {f"{key}[{i}]": v for i, v in enumerate(extra)}
    return {key: _token(value, key) for key, value in found.items() if value and not isinstance(value, bool)}


def _templates_in(config: Mapping[str, Any]) -> dict[str, str]:
    """Return a config's chat templates by name. It may hold one, a list of named ones, or a mapping."""
    value = config.get("chat_template") or {}
    if isinstance(value, list):
        value = {entry["name"]: entry["template"] for entry in value}
    if not isinstance(value, dict):
        value = {"default": value}
    return {
        _expect(name, str, "chat_template"): _expect(source, str, "chat_template")
        for name, source in value.items()
        if source
    }


def read_chat_templates(files: Mapping[str, bytes]) -> dict[str, str]:
    """Return the chat templates by name. As in transformers, Jinja files supersede those in JSON."""
    with _reading(files, "tokenizer_config.json") as config:
        in_json = _templates_in(config)
    with _reading(files, "chat_template.json") as config:
        in_json = in_json or _templates_in(config)
    in_files = {}
    for file in sorted(files):
        name = template_name(file)
        if name and (source := decode_text(files[file], file)):
            in_files[name] = source
    if not in_files:
        return in_json
    if "default" in in_json:
        in_files.setdefault("default", in_json["default"])
    return in_files


def token_ids(config: Mapping[str, Any], key: str) -> list[int]:
    """Return the ids in a field that may hold one, a list, or none."""
    value = config.get(key)
    values = value if isinstance(value, list) else [value]
    return [_id(i, key) for i in values if i is not None and _expect(i, int, key) >= 0]


def _model_ids(files: Mapping[str, bytes], key: str) -> list[int]:
    """Return the ids that the model's configs give. As in transformers, generation_config.json wins."""
    with _reading(files, "config.json") as config:
        in_config = token_ids(config, key) or token_ids(config.get("text_config") or {}, key)
    with _reading(files, "generation_config.json") as config:
        return token_ids(config, key) or in_config


def read_stop_ids(files: Mapping[str, bytes]) -> list[int]:
    return list(dict.fromkeys(_model_ids(files, "eos_token_id")))


def read_settings(files: Mapping[str, bytes]) -> Settings:
    settings = Settings(bare="tokenizer_config.json" not in files)
    with _reading(files, "tokenizer_config.json") as config:
        table = config.get("added_tokens_decoder")
        added = [
            _token(value, "added_tokens_decoder", _id(int(i), "added_tokens_decoder"))
            for i, value in (table or {}).items()
        ]
        special = _special_tokens(config)
        settings.options = {key: _flag(config[key], key) for key in _OPTIONS if config.get(key) is not None}
    if table is None:  # as in transformers, the table supersedes these two older files
        with _reading(files, "special_tokens_map.json") as config:
            special |= _special_tokens(config)
        with _reading(files, "added_tokens.json") as config:
            added = [
                AddedToken(text, _id(i, text), special=False, normalized=True) for text, i in config.items()
            ]
    settings.named = {key: token.content for key, token in special.items() if key.isidentifier()}
    tokens = {token.content: token for token in sorted(added, key=lambda token: token.id or 0)}
    for token in special.values():
        known = tokens.get(token.content)
        if known is None or table is None:
            known = replace(token, id=known.id if known else None)
        tokens[token.content] = replace(known, special=True)
    settings.added = [token for token in tokens.values() if token.content]

    settings.chat_templates = read_chat_templates(files)
    settings.eos_ids = read_stop_ids(files)
    settings.bos_id = next(iter(_model_ids(files, "bos_token_id")), None)
    return settings
