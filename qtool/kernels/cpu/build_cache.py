"""Keeps what the C++ compiler has made in qtool's cache, where no process sees half of a build."""

import atexit
import hashlib
import logging
import platform
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from qtool.system.output import cache_dir

log = logging.getLogger(__name__)

_DIGEST_FILE = "sha256"  # This file is written last, and holds the digest of a finished build.


def key(settings: tuple[object, ...], sources: Path) -> str:
    """Return a digest of the settings, the folder of sources, torch and the platform.

    It leaves out the compiler, so that a cached build can be used where none is installed.
    """
    system = (platform.system(), platform.machine(), platform.libc_ver())
    torch_folder = Path(torch.__file__).parent.resolve()
    digest = hashlib.sha256(repr((*settings, torch.__version__, system, torch_folder)).encode())
    for source in sorted(sources.iterdir()):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def folder_for(name: str) -> Path:
    return cache_dir() / "kernels" / name


def _digest(folder: Path, files: Sequence[str]) -> bytes:
    """Return a digest of the names and the contents of those of a build's files that exist."""
    digest = hashlib.sha256()
    for name in files:
        if (folder / name).exists():
            digest.update(name.encode())
            digest.update((folder / name).read_bytes())
    return digest.hexdigest().encode()


def _is_intact(folder: Path, files: Sequence[str]) -> bool:
    """Loading a library that is cut short kills the process, and a damaged one may compute anything."""
    try:
        return (folder / _DIGEST_FILE).read_bytes() == _digest(folder, files)
    except OSError:
        return False


def _new_draft_folder(parent: Path, title: str) -> Path:
    """Return a temporary folder in the cache, or elsewhere if the cache cannot be written."""
    try:
        parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=parent))
    except OSError as error:
        log.warning("Cannot keep %s in %s: %s. Set QTOOL_CACHE.", title, parent, error.strerror)
        draft = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, draft, ignore_errors=True)
    return draft


def cached_build(
    folder: Path,
    *,
    files: Sequence[str],
    title: str,
    check_tools: Callable[[], object],
    compile_into: Callable[[Path], None],
) -> Path:
    """Return the folder of a finished build, which is `folder` unless that cannot be written.

    `files` names all that a build may hold. A new build goes into a draft folder, which is then renamed.
    """
    was_built = folder.is_dir()
    if _is_intact(folder, files):
        return folder
    if was_built:
        log.warning("The build of %s in %s is damaged, and must be compiled again.", title, folder)
    check_tools()  # A missing compiler is reported before any folder is made.
    draft = _new_draft_folder(folder.parent, title)
    log.info("Compiling %s, once for this machine.", title)
    compile_into(draft)
    (draft / _DIGEST_FILE).write_bytes(_digest(draft, files))
    # Another process may have mended the folder in the meantime.
    if was_built and not _is_intact(folder, files):
        shutil.rmtree(folder, ignore_errors=True)
    try:
        return draft.rename(folder)
    except OSError:  # Another process finished first, or there is no cache to keep the build in.
        return draft
