"""The files of an output folder, and whether they are still the ones that its manifest describes."""

import hashlib
import json
from collections.abc import Collection, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from qtool.system.output import unsealed

MANIFEST = "qtool.json"

_LARGE_FILE_BYTES = 1 << 24


def files_under(path: Path) -> list[Path]:
    """Return a folder's files at any depth, or the file itself."""
    if not path.is_dir():
        return [path]
    return sorted(entry for entry in path.rglob("*") if entry.is_file())


def size_on_disk(path: Path) -> int:
    """Return the bytes of a file or a folder. Hidden folders, such as .git, are no part of a model."""
    files = files_under(path)
    return sum(file.stat().st_size for file in files if not _is_in_hidden_folder(file.relative_to(path)))


def _is_in_hidden_folder(name: Path) -> bool:
    return any(part.startswith(".") for part in name.parent.parts)


def sealed(manifest: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Return the manifest with the names of the folder's other files, their checksums, and its own."""
    files = {file.relative_to(folder).as_posix(): file for file in files_under(folder)}
    names = sorted(files.keys() - {MANIFEST})
    checksums = {name: _checksum(files[name]) for name in names}
    listed = {**manifest, "files": names}
    return {**listed, "checksums": checksums | {MANIFEST: _manifest_checksum(listed)}}


def foreign_files(folder: Path, ignored: Collection[str] = ()) -> list[str]:
    """Return what a folder holds that its manifest does not list. `ignored` names entries at its top."""
    manifest = _read_manifest(folder)
    own = {Path(name) for name in [MANIFEST, *manifest["files"]]} if manifest else set()
    own_folders = {parent for name in own for parent in name.parents}
    foreign = []
    unvisited = [entry for entry in folder.iterdir() if entry.name not in ignored]
    while unvisited:
        entry = unvisited.pop()
        name = entry.relative_to(folder)
        expected = own_folders if entry.is_dir() else own
        if entry.is_symlink() or name not in expected:
            foreign.append(name.as_posix())
        elif entry.is_dir():
            unvisited += entry.iterdir()
    return sorted(foreign)


def edited_files(folder: Path) -> list[str]:
    """Return the listed files that differ from what qtool wrote. Deleted ones do not count."""
    manifest = _read_manifest(folder)
    if not manifest:
        return []
    files = {file.relative_to(folder).as_posix(): file for file in files_under(folder)}
    present = [name for name in manifest["files"] if name in files]
    checksums = manifest.get("checksums")
    if not isinstance(checksums, dict):
        return [name for name in present if unsealed.seems_edited(files[name], folder / MANIFEST, manifest)]
    edited = [name for name in present if _checksum(files[name]) != checksums.get(name)]
    if _manifest_checksum(manifest) != checksums.get(MANIFEST):
        edited.append(MANIFEST)
    return edited


def _read_manifest(folder: Path) -> dict[str, Any] | None:
    """Return the manifest, if there is one with a list of files."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        names = manifest["files"]
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return None
    return manifest if isinstance(names, list) and all(isinstance(name, str) for name in names) else None


def _manifest_checksum(manifest: Mapping[str, Any]) -> str:
    fields = {key: value for key, value in manifest.items() if key != "checksums"}
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def _checksum(file: Path) -> str:
    """A run asks for each shard's checksum several times, so a large file is read only once."""
    status = file.stat()
    if status.st_size < _LARGE_FILE_BYTES:
        return _sha256(file)
    return _remembered_sha256(file, version=(status.st_ino, status.st_size, status.st_ctime_ns))


@lru_cache(maxsize=4096)
def _remembered_sha256(file: Path, version: tuple[int, ...]) -> str:
    """`version` is only a part of the cache's key, so that a file that has changed is read again."""
    return _sha256(file)


def _sha256(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
