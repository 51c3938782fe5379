"""Keeping the builder's folders out of a `.so` or `.pt2`, which is made to be given to others."""

import shlex
import shutil
import zipfile
from pathlib import Path

from qtool.formats import elf
from qtool.kernels.cpu import build

LINKER_FLAGS = "-Wl,--strip-debug"  # Debug information names every source and header.


def compiler_flags(work: Path) -> str:
    """Flags that shorten `__FILE__`, which torch's checks quote."""
    return shlex.join([build.HIDE_TORCH_FOLDER, f"-fmacro-prefix-map={work}=."])


def clean_library(path: Path) -> None:
    with path.open("r+b") as stream:
        elf.clear_search_paths(stream)


def clean_package(path: Path) -> None:
    """Write a `.pt2` again with its sources emptied, since they quote the compiler's commands.

    No loader reads them, but that of torch 2.11 finds the metadata by the name of one.
    """
    folder = path.with_name("package")
    with zipfile.ZipFile(path) as package:
        names = package.namelist()
        package.extractall(folder)
    with zipfile.ZipFile(path, "w") as package:
        for name in names:
            if name.endswith(".so"):
                clean_library(folder / name)
            elif name.endswith(".cpp"):
                (folder / name).write_bytes(b"")
            member = zipfile.ZipInfo(name)
            member.file_size = (folder / name).stat().st_size
            with (folder / name).open("rb") as source, package.open(member, "w") as target:
                shutil.copyfileobj(source, target)
    shutil.rmtree(folder)
