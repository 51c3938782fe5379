"""Memory for packed weights.

Decoding reads every weight once a token, and would miss the TLB every 4 KB, so it asks for huge pages.
"""

import mmap
import sys
from contextlib import suppress

import torch
from torch import Tensor

ALIGNMENT = 64
_HUGE_PAGE = 2 << 20
# Without it, Linux refuses a block that is larger than its memory, however little of it is used.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


def _mapping(size: int, huge: bool = True) -> mmap.mmap:
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | (0 if huge else _NO_RESERVE))
    except OSError as error:
        raise MemoryError from error
    with suppress(AttributeError, OSError):  # only Linux has them, and not always
        memory.madvise(mmap.MADV_HUGEPAGE if huge else mmap.MADV_NOHUGEPAGE)
    return memory


def zeros(size: int) -> Tensor:
    """Bytes that cost no memory until they are written."""
    return torch.frombuffer(_mapping(size, huge=False), dtype=torch.uint8)


def contiguous(tensor: Tensor) -> Tensor:
    if tensor.nbytes < 2 * _HUGE_PAGE:
        return tensor.contiguous()
    return torch.frombuffer(_mapping(tensor.nbytes), dtype=tensor.dtype).view(tensor.shape).copy_(tensor)


class Arena:
    """Many tensors in one block, so that an op takes them as one argument."""

    def __init__(self) -> None:
        self._memory, self._used = _mapping(_HUGE_PAGE), 0

    def add(self, tensor: Tensor) -> int:
        """Copy a tensor in, and return its offset."""
        start, data = self._used, tensor.contiguous().flatten().view(torch.uint8).numpy()
        self._used += len(data) + -len(data) % ALIGNMENT
        if self._used > len(self._memory):
            self._grow(_HUGE_PAGE * (1 + self._used * 5 // 4 // _HUGE_PAGE))
        self._memory[start : start + len(data)] = data.data
        return start

    def _grow(self, size: int) -> None:
        try:
            self._memory.resize(size)  # moves the pages, and copies nothing
        except (OSError, SystemError):  # only Linux can
            old, self._memory = self._memory, _mapping(size)
            self._memory[: len(old)] = old

    def tensor(self) -> Tensor:
        """All its bytes. Nothing more can be added."""
        return torch.frombuffer(self._memory, dtype=torch.uint8, count=self._used)
