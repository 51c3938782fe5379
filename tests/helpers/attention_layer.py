"""One attention layer with its cache, and its meaning in float64."""

import torch
from torch import Tensor
from torch.nn import functional as F

from tests.helpers.kernel_cases import CPU, EPS


class Layer:
    def __init__(
        self,
        kernel,
        heads=4,
        kv_heads=2,
        dim=16,
        window=0,
        norm=False,
        dtype=torch.float32,
        scales=None,
        capacity=75,
    ):
        self.kernel = kernel
        self.heads = heads
        self.kv_heads = kv_heads
        self.dim = dim
        self.window = window
        self.capacity = capacity
        self.scales = torch.tensor(scales) if scales else None
        self.norms = [1 + torch.rand(dim) if norm else None for _ in ("queries", "keys")]
        self.angles = torch.outer(torch.arange(capacity), 1e4 ** -(torch.arange(0, dim, 2) / dim))
        self.rope = torch.cat([self.angles.cos(), self.angles.sin()], 1)
        self.cache = kernel.new_cache(kv_heads, capacity, dim, dtype, CPU, bool(scales))
        self.cache.view(torch.uint8).fill_(255)  # Memory that was never written may hold NaN.

    def input(self) -> Tensor:
        return 1.5 * torch.randn(self.capacity, (self.heads + 2 * self.kv_heads) * self.dim)

    def at(self, qkv: Tensor, positions: Tensor) -> Tensor:
        q_norm, k_norm = self.norms
        return self.kernel.attention(
            qkv,
            positions,
            rope=self.rope,
            cache=self.cache,
            q_norm=q_norm,
            k_norm=k_norm,
            heads=self.heads,
            kv_heads=self.kv_heads,
            window=self.window,
            eps=EPS,
            kv_scales=self.scales,
        )

    def run(self, qkv: Tensor, chunks: list[int], start: int = 0) -> Tensor:
        """Attend from position `start` on, in one call for each of these counts of tokens."""
        calls = torch.arange(start, start + sum(chunks)).split(chunks)
        return torch.cat([self.at(qkv[positions], positions) for positions in calls])

    def expected(self, qkv: Tensor, stored: torch.dtype = torch.float64) -> Tensor:
        """Return torch's attention over the whole sequence, with the keys and values rounded to `stored`."""
        by_head = qkv.double().unflatten(1, (-1, self.dim)).transpose(0, 1)
        queries, keys, values = by_head.split([self.heads, self.kv_heads, self.kv_heads])
        q_norm, k_norm = self.norms
        queries = self._rotated(queries, q_norm)
        keys = self._cached(self._rotated(keys, k_norm), stored)
        values = self._cached(values, stored)
        visible = torch.ones(self.capacity, self.capacity).tril().triu(1 - (self.window or self.capacity))
        attended = F.scaled_dot_product_attention(queries, keys, values, visible.bool())
        return attended.transpose(0, 1).flatten(1)

    def _rotated(self, x: Tensor, norm_weight: Tensor | None) -> Tensor:
        if norm_weight is not None:
            x = F.rms_norm(x, (self.dim,), norm_weight.double(), EPS)
        turned = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * self.angles.double())
        return torch.cat([turned.real, turned.imag], -1)

    def _cached(self, x: Tensor, stored: torch.dtype) -> Tensor:
        return x.to(stored).double().repeat_interleave(self.heads // self.kv_heads, 0)
