"""Refusing an output that would lose data, or that cannot be written."""

import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from qtool.errors import InputError, UnavailableError, option
from qtool.system.output import inventory
from qtool.system.output.destination import Destination, is_writable_folder
from qtool.system.output.paths import check_unicode
from qtool.system.output.units import human_size


def check_output(
    path: Path, *, folder: bool, force: bool, inputs: Iterable[Path], size: int, temporary: int = 0
) -> None:
    """Make all the checks, before any work.

    `folder` says whether the output is a folder or a file, and `size` gives its bytes. Another `temporary`
    bytes are needed in TMPDIR, which may be on the same disk.
    """
    destination = Destination.of(path)
    target = destination.target
    check_unicode(target)
    for source in inputs:
        if source.resolve().is_relative_to(target) or source.absolute().is_relative_to(target):
            raise InputError(f"The output {path} would replace the input {source}. Choose another output.")
    check_replaceable(destination, folder=folder, force=force)

    disk = next(parent for parent in destination.work.parents if parent.exists())
    if not is_writable_folder(disk):
        raise InputError(f"Cannot write {path}: {disk} is not a writable folder. Choose another output.")
    if target.exists() and (folder or destination.in_place) and not os.access(target, os.W_OK):
        raise InputError(f"Cannot write {path}, which is read-only. Choose another output.")
    if Path(tempfile.gettempdir()).stat().st_dev == disk.stat().st_dev:
        size += temporary
    check_space(disk, size - _reusable_bytes(destination))


def _reusable_bytes(destination: Destination) -> int:
    """Return the bytes of earlier work that this run need not find room for.

    A run may go on from the largest journal, and it deletes the draft of a run that was killed.
    """
    draft = _sizes_by_inode(destination.drafts)
    reusable = sum(draft.values())
    for journal in destination.state.glob("*"):
        with_journal = draft | _sizes_by_inode(journal)
        reusable = max(reusable, sum(with_journal.values()))
    return reusable


def _sizes_by_inode(folder: Path) -> dict[int, int]:
    """A draft and a journal may hold links to the same shard, which must count once."""
    statuses = (entry.lstat() for entry in folder.rglob("*"))
    return {status.st_ino: status.st_size for status in statuses}


def check_space(folder: Path, size: int) -> None:
    """Refuse to go on unless the folder's disk has `size` bytes free."""
    free = shutil.disk_usage(folder).free
    if free < size:
        raise UnavailableError(
            f"This needs about {human_size(size)} of disk in {folder}, which has {human_size(free)} free. "
            f"Free some space, or use another disk ({option('output')} for outputs, "
            "TMPDIR for temporary files)."
        )


def check_replaceable(destination: Destination, *, folder: bool, force: bool) -> None:
    """Refuse to replace anything unasked, and a folder's files that are the user's even when asked."""
    path = destination.path
    target = destination.target
    if not target.exists():
        return
    if not (target.is_dir() if folder else target.is_file()):
        wanted = "folder" if folder else "plain file"
        raise InputError(f"{path} exists and is not a {wanted}. Choose another name.")
    if folder and not destination.in_place and target == Path.cwd():
        raise InputError(f"The output cannot be the current folder. Name a new one with {option('output')}.")
    if folder and not destination.contents():
        return
    if not folder and destination.in_place and target.stat().st_size == 0:
        return  # A file has to exist before it can be mounted.
    force_option = option("force", True)
    foreign = inventory.foreign_files(target, destination.permanent_entries) if folder else []
    if foreign:
        raise InputError(
            f"{path} holds {foreign[0]}, which qtool did not write, so even {force_option} leaves it alone. "
            "Move that away, or choose another folder."
        )
    if not force:
        raise InputError(
            f"{path} already exists. Pass {force_option} to replace it, or choose another output."
        )
    edited = inventory.edited_files(target) if folder else []
    if edited:
        raise InputError(
            f"{path} holds {edited[0]}, which has changed since qtool wrote it, so even {force_option} "
            "leaves it alone. Delete the folder yourself if the change may go, or choose another."
        )
