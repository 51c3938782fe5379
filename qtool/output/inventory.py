"""The files of an output folder, and which of them its manifest lists."""

import json
from pathlib import Path

MANIFEST = "qtool.json"


def files_under(path: Path) -> list[Path]:
    """A folder's files at any depth, or the file itself."""
    if not path.is_dir():
        return [path]
    return sorted(entry for entry in path.rglob("*") if entry.is_file())


def size_on_disk(path: Path) -> int:
    """The bytes of a file or of a folder's files. Hidden folders, such as .git, are no part of a model."""
    files = files_under(path)
    return sum(file.stat().st_size for file in files if not _is_in_hidden_folder(file.relative_to(path)))


def _is_in_hidden_folder(name: Path) -> bool:
    return any(part.startswith(".") for part in name.parent.parts)


def listing(folder: Path) -> dict[str, list[str]]:
    """The fields in which a manifest lists the files of its folder."""
    names = [file.relative_to(folder).as_posix() for file in files_under(folder)]
    return {"files": sorted(name for name in names if name != MANIFEST)}


def foreign_files(folder: Path) -> list[str]:
    """What a folder holds beyond the files that its manifest lists."""
    try:
        own = {Path(name) for name in [MANIFEST, *json.loads((folder / MANIFEST).read_bytes())["files"]]}
    except (OSError, ValueError, LookupError, TypeError):
        own = set()
    own_folders = {parent for name in own for parent in name.parents}
    foreign = []
    for entry in folder.rglob("*"):
        name = entry.relative_to(folder)
        if entry.is_symlink() or name not in (own_folders if entry.is_dir() else own):
            foreign.append(name.as_posix())
    return sorted(foreign)
