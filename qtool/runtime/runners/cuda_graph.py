"""Runs each short step as one CUDA graph, since a GPU runs its kernels faster than Python launches them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qtool.distributed.process_group import ProcessGroup
from qtool.kernels.gpu.sampling_ops import Draw
from qtool.models.decoder import Decoder
from qtool.models.step import Step
from qtool.runtime.replay.graph import StepGraph
from qtool.runtime.replay.step_graphs import StepGraphs
from qtool.runtime.replay.transfers import Fence
from qtool.runtime.runners.base import EagerRunner


class GraphRunner(EagerRunner):
    """Runs a decoder whose backend is `self_contained`, by the programs that an artifact has too.

    The graphs are captured as the runner is made, so that no timed token pays for that. A step that has no
    graph, such as a prompt, runs one launch at a time.
    """

    def __init__(self, decoder: Decoder, slots: int = 1, process_group: ProcessGroup | None = None) -> None:
        super().__init__(decoder, slots)
        self.graphs = StepGraphs(decoder, self.cache, process_group)
        self._capture()
        self.kernels += self.graphs.names

    @property
    def samples(self) -> bool:
        """Whether the graphs for decoding can draw the next tokens."""
        return self.graphs.samples

    def run(self, step: Step) -> Tensor:
        graph = self.graphs.find(step.spans)
        if graph is None:
            return super().run(step)
        with torch.inference_mode():
            self.replay(graph, step)
            self.cache.commit(step)
            logits = graph.program.logits[: len(step.positions)]
            return step.select(logits).to(torch.float32, copy=True)

    @torch.inference_mode()
    def replay(
        self, graph: StepGraph, step: Step, draws: Sequence[Draw] = (), *, follows: bool = False
    ) -> None:
        """Begin a step, of which only the spans are read. The caller commits it, once it knows their ids."""
        self.cache.begin(step)
        self._queue(graph, step, draws, follows=follows)
        if self.cache.streams is not None:
            self.cache.store_streams(step, graph.program.hidden[: len(step.positions)])

    def wait(self, fence: Fence) -> None:
        fence.wait()

    def _capture(self) -> None:
        self.graphs.capture()

    def _queue(self, graph: StepGraph, step: Step, draws: Sequence[Draw], *, follows: bool) -> None:
        graph.replay(step.spans, draws, follows=follows)
