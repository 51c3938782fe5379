"""Processes that work together, one for each device, on torch.distributed.

Rank 0 runs the command. The others only serve: they run the tasks that it names from a fixed table.
Ranks exchange only JSON and tensors, and never a pickle, since nothing authenticates the sender.
Messages and CPU tensors go by gloo, and CUDA tensors by NCCL.
"""

import json
import logging
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import safetensors.torch
import torch
from torch import Tensor, distributed

from qtool.errors import InputError, QtoolError, UnavailableError
from qtool.system.programs import environment, redirected

_PATIENCE = timedelta(days=7)  # a rank may wait for a download, or for a person's next question
_ARRIVAL = 300  # seconds
_DISMISSAL = -1  # Rank 0 ends the others' service by sending this in the place of a message's size.
_RANK_PROGRAM = "qtool.api.rank_tasks"
_T = TypeVar("_T")


class ProcessGroup:
    """A team of one, which has nothing to exchange."""

    rank, size, local_rank = 0, 1, 0

    def __init__(self) -> None:
        self.device = torch.device("cpu")

    def use(self, first: torch.device) -> torch.device:
        """Take this rank's device. `first` is that of the first rank on each machine."""
        self.device = first
        return first

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        """In place, the sum over the ranks."""
        return tensor

    def all_reduce_max(self, tensor: Tensor) -> Tensor:
        return tensor

    def broadcast(self, tensor: Tensor) -> Tensor:
        """In place, rank 0's."""
        return tensor

    def broadcast_object(self, message: _T, source: int = 0) -> _T:
        """Every rank gets the source's message, which must be JSON data."""
        return message

    def broadcast_tensors(self, tensors: Mapping[str, Tensor], source: int = 0) -> dict[str, Tensor]:
        """Every rank gets the source's tensors on its own device, without knowing their shapes before."""
        return dict(tensors)

    def assign(self, task: str, arguments: Mapping[str, Any]) -> None:
        """Have the other ranks start the task of this name."""
        self.broadcast_object({"task": task, "arguments": arguments})

    def gather(self, message: _T) -> list[_T]:
        return [self.broadcast_object(message, source) for source in range(self.size)]

    def barrier(self) -> None:
        """Wait until every rank has come this far."""
        self.gather(None)


RankTask = Callable[[Mapping[str, Any], ProcessGroup], None]
"""What a rank other than 0 does, given the task's arguments as JSON data."""


def _wait(work: Any, queued: bool) -> None:
    """gloo's own wait is deaf to signals. NCCL's only orders the GPU's streams."""
    started = time.monotonic()
    while not queued and not work.is_completed():
        time.sleep(min((time.monotonic() - started) / 16, 0.02))
    work.wait()


class _DismissedError(Exception):
    """Rank 0's last message."""


class DistributedGroup(ProcessGroup):
    def __init__(self, store: Any, rank: int, size: int, local_rank: int) -> None:
        super().__init__()
        self.rank, self.size, self.local_rank, self.busy = rank, size, local_rank, False
        self._store = distributed.PrefixStore("qtool", store)
        self._nccl: Any = None
        with redirected(1, 2):  # some versions of gloo announce each connection
            self._gloo = distributed.ProcessGroupGloo(self._store, rank, size, _PATIENCE)

    def use(self, first: torch.device) -> torch.device:
        if first.type != "cpu":
            first = torch.device(first.type, (first.index or 0) + self.local_rank)
            torch.accelerator.set_device_index(first.index)
        if first.type == "cuda" and self._nccl is None:
            store = distributed.PrefixStore("nccl", self._store)
            options = distributed.ProcessGroupNCCL.Options()
            self._nccl = distributed.ProcessGroupNCCL(store, self.rank, self.size, options)
        return super().use(first)

    def _exchange(self, tensor: Tensor, start: Callable[[Any, Tensor], Any]) -> Tensor:
        group = self._nccl if tensor.is_cuda else self._gloo
        held = tensor.contiguous() if tensor.is_cuda else tensor.cpu().contiguous()
        try:
            for piece in held.view(-1).split(1 << 24) if held.numel() else ():
                _wait(start(group, piece), tensor.is_cuda)
        except RuntimeError as error:
            raise self._loss() from error
        return tensor if held is tensor else tensor.copy_(held)

    def _loss(self) -> QtoolError:
        """A rank that fails leaves its reason, unless it is killed."""
        with suppress(RuntimeError):
            if self.rank == 0 and self._store.check(["failure"]):
                code, _, message = self._store.get("failure").decode().partition(" ")
                error = QtoolError(message)
                error.exit_code = int(code)
                return error if error.exit_code != UnavailableError.exit_code else UnavailableError(message)
        return UnavailableError(
            "Another rank has died, perhaps for lack of memory. Run the same command to go on."
        )

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        return self._exchange(tensor, lambda group, piece: group.allreduce(piece))

    def all_reduce_max(self, tensor: Tensor) -> Tensor:
        return self._exchange(tensor, lambda group, piece: group.allreduce(piece, distributed.ReduceOp.MAX))

    def broadcast(self, tensor: Tensor, source: int = 0) -> Tensor:
        return self._exchange(tensor, lambda group, piece: group.broadcast(piece, source))

    def _broadcast_bytes(self, data: bytes, source: int) -> bytes:
        size = int(self.broadcast(torch.tensor([len(data)]), source))
        if size == _DISMISSAL:
            raise _DismissedError
        buffer = bytearray(data) if self.rank == source else bytearray(size)
        self.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), source)
        return bytes(buffer)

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

    def dismiss(self) -> None:
        self.broadcast(torch.tensor([_DISMISSAL]))

    def serve(self, tasks: Mapping[str, RankTask]) -> None:
        """Run the tasks that rank 0 names, until it dismisses the team."""
        logging.getLogger("qtool").setLevel(logging.ERROR)  # rank 0 says the same
        try:
            while True:
                order: dict[str, Any] = self.broadcast_object({})
                if order["task"] not in tasks:
                    raise InputError(
                        f"Rank 0 named the unknown task {order['task']!r}. Run the same qtool on all ranks."
                    )
                tasks[order["task"]](order["arguments"], self)
        except _DismissedError:
            return
        except Exception as error:
            short = isinstance(error, OSError | MemoryError | torch.OutOfMemoryError)
            code = getattr(error, "exit_code", UnavailableError.exit_code if short else 1)
            with suppress(RuntimeError):  # the first reason stays
                self._store.compare_set("failure", "", f"{code} Rank {self.rank} failed: {error}")
            raise


_joined: DistributedGroup | None = None


@contextmanager
def joined() -> Iterator[DistributedGroup]:
    """The ranks that torchrun started, which `assemble` then gives."""
    global _joined
    store, rank, size = next(distributed.rendezvous("env://"))
    store = distributed.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
    store = distributed.PrefixStore(str(store.add(f"turn/{rank}", 1)), store)  # the store outlives a command
    deadline = time.monotonic() + _ARRIVAL
    store.add("arrived", 1)
    while (arrived := store.add("arrived", 0)) < size:
        if time.monotonic() > deadline:
            raise UnavailableError(
                f"Only {arrived} of torchrun's {size} ranks ran qtool. Run it on all of them, or unset "
                "WORLD_SIZE so that it starts ranks of its own."
            )
        time.sleep(0.05)
    _joined = team = DistributedGroup(store, rank, size, int(os.environ.get("LOCAL_RANK", rank)))
    try:
        yield team
        if rank == 0:
            team.dismiss()
    finally:
        _joined = None


def local_size(size: int) -> int:
    """How many of so many ranks are on this machine."""
    return min(size, int(os.environ.get("LOCAL_WORLD_SIZE", size))) if _joined else size


def check_devices(size: int, first: torch.device, option: str) -> None:
    if _joined and size not in (1, _joined.size):
        raise InputError(f"{option} is {size}, but torchrun started {_joined.size} ranks. Make them agree.")
    if size > 1 and not distributed.is_available():
        raise UnavailableError(f"This build of torch has no torch.distributed. Leave out {option}.")
    if size > 1 and first.type != "cpu":
        present = getattr(torch, first.type).device_count() - (first.index or 0)
        if local_size(size) > present:
            raise UnavailableError(
                f"{option} is {size}, but there are {present} devices from {first}. Lower it."
            )


@contextmanager
def assemble(size: int) -> Iterator[ProcessGroup]:
    """This process as rank 0, with others that serve it."""
    if size == 1:
        yield ProcessGroup()
    elif _joined:
        if _joined.busy:
            raise InputError("torchrun's ranks can hold only one model. Run this command without torchrun.")
        _joined.busy = True
        yield _joined
        _joined.busy = False
    else:
        loopback = "lo0" if sys.platform == "darwin" else "lo"  # so that nothing is exposed
        with (
            environment(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback),
            tempfile.TemporaryDirectory(prefix="qtool-") as folder,
            _started(Path(folder), size) as team,
        ):
            yield team


@contextmanager
def _started(folder: Path, size: int) -> Iterator[DistributedGroup]:
    threads = torch.get_num_threads()
    variables = os.environ | {"OMP_NUM_THREADS": str(share := max(1, threads // size))}
    others = []
    try:
        for rank in range(1, size):
            command = [sys.executable, "-P", "-m", _RANK_PROGRAM, str(folder), str(rank), str(size)]
            pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL}
            others.append(subprocess.Popen(command, env=variables, start_new_session=True, **pipes))
        while len(list(folder.glob("ready-*"))) < len(others):
            if any(other.poll() is not None for other in others):
                raise UnavailableError("A rank died as it started. Use fewer, or free some memory.")
            time.sleep(0.05)
        torch.set_num_threads(share)
        yield DistributedGroup(distributed.FileStore(str(folder / "store"), -1), 0, size, 0)
    finally:
        torch.set_num_threads(threads)
        for other in others:
            other.kill()
            other.communicate()


def serve_parent(tasks: Mapping[str, RankTask], *, folder: Path, rank: int, size: int) -> None:
    """Be one of the ranks that `assemble` starts, and end when its process does."""

    def watch() -> None:
        os.read(0, 1)  # returns when the parent has gone
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    (folder / f"ready-{rank}").touch()
    with suppress(Exception):  # the parent reports it
        DistributedGroup(distributed.FileStore(str(folder / "store"), -1), rank, size, rank).serve(tasks)
    os._exit(1)
