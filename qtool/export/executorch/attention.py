"""Attention in ops that ExecuTorch has, from the rotary positions on. It is only ever traced."""

from functools import cache

import executorch.extension.llm.custom_ops.custom_ops  # noqa: F401  (It defines torch.ops.llama.)
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from qtool.export.executorch.delegate import halves
from qtool.kernels import reference

# Attention's tensors are [1, tokens, heads, head_dim].
HEADS_DIM = 2
_CHANNELS_DIM = 3


class Positions:
    """What attention derives from a call's positions and one rotary table. The blocks share it."""

    def __init__(self, input_pos: Tensor, rope: Tensor) -> None:
        self.input_pos = input_pos
        self.rope = rope
        self.start = input_pos[0].item()
        torch._check(self.start >= 0)
        angles = F.embedding(input_pos, rope).view(1, -1, 1, rope.shape[1])
        cos, sin = halves(angles, _CHANNELS_DIM)
        self.cos = torch.cat([cos, cos], _CHANNELS_DIM)
        self.sin = torch.cat([-sin, sin], _CHANNELS_DIM)
        # Blocks that ask alike share one result, which makes the program smaller and quicker to lower.
        self.growth = cache(self._growth)
        self.window = cache(self._window)

    def rotate(self, x: Tensor) -> Tensor:
        """Turn each pair (a, b) into (a cos - b sin, b cos + a sin)."""
        first, second = halves(x, _CHANNELS_DIM)
        return x * self.cos + torch.cat([second, first], _CHANNELS_DIM) * self.sin

    def _growth(self, beta: float, length: int) -> Tensor:
        """Return 1 + beta * ln(1 + position // length), by which each token's queries are multiplied."""
        periods = torch.div(self.input_pos, length, rounding_mode="floor").float()
        return (torch.log(periods + 1) * beta + 1).view(1, -1, 1, 1)

    def _window(self, size: int) -> tuple[Tensor, Tensor]:
        """Return the positions that any token sees, which are all written, and each token's mask."""
        seen = self.input_pos[:1] + torch.arange(1 - size, self.input_pos.shape[0])
        distance = self.input_pos[:, None] - seen
        visible = (distance >= 0) & (distance < size) & (seen >= 0)
        return seen.clamp(min=0), torch.where(visible, 0.0, -torch.inf)


class KvCache(nn.Module):
    def __init__(self, kv_heads: int, capacity: int, dim: int) -> None:
        super().__init__()
        self.capacity = capacity
        self.keys = nn.Buffer(torch.empty(1, capacity, kv_heads, dim))
        self.values = nn.Buffer(torch.empty(1, capacity, kv_heads, dim))

    def attend(
        self,
        q: Tensor,
        keys_and_values: tuple[Tensor, Tensor] | None,
        positions: Positions,
        *,
        window: int,
        softcap: float,
    ) -> Tensor:
        """Store the call's keys and values, unless an earlier block has, and attend to what is stored."""
        llama = torch.ops.llama
        tokens = q.shape[1]
        start = positions.start
        is_plain = not softcap and not 0 < window < self.capacity
        if is_plain and keys_and_values:
            return llama.sdpa_with_kv_cache(
                q, *keys_and_values, self.keys, self.values, start_pos=start, seq_len=tokens, is_causal=True
            )

        torch._check(start + tokens <= self.capacity)
        if keys_and_values:
            k, v = keys_and_values
            llama.update_cache(k, self.keys, start)
            llama.update_cache(v, self.values, start)
        if is_plain:
            return llama.custom_sdpa(q, self.keys, self.values, start_pos=start, is_causal=True)

        # With a mask, the op reads all the keys that it is given, and unwritten ones may be NaN.
        seen, mask = positions.window(min(window or self.capacity, self.capacity))
        k = self.keys.index_select(1, seen)
        v = self.values.index_select(1, seen)
        if softcap:
            return _softcapped_attention(q, k, v, mask=mask, softcap=softcap)
        return llama.custom_sdpa(q, k, v, start_pos=0, attn_mask=mask)


def _softcapped_attention(q: Tensor, k: Tensor, v: Tensor, *, mask: Tensor, softcap: float) -> Tensor:
    """Attend by plain products, since ExecuTorch's op cannot cap its scores. Return [tokens, heads, dim]."""
    heads, dim = q.shape[HEADS_DIM:]
    kv_heads = k.shape[HEADS_DIM]
    kv_head_of_each = torch.arange(heads) // (heads // kv_heads)
    k = k.view(-1, kv_heads, dim).index_select(1, kv_head_of_each)
    v = v.view(-1, kv_heads, dim).index_select(1, kv_head_of_each)
    scores = torch.bmm(q.view(-1, heads, dim).permute(1, 0, 2), k.permute(1, 2, 0))
    weights = (reference.rescale(scores, dim**-0.5, softcap) + mask).softmax(-1)
    return torch.permute_copy(torch.bmm(weights, v.permute(1, 0, 2)), (1, 0, 2))
