"""Windows of token ids, kept on disk so that memory does not grow with the text."""

import os
from array import array
from collections.abc import Iterable, Iterator
from typing import IO


class WindowFile:
    """Writes every window to a scratch file, and then gives `limit` of them, evenly spread, or else all.

    A text is tokenized only once this way, and may come from a pipe.
    """

    def __init__(self, windows: Iterable[list[int]], limit: int | None, scratch: IO[bytes]) -> None:
        self._scratch = scratch
        # Window i lies between offsets i and i + 1.
        self._offsets = array("q", [scratch.seek(0, os.SEEK_END)])
        for window in windows:
            size = scratch.write(array("i", window))
            self._offsets.append(self._offsets[-1] + size)
        self._total = len(self._offsets) - 1
        self._count = min(limit or self._total, self._total)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> list[int]:
        position = index * self._total // self._count
        start = self._scratch.seek(self._offsets[position])
        data = self._scratch.read(self._offsets[position + 1] - start)
        return array("i", data).tolist()

    def __iter__(self) -> Iterator[list[int]]:
        return (self[index] for index in range(self._count))
