"""Refusing an output that would lose data, or that cannot be written."""

import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from qtool.errors import InputError, UnavailableError
from qtool.system.output import inventory
from qtool.system.output.destination import Destination, is_writable_folder
from qtool.system.output.paths import check_unicode
from qtool.system.output.units import human_size


def check_output(
    path: Path, *, folder: bool, force: bool, inputs: Iterable[Path], size: int, temporary: int = 0
) -> None:
    """Make all the checks, before any work.

    `temporary` bytes are needed in TMPDIR, which may be on the same disk.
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
    """A run may go on from the largest journal, and it deletes the draft of a run that was killed."""

    def sizes(folder: Path) -> dict[int, int]:
        return {status.st_ino: status.st_size for status in map(Path.lstat, folder.rglob("*"))}

    draft = sizes(destination.drafts)
    journals = [sizes(journal) for journal in destination.state.glob("*")]
    return max(sum((draft | journal).values()) for journal in [{}, *journals])


def check_space(folder: Path, size: int) -> None:
    if (free := shutil.disk_usage(folder).free) < size:
        raise UnavailableError(
            f"This needs about {human_size(size)} of disk in {folder}, which has {human_size(free)} free. "
            "Free some space, or use another disk (-o for outputs, TMPDIR for temporary files)."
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
        raise InputError("The output cannot be the current folder. Name a new one with -o.")
    if folder and not destination.contents():
        return
    if not folder and destination.in_place and target.stat().st_size == 0:
        return  # A file has to exist before it can be mounted.
    if folder and (foreign := inventory.foreign_files(target, destination.fixtures)):
        raise InputError(
            f"{path} holds {foreign[0]}, which qtool did not write, so even --force leaves it alone. "
            "Move that away, or choose another folder."
        )
    if not force:
        raise InputError(f"{path} already exists. Pass --force to replace it, or choose another output.")
    if folder and (edited := inventory.edited_files(target)):
        raise InputError(
            f"{path} holds {edited[0]}, which has changed since qtool wrote it, so even --force leaves it "
            "alone. Delete the folder yourself if the change may go, or choose another."
        )
