"""The settings that trade time for memory."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

CHUNK = 1 << 25
GPU_CHUNK = 1 << 27  # a GPU's solve waits on its launches, whose count goes with the chunks
LEAST_CHUNK = 1 << 22


@dataclass(frozen=True)
class MemorySettings:
    batch_size: int = 2
    chunk: int = CHUNK  # the weights that are solved at a time
    offload: bool = False  # whether activations always leave the device: a GPU's for the host, else for disk

    @classmethod
    def usual(cls, batch_size: int, device: torch.device) -> "MemorySettings":
        return cls(batch_size, CHUNK if device.type == "cpu" else GPU_CHUNK)

    def leaner(self) -> Iterator["MemorySettings"]:
        """Itself, and then ever leaner ones."""
        yield self
        yield (lean := replace(self, offload=True))
        while lean.batch_size > 1 or lean.chunk > LEAST_CHUNK:
            yield (lean := MemorySettings(-(-lean.batch_size // 2), max(lean.chunk // 2, LEAST_CHUNK), True))
