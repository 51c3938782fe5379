"""The decoder, with a static KV cache for one sequence."""

from torch import Tensor, nn

from qtool.kernels import Backend, cpu
from qtool.models.chain import Fused, Stepwise
from qtool.models.config import EMBEDDING, FINAL_NORM, HEAD
from qtool.models.layers import Branch, Matrix, Norm
from qtool.models.layout import block_layout
from qtool.models.pretrained import Pretrained
from qtool.models.rope import rope_table


class Decoder(nn.Module):
    """Reads, packs and drops one input group at a time, so it never holds the model twice."""

    def __init__(self, model: Pretrained, backend: Backend, capacity: int) -> None:
        super().__init__()
        config, weights = model.config, model.checkpoint
        self.config, self.backend, self.capacity = config, backend, capacity
        tied = model.tied
        self.head = Matrix(model.matrix(HEAD), None, backend)
        self.embedding = self.head if tied else Matrix(model.matrix(EMBEDDING), None, backend)
        self.rope = rope_table(config.rope, config.head_dim, capacity).to(backend.device)
        branches = (
            Branch(config, layout, weights, backend, capacity)
            for index in range(config.layers)
            for layout in block_layout(config, index)
        )
        schemes = ((scheme, weights.shapes[name][1]) for name, scheme in weights.schemes.items())
        fuses = backend.native and not any(cpu.supports(*each, backend.device) for each in schemes)
        self.branches = Fused(branches, config.eps) if fuses else Stepwise(branches)
        self.norm = Norm(weights[f"{FINAL_NORM}.weight"], config.eps, backend)

    def hidden(self, tokens: Tensor, input_pos: Tensor) -> Tensor:
        """tokens [1, S] at consecutive input_pos [S] -> the residual stream [S, hidden]."""
        return self.branches(self.embedding.rows(tokens), input_pos, self.rope, False)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(self.norm(hidden)).float()

    def forward(self, tokens: Tensor, input_pos: Tensor) -> Tensor:
        """The last position's logits, [1, vocabulary]."""
        return self.logits(self.branches(self.embedding.rows(tokens), input_pos, self.rope, True))
