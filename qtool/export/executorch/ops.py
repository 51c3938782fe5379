"""The decoder's arithmetic in ops that ExecuTorch has. This backend is only ever traced.

Everything between two attentions becomes one call of XNNPACK. Shapes are written with -1 for the number of
tokens, since XNNPACK can follow that as it varies.
"""

from collections.abc import Collection, Sequence
from typing import Any, cast

import executorch.extension.llm.custom_ops.custom_ops  # noqa: F401  (It defines torch.ops.llama.)
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from qtool.export.executorch.delegate import Filter, linear, make_filter, narrow
from qtool.export.executorch.rounding import SPAN
from qtool.kernels import Backend, Kernel, Ops, Packed, reference
from qtool.kernels.interface import GatedActivation, uses_gelu
from qtool.models.packed_linear import PackedLinear
from qtool.numerics.weight import Weight

NAME = "xnnpack"

# GELU's tanh form equals x * sigmoid((a x² + b) x), where b = 2 sqrt(2 / pi) and a = 0.044715 b.
_GELU_A = 0.07135482
_GELU_B = 1.5957691
# Attention's tensors are [1, tokens, heads, head_dim].
_HEADS_DIM = 2
_CHANNELS_DIM = 3


class KvCache(nn.Module):
    def __init__(self, kv_heads: int, capacity: int, dim: int) -> None:
        super().__init__()
        self.keys = nn.Buffer(torch.empty(1, capacity, kv_heads, dim))
        self.values = nn.Buffer(torch.empty(1, capacity, kv_heads, dim))


def _halves(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    half = x.shape[dim] // 2
    return narrow(x, dim, 0, half), narrow(x, dim, half, half)


class _Positions:
    """What attention derives from a call's positions and one rotary table. The blocks share it."""

    def __init__(self, input_pos: Tensor, rope: Tensor) -> None:
        self.input_pos = input_pos
        self.rope = rope
        self.start = input_pos[0].item()
        torch._check(self.start >= 0)
        angles = F.embedding(input_pos, rope).view(1, -1, 1, rope.shape[1])
        cos, sin = _halves(angles, _CHANNELS_DIM)
        self.cos = torch.cat([cos, cos], _CHANNELS_DIM)
        self.sin = torch.cat([-sin, sin], _CHANNELS_DIM)

    def rotate(self, x: Tensor) -> Tensor:
        """Turn each pair (a, b) into (a cos - b sin, b cos + a sin)."""
        first, second = _halves(x, _CHANNELS_DIM)
        return x * self.cos + torch.cat([second, first], _CHANNELS_DIM) * self.sin

    def window(self, size: int) -> tuple[Tensor, Tensor]:
        """Return the positions that any token sees, which are all written, and each token's mask."""
        seen = self.input_pos[:1] + torch.arange(1 - size, self.input_pos.shape[0])
        distance = self.input_pos[:, None] - seen
        visible = (distance >= 0) & (distance < size) & (seen >= 0)
        return seen.clamp(min=0), torch.where(visible, 0.0, -torch.inf)


class Xnnpack(Backend):
    """A backend that is also its own `Kernel` and its own `Ops`."""

    NAME = NAME

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"), torch.float32, own_kernels=False)
        self.ops = cast(Ops, self)
        self._split: set[Packed] = set()
        self._mean_filters: dict[int, Filter] = {}
        self._positions: list[_Positions] = []

    def pack(self, weight: Weight) -> tuple[Kernel, Packed]:
        packed = Packed(weight, torch.empty(0))
        packed.filter = cast(Any, make_filter(weight))
        self.used[NAME] += 1
        return cast(Kernel, self), packed

    def new_cache(self, kv_heads: int, capacity: int, dim: int, fp8: bool) -> Any:
        return KvCache(kv_heads, capacity, dim)

    def prepare(self, norm_widths: Collection[int], split: Collection[PackedLinear]) -> None:
        """Make the filters that a trace cannot make. `split` holds the linears whose input is split."""
        self._split = {matrix.packed for matrix in split}
        widths = {*norm_widths, *(packed.columns for packed in self._split)}
        self._mean_filters = {width: make_filter(torch.full((1, width), 1 / width)) for width in widths}

    def _mean(self, x: Tensor) -> Tensor:
        """Average the last dimension by a product, since XNNPACK's own mean takes only images."""
        return linear(x, id(self._mean_filters[x.shape[-1]]))

    def _split_product(self, x: Tensor, w: Packed) -> Tensor:
        """Multiply the two parts of rounding.py as neighbouring tokens, so that the weights are read once."""
        bound = self._mean(x.abs()) * SPAN
        inliers = torch.maximum(torch.minimum(x, bound), -bound)
        parts = torch.cat([inliers, x - inliers], 1).view(-1, w.columns)
        of_inliers, of_outliers = _halves(linear(parts, id(w.filter)).view(-1, 2 * w.rows), 1)
        return of_inliers + of_outliers

    def matmul(self, x: Tensor, w: Packed, bias: Tensor | None, residual: Tensor | None) -> Tensor:
        y = self._split_product(x, w) if w in self._split else linear(x, id(w.filter))
        if bias is not None:
            y = y + bias
        return y if residual is None else y + residual

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), 1)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return x * torch.rsqrt(self._mean(x * x) + eps) * weight

    def gated_activation(self, x: Tensor, activation: GatedActivation) -> Tensor:
        gate, up = _halves(x, 1)
        if uses_gelu(activation):
            return gate * torch.sigmoid((gate * gate * _GELU_A + _GELU_B) * gate) * up
        return gate * torch.sigmoid(gate) * up

    add = staticmethod(reference.add)
    rescale = staticmethod(reference.rescale)

    def reorder(self, x: Tensor, order: Tensor) -> Tensor:
        return x.index_select(1, order.long())

    def _shared_positions(self, input_pos: Tensor, rope: Tensor) -> _Positions:
        for positions in self._positions:
            if positions.input_pos is input_pos and positions.rope is rope:
                return positions
        self._positions.append(_Positions(input_pos, rope))
        return self._positions[-1]

    def attention(
        self,
        qkv: Tensor,
        input_pos: Tensor,
        rope: Tensor,
        cache: KvCache,
        q_norm: Tensor | None,
        k_norm: Tensor | None,
        heads: int,
        kv_heads: int,
        window: int,
        eps: float,
        kv_scales: None = None,
        softcap: float = 0.0,
    ) -> Tensor:
        positions = self._shared_positions(input_pos, rope)
        capacity, dim = rope.shape
        qkv = qkv.view(1, -1, heads + 2 * kv_heads, dim)
        qk = narrow(qkv, _HEADS_DIM, 0, heads + kv_heads)
        v = narrow(qkv, _HEADS_DIM, heads + kv_heads, kv_heads)
        if q_norm is not None and k_norm is not None:
            q = self.rms_norm(narrow(qk, _HEADS_DIM, 0, heads), q_norm, eps)
            k = self.rms_norm(narrow(qk, _HEADS_DIM, heads, kv_heads), k_norm, eps)
            qk = torch.cat([q, k], _HEADS_DIM)
        qk = positions.rotate(qk)
        q = narrow(qk, _HEADS_DIM, 0, heads)
        k = narrow(qk, _HEADS_DIM, heads, kv_heads)
        tokens = q.shape[1]

        llama = torch.ops.llama
        if not softcap and not 0 < window < capacity:
            y = llama.sdpa_with_kv_cache(
                q, k, v, cache.keys, cache.values, start_pos=positions.start, seq_len=tokens, is_causal=True
            )
            return y.view(-1, heads * dim)

        # With a mask, the op reads all the keys that it is given, and unwritten ones may be NaN.
        torch._check(positions.start + tokens <= capacity)
        llama.update_cache(k, cache.keys, positions.start)
        llama.update_cache(v, cache.values, positions.start)
        seen, mask = positions.window(min(window or capacity, capacity))
        k = cache.keys.index_select(1, seen)
        v = cache.values.index_select(1, seen)
        if softcap:
            return _softcapped_attention(q, k, v, mask=mask, softcap=softcap).view(-1, heads * dim)
        return llama.custom_sdpa(q, k, v, start_pos=0, attn_mask=mask).view(-1, heads * dim)


def _softcapped_attention(q: Tensor, k: Tensor, v: Tensor, *, mask: Tensor, softcap: float) -> Tensor:
    """Attend by plain products, since ExecuTorch's op cannot cap its scores. Return [tokens, heads, dim]."""
    heads, dim = q.shape[_HEADS_DIM:]
    kv_heads = k.shape[_HEADS_DIM]
    kv_head_of_each = torch.arange(heads) // (heads // kv_heads)
    k = k.view(-1, kv_heads, dim).index_select(1, kv_head_of_each)
    v = v.view(-1, kv_heads, dim).index_select(1, kv_head_of_each)
    scores = torch.bmm(q.view(-1, heads, dim).permute(1, 0, 2), k.permute(1, 2, 0))
    weights = (reference.rescale(scores, dim**-0.5, softcap) + mask).softmax(-1)
    return torch.permute_copy(torch.bmm(weights, v.permute(1, 0, 2)), (1, 0, 2))
