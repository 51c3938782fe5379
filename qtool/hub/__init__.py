"""Turning a model's name into a file or folder on this machine, by way of the Hugging Face Hub if need be.

`remote` is imported only where it is used. It loads huggingface_hub's client, which takes time, and which a
local or cached model does not need.
"""

import logging
from collections.abc import Callable
from dataclasses import replace

from qtool.errors import InputError, option
from qtool.hub import default_model
from qtool.hub.aliases import ALIASES
from qtool.hub.cache import CachedModel, Repository, cached
from qtool.hub.gguf_files import GgufName
from qtool.hub.names import Source, checked_revision, hub_id, local, looks_like_path
from qtool.hub.preview import Preview
from qtool.system.progress import Progress, silent

__all__ = [
    "ALIASES",
    "CachedModel",
    "Preview",
    "Source",
    "cached",
    "complete",
    "download",
    "remove",
    "resolve",
    "where",
]

log = logging.getLogger(__name__)

_LONGEST_NAME = 96  # The Hub allows a repository's name this many characters.


def download(
    model: str,
    revision: str | None = None,
    token: str | None = None,
    progress: Progress = silent,
    check: Callable[[Preview], None] | None = None,
) -> Source:
    """Fetch or update a Hub model, and make it the one that is used when none is named.

    `check` sees the model before any weight is fetched, and may refuse it by raising.
    """
    from qtool.hub import remote
    from qtool.hub.failures import UnreachableError

    if looks_like_path(model) and local(model):
        raise InputError(f"{model} is a local path, so there is nothing to download. Use it as it is.")
    gguf = GgufName.parse(model)
    repo = Repository(gguf.repo if gguf else hub_id(model))
    revision = checked_revision(revision)
    try:
        if gguf:
            source = remote.fetch_gguf(gguf, revision, token=token, progress=progress)
        else:
            source = remote.fetch(repo, revision, token=token, progress=progress, check=check)
    except UnreachableError:
        cached_copy = repo.find_gguf(gguf, revision) if gguf else repo.find(revision)
        if cached_copy is None:
            raise
        log.warning("Offline, or the Hub is not answering: using the cached copy of %s.", repo.name)
        source = cached_copy
    default_model.remember(replace(source, name=f"{repo.name}:{gguf.tag}") if gguf else source)
    return source


def resolve(
    model: str | None,
    revision: str | None = None,
    token: str | None = None,
    progress: Progress = silent,
    *,
    weights: bool = True,
    dry_run: bool = False,
) -> Source:
    """Return a local path as it is, else the cached copy, else a download, or without `weights` a preview.

    A GGUF has no preview, so it is downloaded at once, or refused in a `dry_run`.
    """
    last_commit = None
    if model is None:
        model, last_commit = default_model.choose()
    if last_commit is None:  # The last download is a Hub id, even where a folder has the same name.
        source = _local(model, revision)
        if source:
            return source
    gguf = GgufName.parse(model)
    repo = _repository(gguf.repo if gguf else model)
    revision = checked_revision(revision or last_commit)
    source = repo.find_gguf(gguf, revision) if gguf else repo.find(revision)
    if source:
        return source

    from qtool.hub import remote

    if gguf and dry_run:
        raise InputError(f"A dry run downloads no weights, so run 'qtool download {gguf}' first.")
    if gguf:
        return remote.fetch_gguf(gguf, revision, token=token, progress=progress)
    if not weights:
        return remote.preview(repo, revision, token)
    return remote.fetch(repo, revision, token=token, progress=progress)


def complete(source: Source, token: str | None = None, progress: Progress = silent) -> Source:
    """Download the very commit that a preview shows. Any other source is whole already, and is returned."""
    if not isinstance(source, Preview):
        return source

    from qtool.hub import remote

    return remote.complete(source, token, progress)


def where(model: str, revision: str | None = None) -> Source:
    """Return a local path or a whole cached copy, without the network."""
    source = _local(model, revision)
    if source:
        return source
    gguf = GgufName.parse(model)
    repo = _repository(gguf.repo if gguf else model)
    wanted = checked_revision(revision)
    source = repo.find_gguf(gguf, wanted) if gguf else repo.find(wanted)
    if source:
        return source
    command = f"qtool download {gguf or repo.name}"
    if revision:
        command = f"qtool download {gguf or repo.name} --revision {revision}"
    if gguf:
        raise InputError(f"{gguf} is not in the cache. Run '{command}'.")
    if repo.commit(wanted):
        raise InputError(f"The cached copy of {repo.name} is incomplete. Run '{command}' to finish it.")
    raise InputError(f"{_not_cached(repo, wanted)} Run '{command}'.")


def remove(model: str, revision: str | None = None) -> int:
    """Delete a model from the Hub cache (every revision, unless one is named), and return the bytes freed."""
    if gguf := GgufName.parse(model):
        raise InputError(f"qtool deletes whole revisions, not one file. Name the repository, {gguf.repo}.")
    if looks_like_path(model) or local(model):
        raise InputError(
            f"{model} is a local path, and qtool deletes only from the Hub cache. "
            "Give a Hub id that 'qtool list' shows."
        )
    repo = _repository(model)
    commit = None if revision is None else repo.commit(checked_revision(revision))
    if not repo.folder.is_dir() or (revision and not commit):
        raise InputError(f"{_not_cached(repo, revision)} 'qtool list' shows what is there.")
    freed = repo.delete(commit)
    default_model.forget(repo.name, commit)
    return freed


def _local(model: str, revision: str | None) -> Source | None:
    source = local(model)
    if source and revision and not (source.revision or "").startswith(revision):
        raise InputError(f"{model} is a local path, which has no revisions. Leave out {option('revision')}.")
    return source


def _repository(model: str) -> Repository:
    # Other programs cache old ids that have no owner, such as gpt2. Whatever is listed can be named.
    has_no_owner = "/" not in model and model.lower() not in ALIASES and not looks_like_path(model)
    if has_no_owner and 0 < len(model) <= _LONGEST_NAME:
        repo = Repository(model)
        if repo.commits():
            return repo
    return Repository(hub_id(model))


def _not_cached(repo: Repository, revision: str | None) -> str:
    commits = ", ".join(commit[:7] for commit in repo.commits())
    if commits:
        return f"The cache has no revision '{revision}' of {repo.name}, only {commits}."
    return f"{repo.name} is not in the cache."
