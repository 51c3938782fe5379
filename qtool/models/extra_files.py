"""The files beside a model's weights that an output folder carries unchanged, and those that it leaves."""

import shutil
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from qtool.checkpoint.reader import Checkpoint
from qtool.hub import extras
from qtool.hub.files import CONFIG, is_read_by_qtool
from qtool.hub.preview import remote_file
from qtool.system.output import MANIFEST


@dataclass(frozen=True)
class ExtraFiles:
    copied: dict[str, Path] = field(default_factory=dict)
    """The files to copy, by their paths within the folder."""
    left_out: list[str] = field(default_factory=list)
    """The names of the other files and subfolders, except those that an output has in a new form."""

    def size(self) -> int:
        return sum(map(_size_of, self.copied.values()))

    def licences(self) -> "ExtraFiles":
        return ExtraFiles({name: file for name, file in self.copied.items() if extras.is_licence(name)})

    def copy_to(self, folder: Path) -> None:
        for name, file in self.copied.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / name)


def find_extra_files(checkpoint: Checkpoint, *, text_only: bool, private: Collection[Path]) -> ExtraFiles:
    """Sort the files of a checkpoint's folder. `private` files, such as calibration text, are left out."""
    if checkpoint.carried:  # A GGUF lies among files that have nothing to do with it.
        return ExtraFiles()
    folder = checkpoint.folder
    # Without a config.json, the folder may be any at all, such as that of the user's downloads.
    is_models_own = (folder / CONFIG).is_file()
    withheld = {file.resolve() for file in private}
    found = ExtraFiles()
    for file in _entries(folder):
        name = file.relative_to(folder).as_posix()
        if file in checkpoint.files() or is_read_by_qtool(name):
            continue
        is_wanted = extras.is_extra(name) if is_models_own else extras.is_licence(name)
        if text_only and extras.is_for_towers(name):
            is_wanted = False
        if is_wanted and file.is_file() and _stays_inside(file, folder) and file.resolve() not in withheld:
            found.copied[name] = file
        elif is_models_own:
            found.left_out.append(f"{name}/" if file.is_dir() else name)
    return found


def _entries(folder: Path) -> Iterator[Path]:
    """Yield what a folder holds, with the files of the model's own subfolders in the place of those."""
    for entry in sorted(folder.iterdir()):
        is_subfolder = entry.is_dir() and not entry.is_symlink()
        if is_subfolder and extras.is_models_subfolder(entry.name) and not (entry / MANIFEST).exists():
            yield from sorted(file for file in entry.rglob("*") if not file.is_dir())
        else:
            yield entry


def _stays_inside(file: Path, folder: Path) -> bool:
    """Tell whether a file is the model's own. A link could bring in any file of this machine."""
    if not file.is_symlink():
        return True
    folder = folder.resolve()
    target = file.resolve()
    if folder.parent.name == "snapshots":  # In the Hub's cache, every file is a link to a blob.
        cache = folder.parent.parent.parent
        return target.is_relative_to(cache) and "blobs" in target.relative_to(cache).parts
    return target.is_relative_to(folder) and extras.is_extra(target.relative_to(folder).as_posix())


def _size_of(file: Path) -> int:
    remote = remote_file(file)
    return remote.size if remote else file.stat().st_size
