"""A Hub data set's train split, fetched into the cache a file at a time."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from urllib.parse import quote

from qtool.errors import InputError, suggestion
from qtool.hub.cache import Repository, write_text
from qtool.hub.files import File
from qtool.hub.names import COMMIT, HUB_ID
from qtool.hub.splits import train_split
from qtool.system.progress import Progress, silent

_WIKITEXT = "Salesforce/wikitext"
_WIKITEXT_CONFIG = "wikitext-2-raw-v1"


class Dataset:
    """What `wikitext`, OWNER/NAME or OWNER/NAME:CONFIG names."""

    def __init__(self, task: str) -> None:
        name, _, config = task.partition(":")
        name = _WIKITEXT if name.lower() == "wikitext" else name
        if not HUB_ID.fullmatch(name):
            raise InputError(
                f"'{task}' in calibration_tasks is not a Hub data set.{suggestion(name, ['wikitext'])} "
                "Give wikitext, OWNER/NAME or OWNER/NAME:CONFIG; a local file goes after --calibration."
            )
        self.repo = Repository(name, "dataset")
        self.rows_are_lines = name.lower() == _WIKITEXT.lower()
        self.config = config or (_WIKITEXT_CONFIG if self.rows_are_lines else None)
        self._record = self.repo.folder / ".qtool" / f"train-{quote(self.config or '', safe='')}.json"

    def train_files(self, token: str | None = None, progress: Progress = silent) -> Iterator[Path]:
        """The split's files in order, each fetched when it is reached. What is cached needs no network."""
        commit, files = self._recorded() or self._list(token)
        for file in files:
            if not self.repo.holds(commit, file):
                from qtool.hub import remote

                with remote.connect(self.repo, commit, token) as download:
                    download.commit = commit
                    download.check([file], file.name)
                    download.store([file], progress)
            if file is files[0]:
                self._remember(commit, files)
            yield self.repo.snapshot(commit) / file.name

    def _recorded(self) -> tuple[str, list[File]] | None:
        try:
            record = json.loads(self._record.read_text())
            commit, files = record["commit"], [File(**entry) for entry in record["files"]]
            return (commit, files) if COMMIT.fullmatch(commit) and files else None
        except (OSError, ValueError, LookupError, TypeError):
            return None

    def _remember(self, commit: str, files: list[File]) -> None:
        with suppress(OSError):  # a read-only cache still serves, after the listing
            write_text(self._record, json.dumps({"commit": commit, "files": list(map(asdict, files))}))

    def _list(self, token: str | None) -> tuple[str, list[File]]:
        from qtool.hub import remote

        with remote.connect(self.repo, "main", token) as download:
            card = download.open("main").card_data
            names = train_split(self.repo.name, self.config, card and card.get("configs"), download.listing)
            return download.commit, [download.files[name] for name in names]
