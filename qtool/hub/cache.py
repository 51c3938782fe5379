"""The standard Hub cache: what is in it, whether that is whole, and deleting it. It uses no network.

A repository's folder has this layout, to which qtool adds only `.qtool`:

    blobs/DIGEST               a file's content
    blobs/DIGEST.incomplete    what has arrived of a download that was interrupted
    snapshots/COMMIT/NAME      a link to a blob
    refs/BRANCH                the commit that a branch or tag pointed at
    .qtool/COMMIT.json         the files that a whole copy holds
    .qtool/COMMIT.DIGEST.unverified    a mark on a file whose checksum has yet to pass

`scan_cache_dir` leaves out a repository that is damaged, and reads every other one. So it is used to delete,
but not to find or list a model.
"""

import dataclasses
import logging
import re
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from qtool.errors import InputError, UnavailableError
from qtool.hub.aliases import ALIASES
from qtool.hub.files import VOCABULARIES, File, select
from qtool.hub.gguf_files import GgufName, has_whole_model, is_whole
from qtool.hub.names import COMMIT, Source, folder_name, repo_name
from qtool.system.output import write_whole

_SHORT_COMMIT = re.compile(r"[0-9a-f]{7,40}")


@dataclass(frozen=True)
class CachedModel:
    """One revision of a model in the cache."""

    name: str
    aliases: tuple[str, ...]
    revision: str
    path: Path
    size_bytes: int
    complete: bool


@contextmanager
def quiet_logger(library: str) -> Iterator[None]:
    """Keep a Hugging Face library's logger, which has its own handler, and all warnings off the terminal.

    Import the library first, because importing it sets its logger's level.
    """
    logger = logging.getLogger(library)
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def root() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).expanduser().resolve()


def write_if_changed(path: Path, data: bytes) -> None:
    """Write only a change, so that a read-only cache that is up to date still works."""
    with suppress(OSError):
        if path.read_bytes() == data:
            return
    write_whole(path, data)


def size_of(path: Path) -> int:
    """Return a file's size, or -1 if there is no such file."""
    try:
        return path.stat().st_size
    except OSError:
        return -1


def cached() -> list[CachedModel]:
    """Return every revision of every model in the cache, by name."""
    folders = sorted(root().glob("models--*"), key=lambda folder: folder.name.lower())
    repos = [Repository(repo_name(folder)) for folder in folders]
    return [repo.describe(commit) for repo in repos for commit in repo.commits()]


def _known_spelling(name: str, kind: str) -> str:
    """The Hub ignores case but the cache does not, and another spelling must not mean another copy."""
    if (root() / folder_name(name, kind)).is_dir():
        return name
    cached_names = [repo_name(folder) for folder in sorted(root().glob(f"{kind}s--*"))]
    for known in [*cached_names, *ALIASES.values()]:
        if known.lower() == name.lower():
            return known
    return name


class Repository:
    """A model's or data set's folder in the cache, which need not exist yet."""

    def __init__(self, name: str, kind: str = "model") -> None:
        self.kind = kind
        self.name = _known_spelling(name, kind)
        self.folder = root() / folder_name(self.name, kind)

    def snapshot(self, commit: str) -> Path:
        return self.folder / "snapshots" / commit

    def blob(self, file: File) -> Path:
        return self.folder / "blobs" / file.digest

    def partial(self, file: File) -> Path:
        return self.blob(file).with_suffix(".incomplete")

    def lock(self, file: File) -> Path:
        return root() / ".locks" / self.folder.name / f"{file.digest}.lock"

    def unverified_mark(self, commit: str, file: File) -> Path:
        return self.folder / ".qtool" / f"{commit}.{file.digest}.unverified"

    def _record(self, commit: str) -> Path:
        return self.folder / ".qtool" / f"{commit}.json"

    def _names_record(self, commit: str) -> Path:
        return self.folder / ".qtool" / f"{commit}.names.json"

    # Revisions

    def commits(self) -> list[str]:
        return sorted(path.name for path in self.folder.glob("snapshots/*") if COMMIT.fullmatch(path.name))

    def commit(self, revision: str) -> str | None:
        """Return the cached commit that a branch, a tag or a hash of seven digits or more names."""
        with suppress(OSError, ValueError):
            revision = (self.folder / "refs" / revision).read_text().strip()
        if not _SHORT_COMMIT.fullmatch(revision):
            return None
        matches = [commit for commit in self.commits() if commit.startswith(revision)]
        return matches[0] if len(matches) == 1 else None

    def point(self, revision: str, commit: str) -> None:
        """Record that a branch or tag is at this commit. The commit's own hash needs no ref."""
        is_hash = _SHORT_COMMIT.fullmatch(revision) and commit.startswith(revision)
        if not is_hash:
            write_if_changed(self.folder / "refs" / revision, commit.encode())

    def find(self, revision: str) -> Source | None:
        """Return the revision's folder, if it is whole."""
        commit = self.commit(revision)
        if commit is None or not self.is_complete(commit):
            return None
        return Source(self.snapshot(commit), self.name, commit)

    def find_gguf(self, name: GgufName, revision: str) -> Source | None:
        """Return the one cached GGUF that the name means, if all of its parts are there."""
        commit = self.commit(revision)
        if commit is None:
            return None
        present = set(self._verified_files(commit))
        # The name may also mean a file that is not here, as Q2_K does when only UD-Q2_K has been fetched.
        found = name.matches(present | set(self._noted_names(commit)))
        if len(found) == 1 and is_whole(found[0]) and present.issuperset(found[0]):
            return self.gguf_source(commit, found[0][0])
        return None

    def note_names(self, commit: str, names: list[str]) -> None:
        """Record the names of all of a commit's files, of which only one GGUF is fetched."""
        write_if_changed(self._names_record(commit), TypeAdapter(list[str]).dump_json(names))

    def _noted_names(self, commit: str) -> list[str]:
        try:
            return TypeAdapter(list[str]).validate_json(self._names_record(commit).read_bytes())
        except (OSError, ValueError):
            return []

    def gguf_source(self, commit: str, file_name: str) -> Source:
        return Source(self.snapshot(commit) / file_name, f"{self.name}/{file_name}", commit)

    def _verified_files(self, commit: str) -> list[str]:
        """Return the names of a commit's files, without those that have yet to pass their checksums."""
        snapshot = self.snapshot(commit)
        marked = {mark.name.split(".")[1] for mark in self.folder.glob(f".qtool/{commit}.*.unverified")}
        paths = (path for path in snapshot.rglob("*") if path.is_file() and path.resolve().name not in marked)
        return [path.relative_to(snapshot).as_posix() for path in paths]

    def describe(self, commit: str) -> CachedModel:
        snapshot = self.snapshot(commit)
        blobs = {path.resolve() for path in snapshot.rglob("*") if path.is_file()}
        return CachedModel(
            name=self.name,
            aliases=tuple(alias for alias, name in ALIASES.items() if name.lower() == self.name.lower()),
            revision=commit,
            path=snapshot,
            size_bytes=sum(max(size_of(path), 0) for path in blobs | self._partials(commit)),
            complete=self.is_complete(commit) or has_whole_model(self._verified_files(commit)),
        )

    # Whether a copy is whole

    def expect(self, commit: str, files: list[File]) -> None:
        """Record what a whole copy holds, so that it can be told from a partial one without the network."""
        self.snapshot(commit).mkdir(parents=True, exist_ok=True)
        if self._expected(commit) != files:
            write_whole(self._record(commit), TypeAdapter(list[File]).dump_json(files))

    def _expected(self, commit: str) -> list[File]:
        try:
            record = self._record(commit).read_bytes()
            return TypeAdapter(list[File]).validate_json(record)
        except (OSError, ValueError):
            return []

    def _partials(self, commit: str) -> set[Path]:
        paths = (self.partial(file) for file in self._expected(commit))
        return {path for path in paths if path.exists()}

    def holds(self, commit: str, file: File) -> bool:
        # The mark is made before the file, so it is looked for after it.
        has_size = size_of(self.snapshot(commit) / file.name) == file.size
        return has_size and not self.unverified_mark(commit, file).exists()

    def is_complete(self, commit: str) -> bool:
        files = self._expected(commit)
        if files:
            return all(self.holds(commit, file) for file in files)
        return self._is_others_copy_complete(commit)

    def _is_others_copy_complete(self, commit: str) -> bool:
        """Judge a copy that another program fetched: by the listing that it left, or by what is there."""
        snapshot = self.snapshot(commit)
        paths = (path for path in snapshot.rglob("*") if path.is_file())
        present = {path.relative_to(snapshot).as_posix(): size_of(path) for path in paths}
        listed = self._listed_sizes(commit)
        if not listed and not any(name in present for name in VOCABULARIES):
            return False
        sizes = listed or present
        try:
            names = select(self.name, sizes, lambda name: (snapshot / name).read_bytes())
        except (InputError, OSError):
            return False
        return all(present.get(name) == sizes[name] for name in names)

    def _listed_sizes(self, commit: str) -> dict[str, int]:
        """Return each file's size, from the listing that `snapshot_download` leaves in the cache."""
        from huggingface_hub import errors, get_cached_repo_tree

        try:
            with quiet_logger("huggingface_hub"):
                tree = get_cached_repo_tree(self.name, revision=commit, cache_dir=root())
        except (errors.CachedRepoTreeNotFoundError, errors.HFValidationError, AttributeError):
            return {}  # The last two mean a folder that is misnamed, or a listing that is damaged.
        return {file.path: file.size for file in tree}

    # Deleting

    def delete(self, commit: str | None) -> int:
        """Delete one commit, or with None all of them, and return the bytes freed."""
        commits = self.commits() if commit is None else [commit]
        deletes_everything = commits == self.commits()
        try:
            freed = self._delete_revisions(commits)
            if deletes_everything and self.folder.exists():
                freed += self._stored_bytes()
                shutil.rmtree(self.folder)
            elif commit and self.snapshot(commit).exists():
                raise UnavailableError(
                    f"Cannot delete {self.snapshot(commit)}: the cache is damaged or read-only. "
                    f"Check its permissions, or remove every revision with 'qtool remove {self.name}'."
                )
        except OSError as error:
            raise UnavailableError(
                f"Cannot delete {self.folder}: {error.strerror or error}. Check its permissions."
            ) from None
        return freed

    def _stored_bytes(self) -> int:
        paths = [*self.folder.glob("blobs/*"), *self.folder.glob("snapshots/**/*")]
        return sum(path.stat().st_size for path in paths if path.is_file() and not path.is_symlink())

    def _delete_revisions(self, commits: list[str]) -> int:
        """Leave the work to huggingface_hub, which knows the blobs that revisions and repositories share."""
        from huggingface_hub import scan_cache_dir

        with quiet_logger("huggingface_hub"):
            cache = scan_cache_dir(root())
            # A fork has the same commits, so the other repositories are hidden from the deletion.
            this_repo = frozenset(repo for repo in cache.repos if repo.repo_path == self.folder)
            if not this_repo:  # It is too damaged to scan.
                return 0
            strategy = dataclasses.replace(cache, repos=this_repo).delete_revisions(*commits)
            freed = strategy.expected_freed_size
            for commit in commits:
                for partial in self._partials(commit):
                    freed += size_of(partial)
                    partial.unlink()
                for file in self._expected(commit):
                    self.unverified_mark(commit, file).unlink(missing_ok=True)
                self._names_record(commit).unlink(missing_ok=True)
                self._record(commit).unlink(missing_ok=True)
            strategy.execute()
        return freed
