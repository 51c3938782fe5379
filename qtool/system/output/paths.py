"""Paths that users give, and the place of qtool's cache."""

import errno
import os
from pathlib import Path

from qtool.errors import InputError


def cache_dir() -> Path:
    if chosen := os.environ.get("QTOOL_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "qtool"


def write_whole(path: Path, data: bytes) -> None:
    """Write a small file atomically, since other processes may be reading or writing the same cache."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.{os.urandom(8).hex()}.tmp")
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def folder_of(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def user_path(path: str | os.PathLike[str]) -> Path:
    """Return a path as the user typed it, with ~ expanded. One that nothing could open is refused."""
    # pathlib's own expanduser would raise an error for an unknown user.
    expanded = Path(os.path.expanduser(path))  # noqa: PTH111
    try:
        expanded.stat()
    except ValueError:
        raise InputError(f"Cannot use {path!r}, which no file is called. Check the path.") from None
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR):
            raise InputError(f"Cannot use {path}: {error.strerror}. Check the path.") from None
    return expanded


def check_unicode(path: Path) -> None:
    """Refuse a path that is not valid text, since safetensors and torch take paths only as text."""
    try:
        str(path).encode()
    except UnicodeEncodeError:
        raise InputError(f"The name {str(path)!a} is not UTF-8. Rename it, or choose another.") from None
