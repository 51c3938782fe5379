"""A model's graphs: which shapes have one, and how they are captured, checked and given up."""

import logging
from collections.abc import Sequence

import torch

from qtool.distributed.process_group import ProcessGroup
from qtool.errors import first_line
from qtool.kernels import reference
from qtool.kernels.gpu import optimizations
from qtool.models.cache import Cache
from qtool.models.standard import Target, first_unsupported
from qtool.models.step import Span
from qtool.runtime.replay import checks
from qtool.runtime.replay.graph import Binaries, StepGraph
from qtool.runtime.replay.inputs import SHORT_STEP_TOKENS, StepShape
from qtool.runtime.replay.recording import Recordable, layout_for, record_step

log = logging.getLogger(__name__)


def _batch_sizes(slots: int) -> list[int]:
    """Return the powers of two below `slots`, and then `slots` itself."""
    return [*(2**exponent for exponent in range((slots - 1).bit_length())), slots]


def step_shapes(cache: Cache) -> list[StepShape]:
    """Return the shapes that get a graph, smallest first.

    One sequence has several, for drafts. Each batch size has one for decoding, and one for a step in which
    some sequences have a few tokens of a prompt.
    """
    longest = SHORT_STEP_TOKENS[-1]
    sizes = {(tokens, 1) for tokens in SHORT_STEP_TOKENS}
    for sequences in _batch_sizes(len(cache.slots)):
        sizes |= {(sequences, sequences), (max(sequences, longest), sequences)}
    rope_choices = [False, True] if cache.needs_long_rope(cache.capacity) else [False]
    return [
        StepShape(tokens, sequences, long_rope)
        for tokens, sequences in sorted(sizes)
        for long_rope in rope_choices
        if tokens - sequences < cache.capacity
    ]


def _obstacle(decoder: Recordable) -> str | None:
    backend = decoder.backend
    if unknown := first_unsupported(decoder.config, Target.CUDA_GRAPH):
        return f"qtool's graphs do not support {unknown}"
    if backend.routes_on_host:
        return "this model's experts are chosen on the host"
    if backend.ops is reference or reference.NAME in backend.used:
        return "a graph holds only qtool's own kernels"
    return None


class StepGraphs:
    """There are none until `capture`, which all the ranks of a group must call together."""

    def __init__(self, decoder: Recordable, cache: Cache, process_group: ProcessGroup | None = None) -> None:
        self.samples = False
        """Whether the graphs for decoding draw the next tokens."""
        self.overlaps = False
        """Whether some of their launches start before the one ahead has ended."""
        self._decoder = decoder
        self._cache = cache
        self._process_group = process_group or ProcessGroup()
        self._graphs: list[StepGraph] = []
        self._binaries: Binaries = {}
        self._process_group.call_on_loss(self.close)

    @property
    def names(self) -> list[str]:
        """The names under which these appear among the kernels in use."""
        used = {"cuda-graph": self._graphs, "graph-sampling": self.samples, "dependent-launch": self.overlaps}
        return [name for name, is_used in used.items() if is_used]

    def find(self, spans: Sequence[Span]) -> StepGraph | None:
        """Return the smallest graph that can run a step. A prompt has none, nor has a mix of RoPE tables."""
        is_decoding = all(len(span.ids) == 1 for span in spans)
        for graph in self._graphs:
            shape = graph.layout.shape
            if shape.is_decoding == is_decoding and shape.holds(spans):
                return graph
        return None

    def close(self) -> None:
        """NCCL cannot end while a graph holds its collectives, so that must not wait for the collector."""
        graphs = self._graphs
        self._graphs = []
        for graph in graphs:
            graph.close()

    @torch.inference_mode()
    def capture(self) -> None:
        """Capture every graph, or none. Trying them writes to the cache, which is left empty."""
        failure = self._first_on_any_rank(_obstacle(self._decoder))
        if failure is None:
            self.samples = self._can_sample()
            failure = self._capture_all()
            if failure and any(self._process_group.all_gather_object(self.overlaps)):
                log.warning("Capturing CUDA graphs again, without dependent launches: %s.", failure)
                optimizations.give_up("dependent-launch", f"With it, a CUDA graph failed: {failure}.")
                failure = self._capture_all()
            self._cache.clear()
        if failure:
            self.samples = False
            self.overlaps = False
            log.warning("Decoding without a CUDA graph, which is slower: %s.", failure)

    def _first_on_any_rank(self, failure: str | None) -> str | None:
        return next(filter(None, self._process_group.all_gather_object(failure)), None)

    def _can_sample(self) -> bool:
        if self._process_group.rank != 0 or not optimizations.enabled("graph-sampling"):
            return False
        backend = self._decoder.backend
        failure = checks.check_sampling(
            self._decoder.config.vocab_size, backend.activation_dtype, backend.device
        )
        if failure:
            log.warning("Sampling outside the CUDA graph, which is slower: %s.", failure)
        return failure is None

    def _capture_all(self) -> str | None:
        self.overlaps = False
        for shape in step_shapes(self._cache):
            if failure := self._capture_and_check(shape):
                self.close()
                return failure
        return None

    def _capture_and_check(self, shape: StepShape) -> str | None:
        """A capture exchanges nothing with other ranks, so one rank's failure leaves them all in step."""
        decoder = self._decoder
        cache = self._cache
        spans = checks.trial_spans(shape, vocab_size=decoder.config.vocab_size, capacity=cache.capacity)
        # This comes first, because neither tuning nor NCCL's first exchange can happen in a capture.
        expected = checks.run_eagerly(decoder, cache, spans)
        failure = None
        try:
            program = record_step(decoder, cache, shape, samples=self.samples)
            self.overlaps |= bool(program.overlapping_launches())
            layout = layout_for(shape, cache, samples=self.samples)
            graph = StepGraph(program, layout, device=cache.device, binaries=self._binaries)
            self._graphs.append(graph)
        except Exception as error:  # Triton's compiler raises errors of many kinds.
            failure = first_line(error)
        if failure := self._first_on_any_rank(failure):
            return failure
        failure = checks.check_graph(graph, cache, spans=spans, expected=expected)
        return self._first_on_any_rank(failure)
