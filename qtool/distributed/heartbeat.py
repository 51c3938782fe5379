"""Notices a dead rank within seconds, whatever the other ranks are waiting for.

NCCL does not: its kernels spin until their peers answer, and inside a CUDA graph it has no timeout at all.
gloo fails as soon as a peer's connection closes. So a thread of each rank keeps summing a number by gloo.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

# Rank 0 gives up a rank that has not answered for this long, though its connection is open. The other ranks
# wait for as long as it takes, since rank 0 may be suspended by Ctrl-Z.
_SILENCE_SECONDS = 60
_PERIOD_SECONDS = 0.5
_POLL_SECONDS = 0.05
_STOP_SECONDS = 3.0


class Heartbeat:
    """It ends on all the ranks as soon as it is stopped on one. Unless that is rank 0, a rank is lost."""

    def __init__(self, gloo: Any, *, leads: bool, on_loss: Callable[[], object]) -> None:
        """Nothing else may use the group `gloo`. `on_loss` runs in the thread, after `has_lost` is set."""
        self.has_lost = False
        self._gloo = gloo
        self._leads = leads
        self._on_loss = on_loss
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="qtool-heartbeat", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if threading.current_thread() is not self._thread:  # The garbage collector may run in any thread.
            self._thread.join(_STOP_SECONDS)

    def _watch(self) -> None:
        with suppress(RuntimeError):
            while not self._beat():
                pass
            if self._stopping.is_set() or not self._leads:
                return
        self.has_lost = True
        self._on_loss()

    def _beat(self) -> bool:
        """Return whether any rank wants to stop. Rank 0 sets the pace."""
        if self._leads:
            self._stopping.wait(_PERIOD_SECONDS)
        stoppers = torch.tensor([int(self._stopping.is_set())])
        work = self._gloo.allreduce(stoppers)
        # A thread that wakes inside torch's own wait, while Python exits, would abort the process.
        waited = 0.0  # This is no clock's time, which would run on while the whole job is suspended.
        while not work.is_completed():
            if self._leads and waited > _SILENCE_SECONDS:
                raise RuntimeError("a rank is silent")
            time.sleep(_POLL_SECONDS)
            waited += _POLL_SECONDS
        work.wait()
        return bool(stoppers)
