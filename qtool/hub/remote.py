"""Previewing a model on the Hub, and downloading it into the cache."""

import logging
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from qtool.errors import UnavailableError
from qtool.hub.cache import Repository, root, size_of
from qtool.hub.client import Client, connect
from qtool.hub.extras import is_extra, listed
from qtool.hub.files import File, is_weights, select
from qtool.hub.gguf_files import GgufName
from qtool.hub.headers import read_header
from qtool.hub.names import Source
from qtool.hub.preview import Preview, RemoteFile, new_preview
from qtool.hub.transfer import download_file
from qtool.system import input_limits
from qtool.system.progress import Progress

log = logging.getLogger(__name__)

_PARALLEL_REQUESTS = 8
_MIB = 1 << 20


def fetch(
    repo: Repository,
    revision: str,
    *,
    token: str | None,
    progress: Progress,
    check: Callable[[Preview], None] | None = None,
) -> Source:
    """Bring the cached copy of a model's revision up to date. `check` may refuse it before any weight."""
    with connect(repo, revision, token) as client:
        listing = client.list_files()
        files = _model_files(client, listing, seen=None)
        seen = None
        if check and _missing(client, files):
            seen = _preview(client, files, revision)
            check(seen)
        _report_left_on_hub(client, listing, files)
        return _download(client, files, ref=revision, progress=progress, seen=seen)


def fetch_gguf(name: GgufName, revision: str, *, token: str | None, progress: Progress) -> Source:
    """Bring one GGUF into the cache, with all of its parts. The repository's other files stay on the Hub."""
    repo = Repository(name.repo)
    with connect(repo, revision, token) as client:
        listing = client.list_files()
        files = [listing[part] for part in name.choose(listing)]
        _check_can_download(client, files)
        repo.note_names(client.commit, sorted(listing))
        _transfer(client, files, progress=progress, seen=None)
        repo.point(revision, client.commit)
        return repo.gguf_source(client.commit, files[0].name)


def preview(repo: Repository, revision: str, token: str | None) -> Preview:
    """Fetch a model's small files and the headers of its weights. The cache is left as it is."""
    with connect(repo, revision, token) as client:
        return _preview(client, _model_files(client, client.list_files(), seen=None), revision)


def complete(seen: Preview, token: str | None, progress: Progress) -> Source:
    """Download a preview's commit, even if its branch has moved since."""
    assert seen.revision is not None
    with connect(Repository(seen.name), seen.revision, token) as client:
        listing = client.list_files()
        files = _model_files(client, listing, seen)
        _report_left_on_hub(client, listing, files)
        return _download(client, files, ref=seen.ref, progress=progress, seen=seen)


def _model_files(client: Client, listing: dict[str, File], seen: Preview | None) -> list[File]:
    """Return the files that make up the model, with the weights last."""

    def read_index(name: str) -> bytes:
        copy = seen.small_file(name) if seen else None
        return copy.read_bytes() if copy else client.read_small_file(listing[name])

    needed = select(client.repo.name, listing, read_index)
    passed_on = [name for name in sorted(listing) if name not in needed and _is_passed_on(listing[name])]
    return [listing[name] for name in [*passed_on, *needed]]


def _is_passed_on(file: File) -> bool:
    """A file of an unknown kind that is larger than any vocabulary is taken for other weights, or data."""
    return is_extra(file.name) and (is_weights(file.name) or file.size <= input_limits.TOKENIZER_BYTES)


def _report_left_on_hub(client: Client, listing: dict[str, File], files: list[File]) -> None:
    left = sorted(listing.keys() - {file.name for file in files})
    entries = dict.fromkeys("".join(name.partition("/")[:2]) for name in left)
    if entries and _missing(client, files):
        log.info("These files of %s are not downloaded: %s.", client.repo.name, listed(list(entries)))


def _missing(client: Client, files: list[File]) -> list[File]:
    return [file for file in files if not client.repo.holds(client.commit, file)]


def _preview(client: Client, files: list[File], ref: str) -> Preview:
    preview = new_preview(client.repo.name, client.commit, ref)

    def add(file: File) -> None:
        path = preview.path / file.name
        path.parent.mkdir(parents=True, exist_ok=True)
        if not is_weights(file.name):
            path.write_bytes(client.read_small_file(file))
            return
        path.touch()
        read = partial(client.read_range, file)
        tensors = None
        if file.name.endswith(".safetensors"):
            tensors = read_header(read, file.size, f"{file.name} of {client.repo.name}")
        preview.files[file.name] = RemoteFile(tensors, read, file.size)

    with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
        list(pool.map(add, files))
    return preview


def _download(
    client: Client, files: list[File], *, ref: str, progress: Progress, seen: Preview | None
) -> Source:
    """Fetch the files that the cache lacks, and point `ref`, the branch or tag, at their commit."""
    repo = client.repo
    _check_can_download(client, files)
    repo.expect(client.commit, files)
    if repo.find(ref) is None:  # Otherwise the ref stays on the older, whole copy until this one is whole.
        repo.point(ref, client.commit)
    _transfer(client, files, progress=progress, seen=seen)
    repo.point(ref, client.commit)
    return Source(repo.snapshot(client.commit), repo.name, client.commit)


def _check_can_download(client: Client, files: list[File]) -> None:
    if missing := _missing(client, files):
        client.check_access(files[-1])
        _check_free_space(client.repo, missing)


def _transfer(client: Client, files: list[File], *, progress: Progress, seen: Preview | None) -> None:
    missing = _missing(client, files)
    total = sum(file.size for file in files)
    done = total - sum(file.size for file in missing)

    def report(arrived: int) -> None:
        progress(f"Downloading {client.repo.name}", min(done + max(arrived, 0), total), total)

    for file in missing:
        download_file(client, file, report, known=seen.small_file(file.name) if seen else None)
        done += file.size
        report(0)


def _check_free_space(repo: Repository, files: list[File]) -> None:
    needed = 0
    for file in files:
        if size_of(repo.blob(file)) != file.size:
            arrived = max(size_of(repo.partial(file)), 0)
            needed += max(file.size - arrived, 0)
    nearest_folder = next(folder for folder in (repo.folder, *repo.folder.parents) if folder.exists())
    free = shutil.disk_usage(nearest_folder).free
    if needed > free:
        raise UnavailableError(
            f"{repo.name} needs {needed / _MIB:,.0f} MiB more in {root()}, which has "
            f"{free / _MIB:,.0f} MiB free. Make room ('qtool list', 'qtool remove'), "
            "or set HF_HOME to a folder on a larger disk."
        )
