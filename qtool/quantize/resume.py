"""What a run has finished, kept on disk so that the same run can go on from there.

After each shard, a rank writes its attachments, such as the calibration streams, and then an entry that lists
its files with their checksums. The entry before it goes only when every rank has the new one, so the ranks
always share one.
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

from qtool.distributed.process_group import ProcessGroup
from qtool.system.output import human_size, size_on_disk

log = logging.getLogger(__name__)

Attachments = Mapping[str, Callable[[IO[bytes]], object]]  # Each function writes the file of that suffix.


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
    def __init__(self, state: Path, key: str) -> None:
        """`key` is a digest of all that decides the result. Each key has a folder of its own in `state`."""
        self.state = state
        self.key = key
        self.folder = state / key[:16]
        self._checksums: dict[str, int] = {}

    def create(self) -> None:
        """Only the owner may enter the folder, since it holds traces of the calibration text."""
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _other_runs(self) -> list[Path]:
        folders = {entry.parent for entry in self.state.glob("*/*.json")}
        return sorted(folders - {self.folder})

    def report_other_runs(self) -> None:
        for folder in self._other_runs():
            log.info(
                "%s holds %s from an unfinished run with other inputs. That run can still go on, "
                "until this one succeeds or --force is given.",
                folder,
                human_size(size_on_disk(folder)),
            )

    def discard_other_runs(self) -> None:
        for folder in self._other_runs():
            log.info("--force deletes %s, which is from an unfinished run with other inputs.", folder)
            shutil.rmtree(folder)

    def _read(self, file: Path) -> dict[str, Any] | None:
        """An entry, if it and its files are whole. A failure to read them is raised, since it may pass."""
        with suppress(FileNotFoundError, ValueError, LookupError, TypeError, AttributeError):
            stored = json.loads(file.read_bytes())
            entry = json.loads(stored["entry"])
            if stored["crc"] != zlib.crc32(stored["entry"].encode()) or entry["key"] != self.key:
                return None
            for name in entry["files"].keys() - self._checksums.keys():
                self._checksums[name] = _checksum(self.folder / name)
            return entry if entry["files"].items() <= self._checksums.items() else None
        return None

    def _write(self, file: Path, notes: Any, files: list[str]) -> None:
        text = json.dumps({"key": self.key, "files": {n: self._checksums[n] for n in files}, "notes": notes})
        file.write_text(json.dumps({"crc": zlib.crc32(text.encode()), "entry": text}))

    def remember(self, name: str, work: Callable[[], Any]) -> Any:
        """Work's JSON data, from an earlier run if there was one."""
        file = self.folder / f"{name}.json"
        if entry := self._read(file):
            return entry["notes"]
        notes = work()
        self.create()
        self._write(file, notes, [])
        return notes

    def reached(self, done: int) -> bool:
        return self._read(self.folder / f"0-{done}.json") is not None

    def attachment(self, team: ProcessGroup, done: int, suffix: str) -> Path:
        return self.folder / f"{team.rank}-{done}.{suffix}"

    def latest(self, team: ProcessGroup) -> tuple[int, Any]:
        """How many shards all the ranks have done, and this one's notes. The folder's other files go."""
        files = list(self.folder.glob(f"{team.rank}-*.json"))
        entries = {int(file.stem.split("-")[1]): entry for file in files if (entry := self._read(file))}
        by_rank = team.all_gather_object(list(entries))
        done = max(set.intersection(*map(set, by_rank)), default=0)
        if files and not done:
            log.warning("This run starts afresh, since the files of its first try are damaged or missing.")
        self._checksums = dict(entries[done]["files"]) if done else {}
        self._clear(team, done)
        return done, entries[done]["notes"] if done else None

    def _clear(self, team: ProcessGroup, done: int | None) -> None:
        for file in self.folder.glob(f"{team.rank}-*"):
            if not file.name.startswith(f"{team.rank}-{done}."):
                file.unlink()
        for file in self.folder.glob("*.safetensors") if team.rank == 0 else ():
            if file.name not in self._checksums:
                file.unlink()

    def record(
        self,
        team: ProcessGroup,
        done: int,
        notes: Mapping[str, Any],
        shard: Path | None,
        attachments: Attachments,
    ) -> None:
        """Shards add up from one entry to the next, while attachments replace the earlier ones."""
        self._checksums = {name: crc for name, crc in self._checksums.items() if name.endswith("safetensors")}
        if shard:
            link(shard, self.folder / shard.name)
            self._checksums[shard.name] = _checksum(shard)
        for suffix, write in attachments.items():
            file = self.attachment(team, done, suffix)
            with file.open("wb") as stream:
                write(stream)
            self._checksums[file.name] = _checksum(file)
        self._write(self.folder / f"{team.rank}-{done}.json", notes, list(self._checksums))
        team.barrier()
        self._clear(team, done)

    def leave(self, team: ProcessGroup) -> None:
        """For a rank other than 0, which on another machine has made the folders too."""
        self._clear(team, None)
        with suppress(OSError):
            self.folder.rmdir()
            self.state.rmdir()
            self.state.parent.rmdir()
