"""A decoder's layers. They hold weights and order the work; the arithmetic is the backend's."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

import torch
from torch import Tensor, nn

from qtool.kernels import Backend, Ops, reference
from qtool.models.cache_range import fits_fp16
from qtool.models.config import DecoderConfig
from qtool.models.layout import BranchLayout, InputGroup
from qtool.numerics.weight import Weight, dense, stack

Weights = Mapping[str, Weight]


def _vector(weight: Weight, backend: Backend) -> Tensor:
    return dense(weight).to(backend.device, backend.activations)


class PackedLinear(nn.Module):
    """A weight, packed for the kernel that runs it."""

    def __init__(self, weight: Weight, bias: Weight | None, backend: Backend) -> None:
        super().__init__()
        self.kernel, self.packed = backend.pack(weight)
        self.bias = None if bias is None else _vector(bias, backend)
        self.dtype, self.ops = backend.activations, backend.ops
        self.order = (
            None if isinstance(weight, Tensor) or weight.order is None else weight.order.to(backend.device)
        )

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        x = x if self.order is None else self.ops.reorder(x, self.order)
        return self.kernel.matmul(x, self.packed, self.bias, residual)

    def rows(self, ids: Tensor) -> Tensor:
        return self.kernel.rows(ids, self.packed, self.dtype)


class ConcatLinear(nn.Module):
    """Linears of one input whose schemes differ, side by side."""

    def __init__(self, parts: Iterable[PackedLinear], ops: Ops) -> None:
        super().__init__()
        self.parts, self.ops = nn.ModuleList(parts), ops

    def forward(self, x: Tensor) -> Tensor:
        return self.ops.join([part(x) for part in self.parts])


def projection(group: InputGroup, weights: Weights, backend: Backend) -> nn.Module:
    """A group's linears, in as few products as their schemes allow."""
    read = {module: weights[f"{module}.weight"] for module in group.rows}

    def storage(module: str) -> object:
        weight = read[module]
        if isinstance(weight, Tensor):
            return weight.dtype
        input_scale = None if weight.input_scale is None else float(weight.input_scale)
        return (
            weight.scheme,
            weight.scales.dtype,
            input_scale,
            weight.order is not None and weight.order.tolist(),
        )

    def fuse(modules: Sequence[str]) -> PackedLinear:
        bias = stack([weights[f"{module}.bias"] for module in modules]) if group.bias else None
        return PackedLinear(stack([read[module] for module in modules]), bias, backend)

    parts = [fuse(list(modules)) for _, modules in groupby(read, storage)]
    return parts[0] if len(parts) == 1 else ConcatLinear(parts, backend.ops)


class Norm(nn.Module):
    def __init__(self, weight: Weight, eps: float, backend: Backend, offset: float = 0.0) -> None:
        super().__init__()
        self.ops, self.weight, self.eps = backend.ops, _vector(dense(weight) + offset, backend), eps

    def forward(self, x: Tensor) -> Tensor:
        return self.ops.rms_norm(x, self.weight, self.eps)


def read_norm(c: DecoderConfig, name: str, weights: Weights, backend: Backend) -> Norm:
    return Norm(weights[f"{name}.weight"], c.eps, backend, c.norm_offset)


def kv_scale_names(layout: BranchLayout) -> tuple[str, str]:
    """Where an attention branch's FP8 cache keeps its scales."""
    module = next(iter(layout.out_proj.rows)).rpartition(".")[0]
    return f"{module}.k_scale", f"{module}.v_scale"


def _attention_adds_bias(layout: BranchLayout, backend: Backend) -> bool:
    """Whether the biases of q, k and v are added by attention, in float32, and not by their product.

    Qwen2's keys have biases in the hundreds, beside which a 16-bit sum would keep little of the key.
    """
    return layout.mixer == "attention" and layout.in_proj.bias and backend.activations != torch.float32


class Attention(nn.Module):
    def __init__(
        self, c: DecoderConfig, layout: BranchLayout, weights: Weights, backend: Backend, capacity: int
    ) -> None:
        super().__init__()
        self.ops = backend.ops
        self.settings = (c.heads, c.kv_heads, layout.window, c.eps)
        norms = [read_norm(c, name, weights, backend).weight for name in layout.head_norms]
        self.q_norm = norms[0] if norms else None
        self.k_norm = norms[1] if norms else None
        scales = [dense(weights[name]).flatten() for name in kv_scale_names(layout) if name in weights]
        self.cap, self.key_gain = (
            c.attention_cap,
            c.attention_gain**0.5,
        )  # which the rotary table gives the keys
        self.kv_scales = (
            torch.cat([scales[0] * self.key_gain, scales[1]]).to(backend.device) if scales else None
        )
        self.cache = backend.new_cache(c.kv_heads, capacity, c.head_dim, fp8=bool(scales))
        if backend.native and self.cache.dtype == torch.float16 and not fits_fp16(c, layout, weights):
            self.cache = self.ops.new_cache(c.kv_heads, capacity, c.head_dim, torch.float32, backend.device)
        self.bias: Tensor | None = None
        if _attention_adds_bias(layout, backend):
            biases = [dense(weights[f"{module}.bias"]) for module in layout.in_proj.rows]
            self.bias = torch.cat(biases).to(backend.device)
            if self.ops is reference:  # Plain torch keeps the bias in the cached keys.
                self.cache = self.cache.float()

    def forward(self, qkv: Tensor, input_pos: Tensor, rope: Tensor) -> Tensor:
        rest = self.cache, self.q_norm, self.k_norm, *self.settings, self.kv_scales, self.cap
        if self.bias is None:
            return self.ops.attention(qkv, input_pos, rope, *rest)
        return self.ops.attention(qkv, input_pos, rope, *rest, bias=self.bias)

    def keys_and_values(self, qkv: Tensor, input_pos: Tensor, rope: Tensor) -> tuple[Tensor, Tensor]:
        """The model's own, before any rounding: each [kv_heads, S, dim]."""
        heads, kv_heads, _, eps = self.settings
        if self.bias is not None:
            qkv = qkv + self.bias
        _, k, v = reference.rotated(qkv, input_pos, rope, self.q_norm, self.k_norm, heads, kv_heads, eps)
        return k / self.key_gain, v


class SwiGLU(nn.Module):
    def __init__(self, backend: Backend, gelu: bool = False) -> None:
        super().__init__()
        self.ops, self.gelu = backend.ops, gelu

    def forward(self, x: Tensor, input_pos: Tensor, rope: Tensor) -> Tensor:
        return self.ops.geglu(x) if self.gelu else self.ops.swiglu(x)


def mixer(
    c: DecoderConfig, layout: BranchLayout, weights: Weights, backend: Backend, capacity: int
) -> nn.Module:
    if layout.mixer == "attention":
        return Attention(c, layout, weights, backend, capacity)
    return SwiGLU(backend, layout.mixer == "geglu")


class Branch(nn.Module):
    """One residual branch of a block: attention, or the feed-forward."""

    def __init__(
        self, config: DecoderConfig, layout: BranchLayout, weights: Weights, backend: Backend, capacity: int
    ) -> None:
        super().__init__()
        self.norm = read_norm(config, layout.norm, weights, backend)
        in_proj = (
            replace(layout.in_proj, bias=False) if _attention_adds_bias(layout, backend) else layout.in_proj
        )
        self.in_proj = projection(in_proj, weights, backend)
        self.mixer = mixer(config, layout, weights, backend, capacity)
        self.out_proj = projection(layout.out_proj, weights, backend)
        self.post_norm = read_norm(config, layout.post_norm, weights, backend) if layout.post_norm else None
        self.ops, self.table = backend.ops, layout.rope

    def forward(self, x: Tensor, input_pos: Tensor, rope: Tensor) -> Tensor:
        """`rope` is this branch's own table."""
        mixed = self.mixer(self.in_proj(self.norm(x)), input_pos, rope)
        return (
            self.ops.add(x, self.post_norm(self.out_proj(mixed)))
            if self.post_norm
            else self.out_proj(mixed, x)
        )
