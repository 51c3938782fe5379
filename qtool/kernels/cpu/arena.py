"""Memory for packed weights and for caches, mapped straight from the system.

Weights ask for huge pages, because decoding reads all of them for each token, and would otherwise miss the
TLB every 4 KB. Caches ask for small pages, because only a part of them may ever be used.
"""

import mmap
import sys
from contextlib import suppress

import torch
from torch import Tensor

from qtool.kernels.sizes import round_up

ALIGNMENT = 64  # Each tensor in an arena starts on a cache line.
_HUGE_PAGE = 2 << 20

# Without this flag, Linux refuses a mapping that is larger than its memory, however little of it is used.
# Python has a name for it only from 3.13 on.
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


def aligned(size: int) -> int:
    """Round a size in bytes up to a multiple of ALIGNMENT."""
    return round_up(size, ALIGNMENT)


def _map(size: int, flags: int, advice: str) -> mmap.mmap:
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | flags)
    except OSError as error:
        raise MemoryError from error
    with suppress(AttributeError, OSError):  # Only Linux has huge pages, and they can be turned off.
        memory.madvise(getattr(mmap, advice))
    return memory


def _map_huge_pages(size: int) -> mmap.mmap:
    return _map(size, flags=0, advice="MADV_HUGEPAGE")


def zeros(size: int) -> Tensor:
    """Return bytes that take no memory until they are written, and are unmapped with the tensor."""
    return torch.frombuffer(_map(size, flags=_MAP_NORESERVE, advice="MADV_NOHUGEPAGE"), dtype=torch.uint8)


def contiguous(tensor: Tensor) -> Tensor:
    """Return the tensor in contiguous memory, which lies on huge pages if it would fill some."""
    if tensor.nbytes < 2 * _HUGE_PAGE:
        return tensor.contiguous()
    copy = torch.frombuffer(_map_huge_pages(tensor.nbytes), dtype=tensor.dtype).view(tensor.shape)
    return copy.copy_(tensor)


class Arena:
    """Many tensors in one buffer of bytes, so that an op can take them all as one argument."""

    def __init__(self) -> None:
        self._memory = _map_huge_pages(_HUGE_PAGE)
        self._used = 0

    def add(self, tensor: Tensor) -> int:
        """Copy a tensor in, and return its offset."""
        data = tensor.contiguous().flatten().view(torch.uint8).numpy()
        offset = self._used
        self._used += aligned(len(data))
        if self._used > len(self._memory):
            with_room_to_spare = self._used * 5 // 4
            self._grow(_HUGE_PAGE * (with_room_to_spare // _HUGE_PAGE + 1))
        self._memory[offset : offset + len(data)] = data.data
        return offset

    def _grow(self, size: int) -> None:
        try:
            self._memory.resize(size)  # Linux moves the pages, and copies nothing.
        except (OSError, SystemError):  # Other systems cannot resize a mapping.
            old = self._memory
            self._memory = _map_huge_pages(size)
            self._memory[: len(old)] = old

    def tensor(self) -> Tensor:
        """Return all the bytes. Nothing can be added after this."""
        return torch.frombuffer(self._memory, dtype=torch.uint8, count=self._used)
