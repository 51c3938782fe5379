"""A model on several ranks.

Rank 0 embeds the tokens, every rank runs its part of the blocks, and rank 0 computes the logits. On GPUs,
each rank replays a short step as one graph, which holds its collectives too.
"""

import signal
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from qtool.distributed.launch import start_ranks
from qtool.distributed.process_group import ProcessGroup
from qtool.errors import UnavailableError
from qtool.formats.group_index import is_scattered, padded
from qtool.kernels import Backend
from qtool.kernels.gpu import optimizations
from qtool.kernels.gpu.sampling_ops import Draw
from qtool.models.cache import Cache
from qtool.models.config import DecoderConfig
from qtool.models.decoder import Decoder, backend_for
from qtool.models.layers import BranchList, PackedBranch
from qtool.models.messages import decode_address, encode_address
from qtool.models.mixers.interface import Multiply
from qtool.models.native import NativeModel, require_native
from qtool.models.opening import open_address
from qtool.models.rope import RopeTables, long_rope_after
from qtool.models.step import Span, Step
from qtool.models.structure import all_branches
from qtool.models.tensor_parallel import check_cuts
from qtool.numerics.weight import Weight
from qtool.runtime.replay.graph import StepGraph
from qtool.runtime.replay.recording import exchange
from qtool.runtime.replay.step_graphs import StepGraphs
from qtool.runtime.replay.transfers import Fence
from qtool.runtime.runners.base import DraftObstacle
from qtool.runtime.runners.cuda_graph import GraphRunner
from qtool.system.programs import environment
from qtool.system.progress import Progress, counted, silent

TASK_NAME = "run"


class _RowParallelLinear(nn.Module):
    """A linear whose input channels are spread over the ranks, so that their products are summed."""

    def __init__(self, part: nn.Module, process_group: ProcessGroup) -> None:
        super().__init__()
        self.part = part
        self.process_group = process_group

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if self.process_group.rank != 0:  # The residual must enter the sum only once.
            residual = None
        return exchange(self.process_group.all_reduce_sum, self.part(x, residual))


class _RankBranch(PackedBranch):
    """A rank's part of a branch, whose mixer's outputs are summed over the ranks."""

    def sum_over(self, process_group: ProcessGroup) -> None:
        self.process_group = process_group
        if group := self.mixer.output_group:
            self.add_module(group.name, _RowParallelLinear(self.product(group), process_group))

    def mix(self, x: Tensor, step: Step, *, state: Any, linear: Multiply) -> Tensor:
        mixed = super().mix(x, step, state=state, linear=linear)
        # Experts end in a weighted sum of products, which the ranks can add up in one message.
        return mixed if self.mixer.output_group else exchange(self.process_group.all_reduce_sum, mixed)


@contextmanager
def _deferring_interrupt() -> Iterator[None]:
    """Hold back a first Ctrl-C until the step ends, since `chat` goes on afterwards with the same ranks."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def defer(number: int, frame: object) -> None:
        signal.signal(signal.SIGINT, usual_handler)

    usual_handler = signal.signal(signal.SIGINT, defer)
    try:
        yield
    finally:
        was_interrupted = signal.signal(signal.SIGINT, usual_handler) is not defer
    if was_interrupted:
        signal.raise_signal(signal.SIGINT)


class _LeadingBranches(nn.Module):
    """Rank 0's branches, which send each step to the other ranks before they run it."""

    def __init__(self, branches: BranchList, process_group: ProcessGroup) -> None:
        super().__init__()
        self.own = branches
        self.process_group = process_group
        self.is_midway = False
        self.is_capturing = False  # The ranks then try the same steps, and need not be told them.

    def new_states(self, capacity: int, slots: int) -> list[Any]:
        return self.own.new_states(capacity, slots)

    @contextmanager
    def announcing(self, step: Step, *, replays: bool) -> Iterator[None]:
        """Have the other ranks run a step, by its graph if it `replays`. The block must run it here."""
        if self.is_midway:
            raise UnavailableError("The ranks were stopped in the middle of a step. Start the command again.")
        with _deferring_interrupt():
            self.is_midway = True
            spans = [asdict(span) for span in step.spans]
            self.process_group.broadcast_object({"spans": spans, "replays": replays})
            yield
            self.is_midway = False

    def forward(self, x: Tensor, step: Step, states: Sequence[Any]) -> Tensor:
        if self.is_capturing:
            return self.own(exchange(self.process_group.broadcast, x), step, states)
        with self.announcing(step, replays=False):
            x = self.own(self.process_group.broadcast(x), step, states)
        self.process_group.wait_until(Fence(x.device).is_reached)
        return x


@dataclass(kw_only=True)
class _FollowingDecoder:
    """What a rank other than 0 has of a decoder: its branches, without the embedding or the head."""

    config: DecoderConfig
    backend: Backend
    branches: BranchList
    process_group: ProcessGroup

    def hidden(self, step: Step, cache: Cache) -> Tensor:
        shape = (len(step.positions), self.config.hidden)
        x = step.positions.new_empty(shape, dtype=self.backend.activation_dtype)
        return self.branches(exchange(self.process_group.broadcast, x), step, cache.states)

    def uncast_logits(self, hidden: Tensor) -> Tensor:
        """The residual stream stands in for the logits, where this rank checks its graphs."""
        return hidden


def _has_graphs(backend: Backend) -> bool:
    return backend.kind == "cuda"


def _with_whole_groups(name: str, weight: Weight) -> Weight:
    """Pad the uneven groups that a rank's share of a weight in activation order has, which no kernel runs."""
    return padded(weight) if not isinstance(weight, Tensor) and is_scattered(weight) else weight


def _load_part(
    model: NativeModel,
    process_group: ProcessGroup,
    *,
    device: torch.device,
    capacity: int,
    progress: Progress = silent,
) -> tuple[BranchList, Backend]:
    """Load this rank's part of the branches."""
    part = model.part(process_group.rank, process_group.size)
    own_device = process_group.select_device(device)
    backend = backend_for(part, own_device, self_contained=device.type == "cuda", rings=False)
    weights = part.checkpoint.mapped(_with_whole_groups)
    ropes = RopeTables(part.config, capacity, backend.device)
    branches = BranchList()
    for branch in counted(progress, "Loading", all_branches(part.config)):
        packed = _RankBranch(branch, weights, backend, ropes)
        packed.sum_over(process_group)
        branches.append(packed)
    for rank, reasons in enumerate(process_group.all_gather_object(list(backend.fallbacks))):
        for reason in reasons:
            backend.fall_back(f"Rank {rank} uses a slower kernel.", reason)
    return branches, backend


def follow(arguments: Mapping[str, Any], process_group: ProcessGroup) -> None:
    """Run the steps that rank 0 sends, until it dismisses the other ranks."""
    process_group.start_watching()
    # Ranks that differed in whether a product adds the residual would sum to a wrong stream.
    with environment(**{optimizations.VARIABLE: ",".join(arguments["switched_off"])}):
        _run_steps(arguments, process_group)


@torch.inference_mode()
def _run_steps(arguments: Mapping[str, Any], process_group: ProcessGroup) -> None:
    model = require_native(
        open_address(decode_address(arguments["model"]), process_group.rank), "Tensor parallelism"
    )
    capacity = arguments["capacity"]
    device = torch.device(arguments["device"])
    branches, backend = _load_part(model, process_group, device=device, capacity=capacity)
    decoder = _FollowingDecoder(
        config=model.config, backend=backend, branches=branches, process_group=process_group
    )
    cache = Cache(
        branches.new_states(capacity, slots=arguments["slots"]),
        slots=arguments["slots"],
        capacity=capacity,
        device=backend.device,
        long_rope_after=long_rope_after(model.config, capacity),
    )
    with closing(StepGraphs(decoder, cache, process_group)) as graphs:
        if _has_graphs(backend):
            graphs.capture()
        while True:
            message: dict[str, Any] = process_group.broadcast_object({})
            spans = [Span(**fields) for fields in message["spans"]]
            if message["replays"]:
                graph = graphs.find(spans)
                assert graph is not None
                graph.replay(spans)
            else:
                decoder.hidden(Step.of(spans, backend.device), cache)


class ParallelRunner(GraphRunner):
    """Starts the other ranks, which end when this runner is closed or dropped."""

    def __init__(
        self,
        model: NativeModel,
        *,
        device: torch.device,
        capacity: int,
        ranks: int,
        slots: int = 1,
        progress: Progress = silent,
    ) -> None:
        if model.checkpoint.ranks != ranks:
            check_cuts(model.config, model.schemes, ranks)
        arguments = {
            "model": encode_address(model.address),
            "device": str(device),
            "capacity": capacity,
            "slots": slots,
            "switched_off": sorted(optimizations.switched_off()),
        }
        with ExitStack() as stack:
            process_group = stack.enter_context(start_ranks(ranks))
            process_group.start_task(TASK_NAME, arguments)
            process_group.start_watching()
            stack.callback(process_group.stop_watching)
            branches, backend = _load_part(
                model, process_group, device=device, capacity=capacity, progress=progress
            )
            self._process_group = process_group
            self._branches = _LeadingBranches(branches, process_group)
            super().__init__(Decoder(model, backend, capacity, branches=self._branches), slots, process_group)
            stack.callback(self.graphs.close)
            self.close = weakref.finalize(self, stack.pop_all().close)
        self.kernels.append(f"{ranks} ranks")
        self.draft_obstacle = DraftObstacle("the ranks' sums may depend on how tokens are batched")

    def wait(self, fence: Fence) -> None:
        self._process_group.wait_until(fence.is_reached)

    def _capture(self) -> None:
        if _has_graphs(self.decoder.backend):
            self._branches.is_capturing = True
            self.graphs.capture()
            self._branches.is_capturing = False

    def _queue(self, graph: StepGraph, step: Step, draws: Sequence[Draw], *, follows: bool) -> None:
        """No result is read before `wait` has shown that no rank died. A caller with draws calls that."""
        with self._branches.announcing(step, replays=True):
            graph.replay(step.spans, draws, follows=follows)
        if not draws:
            self.wait(Fence(self.device))
