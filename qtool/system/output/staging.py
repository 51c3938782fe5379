"""Outputs that appear whole or not at all, and the work folder in which they are made."""

import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from qtool.errors import InputError, UnavailableError
from qtool.system.output.checks import check_replaceable
from qtool.system.output.destination import Destination
from qtool.system.output.inventory import size_on_disk
from qtool.system.output.publishing import flush_to_disk, publish
from qtool.system.output.units import human_size

_FINISHED = "finished-"  # This starts the name of a folder with an output that could not be published.


def state_folder(path: Path) -> Path:
    """Return the folder in which a run for this output keeps what a later run can go on from."""
    return Destination.of(path).state


@contextmanager
def staged(path: Path, *, folder: bool, force: bool) -> Iterator[Path]:
    """Yield a path to write at, in a private folder, and move it to `path` if the block succeeds.

    The draft's folder may hold other scratch files, and what a killed run left there is cleared. The journals
    in `state_folder`, and a finished output that could not be moved, stay until a run succeeds. An error that
    leaves them behind gets a note that says where they are.
    """
    destination = Destination.of(path)
    with _work_folder(destination):
        shutil.rmtree(destination.drafts, ignore_errors=True)
        destination.drafts.mkdir(mode=stat.S_IRWXU)
        draft = destination.drafts / destination.target.name
        if folder:
            draft.mkdir()
        version = _file_version(destination.target)
        yield draft
        flush_to_disk(draft)
        try:
            if _file_version(destination.target) not in (None, version):
                raise InputError(f"Something else wrote {path} during the run, and it is left as it is.")
            check_replaceable(destination, folder=folder, force=force)
            publish(draft, destination)
        except OSError as error:
            failure = UnavailableError(f"Cannot put the output at {path}: {error.strerror}.")
            failure.add_note(_keep_finished(draft, destination))
            raise failure from error
        except Exception as error:
            error.add_note(_keep_finished(draft, destination))
            raise


def _file_version(path: Path) -> tuple[int, ...] | None:
    """Return what identifies a file's contents, since `force` is meant for the file that was there at first.

    A folder needs no version, since its manifest has the checksums of its files.
    """
    if not path.is_file():
        return None
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _keep_finished(draft: Path, destination: Destination) -> str:
    """Move the draft out of the way of the next run, and return a sentence that names it."""
    holder = Path(tempfile.mkdtemp(prefix=_FINISHED, dir=destination.work))
    kept = draft.rename(holder / draft.name)
    return f"The finished output is kept as {kept}. Move it to where you want it."


@contextmanager
def _work_folder(destination: Destination) -> Iterator[None]:
    """Hold the work folder for one run. It is deleted afterwards, unless a failure leaves work in it."""
    work = destination.work
    new_parents = [parent for parent in work.parents if not parent.exists()]
    lock = _lock(destination)
    try:
        yield
    except BaseException as error:
        shutil.rmtree(destination.drafts, ignore_errors=True)
        if any(destination.state.rglob("*.json")):
            error.add_note(
                f"The quantized blocks are kept in {work} ({human_size(size_on_disk(destination.state))}), "
                "and a run with the same model, spec and calibration goes on from them. "
                "Delete that folder to give them up."
            )
        elif not any(work.glob(f"{_FINISHED}*/*")):
            shutil.rmtree(work, ignore_errors=True)
            with suppress(OSError):
                for parent in new_parents:
                    parent.rmdir()
        raise
    else:
        shutil.rmtree(work, ignore_errors=True)
    finally:
        os.close(lock)


def _lock(destination: Destination) -> int:
    """Make the work folder, which only its owner may enter, and return a descriptor that locks it."""
    import fcntl  # Windows has no such module, and commands that write nothing need none.

    work = destination.work
    while True:
        try:
            work.mkdir(mode=stat.S_IRWXU, parents=True, exist_ok=True)
            lock = os.open(work, os.O_RDONLY)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise InputError(
                f"Cannot write {destination.path}: {error.strerror}. Choose another output."
            ) from None
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(lock)
            raise InputError(
                f"Another run is writing {destination.path}. Wait for it, or choose another output."
            ) from None
        with suppress(FileNotFoundError):  # A run that was just ending may have removed the folder.
            if os.path.samestat(os.fstat(lock), work.stat()):
                return lock
        os.close(lock)
