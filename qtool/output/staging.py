"""Outputs that appear whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from qtool.errors import InputError, UnavailableError
from qtool.output import inventory
from qtool.output.paths import check_unicode
from qtool.output.units import human_size


def check_output(
    path: Path, *, folder: bool, force: bool, inputs: Iterable[Path], size: int, temporary: int = 0
) -> None:
    """Refuse, before any work, an output that would lose data or that cannot be written.

    `temporary` bytes are needed in TMPDIR, which may be on the same disk.
    """
    check_unicode(target := path.resolve())
    for source in inputs:
        if source.resolve().is_relative_to(target) or source.absolute().is_relative_to(target):
            raise InputError(f"The output {path} would replace the input {source}. Choose another output.")
    _check_replaceable(path, folder, force)
    parent = next(parent for parent in target.parents if parent.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK | os.X_OK):
        raise InputError(f"Cannot write {path}: {parent} is not a writable folder. Choose another output.")
    size += temporary * (Path(tempfile.gettempdir()).stat().st_dev == parent.stat().st_dev)
    left = {found.st_ino: found.st_size for found in map(Path.lstat, _work_folder(path).rglob("*"))}
    check_space(parent, size - sum(left.values()))  # what an earlier run left is used, or deleted


def check_space(folder: Path, size: int) -> None:
    if (free := shutil.disk_usage(folder).free) < size:
        raise UnavailableError(
            f"This needs about {human_size(size)} of disk in {folder}, which has {human_size(free)} free. "
            "Free some space, or use another disk (-o for outputs, TMPDIR for temporary files)."
        )


def _check_replaceable(path: Path, folder: bool, force: bool) -> None:
    if not path.exists():
        return
    if not (path.is_dir() if folder else path.is_file()):
        wanted = "folder" if folder else "plain file"
        raise InputError(f"{path} exists and is not a {wanted}. Choose another name.")
    if folder and path.resolve() == Path.cwd():
        raise InputError("The output cannot be the current folder. Name a new one with -o.")
    if folder and not any(path.iterdir()):
        return
    if folder and (foreign := inventory.foreign_files(path)):
        raise InputError(
            f"{path} holds {foreign[0]}, which qtool did not write, so even --force leaves it alone. "
            "Move that away, or choose another folder."
        )
    if not force:
        raise InputError(f"{path} already exists. Pass --force to replace it, or choose another output.")


def _work_folder(path: Path) -> Path:
    return (target := path.resolve()).with_name(f".{target.name}.partial")


def state_folder(path: Path) -> Path:
    """Where a run for this output keeps what a later one can go on from."""
    return _work_folder(path) / "resume"


def _lock(work: Path, path: Path) -> int:
    import fcntl

    while True:
        try:
            work.mkdir(parents=True, exist_ok=True)
            lock = os.open(work, os.O_RDONLY)
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}. Choose another output.") from None
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(lock)
            raise InputError(
                f"Another run is writing {path}. Wait for it, or choose another output."
            ) from None
        with suppress(FileNotFoundError):  # a run that was just ending may have removed the folder
            if os.path.samestat(os.fstat(lock), work.stat()):
                return lock
        os.close(lock)


@contextmanager
def staged(path: Path, *, folder: bool, force: bool) -> Iterator[Path]:
    """Yield a path to write at, in a private folder, and rename it to `path` if the block succeeds.

    The private folder may hold other scratch files, and what a killed run left there is cleared. But
    `state_folder` outlives any failure that the same command might not meet again.
    """
    target, work, resumable = path.resolve(), _work_folder(path), False
    lock = _lock(work, path)
    try:
        shutil.rmtree(work / "new", ignore_errors=True)
        (work / "new").mkdir()
        draft = work / "new" / target.name
        if folder:
            draft.mkdir()
        yield draft
        _check_replaceable(path, folder, force)  # something may have appeared there meanwhile
        _publish(draft, target, work / "old")
    except BaseException as error:
        resumable = getattr(error, "resumable", True) and any(state_folder(path).glob("*/*.json"))
        raise
    finally:
        shutil.rmtree(work / "new" if resumable else work, ignore_errors=True)
        os.close(lock)


def _publish(draft: Path, target: Path, aside: Path) -> None:
    for file in inventory.files_under(draft):
        with file.open("rb") as stream:
            os.fsync(stream.fileno())
    if not target.is_dir():
        draft.replace(target)
        return
    shutil.rmtree(aside, ignore_errors=True)
    try:
        target.rename(aside)
        draft.rename(target)
    finally:
        if not target.exists():
            aside.rename(target)
