"""Which files make a tokenizer, and telling vocabulary formats apart by content."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal

from qtool.errors import InputError, option
from qtool.system.input_limits import TOKENIZER_BYTES
from qtool.system.relaxed_json import strict_json
from qtool.system.text import decode_json, decode_text, read_bytes, refuse_lfs_pointer

VocabularyKind = Literal["json", "sentencepiece", "tiktoken"]

LOADABLE = ("tokenizer.json", "tokenizer.model")
VOCABULARY_FILES = (*LOADABLE, "vocab.json", "merges.txt")
_SETTINGS_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)
MODEL_CONFIGS = ("generation_config.json", "config.json")

TEMPLATE_FOLDER = "additional_chat_templates"
# A .pte keeps the model's own vocabulary file here, if its tokenizer.json was rewritten for apps.
ORIGINAL_FOLDER = "original/"
NAMES = VOCABULARY_FILES + _SETTINGS_FILES + MODEL_CONFIGS

# Each pattern matches the first bytes of a vocabulary file of that kind.
_SIGNATURES: dict[VocabularyKind, bytes] = {
    # An opening brace may follow a byte order mark and white space, in UTF-8 or UTF-16.
    "json": rb"(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\0]*\{",
    # A line has a token in base64, and its rank.
    "tiktoken": rb"[A-Za-z0-9+/]+=* \d+\r?\n",
    # These are protobuf's tag of field 1 (a piece), its length, and the tag of the piece's text.
    "sentencepiece": rb"\n[\x00-\xff]\n",
}


def remedy() -> str:
    """Return the sentence that ends each message about a broken vocabulary file."""
    return f"Download it again, or name another with {option('tokenizer_path')}."


def template_name(file: str) -> str | None:
    """Return the name of the chat template that a file holds, or None if it is another kind of file."""
    if file == "chat_template.jinja":
        return "default"
    found = re.fullmatch(rf"{TEMPLATE_FOLDER}/([^/\\\0]+)\.jinja", file)
    return found[1] if found else None


def is_tokenizer_file(name: str) -> bool:
    return name in NAMES or template_name(name) is not None


def _kind(data: bytes) -> VocabularyKind | None:
    for kind, signature in _SIGNATURES.items():
        if re.match(signature, data):
            return kind
    return None


def _require_kind(data: bytes, name: object) -> VocabularyKind:
    refuse_lfs_pointer(data, name)
    kind = _kind(data)
    if kind is None:
        cause = "is not a tokenizer.json, a SentencePiece model or tiktoken ranks" if data else "is empty"
        raise InputError(f"{name} {cause}. {remedy()}")
    return kind


def find_vocabulary(files: Mapping[str, bytes]) -> tuple[str, VocabularyKind]:
    """Return the name and kind of the file to load. A broken tokenizer.json is never passed over."""
    names = [name for name in LOADABLE if name in files]
    if not names:
        cause = "The model has no tokenizer.json or tokenizer.model"
        if "vocab.json" in files:
            cause += ", and neither vocab.json nor its tokenizer_class says how text is split"
        raise InputError(f"{cause}. Put one in its folder, or name one with {option('tokenizer_path')}.")
    first_kind = _require_kind(files[names[0]], names[0])
    for name in names:
        if _kind(files[name]) == "json":  # This kind is preferred, under either name.
            return name, "json"
    return names[0], first_kind


def _normalized(name: str, data: bytes) -> bytes:
    """Return a file as plain UTF-8 and strict JSON, since outputs carry it and other programs read it.

    A file that is so already keeps its bytes.
    """
    if name == "tokenizer.model":
        return data
    # A vocabulary is large, so its start alone is taken to show that it is UTF-8 with no byte order mark.
    if name in VOCABULARY_FILES and re.match(rb"[{#][^\0]", data):
        return data
    try:
        text = decode_text(data, name)
    except InputError:  # The error is raised again if the file is used.
        return data
    if name.endswith(".json") and name not in VOCABULARY_FILES:
        text = strict_json(text)
    normalized = text.encode()
    return data if normalized == data.replace(b"\r\n", b"\n") else normalized


def _read_folder(folder: Path, names: Iterable[str]) -> dict[str, bytes]:
    """Return those of `names` that the folder has, and its named chat templates."""
    templates = [f"{TEMPLATE_FOLDER}/{file.name}" for file in (folder / TEMPLATE_FOLDER).glob("*.jinja")]
    files = {}
    for name in [*names, *sorted(filter(template_name, templates))]:
        if (folder / name).is_file():
            files[name] = _normalized(name, read_bytes(folder / name, TOKENIZER_BYTES))
    return files


def _read_replacement(path: Path) -> dict[str, bytes]:
    """Return the files of a tokenizer that the user named, under their standard names."""
    if path.is_dir():
        files = _read_folder(path, NAMES)
        if not any(name in files for name in (*LOADABLE, "vocab.json")):
            raise InputError(
                f"{path} has no tokenizer.json or tokenizer.model. "
                f"Give {option('tokenizer_path')} the file itself."
            )
        return files
    data = read_bytes(path, TOKENIZER_BYTES)
    if _require_kind(data, path) != "json":
        return {"tokenizer.model": data}
    if not isinstance(decode_json(data, path).get("model"), dict):
        raise InputError(
            f"{path} is JSON, but not a tokenizer. Give {option('tokenizer_path')} a tokenizer.json."
        )
    return {"tokenizer.json": _normalized("tokenizer.json", data)}


def read_files(folder: Path, tokenizer_path: Path | None = None) -> dict[str, bytes]:
    """Return all that `load` needs from a checkpoint folder, by standard name."""
    names = _SETTINGS_FILES + MODEL_CONFIGS if tokenizer_path else NAMES
    return with_replacement(_read_folder(folder, names), tokenizer_path)


def _with_original_vocabulary(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Return the files, with the model's own vocabulary in the place of one that a .pte rewrote."""
    originals = {name: files[ORIGINAL_FOLDER + name] for name in LOADABLE if ORIGINAL_FOLDER + name in files}
    if not originals:
        return dict(files)
    others = {name: data for name, data in files.items() if is_tokenizer_file(name) and name not in LOADABLE}
    return others | originals


def with_replacement(files: Mapping[str, bytes], tokenizer_path: Path | None) -> dict[str, bytes]:
    """Return the files, with the vocabulary at `tokenizer_path`, which is a file of any name or a folder.

    A folder that has a tokenizer_config.json replaces the settings too. The model's own config files stay.
    """
    if tokenizer_path is None:
        return _with_original_vocabulary(files)
    replacement = _read_replacement(tokenizer_path)
    kept_names = list(MODEL_CONFIGS)
    if "tokenizer_config.json" not in replacement:
        kept_names += _SETTINGS_FILES
        kept_names += filter(template_name, files)
    kept = {name: files[name] for name in kept_names if name in files}
    model_configs = {name: files[name] for name in MODEL_CONFIGS if name in files}
    return kept | replacement | model_configs
