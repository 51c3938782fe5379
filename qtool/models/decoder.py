"""The decoder, with a static KV cache for one sequence."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from qtool.kernels import Backend
from qtool.kernels.selftest import AttentionForm
from qtool.models.chain import BranchList, connect
from qtool.models.config import EMBEDDING, FINAL_NORM, HEAD
from qtool.models.layers import Branch, PackedLinear, read_norm
from qtool.models.layout import branch_layouts
from qtool.models.pretrained import Pretrained
from qtool.models.rope import rope_tables
from qtool.system import memory
from qtool.system.progress import Progress, counted, silent


def backend_for(model: Pretrained, device: torch.device, **options: Any) -> Backend:
    """One that has tried its attention in this model's form."""
    config, checkpoint = model.config, model.checkpoint
    layouts = branch_layouts(config)
    norms, window = any(each.head_norms for each in layouts), any(each.window for each in layouts)
    gains = config.embedding_gain != 1 or config.logit_gain != 1
    extras = gains or any(scheme.ordered for scheme in checkpoint.schemes.values())
    share = config.heads // config.kv_heads
    form = AttentionForm(
        share, config.head_dim, norms, window, checkpoint.kv_cache, config.attention_cap, extras
    )
    form = form._replace(bias=any(each.mixer == "attention" and each.in_proj.bias for each in layouts))
    return Backend(device, checkpoint.dtype, attention=form, **options)


class Decoder(nn.Module):
    """Reads, packs and drops one input group at a time, so it never holds the model twice."""

    def __init__(
        self,
        model: Pretrained,
        backend: Backend,
        capacity: int,
        one_op: bool = False,
        embedding: Any = None,
        branches: Any = None,
        progress: Progress = silent,
    ) -> None:
        """With `one_op`, branches on the CPU kernels become one faster op, and are no longer modules.

        `embedding` is a module with `rows`, for a backend whose kernels only multiply. `branches` is one
        to run in the place of the model's own.
        """
        super().__init__()
        config, weights = model.config, model.checkpoint
        self.config, self.backend, self.capacity = config, backend, capacity
        tied = not embedding and model.tied
        self.head = PackedLinear(model.matrix(HEAD), None, backend)
        self.embedding = (
            self.head if tied else embedding or PackedLinear(model.matrix(EMBEDDING), None, backend)
        )
        self.rope = rope_tables(config, capacity, long=False).to(backend.device)

        def read() -> Iterator[Branch]:
            for layout in counted(progress, "Loading", branch_layouts(config)):
                yield Branch(config, layout, weights, backend, capacity)
                memory.release()

        self.branches = branches or (connect(read, backend, config.eps) if one_op else BranchList(read()))
        self.norm = read_norm(config, FINAL_NORM, weights, backend)

    @torch.inference_mode()
    def use_long_rope(self, long: bool) -> None:
        """Take LongRoPE's long factors or its short ones. The cache must then be filled again from the start.

        The table keeps its address, which a CUDA graph has recorded.
        """
        self.rope.copy_(rope_tables(self.config, self.capacity, long))

    def embed(self, tokens: Tensor) -> Tensor:
        x, gain = self.embedding.rows(tokens), self.config.embedding_gain
        return x if gain == 1 else self.backend.ops.rescale(x, gain, 0.0)

    def hidden(self, tokens: Tensor, input_pos: Tensor) -> Tensor:
        """tokens [1, S] at consecutive input_pos [S] -> the residual stream [S, hidden]."""
        return self.branches(self.embed(tokens), input_pos, self.rope, False)

    def narrow_logits(self, hidden: Tensor) -> Tensor:
        """In the activations' dtype."""
        y, gain, cap = self.head(self.norm(hidden)), self.config.logit_gain, self.config.logit_cap
        return y if gain == 1 and not cap else self.backend.ops.rescale(y, gain, cap)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.narrow_logits(hidden).float()

    def forward(self, tokens: Tensor, input_pos: Tensor) -> Tensor:
        """The last position's logits, [1, vocabulary]."""
        return self.logits(self.branches(self.embed(tokens), input_pos, self.rope, True))
