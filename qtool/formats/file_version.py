"""Noticing that a file of weights is no longer the one that was opened."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from qtool.errors import InputError

_SAMPLES = 64
_SAMPLE_BYTES = 4096


class FileVersion:
    """A file as it was when a checkpoint was opened.

    Tensors are read by the file's name for hours, so without this a run could mix two models.
    """

    def __init__(self, file: Path) -> None:
        self.file = file
        self._status = file.stat()
        self._digest = self._sample()

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Surrounds a read. A change also explains any failure of the read, and so takes its place."""
        self._check()
        try:
            yield
        finally:
            self._check()

    def _check(self) -> None:
        try:
            same = self._is_same(self.file.stat())
        except (FileNotFoundError, NotADirectoryError):
            same = False
        if not same:
            raise InputError(
                f"{self.file} was changed, replaced or removed while qtool was reading it. "
                "Wait until nothing writes to it, and run the command again."
            )

    def _is_same(self, now: os.stat_result) -> bool:
        before = self._status
        if (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
            return False
        if (now.st_ino, now.st_ctime_ns) == (before.st_ino, before.st_ctime_ns):
            return True
        # This is a harmless chmod or hard link, or else a copy that kept the time. Only the bytes can tell.
        if self._sample() != self._digest:
            return False
        self._status = now
        return True

    def _sample(self) -> bytes:
        digest = hashlib.sha256()
        with self.file.open("rb", buffering=0) as stream:
            for index in range(_SAMPLES):
                stream.seek(self._status.st_size * index // _SAMPLES)
                digest.update(stream.read(_SAMPLE_BYTES))
        return digest.digest()
