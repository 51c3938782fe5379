"""The decoder's arithmetic in ops that ExecuTorch has. This backend is only ever traced.

Everything between two attentions becomes one call of XNNPACK. Shapes are written with -1 for the number of
tokens, since XNNPACK can follow that as it varies.
"""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from qtool.export.executorch.attention import HEADS_DIM, KvCache, Positions
from qtool.export.executorch.convolution import InputCache
from qtool.export.executorch.delegate import Filter, halves, linear, make_filter, narrow
from qtool.export.executorch.rounding import SPAN
from qtool.export.executorch.signs import with_positive_scales
from qtool.kernels import Backend, Kernel, Ops, Packed, reference
from qtool.kernels.interface import PLAIN_ATTENTION, AttentionExtras, GatedActivation, uses_gelu
from qtool.models.packed_linear import PackedLinear
from qtool.numerics.weight import QuantizedWeight, Weight

NAME = "xnnpack"

# GELU's tanh form equals x * sigmoid((a x² + b) x), where b = 2 sqrt(2 / pi) and a = 0.044715 b.
_GELU_A = 0.07135482
_GELU_B = 1.5957691


class Xnnpack(Backend):
    """A backend that is also its own `Kernel` and its own `Ops`."""

    NAME = NAME

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"), torch.float32, own_kernels=False)
        self.ops = cast(Ops, self)
        self.caches = nn.ModuleList()
        """All the caches that it has made."""
        self._split: set[Packed] = set()
        self._mean_filters: dict[int, Filter] = {}
        self._offset_filters: dict[Packed, Filter] = {}
        self._positions: list[Positions] = []

    def pack(self, weight: Weight) -> tuple[Kernel, Packed]:
        packed = Packed(weight, torch.empty(0))
        if isinstance(weight, QuantizedWeight):
            weight, offsets = with_positive_scales(weight)
            if offsets is not None:
                self._offset_filters[packed] = make_filter(offsets)
        packed.filter = cast(Any, make_filter(weight))
        self.used[NAME] += 1
        return cast(Kernel, self), packed

    def new_cache(self, kv_heads: int, capacity: int, dim: int, fp8: bool) -> Any:
        self.caches.append(KvCache(kv_heads, capacity, dim))
        return self.caches[-1]

    def new_convolution_state(self, taps: Tensor, slots: int, capacity: int) -> Any:
        by_slot = [InputCache(capacity, channels=taps.shape[1]) for _ in range(slots)]
        self.caches.extend(by_slot)
        return (by_slot,)

    def prepare(self, norm_widths: Collection[int], split: Collection[PackedLinear]) -> None:
        """Make the filters that a trace cannot make. `split` holds the linears whose input is split."""
        self._split = {matrix.packed for matrix in split}
        widths = {*norm_widths, *(packed.columns for packed in self._split)}
        widths |= {packed.columns // offsets.shape[1] for packed, offsets in self._offset_filters.items()}
        self._mean_filters = {width: make_filter(torch.full((1, width), 1 / width)) for width in widths}

    def _mean(self, x: Tensor) -> Tensor:
        """Average the last dimension by a product, since XNNPACK's own mean takes only images."""
        return linear(x, id(self._mean_filters[x.shape[-1]]))

    def _product(self, x: Tensor, w: Packed) -> Tensor:
        """Multiply by a weight, and by any offsets that stand in for its negative scales (see signs.py)."""
        y = linear(x, id(w.filter))
        offsets = self._offset_filters.get(w)
        if offsets is None:
            return y
        groups = offsets.shape[1]
        means = self._mean(x.view(-1, w.columns // groups)).view(-1, groups)
        return y + linear(means, id(offsets))

    def _split_product(self, x: Tensor, w: Packed) -> Tensor:
        """Multiply the two parts of rounding.py as neighbouring tokens, so that the weights are read once."""
        bound = self._mean(x.abs()) * SPAN
        inliers = torch.maximum(torch.minimum(x, bound), -bound)
        parts = torch.cat([inliers, x - inliers], 1).view(-1, w.columns)
        of_inliers, of_outliers = halves(self._product(parts, w).view(-1, 2 * w.rows), 1)
        return of_inliers + of_outliers

    def matmul(self, x: Tensor, w: Packed, bias: Tensor | None, residual: Tensor | None) -> Tensor:
        y = self._split_product(x, w) if w in self._split else self._product(x, w)
        if bias is not None:
            y = y + bias
        return y if residual is None else y + residual

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), 1)

    def _normalized(self, x: Tensor, eps: float) -> Tensor:
        return x * torch.rsqrt(self._mean(x * x) + eps)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._normalized(x, eps) * weight

    def gated_activation(self, x: Tensor, activation: GatedActivation) -> Tensor:
        gate, up = halves(x, 1)
        if uses_gelu(activation):
            return gate * torch.sigmoid((gate * gate * _GELU_A + _GELU_B) * gate) * up
        return gate * torch.sigmoid(gate) * up

    add = staticmethod(reference.add)
    rescale = staticmethod(reference.rescale)

    def reorder(self, x: Tensor, order: Tensor) -> Tensor:
        return x.index_select(1, order.long())

    def _shared_positions(self, input_pos: Tensor, rope: Tensor) -> Positions:
        for positions in self._positions:
            if positions.input_pos is input_pos and positions.rope is rope:
                return positions
        self._positions.append(Positions(input_pos, rope))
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
        extras: AttentionExtras = PLAIN_ATTENTION,
    ) -> Tensor:
        assert not extras.gated and extras.sinks is None, "An export refuses these before it starts."
        positions = self._shared_positions(input_pos, rope)
        dim = rope.shape[1]
        if extras.borrows:
            kv_heads = 0
        norm = partial(self._head_norm, eps=eps, wide=extras.wide_norms)
        qkv = qkv.view(1, -1, heads + 2 * kv_heads, dim)
        qk = narrow(qkv, HEADS_DIM, 0, heads + kv_heads) if kv_heads else qkv
        if q_norm is not None and k_norm is not None:
            q = norm(narrow(qk, HEADS_DIM, 0, heads), q_norm)
            k = norm(narrow(qk, HEADS_DIM, heads, kv_heads), k_norm)
            qk = torch.cat([q, k], HEADS_DIM)
        elif q_norm is not None:
            qk = norm(qk, q_norm)
        qk = positions.rotate(qk)

        q = qk
        keys_and_values = None
        if kv_heads:
            q = narrow(qk, HEADS_DIM, 0, heads)
            v = narrow(qkv, HEADS_DIM, heads + kv_heads, kv_heads)
            if extras.value_norm:
                v = self._normalized(v, eps)
            keys_and_values = narrow(qk, HEADS_DIM, heads, kv_heads), v
        if extras.query_growth:
            q = q * positions.growth(*extras.query_growth)
        y = cache.attend(q, keys_and_values, positions, window=window, softcap=softcap)
        return y.view(-1, heads * dim)

    def _head_norm(self, x: Tensor, weight: Tensor, *, eps: float, wide: bool) -> Tensor:
        """Normalize each head by itself, or if the norm is `wide`, all of a token's heads together."""
        if not wide:
            return self.rms_norm(x, weight, eps)
        heads, dim = x.shape[HEADS_DIM:]
        return self.rms_norm(x.view(-1, heads * dim), weight, eps).view(1, -1, heads, dim)

    def short_convolution(
        self,
        x: Tensor,
        positions: Tensor,
        taps: Tensor,
        bias: Tensor | None,
        state: tuple[list[InputCache]],
        sequence_starts: None,
        slots: None,
    ) -> Tensor:
        ([cache],) = state
        channels = cache.channels
        input_gate, output_gate, values = (narrow(x, 1, part * channels, channels) for part in range(3))
        y = cache.convolve(input_gate * values, positions, taps)
        return output_gate * (y if bias is None else y + bias)
