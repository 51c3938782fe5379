"""The standard Hub cache: what is in it, whether that is whole, and deleting it. No network."""

import dataclasses
import json
import logging
import re
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from qtool.errors import InputError, UnavailableError
from qtool.hub.files import VOCABULARIES, File, select
from qtool.hub.names import ALIASES, COMMIT, Source, folder_name, repo_name
from qtool.system.output import write_whole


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
def quiet() -> Iterator[None]:
    """Keep huggingface_hub's logger, which has its own handler, and its warnings off the terminal."""
    import huggingface_hub.utils.logging  # noqa: F401  (sets the logger's level, so it must come first)

    logger = logging.getLogger("huggingface_hub")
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


def write_text(path: Path, text: str) -> None:
    """Write only a change, so that a read-only cache that is up to date still works."""
    with suppress(OSError, ValueError):
        if path.read_text() == text:
            return
    write_whole(path, text.encode())


def size_of(path: Path) -> int:
    """A file's size, or -1 if there is no such file."""
    try:
        return path.stat().st_size
    except OSError:
        return -1


class Repository:
    """A model's or data set's folder in the cache, which need not exist yet."""

    def __init__(self, name: str, kind: str = "model") -> None:
        self.kind = kind
        # The Hub ignores case but the cache does not, and another spelling must not mean another copy.
        known = [*map(repo_name, sorted(root().glob(f"{kind}s--*"))), *ALIASES.values()]
        same = [other for other in known if other.lower() == name.lower()]
        self.name = same[0] if same and not (root() / folder_name(name, kind)).is_dir() else name
        self.folder = root() / folder_name(self.name, kind)

    def snapshot(self, commit: str) -> Path:
        return self.folder / "snapshots" / commit

    def blob(self, file: File) -> Path:
        return self.folder / "blobs" / file.digest

    def partial(self, file: File) -> Path:
        return self.blob(file).with_suffix(".incomplete")

    def commits(self) -> list[str]:
        return sorted(path.name for path in self.folder.glob("snapshots/*") if COMMIT.fullmatch(path.name))

    def commit(self, revision: str) -> str | None:
        """The cached commit that a branch, a tag or a hash of seven digits or more names."""
        with suppress(OSError, ValueError):
            revision = (self.folder / "refs" / revision).read_text().strip()
        if not re.fullmatch(r"[0-9a-f]{7,40}", revision):
            return None
        found = [commit for commit in self.commits() if commit.startswith(revision)]
        return found[0] if len(found) == 1 else None

    def point(self, revision: str, commit: str) -> None:
        if not (len(revision) >= 7 and commit.startswith(revision)):
            write_text(self.folder / "refs" / revision, commit)

    def expect(self, commit: str, files: list[File]) -> None:
        """Note what a whole copy holds, so that it can be told from a partial one without the network."""
        self.snapshot(commit).mkdir(parents=True, exist_ok=True)
        write_text(self._record(commit), json.dumps([dataclasses.asdict(file) for file in files]))

    def _record(self, commit: str) -> Path:
        return self.folder / ".qtool" / f"{commit}.json"

    def _expected(self, commit: str) -> list[File]:
        try:
            return [File(**entry) for entry in json.loads(self._record(commit).read_text())]
        except (OSError, ValueError, TypeError):
            return []

    def holds(self, commit: str, file: File) -> bool:
        return size_of(self.snapshot(commit) / file.name) == file.size

    def is_complete(self, commit: str) -> bool:
        if files := self._expected(commit):
            return all(self.holds(commit, file) for file in files)
        # Another program fetched it. snapshot_download leaves a listing; failing that, go by what is there.
        snapshot = self.snapshot(commit)
        files_there = (path for path in snapshot.rglob("*") if path.is_file())
        present = {path.relative_to(snapshot).as_posix(): size_of(path) for path in files_there}
        sizes = self._listing(commit)
        if not sizes and not any(name in present for name in VOCABULARIES):
            return False
        sizes = sizes or present
        try:
            names = select(self.name, sizes, lambda name: (snapshot / name).read_bytes())
        except (InputError, OSError):
            return False
        return all(present.get(name) == sizes[name] for name in names)

    def _listing(self, commit: str) -> dict[str, int]:
        try:
            tree = json.loads((self.folder / "trees" / f"{commit}.json").read_text())
            return {name: entry["size"] for name, entry in tree["files"].items()}
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            return {}

    def find(self, revision: str) -> Source | None:
        """The revision's folder, if it is whole."""
        commit = self.commit(revision)
        if commit is None or not self.is_complete(commit):
            return None
        return Source(self.snapshot(commit), self.name, commit)

    def _partials(self, commit: str) -> set[Path]:
        return {path for path in map(self.partial, self._expected(commit)) if path.exists()}

    def describe(self, commit: str) -> CachedModel:
        snapshot = self.snapshot(commit)
        paths = {path.resolve() for path in snapshot.rglob("*") if path.is_file()} | self._partials(commit)
        aliases = tuple(alias for alias, name in ALIASES.items() if name.lower() == self.name.lower())
        size = sum(max(size_of(path), 0) for path in paths)
        return CachedModel(self.name, aliases, commit, snapshot, size, self.is_complete(commit))

    def delete(self, commit: str | None) -> int:
        """Delete one commit, or with None all of them, and return the bytes freed."""
        commits = self.commits() if commit is None else [commit]
        everything = commits == self.commits()
        try:
            freed = self._delete_revisions(commits)
            if everything and self.folder.exists():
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
        """Leave it to huggingface_hub, which knows the blobs that revisions and repositories share."""
        from huggingface_hub import scan_cache_dir

        with quiet():
            cache = scan_cache_dir(root())
            # A fork has the same commits, so the other repositories are hidden.
            ours = frozenset(repo for repo in cache.repos if repo.repo_path == self.folder)
            if not ours:  # too damaged to scan
                return 0
            strategy = dataclasses.replace(cache, repos=ours).delete_revisions(*commits)
            freed = strategy.expected_freed_size
            for commit in commits:
                for partial in self._partials(commit):
                    freed += size_of(partial)
                    partial.unlink()
                self._record(commit).unlink(missing_ok=True)
            strategy.execute()
        return freed


def cached() -> list[CachedModel]:
    """Every revision of every model in the cache, by name."""
    folders = sorted(root().glob("models--*"), key=lambda folder: folder.name.lower())
    repos = [Repository(repo_name(folder)) for folder in folders]
    return [repo.describe(commit) for repo in repos for commit in repo.commits()]
