"""The collective operations of processes that work together, one for each device, on torch.distributed.

Rank 0 runs the command. The other ranks only serve it: they run the tasks that it names from a fixed table.
Ranks exchange only JSON and tensors, and never a pickle, since nothing authenticates the sender.
Messages and CPU tensors go by gloo, and CUDA tensors by NCCL.
"""

import json
import logging
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

import safetensors.torch
import torch
from torch import Tensor, distributed

from qtool.distributed.heartbeat import Heartbeat
from qtool.errors import InputError, QtoolError, UnavailableError
from qtool.system.programs import STDERR, STDOUT, redirected

_TIMEOUT = timedelta(days=7)  # A rank may wait for a download, or for a person's next question.
_CHUNK_ELEMENTS = 1 << 24  # A larger tensor is exchanged in several operations.
_LONGEST_POLL_SECONDS = 0.02
_STOP = -1  # Rank 0 stops the other ranks by sending this in the place of a message's size.
_FAILURE_KEY = "failure"  # Under this key of the store, a rank that fails leaves its exit code and message.

_T = TypeVar("_T")


class ProcessGroup:
    """A group of one process, which has nothing to exchange. `DistributedGroup` is a group of several.

    Code that is written for this interface needs no separate case for one process.
    """

    rank = 0
    size = 1
    local_rank = 0  # This is the process's rank among those on its machine.

    def __init__(self) -> None:
        self.device = torch.device("cpu")

    def select_device(self, first: torch.device) -> torch.device:
        """Choose and return this rank's device. `first` is the device of the first rank on each machine."""
        self.device = first
        return first

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        """Overwrite the tensor with its sum over the ranks, and return it."""
        return tensor

    def all_reduce_max(self, tensor: Tensor) -> Tensor:
        """Overwrite the tensor with its elementwise maximum over the ranks, and return it."""
        return tensor

    def broadcast(self, tensor: Tensor, source: int = 0) -> Tensor:
        """Overwrite the tensor with that of the source rank, and return it."""
        return tensor

    def broadcast_object(self, message: _T, source: int = 0) -> _T:
        """Return the source rank's message, which must be JSON data."""
        return message

    def broadcast_tensors(self, tensors: Mapping[str, Tensor], source: int = 0) -> dict[str, Tensor]:
        """Return the source rank's tensors on this rank's device. Only the source need know their shapes."""
        return dict(tensors)

    def all_gather_object(self, message: _T) -> list[_T]:
        """Return every rank's message, in the order of the ranks."""
        return [self.broadcast_object(message, source) for source in range(self.size)]

    def barrier(self) -> None:
        """Wait until every rank has come this far."""
        self.all_gather_object(None)

    def start_task(self, task: str, arguments: Mapping[str, Any]) -> None:
        """On rank 0, have the other ranks start the task of this name."""
        self.broadcast_object({"task": task, "arguments": arguments})

    def start_watching(self) -> None:
        """From now on, notice a dead rank even while a GPU waits for it. All the ranks call this together."""

    def stop_watching(self) -> None:
        """On rank 0, end what `start_watching` began. The other ranks end it when they stop serving."""

    def call_on_loss(self, release: Callable[[], object]) -> None:
        """Have another thread call this if a rank dies while it is watched. It must free any CUDA graphs."""

    def wait_until(self, is_done: Callable[[], bool]) -> None:
        """Wait in a way that Ctrl-C or a rank's death can interrupt, which gloo's and CUDA's waits are not.

        Each sleep is a sixteenth of the time so far, so polling delays even a short operation by little.
        """
        started = time.monotonic()
        while not is_done():
            self._check_others()
            waited = time.monotonic() - started
            time.sleep(min(waited / 16, _LONGEST_POLL_SECONDS))
        self._check_others()  # Collectives that were aborted end too, and leave wrong numbers.

    def _check_others(self) -> None:
        """Raise an error if a rank is known to have died."""


RankTask = Callable[[Mapping[str, Any], ProcessGroup], None]
"""What a rank other than 0 does, given the task's arguments as JSON data."""


class _StoppedError(Exception):
    """Rank 0 has told this rank to stop serving."""


class DistributedGroup(ProcessGroup):
    """One process's place among several, which find each other through a torch.distributed store."""

    def __init__(self, store: distributed.Store, *, rank: int, size: int, local_rank: int) -> None:
        super().__init__()
        self.rank = rank
        self.size = size
        self.local_rank = local_rank
        self._store = distributed.PrefixStore("qtool", store)
        self._nccl: Any = None
        self._gloo = self._new_gloo(self._store)
        self._heartbeat: Heartbeat | None = None
        # These are kept, since dropping one would wait for a silent rank, which has not been killed yet.
        self._heartbeat_groups: list[Any] = []
        self._releases: list[Callable[[], object]] = []

    def select_device(self, first: torch.device) -> torch.device:
        device = first
        if device.type != "cpu":
            device = torch.device(first.type, (first.index or 0) + self.local_rank)
            torch.accelerator.set_device_index(device.index)
        if device.type == "cuda" and self._nccl is None:
            store = distributed.PrefixStore("nccl", self._store)
            options = distributed.ProcessGroupNCCL.Options()
            self._nccl = distributed.ProcessGroupNCCL(store, self.rank, self.size, options)
        self.device = device
        return device

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        return self._run_collective(tensor, lambda group, chunk: group.allreduce(chunk))

    def all_reduce_max(self, tensor: Tensor) -> Tensor:
        maximum = distributed.ReduceOp.MAX
        return self._run_collective(tensor, lambda group, chunk: group.allreduce(chunk, maximum))

    def broadcast(self, tensor: Tensor, source: int = 0) -> Tensor:
        return self._run_collective(tensor, lambda group, chunk: group.broadcast(chunk, source))

    def broadcast_object(self, message: _T, source: int = 0) -> _T:
        data = json.dumps(message).encode() if self.rank == source else b""
        return json.loads(self._broadcast_bytes(data, source))

    def broadcast_tensors(self, tensors: Mapping[str, Tensor], source: int = 0) -> dict[str, Tensor]:
        if self.rank == source:
            on_host = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
            self._broadcast_bytes(safetensors.torch.save(on_host), source)
            return dict(tensors)
        received = safetensors.torch.load(self._broadcast_bytes(b"", source))
        return {name: tensor.to(self.device) for name, tensor in received.items()}

    def start_watching(self) -> None:
        self.stop_watching()
        store = distributed.PrefixStore(f"heartbeat-{len(self._heartbeat_groups)}", self._store)
        try:
            gloo = self._new_gloo(store)
        except RuntimeError as error:
            raise self._failure_of_another_rank() from error
        self._heartbeat_groups.append(gloo)
        self._heartbeat = Heartbeat(gloo, leads=self.rank == 0, on_loss=self._handle_loss)

    def stop_watching(self) -> None:
        if self._heartbeat:
            self._heartbeat.stop()
            self._heartbeat = None
        self._releases = []

    def call_on_loss(self, release: Callable[[], object]) -> None:
        self._releases.append(release)

    def serve(self, tasks: Mapping[str, RankTask]) -> None:
        """On a rank other than 0, run the tasks that rank 0 names, until it calls `stop_others`."""
        logging.getLogger("qtool").setLevel(logging.ERROR)  # Rank 0 logs the same notices.
        try:
            while True:
                message: dict[str, Any] = self.broadcast_object({})
                name = message["task"]
                if name not in tasks:
                    raise InputError(
                        f"Rank 0 named the unknown task {name!r}. Run the same qtool on all ranks."
                    )
                tasks[name](message["arguments"], self)
        except _StoppedError:
            return
        except Exception as error:
            self._record_failure(error)
            raise
        finally:
            self.stop_watching()

    def stop_others(self) -> None:
        """On rank 0, make `serve` return on the other ranks."""
        self.stop_watching()
        self.broadcast(torch.tensor([_STOP]))

    def _new_gloo(self, store: distributed.Store) -> Any:
        with redirected(STDOUT, STDERR):  # Some builds of gloo announce each connection.
            return distributed.ProcessGroupGloo(store, self.rank, self.size, _TIMEOUT)

    def _handle_loss(self) -> None:
        """End the kernels that wait for a dead rank, and so free a host that is blocked behind them.

        NCCL's abort does that at once. It then blocks, and with it any later collective, until no CUDA graph
        holds a collective any more. So it gets a thread of its own.
        """
        aborting = threading.Thread(target=self._abort_nccl, name="qtool-abort", daemon=True)
        aborting.start()
        for release in self._releases:
            release()
        aborting.join()

    def _abort_nccl(self) -> None:
        if self._nccl is not None:
            with suppress(RuntimeError):
                self._nccl.abort()

    def _check_others(self) -> None:
        if self._heartbeat and self._heartbeat.has_lost:
            raise self._failure_of_another_rank()

    def _broadcast_bytes(self, data: bytes, source: int) -> bytes:
        size = int(self.broadcast(torch.tensor([len(data)]), source))
        if size == _STOP:
            raise _StoppedError
        buffer = bytearray(data) if self.rank == source else bytearray(size)
        self.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), source)
        return bytes(buffer)

    def _run_collective(self, tensor: Tensor, start: Callable[[Any, Tensor], distributed.Work]) -> Tensor:
        """Run an in-place operation, which `start` begins on gloo's or NCCL's group for each chunk."""
        if tensor.numel() == 0:
            return tensor
        group = self._nccl if tensor.is_cuda else self._gloo
        buffer = tensor.contiguous() if tensor.is_cuda else tensor.cpu().contiguous()
        try:
            for chunk in buffer.view(-1).split(_CHUNK_ELEMENTS):
                work = start(group, chunk)
                if not tensor.is_cuda:  # NCCL's wait only orders the GPU's streams, and returns at once.
                    self.wait_until(work.is_completed)
                work.wait()
        except RuntimeError as error:
            raise self._failure_of_another_rank() from error
        return tensor if buffer is tensor else tensor.copy_(buffer)

    def _record_failure(self, error: Exception) -> None:
        """Leave the error in the store for rank 0 to report, unless another rank has failed first."""
        if isinstance(error, QtoolError):
            exit_code = error.exit_code
        elif isinstance(error, OSError | MemoryError | torch.OutOfMemoryError):
            exit_code = UnavailableError.exit_code
        else:
            exit_code = QtoolError.exit_code
        with suppress(RuntimeError):
            self._store.compare_set(_FAILURE_KEY, "", f"{exit_code} Rank {self.rank} failed: {error}")

    def _failure_of_another_rank(self) -> QtoolError:
        """Return the error that explains a lost connection. A rank that was killed has recorded none."""
        with suppress(RuntimeError):
            if self.rank == 0 and self._store.check([_FAILURE_KEY]):
                exit_code, _, message = self._store.get(_FAILURE_KEY).decode().partition(" ")
                if int(exit_code) == UnavailableError.exit_code:
                    return UnavailableError(message)
                error = QtoolError(message)
                error.exit_code = int(exit_code)
                return error
        return UnavailableError(
            "Another rank has died, perhaps for lack of memory. Run the same command to go on."
        )
