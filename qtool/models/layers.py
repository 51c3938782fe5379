"""A decoder's layers. They hold weights and order the work; the arithmetic is the backend's."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby

import torch
from torch import Tensor, nn

from qtool.kernels import Backend, Ops, reference
from qtool.models.config import DecoderConfig
from qtool.models.layout import BranchLayout, InputGroup
from qtool.weight import Weight, dense, stack

Weights = Mapping[str, Weight]


def _vector(weight: Weight, backend: Backend) -> Tensor:
    return dense(weight).to(backend.device, backend.activations)


class Matrix(nn.Module):
    """A weight, packed for the kernel that runs it."""

    def __init__(self, weight: Weight, bias: Weight | None, backend: Backend) -> None:
        super().__init__()
        self.kernel, self.packed = backend.pack(weight)
        self.bias = None if bias is None else _vector(bias, backend)
        self.dtype = backend.activations

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.kernel.matmul(x, self.packed, self.bias, residual)

    def rows(self, ids: Tensor) -> Tensor:
        return self.kernel.rows(ids, self.packed, self.dtype)


class Joined(nn.Module):
    """Linears of one input whose schemes differ, side by side."""

    def __init__(self, parts: Iterable[Matrix], ops: Ops = reference) -> None:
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
        return weight.scheme, weight.scales.dtype, input_scale

    def fuse(modules: Sequence[str]) -> Matrix:
        bias = stack([weights[f"{module}.bias"] for module in modules]) if group.bias else None
        return Matrix(stack([read[module] for module in modules]), bias, backend)

    parts = [fuse(list(modules)) for _, modules in groupby(read, storage)]
    return parts[0] if len(parts) == 1 else Joined(parts, backend.ops)


class Norm(nn.Module):
    def __init__(self, weight: Weight, eps: float, backend: Backend) -> None:
        super().__init__()
        self.ops, self.weight, self.eps = backend.ops, _vector(weight, backend), eps

    def forward(self, x: Tensor) -> Tensor:
        return self.ops.rms_norm(x, self.weight, self.eps)


def kv_scale_names(layout: BranchLayout) -> tuple[str, str]:
    """Where an attention branch's FP8 cache keeps its scales."""
    module = next(iter(layout.outward.rows)).rpartition(".")[0]
    return f"{module}.k_scale", f"{module}.v_scale"


class Attention(nn.Module):
    def __init__(
        self, c: DecoderConfig, layout: BranchLayout, weights: Weights, backend: Backend, capacity: int
    ) -> None:
        super().__init__()
        self.ops = backend.ops
        self.settings = (c.heads, c.kv_heads, layout.window, c.eps)
        norms = [_vector(weights[f"{name}.weight"], backend) for name in layout.head_norms]
        self.q_norm = norms[0] if norms else None
        self.k_norm = norms[1] if norms else None
        scales = [dense(weights[name]).flatten() for name in kv_scale_names(layout) if name in weights]
        self.kv_scales = torch.cat(scales).to(backend.device) if scales else None
        self.cache = backend.new_cache(c.kv_heads, capacity, c.head_dim, fp8=bool(scales))

    def forward(self, qkv: Tensor, input_pos: Tensor, rope: Tensor) -> Tensor:
        rest = self.cache, self.q_norm, self.k_norm, *self.settings, self.kv_scales
        return self.ops.attention(qkv, input_pos, rope, *rest)

    def keys_and_values(self, qkv: Tensor, input_pos: Tensor, rope: Tensor) -> tuple[Tensor, Tensor]:
        """What the cache is given, before any rounding: each [kv_heads, S, dim]."""
        heads, kv_heads, _, eps = self.settings
        return reference.rotated(qkv, input_pos, rope, self.q_norm, self.k_norm, heads, kv_heads, eps)[1:]


class SwiGLU(nn.Module):
    def __init__(self, backend: Backend) -> None:
        super().__init__()
        self.ops = backend.ops

    def forward(self, x: Tensor, input_pos: Tensor, rope: Tensor) -> Tensor:
        return self.ops.swiglu(x)


def mixer(
    c: DecoderConfig, layout: BranchLayout, weights: Weights, backend: Backend, capacity: int
) -> nn.Module:
    return (
        Attention(c, layout, weights, backend, capacity) if layout.mixer == "attention" else SwiGLU(backend)
    )


class Branch(nn.Module):
    """One residual branch of a block: attention, or the feed-forward."""

    def __init__(
        self, config: DecoderConfig, layout: BranchLayout, weights: Weights, backend: Backend, capacity: int
    ) -> None:
        super().__init__()
        self.norm = Norm(weights[f"{layout.norm}.weight"], config.eps, backend)
        self.inward = projection(layout.inward, weights, backend)
        self.mixer = mixer(config, layout, weights, backend, capacity)
        self.outward = projection(layout.outward, weights, backend)

    def forward(self, x: Tensor, input_pos: Tensor, rope: Tensor) -> Tensor:
        return self.outward(self.mixer(self.inward(self.norm(x)), input_pos, rope), x)
