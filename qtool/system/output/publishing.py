"""Putting a finished draft in the output's place."""

import os
import shutil
import stat
from collections.abc import Iterable
from pathlib import Path

from qtool.errors import UnavailableError
from qtool.system.output.destination import Destination
from qtool.system.output.inventory import MANIFEST, files_under
from qtool.system.output.units import human_size


def flush_to_disk(draft: Path) -> None:
    for file in files_under(draft):
        with file.open("rb") as stream:
            os.fsync(stream.fileno())


def publish(draft: Path, destination: Destination) -> None:
    """Move the draft to its destination. If this fails, the draft is still whole."""
    target = destination.target
    if not target.exists():
        draft.rename(target)
    elif draft.is_dir():
        _replace_folder(draft, destination)
    elif destination.in_place:
        _overwrite_file(draft, target)
    else:
        _copy_access(target, draft)
        draft.replace(target)


def _replace_folder(draft: Path, destination: Destination) -> None:
    target = destination.target
    aside = destination.work / "old"
    shutil.rmtree(aside, ignore_errors=True)
    for new in sorted(draft.rglob("*")):
        old = target / new.relative_to(draft)
        if old.exists():
            _copy_access(old, new)
    if destination.in_place:
        aside.mkdir()
        leaving = [(old, aside / old.name) for old in reversed(_in_arrival_order(destination.contents()))]
        arriving = [(new, target / new.name) for new in _in_arrival_order(draft.iterdir())]
        _rename_all_or_none([*leaving, *arriving])
    else:
        _copy_access(target, draft)
        _rename_all_or_none([(target, aside), (draft, target)])


def _in_arrival_order(entries: Iterable[Path]) -> list[Path]:
    """Return the entries with the manifest first and the config last.

    If the process is killed halfway, the folder's files are then known as qtool's, and nothing loads them.
    """
    return sorted(entries, key=lambda entry: (entry.name != MANIFEST, entry.name == "config.json"))


def _rename_all_or_none(moves: list[tuple[Path, Path]]) -> None:
    started = []
    try:
        for source, target in moves:
            started.append((source, target))
            source.rename(target)
    except BaseException:
        for source, target in reversed(started):
            if not source.exists():
                target.rename(source)
        raise


def _overwrite_file(draft: Path, target: Path) -> None:
    """A mounted file can only be written over. It is left empty if that fails, and never half written."""
    size = draft.stat().st_size
    room = shutil.disk_usage(target).free + target.stat().st_size
    if room < size:
        raise UnavailableError(
            f"The output takes {human_size(size)}, and the disk of {target} has room for {human_size(room)}. "
            "Free some space."
        )
    try:
        shutil.copyfile(draft, target)
        flush_to_disk(target)
    except BaseException:
        os.truncate(target, 0)
        raise


def _copy_access(old: Path, new: Path) -> None:
    """Give `new` the owner, group, mode and access control list of `old`, and never wider access."""
    before = old.stat()
    written = new.stat()
    owner = before.st_uid if os.geteuid() == 0 else written.st_uid
    mode = stat.S_IMODE(before.st_mode)
    if (owner, before.st_gid) != (written.st_uid, written.st_gid):
        try:
            os.chown(new, owner, before.st_gid)
        except OSError:
            mode &= ~stat.S_IRWXG  # These rights would go to another group.
    shutil.copystat(old, new)
    new.chmod(mode)
    os.utime(new, ns=(written.st_atime_ns, written.st_mtime_ns))
