"""Getting the processes of a group: qtool starts its own, or joins those that torchrun started."""

import os
import pkgutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import distributed

from qtool.distributed.process_group import DistributedGroup, ProcessGroup, RankTask
from qtool.errors import InputError, UnavailableError, option_speller_name, options_spelled_by
from qtool.system.programs import STDIN, environment

_ARRIVAL_SECONDS = 300
_POLL_SECONDS = 0.05
_CHILD_MODULE = "qtool.api.rank_tasks"  # This module has the table of tasks, and calls `serve_parent`.


@dataclass
class _Torchrun:
    group: DistributedGroup
    in_use: bool = False


_torchrun: _Torchrun | None = None


@contextmanager
def join_torchrun() -> Iterator[DistributedGroup]:
    """Join the ranks that torchrun started. Within the block, `start_ranks` uses those and starts none."""
    global _torchrun
    store, rank, size = next(distributed.rendezvous("env://"))
    # The store outlives a restart and a command, so each of those keeps its keys under a prefix of its own.
    store = distributed.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
    command_number = store.add(f"turn/{rank}", 1)
    store = distributed.PrefixStore(str(command_number), store)
    _wait_for_all_ranks(store, size)

    local_rank = int(os.environ.get("LOCAL_RANK", rank))
    group = DistributedGroup(store, rank=rank, size=size, local_rank=local_rank)
    _torchrun = _Torchrun(group)
    try:
        yield group
        if rank == 0:
            group.stop_others()
    finally:
        _torchrun = None


def _wait_for_all_ranks(store: distributed.Store, size: int) -> None:
    deadline = time.monotonic() + _ARRIVAL_SECONDS
    arrived = store.add("arrived", 1)
    while arrived < size:
        if time.monotonic() > deadline:
            raise UnavailableError(
                f"Only {arrived} of torchrun's {size} ranks ran qtool. Run it on all of them, or unset "
                "WORLD_SIZE so that it starts ranks of its own."
            )
        time.sleep(_POLL_SECONDS)
        arrived = store.add("arrived", 0)


def local_size(size: int) -> int:
    """Return how many ranks of a group of this size are on this machine."""
    if _torchrun is None:
        return size
    return min(size, int(os.environ.get("LOCAL_WORLD_SIZE", size)))


def check_devices(size: int, first: torch.device, option: str) -> None:
    """Refuse a number of ranks that cannot be had. `option` is how messages spell the option that gave it."""
    if size == 1:
        return
    if _torchrun and size != _torchrun.group.size:
        raise InputError(
            f"{option} is {size}, but torchrun started {_torchrun.group.size} ranks. Make them agree."
        )
    if not distributed.is_available():
        raise UnavailableError(f"This build of torch has no torch.distributed. Leave out {option}.")
    if first.type != "cpu":
        present = getattr(torch, first.type).device_count() - (first.index or 0)
        if local_size(size) > present:
            raise UnavailableError(
                f"{option} is {size}, but there are {present} devices from {first}. Lower it."
            )


@contextmanager
def start_ranks(size: int) -> Iterator[ProcessGroup]:
    """Yield a group of this size, in which this process is rank 0 and the other ranks serve it."""
    if size == 1:
        yield ProcessGroup()
    elif _torchrun:
        torchrun = _torchrun
        if torchrun.in_use:
            raise InputError("torchrun's ranks can hold only one model. Run this command without torchrun.")
        torchrun.in_use = True
        yield torchrun.group
        torchrun.in_use = False  # After an error the ranks may be in the middle of a task, and stay in use.
    else:
        # The ranks listen only on the loopback interface, so that no other machine can reach them.
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        with (
            environment(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback),
            tempfile.TemporaryDirectory(prefix="qtool-") as folder,
            _child_ranks(Path(folder), size) as group,
        ):
            yield group


@contextmanager
def _child_ranks(folder: Path, size: int) -> Iterator[DistributedGroup]:
    """Start the other ranks as child processes, which meet in `folder` and share this process's threads."""
    all_threads = torch.get_num_threads()
    threads_per_rank = max(1, all_threads // size)
    children = []
    try:
        for rank in range(1, size):
            arguments = [str(folder), str(rank), str(size), option_speller_name()]
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", _CHILD_MODULE, *arguments],
                env=os.environ | {"OMP_NUM_THREADS": str(threads_per_rank)},
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C then reaches only rank 0.
            )
            children.append(child)
        while len(list(folder.glob("ready-*"))) < len(children):
            if any(child.poll() is not None for child in children):
                raise UnavailableError("A rank died as it started. Use fewer, or free some memory.")
            time.sleep(_POLL_SECONDS)
        torch.set_num_threads(threads_per_rank)
        yield _local_group(folder, rank=0, size=size)
    finally:
        torch.set_num_threads(all_threads)
        for child in children:
            child.kill()
            child.communicate()


def _local_group(folder: Path, *, rank: int, size: int) -> DistributedGroup:
    store = distributed.FileStore(str(folder / "store"))
    return DistributedGroup(store, rank=rank, size=size, local_rank=rank)


def serve_parent(tasks: Mapping[str, RankTask], arguments: Sequence[str]) -> None:
    """Be one of the ranks that `start_ranks` starts, given its command line. This ends the process."""
    folder, rank, size, speller_name = arguments
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    Path(folder, f"ready-{rank}").touch()
    # Rank 0 reports this rank's errors, so their messages spell options in its way.
    with options_spelled_by(pkgutil.resolve_name(speller_name)), suppress(Exception):
        _local_group(Path(folder), rank=int(rank), size=int(size)).serve(tasks)
    os._exit(1)


def _exit_with_parent() -> None:
    os.read(STDIN, 1)  # The parent writes nothing to this pipe, so the read returns when the parent has gone.
    os._exit(1)
