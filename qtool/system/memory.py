"""The host's memory: how much there is, giving it back, and tensors that lie on disk instead."""

import ctypes
import gc
import math
import mmap
import os
import re
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from qtool.system.threads import control_groups, words


def _fields(file: Path) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"(\w+):? (\d+)", " ".join(words(file)))}


def resident() -> int:
    """This process's bytes; 0 where that is unknown."""
    return 1024 * _fields(Path("/proc/self/status")).get("VmRSS", 0)


def _room(group: Path, free_swap: int) -> float:
    """Under one control group's own limit. Cached files give way, and so do not count."""
    limit = words(group / "memory.max") or words(group / "memory.limit_in_bytes")
    if not limit or not limit[0].isdecimal():
        return math.inf
    used, swap = _fields(group / "memory.stat"), words(group / "memory.swap.max")
    names = ("total_rss", "total_shmem") if "total_rss" in used else ("anon", "shmem")
    allowed = int(swap[0]) if swap and swap[0].isdecimal() else free_swap
    return int(limit[0]) - sum(used.get(name, 0) for name in names) + min(allowed, free_swap)


def available(root: Path = Path("/")) -> float:
    """The bytes that can still be had, from the machine and within the container."""
    machine = _fields(root / "proc/meminfo")
    free, swap = 1024 * machine.get("MemAvailable", math.inf), 1024 * machine.get("SwapFree", 0)
    return min([free + swap, *(_room(group, swap) for group in control_groups("memory", root))])


def release(cycles: bool = False) -> None:
    """Give freed memory back. glibc would keep it, in pieces that later tensors may not fit."""
    if cycles:
        gc.collect()
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


class Spill:
    """Tensors in a file that has no name. They take memory only as far as they were used since `rest`."""

    def __init__(self, size: int, folder: Path | None) -> None:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.truncate(size := max(size, 1))
            if hasattr(os, "posix_fallocate"):  # a full disk would otherwise be a SIGBUS later
                os.posix_fallocate(file.fileno(), 0, size)
            self._mapping = mmap.mmap(file.fileno(), size)
        self._used = 0

    def take(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        count, start = math.prod(shape), self._used
        self._used += count * dtype.itemsize
        return torch.frombuffer(self._mapping, dtype=dtype, count=count, offset=start).view(*shape)

    def put(self, tensor: Tensor) -> Tensor:
        """A copy, made a piece at a time."""
        kept = self.take(tensor.shape, tensor.dtype)
        for to, piece in zip(kept.view(-1).split(1 << 24), tensor.flatten().split(1 << 24), strict=True):
            to.copy_(piece)
            self.rest()
        return kept

    def rest(self) -> None:
        self._mapping.madvise(mmap.MADV_DONTNEED)
