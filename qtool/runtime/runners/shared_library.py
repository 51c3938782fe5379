"""Loading a `.so` so that its code is that of the file as it is now.

The dynamic loader knows a library by its name and by its inode, and never lets go of an artifact. So a path
that is loaded again after the file was replaced gives the old code, which then reads the new weights; and
copying over a loaded file pulls the code from under the process. Here the code, a few megabytes, is loaded
from a copy in memory, under a name that stands for no other code.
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
_descriptors: dict[bytes, int] = {}  # By the digest of the code. They stay open, so that no name is reused.


def _name(descriptor: int) -> str:
    return f"/proc/self/fd/{descriptor}"


def _load_code(code: bytes) -> int:
    """The descriptor under whose name this code is loaded."""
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
    """A name by which `dlopen` finds this file's code, and by which `open` meanwhile finds its weights."""
    with _lock, path.open("rb") as stream:
        descriptor = _load_code(elf.loaded_bytes(stream))
        os.dup2(stream.fileno(), descriptor, inheritable=False)
        try:
            yield _name(descriptor)
        finally:
            with Path(os.devnull).open("rb") as nothing:  # A file that is held open cannot free its space.
                os.dup2(nothing.fileno(), descriptor, inheritable=False)
