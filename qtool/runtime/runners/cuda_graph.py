"""One token's step as a CUDA graph: one launch in the place of hundreds."""

import logging

import torch
from torch import Tensor

from qtool.models.decoder import Decoder, SingleSequence
from qtool.models.step import Step
from qtool.runtime.runners.base import EagerRunner

log = logging.getLogger(__name__)


class GraphRunner(EagerRunner):
    """For a decoder whose ops never wait for the device.

    The step is compiled and captured as the runner is made, so that no timed token pays for that.
    """

    def __init__(self, decoder: Decoder) -> None:
        super().__init__(decoder)
        self._tokens = torch.zeros(1, 1, dtype=torch.int64, device=self.device)
        self._position = torch.zeros(1, dtype=torch.int64, device=self.device)
        # A graph and its logits, for LongRoPE's short factors and, if the model can need them, its long ones.
        self._graphs: dict[bool, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        cause = self._capture(long_rope=False)
        if self.long_rope_after and not cause:
            cause = self._capture(long_rope=True)
        if cause:
            self._graphs.clear()
            log.warning("Decoding without a CUDA graph, which is slower: %s.", cause)
        else:
            self.kernels = [*self.kernels, "cuda-graph"]

    @torch.inference_mode()
    def run(self, step: Step) -> Tensor:
        if step.tokens.shape[1] > 1 or isinstance(step.logit_rows, Tensor) or not self._graphs:
            return self.decoder(step, self.cache)
        graph, logits = self._graphs[step.spans[0].long_rope]
        self.cache.begin(step)
        self._tokens.copy_(step.tokens)
        self._position.copy_(step.positions)
        graph.replay()
        self.cache.commit(step)
        return logits.clone()

    @torch.inference_mode()
    def _capture(self, long_rope: bool) -> str | None:
        """Keep a graph of the step, or return why not. A prompt overwrites what this leaves in the cache."""
        decode = SingleSequence(self.decoder, self.cache, long_rope)
        self._tokens.zero_()
        self._position.zero_()
        decode(self._tokens, self._position)  # This compiles and tunes, which a capture may not.
        try:
            with torch.accelerator.device_index(self.device.index):
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
                    logits = decode(self._tokens, self._position)
                # Another token at another position shows that the graph has fixed neither.
                self._tokens.fill_(self.vocab_size // 2)
                self._position.fill_(min(1, self.max_seq_length - 1))
                expected = decode(self._tokens, self._position)
                graph.replay()
        except RuntimeError as error:
            return str(error).partition("\n")[0]
        if not logits.allclose(expected, rtol=0.01, atol=0.01, equal_nan=True):
            return "it gave other logits"
        self._graphs[long_rope] = graph, logits
        return None
