"""A model on several ranks. Rank 0 embeds the tokens, all run their parts of the blocks, and rank 0 ends."""

import signal
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn

from qtool.distributed.process_group import ProcessGroup, start_ranks
from qtool.errors import UnavailableError
from qtool.formats.group_index import is_scattered, padded
from qtool.kernels import Backend
from qtool.models.chain import BranchList
from qtool.models.decoder import Decoder, backend_for
from qtool.models.layers import Branch
from qtool.models.layout import branch_layouts
from qtool.models.messages import decode_address, encode_address
from qtool.models.pretrained import Pretrained
from qtool.models.rope import rope_tables
from qtool.numerics.weight import Weight
from qtool.runtime.runners.base import EagerRunner
from qtool.system.progress import Progress, counted, silent

TASK_NAME = "run"


class _Summed(nn.Module):
    """An out_proj linear whose columns are spread over the ranks."""

    def __init__(self, part: nn.Module, team: ProcessGroup) -> None:
        super().__init__()
        self.part, self.team = part, team

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.team.all_reduce_sum(self.part(x, residual if self.team.rank == 0 else None))


@contextmanager
def _interrupted_later() -> Iterator[None]:
    """A first Ctrl-C waits for the step's end, since `chat` goes on after it."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def hold(number: int, frame: object) -> None:
        signal.signal(signal.SIGINT, usual)

    usual = signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        came = signal.signal(signal.SIGINT, usual) is not hold
    if came:
        signal.raise_signal(signal.SIGINT)


class _Leading(nn.Module):
    """Rank 0's branches, which set the others going."""

    def __init__(self, branches: BranchList, team: ProcessGroup) -> None:
        super().__init__()
        self.own = branches
        self.team = team
        self.halfway = False
        self.long_rope = False

    def forward(self, x: Tensor, input_pos: Tensor, rope: Tensor, last_only: bool) -> Tensor:
        if self.halfway:
            raise UnavailableError("The ranks were stopped in the middle of a step. Start the command again.")
        with _interrupted_later():
            self.halfway = True
            self.team.broadcast_object((int(input_pos[0]), len(input_pos), self.long_rope))
            x = self.own(self.team.broadcast(x), input_pos, rope, last_only)
            self.halfway = False
        return x


def _for_kernels(name: str, weight: Weight) -> Weight:
    return padded(weight) if not isinstance(weight, Tensor) and is_scattered(weight) else weight


def _load(
    model: Pretrained, device: torch.device, capacity: int, team: ProcessGroup, progress: Progress = silent
) -> tuple[BranchList, Backend]:
    own = model.part(team.rank, team.size)
    backend, weights = backend_for(own, team.select_device(device)), own.checkpoint.mapped(_for_kernels)
    branches = BranchList(
        Branch(own.config, each, weights, backend, capacity)
        for each in counted(progress, "Loading", branch_layouts(own.config))
    )
    for branch in cast(list[Branch], branches):
        branch.out_proj = _Summed(branch.out_proj, team)
    for rank, reasons in enumerate(team.all_gather_object(list(backend.fallbacks))):
        for reason in reasons:
            backend.fall_back(f"Rank {rank} uses a slower kernel.", reason)
    return branches, backend


@torch.inference_mode()
def follow(arguments: Mapping[str, Any], team: ProcessGroup) -> None:
    """The part of a rank other than 0, which lasts until rank 0 dismisses the team."""
    model = decode_address(arguments["model"]).open(team.rank)
    capacity = arguments["capacity"]
    branches, backend = _load(model, torch.device(arguments["device"]), capacity, team)
    long_rope = False
    rope = rope_tables(model.config, capacity, long_rope).to(backend.device)
    while True:
        start, count, long = team.broadcast_object((0, 0, False))
        if long != long_rope:
            long_rope = long
            rope = rope_tables(model.config, capacity, long_rope).to(backend.device)
        x = team.broadcast(rope.new_empty(count, model.config.hidden, dtype=backend.activations))
        branches(x, torch.arange(start, start + count, device=backend.device), rope, True)


class ParallelRunner(EagerRunner):
    """The other ranks end when it does."""

    def __init__(
        self, model: Pretrained, device: torch.device, capacity: int, ranks: int, progress: Progress = silent
    ) -> None:
        with ExitStack() as stack:
            team = stack.enter_context(start_ranks(ranks))
            arguments = {"model": encode_address(model.address), "device": str(device), "capacity": capacity}
            team.start_task(TASK_NAME, arguments)
            branches, backend = _load(model, device, capacity, team, progress)
            self._leading = _Leading(branches, team)
            super().__init__(Decoder(model, backend, capacity, branches=self._leading))
            self.close = weakref.finalize(self, stack.pop_all().close)
        self.kernels.append(f"{ranks} ranks")

    def use_long_rope(self, long: bool) -> None:
        self._leading.long_rope = long
        super().use_long_rope(long)
