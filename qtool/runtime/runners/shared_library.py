"""Loads a `.so` so that the code that runs is that of the file as it is now.

The dynamic loader knows a library by its name and by its inode, and never unloads an artifact. So a path that
is loaded again after its file was replaced gives the old code, which then reads the new weights. And copying
over a loaded file changes the code under the running process.

This module loads the code, which is a few megabytes, from a copy in memory. The copy's name is that of a file
descriptor, which stands for no other code. The artifact opens its own name to read its weights, so while it
is being loaded, that descriptor is pointed at the real file.
"""

import ctypes
import hashlib
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from qtool.formats import elf

_lock = threading.Lock()
# This maps the digest of some loaded code to its descriptor. None is ever closed, so no name is used twice.
_descriptors: dict[bytes, int] = {}


def _name(descriptor: int) -> str:
    return f"/proc/self/fd/{descriptor}"


def _load_code(code: bytes) -> int:
    """Load this code unless it is loaded already, and return the descriptor under whose name it is known."""
    digest = hashlib.sha256(code).digest()
    if digest not in _descriptors:
        descriptor = os.memfd_create("qtool-artifact")
        try:
            with os.fdopen(descriptor, "wb", closefd=False) as copy:
                copy.write(code)
            ctypes.CDLL(_name(descriptor))
        except OSError:
            os.close(descriptor)
            raise
        _descriptors[digest] = descriptor
    return _descriptors[digest]


@contextmanager
def private_name(path: Path) -> Iterator[str]:
    """Yield a name by which `dlopen` finds this file's code, and by which `open` finds its weights."""
    with _lock, path.open("rb") as stream:
        descriptor = _load_code(elf.loaded_bytes(stream))
        os.dup2(stream.fileno(), descriptor, inheritable=False)
        try:
            yield _name(descriptor)
        finally:
            # The descriptor lets go of the file, because deleting a file that is open frees no disk space.
            with Path(os.devnull).open("rb") as nothing:
                os.dup2(nothing.fileno(), descriptor, inheritable=False)
