"""What attention reads from a checkpoint apart from its linears, and the KV cache that suits it."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from qtool.kernels import Backend, reference
from qtool.kernels.gpu import ops as gpu_ops
from qtool.kernels.gpu.launch import new_arrivals
from qtool.kernels.interface import AttentionExtras
from qtool.models.branch import Norm
from qtool.models.cache import RingState
from qtool.models.cache_range import fits_fp16
from qtool.models.layers import load_float32, load_norm_weight
from qtool.models.mixers.attention import Attention
from qtool.models.packed_linear import read_rows
from qtool.models.ring import ring_positions
from qtool.models.rope import RopeTables
from qtool.numerics.weight import Weight, dense

# Either way, `slots[slot]` is one sequence's keys and values, as `Ops.new_cache` makes them.
Slots = list[Tensor] | Tensor
KvCache = Slots | RingState


def extras_of(mixer: Attention, sinks: Tensor | None) -> AttentionExtras:
    return AttentionExtras(
        gated=mixer.gated,
        sinks=sinks,
        wide_norms=mixer.wide_norms,
        value_norm=mixer.value_norm and not mixer.borrows_from,
        borrows=bool(mixer.borrows_from),
        query_growth=mixer.query_growth,
    )


class AttentionParameters(nn.Module):
    def __init__(
        self, mixer: Attention, weights: Mapping[str, Weight], backend: Backend, ropes: RopeTables
    ) -> None:
        """The cache is FP8 if `weights` holds its scales."""
        super().__init__()
        self.mixer = mixer
        self.ropes = ropes
        # The GPU's attention takes all of a step's sequences in one call, so its slots lie in one tensor.
        self.is_batched = backend.ops is gpu_ops
        self.arrivals = new_arrivals(backend.device) if backend.ops is gpu_ops else None
        self.q_norm = self._load_head_norm(mixer.q_norm, weights, backend)
        self.k_norm = self._load_head_norm(mixer.k_norm, weights, backend)
        sinks = load_float32(weights[f"{mixer.name}.sinks"], backend) if mixer.sinks else None
        extras = extras_of(mixer, sinks)
        self.extras = extras if extras.features() else None

        self.kv_scales: Tensor | None = None
        key_name, value_name = mixer.cache_scale_names()
        if key_name in weights:
            # The checkpoint's scale is for the model's own keys, and the cached ones carry the table's scale.
            key_scale = dense(weights[key_name]).flatten() * ropes.scales[mixer.rope_index]
            value_scale = dense(weights[value_name]).flatten()
            self.kv_scales = torch.cat([key_scale, value_scale]).to(backend.device)

        self.bias: Tensor | None = None
        if mixer.adds_bias_of(mixer.in_proj, backend):
            biases = read_rows(mixer.product_rows(mixer.in_proj), weights, "bias")
            self.bias = torch.cat([dense(bias) for bias in biases]).to(backend.device)

        # Plain torch keeps a float32 bias in the cached keys. The CPU kernels cache 16-bit models as fp16.
        self.needs_float32_cache = self.bias is not None and backend.ops is reference
        stores_floats = self.kv_scales is None and not mixer.borrows_from
        if backend.on_cpu_kernels and backend.dtype != torch.float32 and stores_floats:
            self.needs_float32_cache = not fits_fp16(mixer, weights, ropes.magnitude(mixer.rope_index))

    def _load_head_norm(
        self, norm: Norm | None, weights: Mapping[str, Weight], backend: Backend
    ) -> Tensor | None:
        if norm is None:
            return None
        weight = load_norm_weight(norm, weights, backend)
        rows = self.mixer.rotary_rows(norm.width // self.mixer.head_dim)
        return weight if rows is None else weight[rows]

    def rope(self, long: bool) -> Tensor:
        return self.ropes.table(self.mixer.rope_index, long)

    def new_cache(self, backend: Backend, capacity: int, slots: int) -> KvCache:
        if not self.is_batched:
            return [self._new_slot(backend, capacity) for _ in range(slots)]
        window = self.mixer.window
        positions = ring_positions(window, capacity) if window and backend.has_rings else capacity
        slot = self._new_slot(backend, positions)
        tensor = slot.expand(slots, *slot.shape).contiguous()
        return tensor if positions == capacity else RingState(tensor, window=window, positions=positions)

    def slots_of(self, cache: KvCache) -> Slots:
        return cache.tensor if isinstance(cache, RingState) else cache

    def _new_slot(self, backend: Backend, capacity: int) -> Tensor:
        kv_heads = self.mixer.kv_heads
        dim = self.mixer.head_dim
        cache = backend.new_cache(kv_heads, capacity, dim, fp8=self.kv_scales is not None)
        if self.needs_float32_cache:
            return backend.ops.new_cache(kv_heads, capacity, dim, dtype=torch.float32, device=backend.device)
        return cache

    def keys_and_values(self, qkv: Tensor, positions: Tensor, long_rope: bool) -> tuple[Tensor, Tensor]:
        """Return one sequence's keys and values as the model defines them, each [kv_heads, tokens, dim]."""
        if self.bias is not None:
            qkv = qkv + self.bias
        _, keys, values = reference.rotated(
            qkv,
            positions,
            rope=self.rope(long_rope),
            q_norm=self.q_norm,
            k_norm=self.k_norm,
            heads=self.mixer.heads,
            kv_heads=self.mixer.kv_heads,
            eps=self.mixer.head_norm_eps,
            extras=self.extras or AttentionExtras(),
        )
        return keys / self.ropes.scales[self.mixer.rope_index], values
