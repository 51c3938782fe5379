"""The decoder's arithmetic in ops that ExecuTorch has. It is only ever traced.

All between two attentions is one call of XNNPACK, so shapes are written with -1, which it can follow.
"""

from collections.abc import Sequence
from typing import Any, cast

import executorch.extension.llm.custom_ops.custom_ops  # noqa: F401  (defines torch.ops.llama)
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from qtool.export.executorch.delegate import linear, make_filter, part
from qtool.export.executorch.rounding import SPAN
from qtool.kernels import Backend, Kernel, Ops, Packed, reference
from qtool.numerics.grids.integer import symmetric_zero
from qtool.numerics.packing import pack_bits, unpack_bits
from qtool.numerics.weight import QuantizedWeight, Weight

NAME = "xnnpack"


class Cache(nn.Module):
    def __init__(self, kv_heads: int, capacity: int, dim: int) -> None:
        super().__init__()
        self.keys, self.values = (nn.Buffer(torch.empty(1, capacity, kv_heads, dim)) for _ in range(2))


class Embedding(nn.Module):
    """Looks up a row's bytes, and then each byte's values, so that any scheme's codes stay as they are."""

    def __init__(self, weight: Weight) -> None:
        super().__init__()
        self.width, self.data, self.levels = weight.shape[1], weight, None
        if isinstance(weight, QuantizedWeight):
            bits = 8 if weight.scheme.bits > 4 or self.width % 8 else 4
            every = unpack_bits(
                torch.arange(256, dtype=torch.uint8).view(1, -1).view(torch.int32), bits, 2048 // bits
            )
            self.levels = (
                every.float() - (symmetric_zero(weight.scheme.bits) if weight.zeros is None else 0)
            ).view(256, -1)
            self.data = weight.codes if bits == 8 else pack_bits(weight.codes, 4).view(torch.uint8)
            self.scales, self.zeros = weight.scales, weight.zeros

    def rows(self, ids: Tensor) -> Tensor:
        def look_up(table: Any) -> Tensor:
            return F.embedding(ids.view(-1), table)

        if self.levels is None:
            return look_up(self.data).float()
        groups = self.scales.shape[1]
        values = F.embedding(look_up(self.data).long(), self.levels).view(-1, groups, self.width // groups)
        if self.zeros is not None:
            values = values - look_up(self.zeros).float().view(-1, groups, 1)
        return (values * look_up(self.scales).float().view(-1, groups, 1)).view(-1, self.width)


class _Step:
    """What all the layers of a call derive from its positions."""

    def __init__(self, input_pos: Tensor, rope: Tensor) -> None:
        self.input_pos, self.rope = input_pos, rope
        self.start = input_pos[0].item()
        torch._check(self.start >= 0)
        angles, dim = F.embedding(input_pos, rope).view(1, -1, 1, rope.shape[1]), rope.shape[1]
        cos, sin = part(angles, 3, 0, dim // 2), part(angles, 3, dim // 2, dim // 2)
        self.cos, self.sin = torch.cat([cos, cos], 3), torch.cat([-sin, sin], 3)

    def rotate(self, x: Tensor) -> Tensor:
        half = x.shape[3] // 2
        return x * self.cos + torch.cat([part(x, 3, half, half), part(x, 3, 0, half)], 3) * self.sin

    def window(self, size: int) -> tuple[Tensor, Tensor]:
        """The positions that any of the tokens sees, all of which have been written; and who sees which."""
        seen = self.input_pos[:1] + torch.arange(1 - size, self.input_pos.shape[0])
        distance = self.input_pos[:, None] - seen
        visible = (distance >= 0) & (distance < size) & (seen >= 0)
        return seen.clamp(min=0), torch.where(visible, 0.0, -torch.inf)


class Xnnpack(Backend):
    """Its own Kernel and Ops."""

    NAME = NAME

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"), torch.float32, fused=False)
        self.ops, self._means, self._steps = cast(Ops, self), dict[int, Any](), list[_Step]()

    def pack(self, weight: Weight) -> tuple[Kernel, Packed]:
        packed = Packed(weight, torch.empty(0))
        packed.filter = cast(Any, make_filter(weight))
        self.used[NAME] += 1
        return cast(Kernel, self), packed

    def new_cache(self, kv_heads: int, capacity: int, dim: int, fp8: bool) -> Any:
        return Cache(kv_heads, capacity, dim)

    def prepare(self, normed: Sequence[int], split: Sequence[Any]) -> None:
        """With the widths of the norms, and the matrices whose input is to be split."""
        self._split = {matrix.packed for matrix in split}
        widths = {*normed, *(packed.columns for packed in self._split)}
        self._means = {width: make_filter(torch.full((1, width), 1 / width)) for width in widths}

    def _mean(self, x: Tensor) -> Tensor:
        """A product too, since XNNPACK's own mean takes only images."""
        return linear(x, id(self._means[x.shape[-1]]))

    def _split_product(self, x: Tensor, w: Packed) -> Tensor:
        """As rounding.py describes. The parts go as neighbouring tokens, so the weights are read once."""
        bound = self._mean(x.abs()) * SPAN
        near = torch.maximum(torch.minimum(x, bound), -bound)
        both = linear(torch.cat([near, x - near], 1).view(-1, w.columns), id(w.filter)).view(-1, 2 * w.rows)
        return part(both, 1, 0, w.rows) + part(both, 1, w.rows, w.rows)

    def matmul(self, x: Tensor, w: Packed, bias: Tensor | None, residual: Tensor | None) -> Tensor:
        y = self._split_product(x, w) if w in self._split else linear(x, id(w.filter))
        y = y if bias is None else y + bias
        return y if residual is None else y + residual

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), 1)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return x * torch.rsqrt(self._mean(x * x) + eps) * weight

    def swiglu(self, x: Tensor) -> Tensor:
        width = x.shape[1] // 2
        gate = part(x, 1, 0, width)
        return gate * torch.sigmoid(gate) * part(x, 1, width, width)

    def geglu(self, x: Tensor) -> Tensor:
        width = x.shape[1] // 2
        gate = part(x, 1, 0, width)
        return gate * torch.sigmoid((gate * gate * 0.07135482 + 1.5957691) * gate) * part(x, 1, width, width)

    add, rescale = staticmethod(reference.add), staticmethod(reference.rescale)

    def reorder(self, x: Tensor, order: Tensor) -> Tensor:
        return x.index_select(1, order.long())

    def _step(self, input_pos: Tensor, rope: Tensor) -> _Step:
        if not any(step.input_pos is input_pos and step.rope is rope for step in self._steps):
            self._steps.append(_Step(input_pos, rope))
        return next(step for step in self._steps if step.input_pos is input_pos and step.rope is rope)

    def attention(
        self,
        qkv: Tensor,
        input_pos: Tensor,
        rope: Tensor,
        cache: Cache,
        q_norm: Tensor | None,
        k_norm: Tensor | None,
        heads: int,
        kv_heads: int,
        window: int,
        eps: float,
        kv_scales: None = None,
        cap: float = 0.0,
    ) -> Tensor:
        step, (capacity, dim), llama = self._step(input_pos, rope), rope.shape, torch.ops.llama
        qkv = qkv.view(1, -1, heads + 2 * kv_heads, dim)
        both, v = part(qkv, 2, 0, heads + kv_heads), part(qkv, 2, heads + kv_heads, kv_heads)
        if q_norm is not None and k_norm is not None:
            pair = (q_norm, 0, heads), (k_norm, heads, kv_heads)
            both = torch.cat([self.rms_norm(part(both, 2, *span), gains, eps) for gains, *span in pair], 2)
        both = step.rotate(both)
        q, k = part(both, 2, 0, heads), part(both, 2, heads, kv_heads)
        if not cap and not 0 < window < capacity:
            y = llama.sdpa_with_kv_cache(
                q, k, v, cache.keys, cache.values, step.start, q.shape[1], None, 0.0, True
            )
            return y.view(-1, heads * dim)
        # Given a mask, the op reads all that it is given, and a new cache may hold NaN.
        torch._check(step.start + q.shape[1] <= capacity)
        llama.update_cache(k, cache.keys, step.start)
        llama.update_cache(v, cache.values, step.start)
        seen, mask = step.window(min(window or capacity, capacity))
        k, v = cache.keys.index_select(1, seen), cache.values.index_select(1, seen)
        if not cap:
            return llama.custom_sdpa(q, k, v, 0, mask).view(-1, heads * dim)
        # ExecuTorch's op cannot cap its scores.
        owners = torch.arange(heads) // (heads // kv_heads)
        k, v = (each.view(-1, kv_heads, dim).index_select(1, owners) for each in (k, v))
        scores = torch.bmm(q.view(-1, heads, dim).permute(1, 0, 2), k.permute(1, 2, 0))
        y = torch.bmm((self.rescale(scores, dim**-0.5, cap) + mask).softmax(-1), v.permute(1, 0, 2))
        return torch.permute_copy(y, (1, 0, 2)).view(-1, heads * dim)
