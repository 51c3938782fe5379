"""Fetching a revision into the cache.

huggingface_hub lists, authenticates and connects. The bytes are streamed here, because its own
download deletes a partial file when interrupted, and so starts a 5 GB shard again from nothing.
"""

import functools
import hashlib
import logging
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import huggingface_hub as hf
from filelock import FileLock, Timeout
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from qtool.errors import InputError, UnavailableError
from qtool.hub.cache import Repository, quiet, root, size_of
from qtool.hub.failures import TOKEN_HELP, UnreachableError, explain, host, is_transient
from qtool.hub.files import CONFIG, File, is_weights, select
from qtool.hub.names import COMMIT, Source
from qtool.hub.preview import Preview, RemoteFile, new_preview, read_header
from qtool.system import input_limits
from qtool.system.progress import Progress

log = logging.getLogger(__name__)

_RETRY_WAITS = (1, 2, 4)  # seconds; the count starts again whenever the file has grown
_REPORT_INTERVAL = 0.1
_PARALLEL_REQUESTS = 8
_DIGEST = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


def fetch(
    repo: Repository,
    revision: str,
    token: str | None,
    progress: Progress,
    *,
    check: Callable[[Preview], None] | None = None,
) -> Source:
    """Bring the cached copy of a model's revision up to date. `check` may refuse it before any weight."""
    with connect(repo, revision, token) as download:
        files = download.model_files(revision)
        if check and not all(repo.holds(download.commit, file) for file in files):
            download.seen = download.preview(files, revision)
            check(download.seen)
        return download.model(files, revision, progress)


def preview(repo: Repository, revision: str, token: str | None) -> Preview:
    """A model's small files and headers. The cache is left as it is."""
    with connect(repo, revision, token) as download:
        return download.preview(download.model_files(revision), revision)


def complete(seen: Preview, token: str | None, progress: Progress) -> Source:
    """Fetch a preview's commit, even if its branch has moved since."""
    assert seen.revision is not None
    with connect(Repository(seen.name), seen.ref, token) as download:
        download.seen = seen
        return download.model(download.model_files(seen.revision), seen.ref, progress)


@contextmanager
def connect(repo: Repository, revision: str, token: str | None) -> Iterator["Download"]:
    """Within the block, the Hub's and the disk's failures become errors for the user."""
    if constants.HF_HUB_OFFLINE:
        raise UnreachableError(
            f"Offline mode is on, and the cache has no whole copy of {repo.name} at {revision}. "
            "Unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE to download it."
        )
    with quiet():
        headers = _headers(token)
        token = headers.get("authorization", "").removeprefix("Bearer ")
        try:
            yield Download(repo, token, headers)
        except (errors.HTTPError, OSError) as error:
            raise explain(error, repo, revision, token) from None


def _headers(token: str | None) -> dict[str, str]:
    """Request headers with the given token, else the environment's or the saved one, else none."""
    try:
        headers = build_hf_headers(token=(token or "").strip() or None, library_name="qtool")
    except (OSError, UnicodeError):
        log.warning("Cannot read the saved token in %s; going on without it.", constants.HF_TOKEN_PATH)
        return build_hf_headers(token=False, library_name="qtool")
    # The HTTP client would refuse such a token by quoting it.
    if not re.fullmatch(r"Bearer [!-~]+", headers.get("authorization", "Bearer none")):
        raise InputError(f"The token holds spaces or non-ASCII characters. Give it again {TOKEN_HELP}.")
    return headers


@contextmanager
def _hub_answer() -> Iterator[None]:
    try:
        yield
    except errors.HTTPError:
        raise
    except (ValueError, LookupError, TypeError):  # a login page, say, in place of JSON
        raise UnreachableError(
            f"{host()} did not answer as a Hub does. Check HF_ENDPOINT and your proxy."
        ) from None


class Download:
    def __init__(self, repo: Repository, token: str, headers: dict[str, str]) -> None:
        self.repo = repo
        self.token = token or False
        self.api = hf.HfApi(token=self.token, library_name="qtool")
        self.headers = headers | {"Accept-Encoding": "identity"}  # ranges count the file's own bytes
        self.commit = ""
        self.files: dict[str, File] = {}
        self.seen: Preview | None = None  # Its small files need not be fetched again.

    def model_files(self, revision: str) -> list[File]:
        self.open(revision)
        return [self.files[name] for name in select(self.repo.name, self.listing(), self._read)]

    def preview(self, files: list[File], revision: str) -> Preview:
        preview = new_preview(self.repo.name, self.commit, revision)

        def add(file: File) -> None:
            path = preview.path / file.name
            path.parent.mkdir(exist_ok=True)
            if not is_weights(file.name):
                path.write_bytes(self._read(file.name))
                return
            path.touch()
            read = functools.partial(self._read_range, file)
            tensors = None
            if file.name.endswith(".safetensors"):
                tensors = read_header(read, file.size, f"{file.name} of {self.repo.name}")
            preview.files[file.name] = RemoteFile(tensors, read)

        with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
            list(pool.map(add, files))
        return preview

    def model(self, files: list[File], revision: str, progress: Progress) -> Source:
        repo = self.repo
        self.check(files, CONFIG if CONFIG in self.files else files[-1].name)
        repo.expect(self.commit, files)
        if repo.find(revision) is None:  # else the name stays on the older, whole copy until this one is
            repo.point(revision, self.commit)
        self.store(files, progress)
        repo.point(revision, self.commit)
        return Source(repo.snapshot(self.commit), repo.name, self.commit)

    def open(self, revision: str) -> Any:
        """Settle on the revision's commit, and return what the Hub says of it."""
        with _hub_answer():
            info = self.api.repo_info(
                self.repo.name,
                revision=revision,
                repo_type=self.repo.kind,
                timeout=constants.HF_HUB_ETAG_TIMEOUT,
            )
            self.commit = info.sha or ""
            if not COMMIT.fullmatch(self.commit):
                raise ValueError("no commit")
        return info

    def listing(self, folder: str = "") -> dict[str, File]:
        """The commit's files under a folder."""
        with _hub_answer(), suppress(errors.RemoteEntryNotFoundError):
            entries = self.api.list_repo_tree(
                self.repo.name, folder or None, revision=self.commit, repo_type=self.repo.kind, recursive=True
            )
            self.files = {
                entry.path: File(entry.path, entry.size, entry.lfs.sha256 if entry.lfs else entry.blob_id)
                for entry in entries
                if isinstance(entry, hf.RepoFile)
            }
        return self.files

    def check(self, files: list[File], probe: str) -> None:
        """Before the cache is touched: a gated repository lists its files for anyone, so ask for `probe`."""
        if missing := self._missing(files):
            hf.get_hf_file_metadata(self._url(probe), token=self.token)
            self._check_disk(missing)

    def store(self, files: list[File], progress: Progress) -> None:
        missing = self._missing(files)
        total = sum(file.size for file in files)
        done = total - sum(file.size for file in missing)

        def report(size: int) -> None:
            progress(f"Downloading {self.repo.name}", done + size, total)

        for file in missing:
            self._store(file, report)
            done += file.size
            report(0)

    def _missing(self, files: list[File]) -> list[File]:
        return [file for file in files if not self.repo.holds(self.commit, file)]

    def _url(self, name: str) -> str:
        return hf.hf_hub_url(self.repo.name, name, repo_type=self.repo.kind, revision=self.commit)

    def _read(self, name: str) -> bytes:
        """A small file, without adding it to the cache."""
        if self.repo.holds(self.commit, self.files[name]):
            return (self.repo.snapshot(self.commit) / name).read_bytes()
        if self.seen and (self.seen.path / name).is_file():
            return (self.seen.path / name).read_bytes()
        if self.files[name].size > input_limits.TOKENIZER_BYTES:
            raise input_limits.too_large(f"{name} of {self.repo.name}", input_limits.TOKENIZER_BYTES)
        response = hf.get_session().get(
            self._url(name), headers=self.headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
        )
        hf_raise_for_status(response)
        return response.content

    def _read_range(self, file: File, start: int, end: int) -> bytes:
        """Some of a file's bytes. A preview may ask for them after `connect` has ended."""
        data = bytearray()
        headers = self.headers | {"Range": f"bytes={start}-{end - 1}"}
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        try:
            with hf.get_session().stream(
                "GET", self._url(file.name), headers=headers, timeout=timeout
            ) as reply:
                hf_raise_for_status(reply)
                position = start if reply.status_code == 206 else 0  # A mirror may ignore the range.
                for chunk in reply.iter_bytes():
                    data += chunk[max(start - position, 0) : end - position]
                    position += len(chunk)
                    if position >= end:
                        break
        except errors.HTTPError as error:
            raise explain(error, self.repo, self.commit, str(self.token or "")) from None
        if len(data) != end - start:
            raise UnreachableError(f"{host()} sent too little of {file.name}. Try again later.")
        return bytes(data)

    def _check_disk(self, files: list[File]) -> None:
        repo = self.repo
        needed = sum(
            max(file.size - max(size_of(repo.partial(file)), 0), 0)
            for file in files
            if size_of(repo.blob(file)) != file.size
        )
        free = shutil.disk_usage(next(p for p in (repo.folder, *repo.folder.parents) if p.exists())).free
        if needed > free:
            raise UnavailableError(
                f"{repo.name} needs {needed / 2**20:,.0f} MiB more in {root()}, which has "
                f"{free / 2**20:,.0f} MiB free. Make room ('qtool list', 'qtool remove'), "
                "or set HF_HOME to a folder on a larger disk."
            )

    def _store(self, file: File, report: Callable[[int], None]) -> None:
        """Put a file among the blobs and link it into the snapshot, under huggingface_hub's own lock."""
        if not _DIGEST.fullmatch(file.digest):
            raise UnreachableError(f"{host()} gave no checksum for {file.name}. Check HF_ENDPOINT.")
        repo = self.repo
        blob, link = repo.blob(file), repo.snapshot(self.commit) / file.name
        lock_path = root() / ".locks" / repo.folder.name / f"{file.digest}.lock"
        for folder in (blob.parent, lock_path.parent, link.parent):
            folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(lock_path, mode=0o664)
        try:
            lock.acquire(timeout=1)
        except Timeout:
            log.info("Waiting for another process that is downloading %s.", file.name)
            lock.acquire()
        try:
            if repo.holds(self.commit, file):
                return
            if size_of(blob) != file.size:
                self._complete(file, report)
                repo.partial(file).replace(blob)
            link.unlink(missing_ok=True)
            try:
                link.symlink_to(os.path.relpath(blob, link.parent))
            except OSError:  # a file system without links
                blob.replace(link)
        finally:
            lock.release()

    def _complete(self, file: File, report: Callable[[int], None]) -> None:
        """Grow the partial file until it is whole, and check it."""
        partial = self.repo.partial(file)
        partial.touch()
        if self.seen and not is_weights(file.name):
            partial.write_bytes(self._read(file.name))
        waits, furthest = iter(_RETRY_WAITS), size_of(partial)
        while size_of(partial) < file.size:
            try:
                self._append(file, partial, report)
                break
            except errors.HTTPError as error:
                if size_of(partial) > furthest:
                    waits, furthest = iter(_RETRY_WAITS), size_of(partial)
                wait = next(waits, None)
                if wait is None or not is_transient(error):
                    raise
                time.sleep(wait)
        if _digest(partial, file) != file.digest:
            partial.unlink()
            raise UnavailableError(
                f"{file.name} of {self.repo.name} arrived damaged: its checksum is wrong. "
                "Run the command again to fetch it afresh."
            )

    def _append(self, file: File, partial: Path, report: Callable[[int], None]) -> None:
        start = size_of(partial)
        headers = self.headers | ({"Range": f"bytes={start}-"} if start else {})
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        # The client drops the token when it follows a redirect to another host.
        with hf.get_session().stream("GET", self._url(file.name), headers=headers, timeout=timeout) as reply:
            hf_raise_for_status(reply)
            with partial.open("ab" if reply.status_code == 206 else "wb") as out:
                reported = -_REPORT_INTERVAL
                for chunk in reply.iter_bytes():
                    out.write(chunk)
                    if time.monotonic() - reported >= _REPORT_INTERVAL:
                        reported = time.monotonic()
                        report(min(out.tell(), file.size))


def _digest(path: Path, file: File) -> str:
    start = hashlib.sha256() if len(file.digest) == 64 else hashlib.sha1(b"blob %d\0" % file.size)
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, lambda: start).hexdigest()
