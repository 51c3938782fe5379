"""One token's step as a CUDA graph: one launch in the place of hundreds."""

import logging

import torch
from torch import Tensor

from qtool.models.decoder import Decoder
from qtool.runtime.runner import EagerRunner

log = logging.getLogger(__name__)


class GraphRunner(EagerRunner):
    """For a decoder whose ops never wait for the device. The first single token is the one captured."""

    def __init__(self, decoder: Decoder) -> None:
        super().__init__(decoder)
        self._graph: torch.cuda.CUDAGraph | None = None
        self._tried = False

    @torch.inference_mode()
    def forward(self, tokens: Tensor, input_pos: Tensor) -> Tensor:
        if tokens.shape[1] == 1 and not self._tried:
            return self._capture(tokens, input_pos)
        if tokens.shape[1] > 1 or self._graph is None:
            return self.decoder(tokens, input_pos)
        self._tokens.copy_(tokens)
        self._position.copy_(input_pos)
        self._graph.replay()
        return self._logits.clone()

    def _capture(self, tokens: Tensor, input_pos: Tensor) -> Tensor:
        self._tried, self._tokens, self._position = True, tokens.clone(), input_pos.clone()
        logits = self.decoder(self._tokens, self._position)  # compiles and tunes, which a capture may not
        try:
            with torch.accelerator.device_index(self.device.index):
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.Stream()):
                    self._logits = self.decoder(self._tokens, self._position)
                graph.replay()  # the same token at the same position, which changes nothing
            cause = None if self._logits.allclose(logits, 0.01, 0.01, True) else "it gave other logits"
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
        if cause:
            log.warning("Decoding without a CUDA graph, which is slower: %s.", cause)
        else:
            self._graph, self.kernels = graph, [*self.kernels, "cuda-graph"]
        return logits
