"""Gemma 4's per-layer embeddings, which give each block an input of its own for each token."""

from typing import Any

from torch import Tensor, nn

from qtool.checkpoint.reader import Checkpoint
from qtool.kernels import Backend
from qtool.models.config import BLOCK_EMBEDDING, BLOCK_PROJECTION, DecoderConfig
from qtool.models.layers import load_floats
from qtool.models.packed_linear import PackedLinear
from qtool.models.packed_table import pack_table
from qtool.models.structure import block_input_norm
from qtool.numerics.weight import dense

_HALF_VARIANCE = 0.5**0.5


class BlockInputs(nn.Module):
    """(norm(projection(x) / sqrt(hidden)) + table[token] * sqrt(width)) / sqrt(2), for the embedded token x.

    The norm takes each block's `width` columns by themselves.
    """

    def __init__(
        self, config: DecoderConfig, weights: Checkpoint, backend: Backend, table: Any = None
    ) -> None:
        """`table` is a module with a `rows` method, for a backend whose kernels only multiply."""
        super().__init__()
        norm = block_input_norm(config)
        self.ops = backend.ops
        self.width = norm.width
        self.table = pack_table(weights, f"{BLOCK_EMBEDDING}.weight", backend) if table is None else table
        self.table_scale = self.width**0.5 * _HALF_VARIANCE
        self.projection = PackedLinear(weights[f"{BLOCK_PROJECTION}.weight"], None, backend)
        self.norm_weight = load_floats(
            (dense(weights[f"{norm.name}.weight"]) + norm.offset) * _HALF_VARIANCE, backend
        )
        # Dividing a norm's input by sqrt(hidden) is the same as multiplying its eps by hidden.
        self.eps = norm.eps * config.hidden

    def forward(self, tokens: Tensor, x: Tensor) -> Tensor:
        """Return [tokens, blocks * width]."""
        projected = self.projection(x)
        normed = self.ops.rms_norm(projected.view(-1, self.width), self.norm_weight, self.eps)
        embedded = self.ops.rescale(self.table.rows(tokens), self.table_scale, 0.0)
        return self.ops.add(normed.view(-1, projected.shape[1]), embedded)
