"""Streaming a Hub data set's train split with the `datasets` library, into files in the Hub cache.

Each of the split's shards is saved when it is first needed, as JSON lines or plain text. Later runs read
those files, so they use the same commit, and need neither the network nor the library.
"""

import datetime
import glob
import gzip
import json
import os
import posixpath
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from pydantic import BaseModel, Field, PositiveInt

from qtool.errors import InputError, missing_extra, option, suggestion
from qtool.hub.cache import Repository, quiet_logger, write_if_changed
from qtool.hub.names import COMMIT, HUB_ID
from qtool.system.progress import Progress, silent

if TYPE_CHECKING:
    from qtool.hub.client import Client

_WIKITEXT = "Salesforce/wikitext"
_WIKITEXT_CONFIG = "wikitext-2-raw-v1"
# A shard may hold gigabytes, so only its start is streamed. This is about 16 million tokens.
_SHARD_CHARACTERS = 1 << 26
_CONFIGS_SHOWN = 12
_DAMAGED_GZIP = (EOFError, zlib.error, gzip.BadGzipFile)


class _Split(BaseModel):
    """What the cache records of a train split."""

    commit: str = Field(pattern=f"^{COMMIT.pattern}$")
    shards: PositiveInt
    is_text: bool
    """Whether its files are plain text, which the library gives as a row for each line."""


class Dataset:
    """The data set that `wikitext`, OWNER/NAME or OWNER/NAME:CONFIG names."""

    def __init__(self, task: str) -> None:
        name, _, config = task.partition(":")
        if name.lower() == "wikitext":
            name = _WIKITEXT
        if not HUB_ID.fullmatch(name):
            raise InputError(
                f"'{task}' in calibration_tasks is not a Hub data set.{suggestion(name, ['wikitext'])} "
                "Give wikitext, OWNER/NAME or OWNER/NAME:CONFIG; "
                f"a local file goes after {option('calibration')}."
            )
        self.repo = Repository(name, "dataset")
        # With this prefix, the library does not take a local folder of the same name.
        self._url = f"hf://datasets/{self.repo.name}"
        self.rows_are_lines = name.lower() == _WIKITEXT.lower()
        self.config = config or None
        if self.rows_are_lines and self.config is None:
            self.config = _WIKITEXT_CONFIG
        self._folder = self.repo.folder / ".qtool" / f"train-{quote(self.config or '', safe='')}"

    def train_files(self, token: str | None = None, progress: Progress = silent) -> Iterator[Path]:
        """Yield a file for each shard in order. A shard is streamed only when it is reached."""
        split = self._recorded_split()
        if split is None:
            split = self._stream_shard(0, "main", token=token, progress=progress)
        for index in range(split.shards):
            path = self._shard_path(split, index)
            if not path.exists():
                self._stream_shard(index, split.commit, token=token, progress=progress)
            yield path

    def _shard_path(self, split: _Split, index: int) -> Path:
        suffix = "txt" if split.is_text else "jsonl"
        return self._folder / split.commit / f"{index}.{suffix}"

    def _recorded_split(self) -> _Split | None:
        try:
            return _Split.model_validate_json((self._folder / "split.json").read_bytes())
        except (OSError, ValueError):
            return None

    def _stream_shard(self, index: int, revision: str, *, token: str | None, progress: Progress) -> _Split:
        from qtool.hub.client import connect

        datasets = _import_datasets(self.repo.name)
        with connect(self.repo, revision, token) as client, _using(datasets, self.repo.name):
            if client.is_gated:  # The library would report only that it found no data.
                client.api.auth_check(self.repo.name, repo_type="dataset")
            rows = self._train_rows(datasets, client)
            split = _Split(
                commit=client.commit, shards=rows.num_shards, is_text=rows.info.builder_name == "text"
            )
            shard = _without_media(datasets, rows).shard(num_shards=split.shards, index=index)
            lines = (row["text"] if split.is_text else _as_json(row) for row in shard)
            task = f"Downloading {self.repo.name}"
            progress(task, 0, 1)
            _save_lines(lines, self._shard_path(split, index))
            progress(task, 1, 1)
            write_if_changed(self._folder / "split.json", split.model_dump_json().encode())
        return split

    def _train_rows(self, datasets: Any, client: "Client") -> Any:
        """Return the rows of the train split, none of which has been read yet."""
        from qtool.hub.splits import card_names_splits, named_for_training

        load = partial(datasets.load_dataset_builder, self._url, revision=client.commit, token=client.token)
        builder = self._find_config(datasets, client)
        config = builder.config.name
        splits = [str(split) for split in builder.config.data_files]
        split = _first_train_split(splits)
        found = _file_names(builder, split, client.commit) if split else []
        names = found
        if not card_names_splits(client, config):
            candidates = found
            if split is None:
                everything = load(config, data_files=posixpath.join(builder.config.data_dir or "", "**"))
                candidates = _file_names(everything, "train", client.commit)
            names = named_for_training(candidates)
        if not names:
            others = "held-out files" if split else ", ".join(splits)
            raise InputError(
                f"{self.repo.name} has no train split, only {others}, and qtool calibrates on no other. "
                "Name another data set."
            )
        if names != found:
            builder = load(config, data_files=[glob.escape(name) for name in names])
            split = "train"
        if builder.name == "csv":  # pandas would take a cell that says "None" or "NA" for an empty one.
            builder.config.keep_default_na = False
            builder.config.na_values = [""]
        return builder.as_streaming_dataset(split)

    def _find_config(self, datasets: Any, client: "Client") -> Any:
        """Return the library's builder of the config, which knows the files of each split."""
        name = self.repo.name
        access = {"revision": client.commit, "token": client.token}
        try:
            return datasets.load_dataset_builder(self._url, self.config, **access)
        except ValueError:
            configs = datasets.get_dataset_config_names(self._url, **access)
            if self.config in configs or (self.config is None and len(configs) == 1):
                raise  # The fault is not in the choice of a config.
        if configs != ["default"]:
            raise self._wrong_config(configs)
        try:  # A data set whose card names no configs may keep each in a folder.
            return datasets.load_dataset_builder(self._url, data_dir=self.config, **access)
        except FileNotFoundError:
            raise InputError(
                f"{name} has no config '{self.config}'. Check the spelling, or leave it out."
            ) from None

    def _wrong_config(self, configs: list[str]) -> InputError:
        name = self.repo.name
        cause = "has several configs."
        if self.config is not None:
            cause = f"has no config '{self.config}'.{suggestion(self.config, configs)}"
        shown = ", ".join(configs[:_CONFIGS_SHOWN])
        if len(configs) > _CONFIGS_SHOWN:
            shown += ", ..."
        return InputError(f"{name} {cause} Write {name}:CONFIG, with one of {shown}.")


def _first_train_split(splits: Collection[str]) -> str | None:
    """Return the split called train, or else the first whose name starts so, such as train_sft."""
    if "train" in splits:
        return "train"
    return next((split for split in splits if split.startswith("train")), None)


def _file_names(builder: Any, split: str, commit: str) -> list[str]:
    """Return the paths in the repository of a split's files, which the library has as URLs."""
    return [url.partition(f"@{commit}/")[2] for url in builder.config.data_files[split]]


def _import_datasets(name: str) -> Any:
    try:
        import datasets
    except ImportError:
        raise missing_extra(f"Reading the Hub data set {name}", "datasets", "datasets") from None
    return datasets


@contextmanager
def _using(datasets: Any, name: str) -> Iterator[None]:
    """Keep the library silent and on the Hub alone, and explain a data set that it cannot read."""
    from huggingface_hub import errors, utils

    counts_downloads = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS
    had_progress_bars = not datasets.are_progress_bars_disabled()
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # It would send the data set's name to another host.
    datasets.disable_progress_bars()
    by_hand = f"Download a file of its text, and give that with {option('calibration')}."
    try:
        with quiet_logger("datasets"), utils.disable_progress_bars():
            yield
    except (errors.HTTPError, errors.LocalEntryNotFoundError):
        raise  # `connect` explains these.
    except FileNotFoundError:
        raise InputError(
            f"{name} has no train split in Parquet, JSON, CSV or text files. {by_hand}"
        ) from None
    except (
        datasets.exceptions.DatasetsError,
        ValueError,
        TypeError,
        RuntimeError,
        ImportError,
        *_DAMAGED_GZIP,
    ) as error:
        cause = str(error).partition("\n")[0].rstrip(". ")
        raise InputError(f"The datasets library cannot read {name}: {cause}. {by_hand}") from None
    finally:
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = counts_downloads
        if had_progress_bars:
            datasets.enable_progress_bars()


def _without_media(datasets: Any, rows: Any) -> Any:
    """Drop the columns of images, audio and video, which would need other libraries to be decoded."""
    media = (datasets.Image, datasets.Audio, datasets.Video)
    columns = [name for name, feature in (rows.features or {}).items() if isinstance(feature, media)]
    return rows.remove_columns(columns) if columns else rows


def _as_json(row: dict[str, Any]) -> str:
    cells = {name: without_nulls(value) for name, value in row.items()}
    return json.dumps(cells, ensure_ascii=False, default=_date_or_null)


def _date_or_null(value: object) -> str | None:
    """Arrow takes text that looks like a date for one. Anything else that JSON cannot hold is not text."""
    if isinstance(value, datetime.date):
        return str(value).removesuffix(" 00:00:00")
    return None


def without_nulls(value: object) -> object:
    """Undo what Arrow and Parquet do to a column of objects, giving each the others' fields as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(field) for key, field in value.items() if field is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return value


def _save_lines(lines: Iterator[str], path: Path) -> None:
    """Write lines up to the bound on a shard. The file gets its name only when it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.{os.urandom(8).hex()}.tmp")
    characters = 0
    try:
        with draft.open("w", encoding="utf-8") as stream:
            for line in lines:
                characters += stream.write(line + "\n")
                if characters >= _SHARD_CHARACTERS:
                    break
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
