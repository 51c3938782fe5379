"""Where a source keeps the tensors of all its tokens between two passes."""

import math
import mmap
from collections.abc import Sequence
from pathlib import Path
from weakref import WeakSet

import torch
from torch import Tensor

from qtool.quantize.calibration import activation_store
from qtool.quantize.task import Task
from qtool.system.memory import Spill

_FILE_BYTES = 1 << 27
_ALIGNMENT = 64
_HELD_STREAMS = 3  # Within a block, this many pairs of tensors of the streams' size may be held.
_CPU = torch.device("cpu")


def held_bytes(tokens: int, hidden: int) -> int:
    """Return the most that a stash holds of so many tokens."""
    return _HELD_STREAMS * activation_store.stream_bytes(tokens, hidden)


def lie_on_disk(size: int, task: Task) -> bool:
    """Tell whether so many bytes of activations go to disk. A stash is never on a GPU."""
    offload = task.memory_settings.offload and task.device.type == "cpu"
    return activation_store.place(size, _CPU, offload) == "disk"


class Stash:
    """Tensors in the host's memory, or in temporary files that last as long as any tensor in them."""

    def __init__(self, *, on_disk: bool, folder: Path | None) -> None:
        self.on_disk = on_disk
        self.folder = folder
        self._newest: Spill | None = None
        self._mappings: WeakSet[mmap.mmap] = WeakSet()

    def zeros(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if not self.on_disk or size == 0:
            return torch.zeros(tuple(shape), dtype=dtype)
        padding = _ALIGNMENT - size % _ALIGNMENT
        if self._newest is None or self._newest.free_bytes < size + padding:
            self._newest = Spill(max(size + padding, _FILE_BYTES), self.folder)
            self._mappings.add(self._newest.mapping)
        tensor = self._newest.allocate(shape, dtype)
        self._newest.allocate([padding], torch.uint8)
        return tensor

    def put(self, tensor: Tensor) -> Tensor:
        return self.zeros(tensor.shape, tensor.dtype).copy_(tensor)

    def release_pages(self) -> None:
        """Let go of the memory that tensors on disk took while they were used."""
        for mapping in self._mappings:
            mapping.madvise(mmap.MADV_DONTNEED)
