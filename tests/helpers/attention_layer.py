"""One attention layer with its cache, and its meaning in float64."""

import torch
from torch import Tensor
from torch.nn import functional as F

from tests.helpers.kernel_cases import CPU, EPS


class Layer:
    """One attention layer with its cache."""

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
        self.kernel, self.heads, self.kv_heads, self.dim, self.window = kernel, heads, kv_heads, dim, window
        self.capacity, self.scales = capacity, scales and torch.tensor(scales)
        self.norms = [1 + torch.rand(dim) if norm else None for _ in "qk"]
        self.angles = torch.outer(torch.arange(self.capacity), 1e4 ** -(torch.arange(0, dim, 2) / dim))
        self.rope = torch.cat([self.angles.cos(), self.angles.sin()], 1)
        self.cache = kernel.new_cache(kv_heads, self.capacity, dim, dtype, CPU, bool(scales))
        self.cache.view(torch.uint8).fill_(255)  # Memory that was never written may hold NaN.

    def input(self) -> Tensor:
        return 1.5 * torch.randn(self.capacity, (self.heads + 2 * self.kv_heads) * self.dim)

    def at(self, qkv: Tensor, positions: Tensor) -> Tensor:
        sizes = self.heads, self.kv_heads, self.window
        return self.kernel.attention(
            qkv, positions, self.rope, self.cache, *self.norms, *sizes, EPS, self.scales
        )

    def run(self, qkv: Tensor, chunks: list[int], start: int = 0) -> Tensor:
        spans = torch.arange(start, start + sum(chunks)).split(chunks)
        return torch.cat([self.at(qkv[span], span) for span in spans])

    def expected(self, qkv: Tensor, stored: torch.dtype = torch.float64) -> Tensor:
        split = qkv.double().unflatten(1, (-1, self.dim)).transpose(0, 1)
        *qk, v = split.split([self.heads, self.kv_heads, self.kv_heads])
        for i, gains in enumerate(self.norms):
            x = qk[i] if gains is None else F.rms_norm(qk[i], (self.dim,), gains.double(), EPS)
            turned = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * self.angles.double())
            qk[i] = torch.cat([turned.real, turned.imag], -1)
        k, v = (x.to(stored).double().repeat_interleave(self.heads // self.kv_heads, 0) for x in (qk[1], v))
        mask = torch.ones(self.capacity, self.capacity).tril().triu(1 - (self.window or self.capacity))
        return F.scaled_dot_product_attention(qk[0], k, v, mask.bool()).transpose(0, 1).flatten(1)
