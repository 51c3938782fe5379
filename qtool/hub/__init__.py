"""From a model's name to a file or folder on this machine."""

import json
import logging
import os
from collections.abc import Callable
from pathlib import Path

from qtool.errors import InputError
from qtool.hub.cache import CachedModel, Repository, cached, write_text
from qtool.hub.names import ALIASES, Source, checked_revision, hub_id, local, looks_like_path
from qtool.hub.preview import Preview
from qtool.system.output import cache_dir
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
    from qtool.hub import remote  # imports huggingface_hub's client, which a cached model does not need

    if looks_like_path(model) and local(model):
        raise InputError(f"{model} is a local path, so there is nothing to download. Use it as it is.")
    repo, revision = Repository(hub_id(model)), checked_revision(revision)
    try:
        source = remote.fetch(repo, revision, token, progress, check=check)
    except remote.UnreachableError:
        if (found := repo.find(revision)) is None:
            raise
        log.warning("Offline, or the Hub is not answering: using the cached copy of %s.", repo.name)
        source = found
    _remember(source)
    return source


def resolve(
    model: str | None,
    revision: str | None = None,
    token: str | None = None,
    progress: Progress = silent,
    *,
    weights: bool = True,
) -> Source:
    """A local path as it is; else the cached copy; else a fresh download, or without `weights` a preview."""
    model, last_commit = _default() if model is None else (model, None)
    if not last_commit and (source := _local(model, revision)):
        return source
    repo, revision = _repository(model), checked_revision(revision or last_commit)
    if source := repo.find(revision):
        return source
    from qtool.hub import remote

    if not weights:
        return remote.preview(repo, revision, token)
    return remote.fetch(repo, revision, token, progress)


def complete(source: Source, token: str | None = None, progress: Progress = silent) -> Source:
    """Download the very commit that a preview shows. Any other source is whole already, and is returned."""
    if not isinstance(source, Preview):
        return source
    from qtool.hub import remote

    return remote.complete(source, token, progress)


def where(model: str, revision: str | None = None) -> Source:
    """Like resolve, but never uses the network."""
    if source := _local(model, revision):
        return source
    repo = _repository(model)
    if source := repo.find(checked_revision(revision)):
        return source
    command = f"qtool download {repo.name}" + (f" --revision {revision}" if revision else "")
    if repo.commit(checked_revision(revision)):
        raise InputError(f"The cached copy of {repo.name} is incomplete. Run '{command}' to finish it.")
    raise InputError(f"{_absent(repo, checked_revision(revision))} Run '{command}'.")


def remove(model: str, revision: str | None = None) -> int:
    """Delete a model from the Hub cache (every revision, unless one is named). Returns the bytes freed."""
    if looks_like_path(model) or local(model):
        raise InputError(
            f"{model} is a local path, and qtool deletes only from the Hub cache. "
            "Give a Hub id that 'qtool list' shows."
        )
    repo = _repository(model)
    commit = None if revision is None else repo.commit(checked_revision(revision))
    if not repo.folder.is_dir() or (revision and not commit):
        raise InputError(f"{_absent(repo, revision)} 'qtool list' shows what is there.")
    freed = repo.delete(commit)
    if (last := _last()) and last[0] == repo.name and commit in (None, last[1]):
        _state_file().unlink(missing_ok=True)
    return freed


def _local(model: str, revision: str | None) -> Source | None:
    source = local(model)
    if source and revision and not (source.revision or "").startswith(revision):
        raise InputError(f"{model} is a local path, which has no revisions. Leave out --revision.")
    return source


def _repository(model: str) -> Repository:
    # Other programs cache old ids that have no owner, such as gpt2. What is listed can be named.
    bare = "/" not in model and model.lower() not in ALIASES and not looks_like_path(model)
    if bare and 0 < len(model) <= 96 and (repo := Repository(model)).commits():
        return repo
    return Repository(hub_id(model))


def _absent(repo: Repository, revision: str | None) -> str:
    if commits := ", ".join(commit[:7] for commit in repo.commits()):
        return f"The cache has no revision '{revision}' of {repo.name}, only {commits}."
    return f"{repo.name} is not in the cache."


def _default() -> tuple[str, str | None]:
    """The model to use when none is named, with its commit if it is the last download."""
    if model := os.environ.get("QTOOL_MODEL"):
        log.info("Using %s, from $QTOOL_MODEL.", model)
        return model, None
    weights = (
        file for pattern in ("*.safetensors", "pytorch_model*.bin", "*.pth") for file in Path().glob(pattern)
    )
    if any(Path(name).is_file() for name in ("config.json", "params.json")) and any(weights):
        log.info("Using the checkpoint in the current folder.")
        return ".", None
    if last := _last():
        log.info("Using %s, the last download.", last[0])
        return last
    raise InputError(
        "No model was named. Give one, set $QTOOL_MODEL, or fetch one first: 'qtool download smollm2-135m'."
    )


def _state_file() -> Path:
    return cache_dir() / "last-download.json"


def _remember(source: Source) -> None:
    try:
        write_text(_state_file(), json.dumps({"model": source.name, "revision": source.revision}))
    except OSError as error:
        log.warning("Cannot record the download (%s), so name the model in later commands.", error)


def _last() -> tuple[str, str] | None:
    try:
        state = json.loads(_state_file().read_text())
    except (OSError, ValueError):
        return None
    match state:
        case {"model": str(model), "revision": str(revision)}:
            return model, revision
    return None
