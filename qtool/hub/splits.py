"""Which of a data set's files hold its train split."""

import re
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from posixpath import commonpath, dirname, join, normpath
from typing import Any

from qtool.errors import InputError, suggestion

_FORMATS = (
    (".parquet",),
    (".jsonl", ".ndjson", ".jsonl.gz", ".json.gz"),
    (".json",),
    (".csv", ".tsv", ".csv.gz", ".tsv.gz"),
    (".txt", ".txt.gz"),
)
_TRAIN = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.IGNORECASE)
_HELD_OUT = re.compile(r"(?<![a-z])(test(ing)?|val(id|idation)?|eval(uation)?|dev)(?![a-z])", re.IGNORECASE)
_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "requirements.txt", "state.json")
_BY_HAND = "Download a file of its text, and give that with --calibration."


def train_split(
    repo: str, config: str | None, card: object, listing: Callable[[str], Iterable[str]]
) -> list[str]:
    """By the `configs` of the data set's card, else by the files' names. `listing` gives a folder's files."""
    entries = [entry for entry in _listed(card) if isinstance(entry, dict)]
    patterns, stated = _patterns(repo, _entry(repo, config, entries)) if entries else (["*"], False)
    if config and config != "default" and not entries:
        patterns = [f"{config}/*", f"data/{config}/*"]
    folder = commonpath([dirname(re.split(r"[*?\[]", pattern)[0]) for pattern in patterns])
    names = [name for name in listing(folder) if _is_data(name) and any(_matches(name, p) for p in patterns)]
    if config and not entries and not names:
        raise InputError(f"{repo} has no config '{config}'. Check the spelling, or leave it out.")
    if not stated:
        names = [name for name in names if not _HELD_OUT.search(name)]
        names = [name for name in names if _TRAIN.search(name)] or names
    for suffixes in _FORMATS:
        if found := sorted(name for name in names if name.lower().endswith(suffixes)):
            return found
    raise InputError(f"{repo} has no train split in Parquet, JSON, CSV or text files. {_BY_HAND}")


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _entry(repo: str, config: str | None, entries: list[dict[str, Any]]) -> dict[str, Any]:
    named = {str(entry.get("config_name", "default")): entry for entry in entries}
    if config is None:
        defaults = [name for name, entry in named.items() if entry.get("default") or name == "default"]
        if defaults or len(named) == 1:
            return named[(defaults or list(named))[0]]
    elif config in named:
        return named[config]
    cause = f"has no config '{config}'.{suggestion(config, named)}" if config else "has several configs."
    shown = ", ".join([*list(named)[:12], *["..."] * (len(named) > 12)])
    raise InputError(f"{repo} {cause} Write {repo}:CONFIG, with one of {shown}.")


def _patterns(repo: str, entry: dict[str, Any]) -> tuple[list[str], bool]:
    """A config's globs, and whether the card says that they are a train split."""
    paths = _listed(entry.get("data_files")) or ["*"]
    splits = {str(each.get("split")): each.get("path") for each in paths if isinstance(each, dict)}
    if splits:
        trains = ["train"] if "train" in splits else [split for split in splits if split.startswith("train")]
        if not trains or not (paths := _listed(splits[trains[0]])):
            raise InputError(
                f"{repo} has no train split, only {', '.join(splits)}, and qtool calibrates on no other. "
                "Name another data set."
            )
    folder = str(entry.get("data_dir") or "")
    return [normpath(join(folder, str(path))).lstrip("/") for path in paths], bool(splits)


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern.replace("**/", "*"))


def _is_data(name: str) -> bool:
    """The name becomes a path in the cache, so it must stay inside it."""
    parts = name.split("/")
    plain = all(part and not part.startswith(".") for part in parts) and not re.search(r"[\0\\:]", name)
    return plain and parts[-1] not in _NOT_DATA and not parts[-1].upper().startswith(("LICEN", "README"))
