"""The settings that trade time for memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

CHUNK = 1 << 25
GPU_CHUNK = 1 << 27  # A solve on a GPU waits on its launches, and fewer chunks need fewer of them.
LEAST_CHUNK = 1 << 22


@dataclass(frozen=True)
class MemorySettings:
    batch_size: int = 2  # This many calibration sequences run at a time.
    chunk: int = CHUNK  # About this many weights are solved at a time.
    offload: bool = False  # If true, a GPU's activations wait on the host, and a CPU's wait on disk.
    reused: int = 1 << 30  # A process may keep this many freed bytes for its next tensors.

    @classmethod
    def usual(cls, batch_size: int, device: torch.device) -> "MemorySettings":
        return cls(batch_size, CHUNK if device.type == "cpu" else GPU_CHUNK)

    def leaner(self) -> Iterator["MemorySettings"]:
        """Yield these settings, then the same with offloading, and then ever smaller batches and chunks."""
        yield self
        lean = replace(self, offload=True)
        yield lean
        while lean.batch_size > 1 or lean.chunk > LEAST_CHUNK:
            lean = replace(
                lean, batch_size=math.ceil(lean.batch_size / 2), chunk=max(lean.chunk // 2, LEAST_CHUNK)
            )
            yield lean
