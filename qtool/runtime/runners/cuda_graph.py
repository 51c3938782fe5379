"""One token's step as a CUDA graph: one launch in the place of hundreds."""

import logging

import torch
from torch import Tensor

from qtool.models.decoder import Decoder
from qtool.runtime.runners.base import EagerRunner

log = logging.getLogger(__name__)


class GraphRunner(EagerRunner):
    """For a decoder whose ops never wait for the device.

    The step is compiled and captured as the runner is made, so that no timed token pays for that.
    """

    def __init__(self, decoder: Decoder) -> None:
        super().__init__(decoder)
        self._graph: torch.cuda.CUDAGraph | None = None
        if cause := self._capture():
            log.warning("Decoding without a CUDA graph, which is slower: %s.", cause)
        else:
            self.kernels = [*self.kernels, "cuda-graph"]

    @torch.inference_mode()
    def forward(self, tokens: Tensor, input_pos: Tensor) -> Tensor:
        if tokens.shape[1] > 1 or self._graph is None:
            return self.decoder(tokens, input_pos)
        self._tokens.copy_(tokens)
        self._position.copy_(input_pos)
        self._graph.replay()
        return self._logits.clone()

    @torch.inference_mode()
    def _capture(self) -> str | None:
        """Keep a graph of the step, or return why not. A prompt overwrites what this leaves in the cache."""
        self._tokens = torch.zeros(1, 1, dtype=torch.int64, device=self.device)
        self._position = torch.zeros(1, dtype=torch.int64, device=self.device)
        self.decoder(self._tokens, self._position)  # This compiles and tunes, which a capture may not.
        try:
            with torch.accelerator.device_index(self.device.index):
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
                    self._logits = self.decoder(self._tokens, self._position)
                # Another token at another position shows that the graph has fixed neither.
                self._tokens.fill_(self.vocab_size // 2)
                self._position.fill_(min(1, self.max_seq_length - 1))
                expected = self.decoder(self._tokens, self._position)
                graph.replay()
        except RuntimeError as error:
            return str(error).partition("\n")[0]
        if not self._logits.allclose(expected, rtol=0.01, atol=0.01, equal_nan=True):
            return "it gave other logits"
        self._graph = graph
        return None
