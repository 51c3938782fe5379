"""Asking the Hub about one repository: its commit, its files, and small pieces of them.

Nothing here writes to the cache, so a model can be looked at without being downloaded.
"""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, Literal

import huggingface_hub as hf
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from qtool.errors import InputError
from qtool.hub.cache import Repository, quiet_logger
from qtool.hub.failures import UnreachableError, explain, host, ways_to_give_token
from qtool.hub.files import File
from qtool.hub.names import COMMIT
from qtool.system import input_limits

log = logging.getLogger(__name__)

_DIGEST = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


@dataclass(frozen=True)
class Client:
    """One commit of a repository on the Hub, and the token that may read it."""

    repo: Repository
    commit: str
    token: str | Literal[False]
    """False tells huggingface_hub to send no token, and not to look for a saved one."""
    is_gated: bool

    @property
    def api(self) -> hf.HfApi:
        return hf.HfApi(token=self.token, library_name="qtool")

    @property
    def headers(self) -> dict[str, str]:
        # A range must count the file's own bytes, and not those of a compressed reply.
        return build_hf_headers(token=self.token, library_name="qtool") | {"Accept-Encoding": "identity"}

    def url(self, name: str) -> str:
        return hf.hf_hub_url(self.repo.name, name, repo_type=self.repo.kind, revision=self.commit)

    def list_files(self) -> dict[str, File]:
        with _expecting_hub_reply():
            entries = self.api.list_repo_tree(
                self.repo.name, revision=self.commit, repo_type=self.repo.kind, recursive=True
            )
            return {entry.path: _as_file(entry) for entry in entries if isinstance(entry, hf.RepoFile)}

    def check_access(self, file: File) -> None:
        """Raise unless the token may download this file. A gated repository lists its files for anyone."""
        hf.get_hf_file_metadata(self.url(file.name), token=self.token)

    def read_small_file(self, file: File) -> bytes:
        if self.repo.holds(self.commit, file):
            return (self.repo.snapshot(self.commit) / file.name).read_bytes()
        if file.size > input_limits.TOKENIZER_BYTES:
            raise input_limits.too_large(f"{file.name} of {self.repo.name}", input_limits.TOKENIZER_BYTES)
        response = hf.get_session().get(
            self.url(file.name), headers=self.headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
        )
        hf_raise_for_status(response)
        return response.content

    def read_range(self, file: File, start: int, end: int) -> bytes:
        """Return a file's bytes from `start` up to `end`.

        It explains its own failures, because a preview may call it after `connect` has ended.
        """
        data = bytearray()
        request = hf.get_session().stream(
            "GET",
            self.url(file.name),
            headers=self.headers | {"Range": f"bytes={start}-{end - 1}"},
            timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
        )
        try:
            with request as reply:
                hf_raise_for_status(reply)
                # A mirror may ignore the range and send the whole file, of which only the start is read.
                position = start if reply.status_code == HTTPStatus.PARTIAL_CONTENT else 0
                for chunk in reply.iter_bytes():
                    data += chunk[max(start - position, 0) : end - position]
                    position += len(chunk)
                    if position >= end:
                        break
        except errors.HTTPError as error:
            raise explain(error, self.repo, revision=self.commit, token=self.token or "") from None
        if len(data) != end - start:
            raise UnreachableError(f"{host()} sent too little of {file.name}. Try again later.")
        return bytes(data)


@contextmanager
def connect(repo: Repository, revision: str, token: str | None) -> Iterator[Client]:
    """Settle on the revision's commit. In the block, the Hub's and the disk's failures become our errors."""
    if constants.HF_HUB_OFFLINE:
        raise UnreachableError(
            f"Offline mode is on, and the cache has no whole copy of {repo.name} at {revision}. "
            "Unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE to download it."
        )
    with quiet_logger("huggingface_hub"):
        token = _find_token(token)
        try:
            info = _repo_info(repo, revision, token)
            yield Client(repo=repo, commit=info.sha, token=token or False, is_gated=bool(info.gated))
        except (errors.HTTPError, OSError) as error:
            raise explain(error, repo, revision=revision, token=token) from None


def _find_token(given: str | None) -> str:
    """Return the given token, else the environment's or the saved one, else an empty string."""
    try:
        token = (given or "").strip() or _implicit_token()
    except (OSError, UnicodeError):
        log.warning("Cannot read the saved token in %s; going on without it.", constants.HF_TOKEN_PATH)
        return ""
    # The HTTP client would refuse such a token with a message that quotes it.
    if not re.fullmatch(r"[!-~]*", token):
        raise InputError(
            f"The token holds spaces or non-ASCII characters. Give it again {ways_to_give_token()}."
        )
    return token


def _implicit_token() -> str:
    if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN:
        return ""
    return hf.get_token() or ""


def _repo_info(repo: Repository, revision: str, token: str) -> Any:
    api = hf.HfApi(token=token or False, library_name="qtool")
    with _expecting_hub_reply():
        info = api.repo_info(
            repo.name, revision=revision, repo_type=repo.kind, timeout=constants.HF_HUB_ETAG_TIMEOUT
        )
        if not COMMIT.fullmatch(info.sha or ""):
            raise ValueError("The reply names no commit.")
    return info


def _as_file(entry: hf.RepoFile) -> File:
    digest = entry.lfs.sha256 if entry.lfs else entry.blob_id
    if not _DIGEST.fullmatch(digest):  # It becomes a file's name in the cache.
        raise UnreachableError(f"{host()} gave no checksum for {entry.path}. Check HF_ENDPOINT.")
    return File(name=entry.path, size=entry.size, digest=digest)


@contextmanager
def _expecting_hub_reply() -> Iterator[None]:
    """Explain a reply that cannot be parsed, such as a login page in the place of JSON."""
    try:
        yield
    except errors.HTTPError:
        raise
    except (ValueError, LookupError, TypeError):
        raise UnreachableError(
            f"{host()} did not answer as a Hub does. Check HF_ENDPOINT and your proxy."
        ) from None
