"""Which files make a tokenizer, and telling vocabulary formats apart by content."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal

from qtool.errors import InputError
from qtool.system.input_limits import TOKENIZER_BYTES
from qtool.system.relaxed_json import strict_json
from qtool.system.text import decode_json, decode_text, read_bytes, refuse_lfs_pointer

Kind = Literal["json", "sentencepiece", "tiktoken"]

REMEDY = "Download it again, or name another with --tokenizer-path."

LOADABLE = ("tokenizer.json", "tokenizer.model")
VOCABULARY_FILES = (*LOADABLE, "vocab.json", "merges.txt")
_SETTINGS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)
MODEL_CONFIGS = ("generation_config.json", "config.json")

TEMPLATE_FOLDER = "additional_chat_templates"
# Where a .pte keeps the model's own vocabulary file, if its tokenizer.json was rewritten for apps.
ORIGINAL_FOLDER = "original/"
NAMES = VOCABULARY_FILES + _SETTINGS + MODEL_CONFIGS
_SIGNATURES: dict[Kind, bytes] = {
    "json": rb"(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\0]*\{",
    "tiktoken": rb"[A-Za-z0-9+/]+=* \d+\r?\n",
    "sentencepiece": rb"\n[\x00-\xff]\n",  # protobuf: field 1 (a piece), its length, field 1 (its text)
}


def template_name(file: str) -> str | None:
    """Return the name of the chat template that a file holds, or None if it is another kind of file."""
    if file == "chat_template.jinja":
        return "default"
    found = re.fullmatch(rf"{TEMPLATE_FOLDER}/([^/\\\0]+)\.jinja", file)
    return found[1] if found else None


def is_tokenizer_file(name: str) -> bool:
    return name in NAMES or template_name(name) is not None


def _kind(data: bytes) -> Kind | None:
    return next((kind for kind, signature in _SIGNATURES.items() if re.match(signature, data)), None)


def _require_kind(data: bytes, name: object) -> Kind:
    refuse_lfs_pointer(data, name)
    if kind := _kind(data):
        return kind
    cause = "is not a tokenizer.json, a SentencePiece model or tiktoken ranks" if data else "is empty"
    raise InputError(f"{name} {cause}. {REMEDY}")


def find_vocabulary(files: Mapping[str, bytes]) -> tuple[str, Kind]:
    """The name and format of the file to load. A broken tokenizer.json is never passed over."""
    names = [name for name in LOADABLE if name in files]
    if not names:
        cause = "The model has no tokenizer.json or tokenizer.model"
        if "vocab.json" in files:
            cause += ", and neither vocab.json nor its tokenizer_class says how text is split"
        raise InputError(f"{cause}. Put one in its folder, or name one with --tokenizer-path.")
    kind = _require_kind(files[names[0]], names[0])
    return next(((name, "json") for name in names if _kind(files[name]) == "json"), (names[0], kind))


def _cleaned(name: str, data: bytes) -> bytes:
    """As other programs can read it, since outputs carry it. A file that is so already keeps its bytes."""
    if name == "tokenizer.model" or (name in VOCABULARY_FILES and re.match(rb"[{#][^\0]", data)):
        return data
    try:
        text = decode_text(data, name)
    except InputError:  # which is said when it is used
        return data
    clean = strict_json(text) if name.endswith(".json") and name not in VOCABULARY_FILES else text
    return data if clean.encode() == data.replace(b"\r\n", b"\n") else clean.encode()


def _read(folder: Path, names: Iterable[str]) -> dict[str, bytes]:
    """Return those of `names` that the folder has, and its named chat templates."""
    templates = [f"{TEMPLATE_FOLDER}/{file.name}" for file in (folder / TEMPLATE_FOLDER).glob("*.jinja")]
    return {
        name: _cleaned(name, read_bytes(folder / name, TOKENIZER_BYTES))
        for name in [*names, *sorted(filter(template_name, templates))]
        if (folder / name).is_file()
    }


def _read_replacement(path: Path) -> dict[str, bytes]:
    if path.is_dir():
        files = _read(path, NAMES)
        if files.keys().isdisjoint((*LOADABLE, "vocab.json")):
            raise InputError(
                f"{path} has no tokenizer.json or tokenizer.model. Give --tokenizer-path the file itself."
            )
        return files
    data = read_bytes(path, TOKENIZER_BYTES)
    if _require_kind(data, path) != "json":
        return {"tokenizer.model": data}
    if not isinstance(decode_json(data, path).get("model"), dict):
        raise InputError(f"{path} is JSON, but not a tokenizer. Give --tokenizer-path a tokenizer.json.")
    return {"tokenizer.json": _cleaned("tokenizer.json", data)}


def read_files(folder: Path, tokenizer_path: Path | None = None) -> dict[str, bytes]:
    """All that `load` needs from a checkpoint folder, by standard name."""
    names = _SETTINGS + MODEL_CONFIGS if tokenizer_path else NAMES
    return with_replacement(_read(folder, names), tokenizer_path)


def _with_original_vocabulary(files: Mapping[str, bytes]) -> dict[str, bytes]:
    originals = {name: files[ORIGINAL_FOLDER + name] for name in LOADABLE if ORIGINAL_FOLDER + name in files}
    if not originals:
        return dict(files)
    others = {name: data for name, data in files.items() if is_tokenizer_file(name) and name not in LOADABLE}
    return others | originals


def with_replacement(files: Mapping[str, bytes], tokenizer_path: Path | None) -> dict[str, bytes]:
    """`tokenizer_path`, a file of any name or a folder, replaces the vocabulary.

    A folder that has a tokenizer_config.json replaces the settings too. The model's own config files stay.
    """
    if tokenizer_path is None:
        return _with_original_vocabulary(files)
    replacement = _read_replacement(tokenizer_path)
    kept = list(MODEL_CONFIGS)
    if "tokenizer_config.json" not in replacement:
        kept += [*_SETTINGS, *filter(template_name, files)]
    own = {name: files[name] for name in kept if name in files}
    return own | {
        name: data for name, data in replacement.items() if not (name in MODEL_CONFIGS and name in own)
    }
