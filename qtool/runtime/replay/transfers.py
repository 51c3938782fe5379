"""Copies between the host and a GPU that do not make the host wait, so that it can queue a step ahead.

Only pinned memory allows that. torch keeps a pinned tensor's memory until the copies that use it have run.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def upload(numbers: Sequence[int], target: Tensor) -> None:
    staged = torch.tensor(numbers, dtype=target.dtype, device="cpu", pin_memory=target.is_cuda)
    target.copy_(staged, non_blocking=True)


class Fence:
    """The end of the work that has been queued on a device so far. A CPU has always reached it."""

    def __init__(self, device: torch.device) -> None:
        self._event: torch.cuda.Event | None = None
        if device.type == "cuda":
            self._event = torch.cuda.current_stream(device).record_event()

    def is_reached(self) -> bool:
        return self._event is None or self._event.query()

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()


class Download:
    """A copy of a tensor for the host. It holds `values` only once its `fence` has been reached."""

    def __init__(self, tensor: Tensor) -> None:
        self.values = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
        self.values.copy_(tensor, non_blocking=True)
        self.fence = Fence(tensor.device)
