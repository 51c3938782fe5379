"""What a run has finished, kept on disk so that the same run can go on from there.

After each shard, a rank writes its calibration streams and then an entry, which lists its files with their
checksums. The entry before it goes only when every rank has the new one, so the ranks always share one.
"""

import json
import logging
import os
import shutil
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from qtool.team import Team

log = logging.getLogger(__name__)


def _checksum(file: Path) -> int:
    crc = 0
    with file.open("rb") as stream:
        while chunk := stream.read(1 << 20):
            crc = zlib.crc32(chunk, crc)
    return crc


def link(source: Path, target: Path) -> None:
    """The same file under a second name, or else a copy."""
    target.unlink(missing_ok=True)
    try:
        os.link(source, target)
    except OSError:
        shutil.copy(source, target)


class Journal:
    def __init__(self, folder: Path, key: str) -> None:
        """`key` stands for all that decides the result. What was written under another is never used."""
        self.folder, self.key = folder, key
        self._checksums: dict[str, int] = {}

    def _read(self, file: Path) -> dict[str, Any] | None:
        """An entry, if it and its files are whole."""
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            stored = json.loads(file.read_bytes())
            entry = json.loads(stored["entry"])
            if stored["crc"] != zlib.crc32(stored["entry"].encode()) or entry["key"] != self.key:
                return None
            for name in entry["files"].keys() - self._checksums.keys():
                self._checksums[name] = _checksum(self.folder / name)
            return entry if entry["files"].items() <= self._checksums.items() else None
        return None

    def _write(self, file: Path, notes: Any, files: list[str]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        text = json.dumps({"key": self.key, "files": {n: self._checksums[n] for n in files}, "notes": notes})
        file.write_text(json.dumps({"crc": zlib.crc32(text.encode()), "entry": text}))

    def remember(self, name: str, work: Callable[[], Any]) -> Any:
        """Work's JSON data, from an earlier run if there was one."""
        if entry := self._read(file := self.folder / f"{name}.json"):
            return entry["notes"]
        self._write(file, notes := work(), [])
        return notes

    def reached(self, done: int) -> bool:
        return self._read(self.folder / f"0-{done}.json") is not None

    def streams(self, team: Team, done: int) -> Path:
        return self.folder / f"{team.rank}-{done}.streams"

    def latest(self, team: Team) -> tuple[int, Any]:
        """How many shards all the ranks have done, and this one's notes. All else is deleted."""
        files = list(self.folder.glob(f"{team.rank}-*.json"))
        entries = {int(file.stem.split("-")[1]): entry for file in files if (entry := self._read(file))}
        done = max(set.intersection(*team.gather(set(entries))), default=0)
        if files and not done:
            log.warning("An unfinished run is dropped, since it had other inputs or its files are damaged.")
        self._checksums = dict(entries[done]["files"]) if done else {}
        self._clear(team, done)
        return done, entries[done]["notes"] if done else None

    def _clear(self, team: Team, done: int | None) -> None:
        for file in self.folder.glob(f"{team.rank}-*"):
            if not file.name.startswith(f"{team.rank}-{done}."):
                file.unlink()
        for file in self.folder.glob("*.safetensors") if team.rank == 0 else ():
            if file.name not in self._checksums:
                file.unlink()

    def record(
        self,
        team: Team,
        done: int,
        notes: Mapping[str, Any],
        shard: Path | None,
        streams: Callable[[IO[bytes]], object] | None,
    ) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        self._checksums = {name: crc for name, crc in self._checksums.items() if not name.endswith("streams")}
        if shard:
            link(shard, self.folder / shard.name)
            self._checksums[shard.name] = _checksum(shard)
        if streams:
            with (file := self.streams(team, done)).open("wb") as stream:
                streams(stream)
            self._checksums[file.name] = _checksum(file)
        self._write(self.folder / f"{team.rank}-{done}.json", notes, list(self._checksums))
        team.gather(done)
        self._clear(team, done)

    def leave(self, team: Team) -> None:
        """For a rank other than 0, which on another machine has made the folders too."""
        self._clear(team, None)
        with suppress(OSError):
            self.folder.rmdir()
            self.folder.parent.rmdir()
