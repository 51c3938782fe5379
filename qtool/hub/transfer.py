"""Bringing one file into the cache, whole and with the right checksum.

huggingface_hub does the download, over Xet where the Hub offers it. qtool adds two things that it lacks:

- It deletes its temporary file when it is interrupted, and so starts a 5 GB shard again from nothing. A hard
  link to that file, the partial file, keeps the bytes, and the next run asks only for the rest.
- It checks only the size of what it receives over HTTP, so the checksum is checked here.

Files are fetched by `hf_hub_download`, in the caller's thread. `snapshot_download` would call it in a pool of
threads, which Ctrl-C does not stop.
"""

import hashlib
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from huggingface_hub import constants, errors
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import tqdm

from qtool.errors import UnavailableError
from qtool.hub.cache import root, size_of
from qtool.hub.client import Client
from qtool.hub.failures import lost_connection
from qtool.hub.files import File

log = logging.getLogger(__name__)

_SHA256_DIGITS = 64


def download_file(client: Client, file: File, report: Callable[[int], None], known: Path | None) -> None:
    """Put the file in its commit's snapshot.

    `report` is given the number of its bytes that have arrived. `known` is a copy that a preview has fetched.
    """
    repo = client.repo
    mark = repo.unverified_mark(client.commit, file)
    # huggingface_hub releases its lock before the checksum is checked, so qtool has one of its own too.
    with _locked(repo.lock(file).with_suffix(".qtool.lock"), file):
        if repo.holds(client.commit, file):  # Another run has fetched it meanwhile.
            return
        # Until the mark is gone, no run takes the file for whole, even if this one is killed.
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()
        _fetch_and_verify(client, file, report, known)
        mark.unlink()


def _fetch_and_verify(client: Client, file: File, report: Callable[[int], None], known: Path | None) -> None:
    repo = client.repo
    partial = repo.partial(file)
    path = repo.snapshot(client.commit) / file.name
    with _locked(repo.lock(file), file):  # huggingface_hub takes this one, in any program, while it writes.
        if size_of(path) != file.size:
            path.unlink(missing_ok=True)
        repo.blob(file).parent.mkdir(parents=True, exist_ok=True)
        if size_of(repo.blob(file)) != file.size:
            _discard(repo.blob(file))
        if known is not None:
            partial.write_bytes(known.read_bytes())
        is_verified = not path.exists() and _finish_partial(client, file, report)

    _download_and_link(client, file, report)
    partial.unlink(missing_ok=True)
    if not is_verified:
        _verify(path, file, repo.name)


@contextmanager
def _locked(path: Path, file: File) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path, mode=0o664)
    try:
        lock.acquire(timeout=1)
    except Timeout:
        log.info("Waiting for another process that is downloading %s.", file.name)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _finish_partial(client: Client, file: File, report: Callable[[int], None]) -> bool:
    """Make the partial file into the blob, and return whether that was done. If not, it is deleted."""
    partial = client.repo.partial(file)
    blob = client.repo.blob(file)
    arrived = size_of(partial)
    can_resume = 0 < arrived <= file.size <= constants.MAX_HTTP_DOWNLOAD_SIZE and not blob.exists()
    if can_resume:
        for temporary in _temporary_files(partial):
            if temporary.samefile(partial):  # A process that was killed has left it.
                temporary.unlink()
        with partial.open("ab") as stream:
            http_get(
                client.url(file.name),
                stream,
                resume_size=arrived,
                headers=client.headers,
                expected_size=file.size,
                tqdm_class=_progress_bar(lambda: report(stream.tell())),
            )
        if _digest(partial, file) == file.digest:
            partial.replace(blob)
            return True
    partial.unlink(missing_ok=True)
    return False


def _download_and_link(client: Client, file: File, report: Callable[[int], None]) -> None:
    """Have huggingface_hub fetch the blob, unless it is there already, and link it into the snapshot."""
    partial = client.repo.partial(file)

    def keep_and_report() -> None:
        for temporary in _temporary_files(partial):
            with suppress(OSError):  # The link exists already, or the file system has no hard links.
                partial.hardlink_to(temporary)
            report(size_of(temporary))

    try:
        client.api.hf_hub_download(
            client.repo.name, file.name, revision=client.commit, tqdm_class=_progress_bar(keep_and_report)
        )
    except errors.HTTPError:
        raise
    except (errors.XetDownloadError, RuntimeError, ValueError) as error:  # hf_xet raises the last two.
        raise lost_connection(error, client.repo, client.token or "") from None


def _temporary_files(partial: Path) -> list[Path]:
    """Return huggingface_hub's own files for the same blob, which it names DIGEST.RANDOM.incomplete."""
    return list(partial.parent.glob(f"{partial.stem}.*{partial.suffix}"))


def _progress_bar(on_update: Callable[[], None]) -> type[tqdm]:
    """Return a class of silent progress bar, which is the only callback that huggingface_hub takes."""

    class Callback(tqdm):
        def __init__(self, **options: Any) -> None:
            super().__init__(**(options | {"disable": True}))

        def update(self, n: float | None = 1) -> None:
            on_update()

    return Callback


def _verify(path: Path, file: File, repo_name: str) -> None:
    try:
        is_right = _digest(path, file) == file.digest
    except BaseException:
        path.unlink()  # Other programs do not know the mark, and would take the file for whole.
        raise
    if not is_right:
        _discard(path)
        raise UnavailableError(
            f"{file.name} of {repo_name} arrived damaged: its checksum is wrong. "
            "Run the command again to fetch it afresh."
        )


def _digest(path: Path, file: File) -> str:
    """Return SHA-256 for a large file, and for another the SHA-1 by which git names a blob."""
    is_large = len(file.digest) == _SHA256_DIGITS
    hasher = hashlib.sha256() if is_large else hashlib.sha1(b"blob %d\0" % file.size)
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, lambda: hasher).hexdigest()


def _discard(path: Path) -> None:
    """Delete a damaged file of the cache, and the blob that it links to."""
    target = path.resolve()
    if target.is_relative_to(root()):
        target.unlink(missing_ok=True)
    path.unlink(missing_ok=True)
