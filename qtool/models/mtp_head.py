"""A model's head for multi-token prediction (MTP), with its weights loaded.

The head is one more block, as in DeepSeek-V3. At position i, it reads h_i, which is the model's last residual
stream after its final norm, and the token t_(i+1) that follows:

    x_i = fc([embedding_norm(embed(t_(i+1))), hidden_norm(h_i)])
    y_i = norm(block(x_i))

The model's own output head turns y_i into the logits of t_(i+2). To guess further, y_i stands in for h_(i+1).
transformers has no such module, so this follows vLLM's `Qwen3_5MultiTokenPredictor`. An artifact repeats it
in kernels/cpu/csrc/mtp_head.h.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from qtool.kernels import Backend
from qtool.models.cache import Cache
from qtool.models.fused_cpu_decoder import fuse_if_possible
from qtool.models.layers import BranchList, LoadedNorm, PackedBranch
from qtool.models.mtp import PROJECTION, MtpWeights
from qtool.models.packed_linear import PackedLinear
from qtool.models.rope import RopeTables
from qtool.models.step import Step


class MtpHead(nn.Module):
    def __init__(self, mtp: MtpWeights, backend: Backend, capacity: int, *, quantized: bool) -> None:
        """`quantized` says whether the model that it drafts for is."""
        super().__init__()
        self.backend = backend
        self.capacity = capacity
        weights = mtp.tensors(quantized=quantized)
        self.embedding_norm = LoadedNorm(mtp.embedding_norm, weights, backend)
        self.hidden_norm = LoadedNorm(mtp.hidden_norm, weights, backend)
        self.projection = PackedLinear(weights[f"{PROJECTION}.weight"], None, backend)
        self.norm = LoadedNorm(mtp.norm, weights, backend)
        ropes = RopeTables(mtp.config, capacity, backend.device)

        def read() -> Iterator[PackedBranch]:
            return (PackedBranch(branch, weights, backend, ropes) for branch in mtp.branches)

        self.branches: Any = (
            fuse_if_possible(read, backend, ropes) if backend.on_cpu_kernels else BranchList(read())
        )

    def new_cache(self, slots: int = 1) -> Cache:
        states = self.branches.new_states(self.capacity, slots)
        return Cache(states, slots=slots, capacity=self.capacity, device=self.backend.device)

    def forward(self, embedded: Tensor, hidden: Tensor, step: Step, cache: Cache) -> Tensor:
        """Append a step to the head's own cache, and return y at its `logit_rows`."""
        joined = self.backend.ops.join([self.embedding_norm(embedded), self.hidden_norm(hidden)])
        cache.begin(step)
        stream = self.branches(self.projection(joined), step, cache.states)
        cache.commit(step)
        return self.norm(stream)
