"""Where an output goes, and where the run that writes it keeps its work."""

import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

from qtool.system.output.paths import cache_dir

_INNER_WORK_FOLDER = ".qtool.partial"
_MOUNT_TABLE = Path("/proc/self/mountinfo")
_MOUNT_POINT_COLUMN = 4


@dataclass(frozen=True)
class Destination:
    """An output usually takes its place by a rename. Where none can, what is there is filled `in_place`."""

    path: Path  # This is the name that the user gave, which messages repeat.
    target: Path  # This is the same place, with its links resolved.
    in_place: bool
    work: Path  # This folder holds the draft and the journals until the run succeeds.

    @classmethod
    def of(cls, path: Path) -> "Destination":
        target = path.resolve()
        in_place = target.exists() and not _can_be_renamed(target)
        if in_place and target.is_dir():
            work = target / _INNER_WORK_FOLDER
        elif in_place and not is_writable_folder(target.parent):
            work = cache_dir() / "partial" / hashlib.sha256(bytes(target)).hexdigest()[:16]
        else:
            work = target.with_name(f".{target.name}.partial")
        return cls(path=path, target=target, in_place=in_place, work=work)

    @property
    def drafts(self) -> Path:
        """The folder in which the output is written, beside any scratch files."""
        return self.work / "new"

    @property
    def state(self) -> Path:
        """The folder of the journals, from which a later run can go on."""
        return self.work / "resume"

    @property
    def permanent_entries(self) -> tuple[str, ...]:
        """The entries of the output folder that are no part of an output, and stay where they are."""
        return (_INNER_WORK_FOLDER, "lost+found") if self.in_place else ()

    def contents(self) -> list[Path]:
        """The entries of the output folder that a new output would replace."""
        return [entry for entry in self.target.iterdir() if entry.name not in self.permanent_entries]


def is_writable_folder(path: Path) -> bool:
    return path.is_dir() and os.access(path, os.W_OK | os.X_OK)


def _can_be_renamed(target: Path) -> bool:
    """Another user's folder is not renamed either, since a new one in its place would not be theirs."""
    if target.is_dir() and target.stat().st_uid != os.geteuid():
        return False
    return is_writable_folder(target.parent) and not _is_mount_point(target)


def _is_mount_point(target: Path) -> bool:
    """ismount() compares devices, so only Linux's own table shows a bind mount within one disk."""
    if not _MOUNT_TABLE.exists():
        return os.path.ismount(target)
    # The table writes white space and backslashes as octal escapes.
    escaped = re.sub(rb"[ \t\n\\]", lambda match: b"\\%03o" % ord(match[0]), bytes(target))
    rows = [line.split(b" ") for line in _MOUNT_TABLE.read_bytes().split(b"\n") if line]
    return any(row[_MOUNT_POINT_COLUMN] == escaped for row in rows)
