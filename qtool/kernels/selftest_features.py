"""The self-tests of what only some models need: experts, recurrent mixers and attention's extras.

A `Form` says how a model uses such a feature, and runs a small case of it on any set of ops.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor

from qtool.kernels import reference, selftest
from qtool.kernels.cpu import cpu_kernel
from qtool.kernels.gpu import launch
from qtool.kernels.gpu import ops as gpu_ops
from qtool.kernels.interface import (
    AttentionExtras,
    DeltaNetWeights,
    ExpertsKernel,
    ExtendedOps,
    Feature,
    GatedActivation,
    Ops,
    Routes,
    Routing,
    features_of,
    interleaved_rows,
)
from qtool.kernels.packed import PackedExperts
from qtool.kernels.selftest import (
    AttentionForm,
    Pairs,
    attention_of,
    remembered,
    seeded_noise,
    uneven_weight,
    verdict_on_ops,
    verdict_on_products,
)
from qtool.numerics.weight import QuantizedWeight
from qtool.spec import Scheme

_WIDTH = 80
_EPS = 1e-5
_STEPS = (slice(0, 70), slice(70, 73), slice(73, 74))  # A prompt of over one chunk, a few tokens, and one.
_TOKENS = _STEPS[-1].stop
_CACHE_CAPACITY = 96
_WINDOW = 40
_RING_ROWS = 256
_EXPERTS = 3
_EXPERT_ROWS = 40
_TOKENS_TO_EXPERTS = (1, 21)  # Decoding reads each choice's expert, and a prompt is grouped by expert.
_TOKENS_TO_EXPERTS_ON_CPU = (1, 21, 45)  # The last gives some expert enough tokens for a matrix path.
_TOKENS_TO_EXPERTS_ON_GPU = (1, 6, 21, 40, 130)  # These reach every tile, which would be slow to interpret.
_CPU = torch.device("cpu")


class Inputs:
    """The same made-up tensors for each set of ops. The activations are exact in the dtype `rounded_to`."""

    def __init__(self, rounded_to: torch.dtype, dtype: torch.dtype, device: torch.device) -> None:
        self.rounded_to = rounded_to
        self.dtype = dtype
        self.device = device
        self._noise = seeded_noise()

    def activations(self, *shape: int, mean: float = 0.0, spread: float = 1.0) -> Tensor:
        return (mean + spread * self._noise(*shape)).to(self.rounded_to).to(self.device, self.dtype)

    def float32(self, *shape: int) -> Tensor:
        return self._noise(*shape).to(self.device)

    def integers(self, *values: int) -> Tensor:
        return torch.tensor(values, device=self.device)


class Form(ABC):
    @abstractmethod
    def features(self) -> set[Feature]: ...

    @abstractmethod
    def results(self, ops: ExtendedOps, inputs: Inputs) -> Iterator[Tensor]:
        """Yield matrices, each row of which must be near the reference's."""

    def compiled_forms(self) -> Sequence["Form"]:
        """Return this form, and any other for which a GPU compiles the same model's kernels again."""
        return [self]


@dataclass(frozen=True, kw_only=True)
class ExtrasForm(Form):
    """Attention with extras, or with heads of another shape than the model's usual ones."""

    heads_per_kv_head: int = 2
    dim: int = 64
    norms: bool = False
    window: bool = False
    fp8: bool = False
    bias: bool = False
    gated: bool = False
    sinks: bool = False
    wide_norms: bool = False
    value_norm: bool = False
    borrows: bool = False
    query_growth: bool = False
    lone_sequence: bool = False
    """Whether a GPU's attention may be called without slots, as in an artifact."""

    def _extras(self, sinks: Tensor) -> AttentionExtras:
        return AttentionExtras(
            gated=self.gated,
            sinks=sinks if self.sinks else None,
            wide_norms=self.wide_norms,
            value_norm=self.value_norm and not self.borrows,
            borrows=self.borrows,
            query_growth=(0.5, 16) if self.query_growth else None,
        )

    def features(self) -> set[Feature]:
        return self._extras(sinks=torch.empty(0)).features()

    def results(self, ops: ExtendedOps, inputs: Inputs) -> Iterator[Tensor]:
        kv_heads = 2 if self.wide_norms else 1
        cache = ops.new_cache(
            kv_heads, _CACHE_CAPACITY, self.dim, dtype=inputs.dtype, device=inputs.device, fp8=self.fp8
        )
        if self._is_batched(ops):
            cache = torch.stack([cache, cache])
        angles = inputs.float32(_CACHE_CAPACITY, self.dim // 2)
        rope = torch.cat([angles.cos(), angles.sin()], 1)
        forms = [replace(self, borrows=False), self] if self.borrows else [self]
        blocks = [form._block(ops, inputs, kv_heads=kv_heads, rope=rope, cache=cache) for form in forms]
        for step in _STEPS:
            yield from (attend(step) for attend in blocks)

    def compiled_forms(self) -> Sequence[Form]:
        return [self, replace(self, lone_sequence=False)] if self.lone_sequence else [self]

    def _is_batched(self, ops: Ops) -> bool:
        return ops is gpu_ops and not self.lone_sequence

    def _block(
        self, ops: Ops, inputs: Inputs, *, kv_heads: int, rope: Tensor, cache: Tensor
    ) -> Callable[[slice], Tensor]:
        """Return a function that attends with some of one block's tokens."""
        heads = kv_heads * self.heads_per_kv_head
        width = self.dim * (heads * (2 if self.gated else 1) + (0 if self.borrows else 2 * kv_heads))
        qkv = inputs.activations(_TOKENS, width, spread=2.0 if self.norms else 1.0)
        positions = torch.arange(_TOKENS, device=inputs.device)

        def norm(count: int) -> Tensor:
            return inputs.activations(self.dim * (count if self.wide_norms else 1), mean=1.0, spread=0.25)

        settings: dict[str, Any] = {
            "q_norm": norm(heads) if self.norms else None,
            "k_norm": norm(kv_heads) if self.norms and not self.borrows else None,
            "heads": heads,
            "kv_heads": kv_heads,
            "window": _WINDOW if self.window else 0,
            "eps": _EPS,
            "kv_scales": rope.new_tensor([0.04, 0.02]) if self.fp8 else None,
        }
        if self.features():
            settings["extras"] = self._extras(sinks=2 + inputs.float32(heads))
        if self.bias and inputs.rounded_to != torch.float32:  # Only 16-bit activations leave it to attention.
            settings["bias"] = inputs.float32(width) / 2
        attention = attention_of(ops, inputs.device, batched=self._is_batched(ops))
        return lambda step: attention(qkv[step], positions[step], rope, cache, **settings)


@dataclass(frozen=True)
class RingForm(Form):
    """Attention whose window crosses the end of a ring. The reference keeps every position."""

    usual: AttentionForm

    def features(self) -> set[Feature]:
        return {"ring"}

    def compiled_forms(self) -> Sequence[Form]:
        with_slots = RingForm(self.usual._replace(lone_sequences=False))
        return [self, with_slots] if self.usual.lone_sequences else [self]

    def results(self, ops: ExtendedOps, inputs: Inputs) -> Iterator[Tensor]:
        # The sequence starts late, to save time. The positions before it have keys and values of zero.
        positions = torch.arange(_RING_ROWS - 12, _RING_ROWS + 8, device=inputs.device)
        capacity = 2 * _RING_ROWS
        rows = _RING_ROWS if "ring" in features_of(ops) else capacity
        dim = self.usual.dim
        cache = ops.new_cache(1, rows, dim, dtype=inputs.dtype, device=inputs.device).zero_()
        batched = ops is gpu_ops and not self.usual.lone_sequences
        attention = attention_of(ops, inputs.device, batched=batched)
        if batched:
            cache = torch.stack([cache, cache])
        angles = inputs.float32(capacity, dim // 2)
        rope = torch.cat([angles.cos(), angles.sin()], 1)
        heads = self.usual.heads_per_kv_head
        qkv = inputs.activations(len(positions), (heads + 2) * dim)
        for step in (slice(0, -1), slice(-1, None)):
            yield attention(
                qkv[step],
                positions[step],
                rope,
                cache,
                q_norm=None,
                k_norm=None,
                heads=heads,
                kv_heads=1,
                window=_WINDOW,
                eps=_EPS,
            )


@dataclass(frozen=True, kw_only=True)
class RoutingForm(Form):
    experts: int
    routing: Routing
    choice_bias: bool = False
    shared: bool = False
    shared_gate: bool = False

    def features(self) -> set[Feature]:
        return {"experts"}

    def results(self, ops: ExtendedOps, inputs: Inputs) -> Iterator[Tensor]:
        choice_bias = inputs.float32(self.experts) / 8 if self.choice_bias else None
        for tokens in (1, 5):
            routes = ops.route(inputs.activations(tokens, self.experts), self.routing, choice_bias)
            yield routes.gates
            yield torch.eye(self.experts)[routes.ids.flatten().cpu()]
            y = inputs.activations(tokens * self.routing.top_k, _WIDTH)
            shared = inputs.activations(tokens, _WIDTH) if self.shared else None
            shared_gate = inputs.activations(tokens, 1) if self.shared_gate else None
            yield ops.combine(y, routes, shared=shared, shared_gate=shared_gate)


@dataclass(frozen=True)
class ClampedGateForm(Form):
    alpha: float
    limit: float

    def features(self) -> set[Feature]:
        return {"clamped gate"}

    def results(self, ops: ExtendedOps, inputs: Inputs) -> Iterator[Tensor]:
        for spread in (1.0, self.limit):
            yield ops.clamped_swiglu(inputs.activations(3, 2 * _WIDTH, spread=spread), self.alpha, self.limit)


def _recurrent_results(
    op: Callable[..., Tensor], x: Tensor, state: Sequence[Tensor], inputs: Inputs
) -> Iterator[Tensor]:
    """Run a sequence in slot 0 of two. In the middle step, it follows a sequence of one token in slot 1."""
    positions = torch.arange(_TOKENS, device=inputs.device)
    prompt, chunk, token = _STEPS
    yield op(x[prompt], positions[prompt], state=state, sequence_starts=None, slots=None)
    both = torch.cat([x[:1], x[chunk]])
    yield op(
        both,
        torch.cat([positions[:1], positions[chunk]]),
        state=state,
        sequence_starts=inputs.integers(0, 1, len(both)),
        slots=inputs.integers(1, 0),
    )[1:]
    yield op(
        x[token],
        positions[token],
        state=state,
        sequence_starts=inputs.integers(0, 1),
        slots=inputs.integers(0),
    )


@dataclass(frozen=True, kw_only=True)
class DeltaNetForm(Form):
    values_per_key_head: int = 2
    key_dim: int = 32
    value_dim: int = 32
    taps: int = 4

    def features(self) -> set[Feature]:
        return {"delta net"}

    def results(self, ops: ExtendedOps, inputs: Inputs) -> Iterator[Tensor]:
        key_heads = 2
        heads = key_heads * self.values_per_key_head
        channels = 2 * key_heads * self.key_dim + heads * self.value_dim
        weights = DeltaNetWeights(
            key_heads=key_heads,
            value_heads=heads,
            key_dim=self.key_dim,
            value_dim=self.value_dim,
            taps=inputs.float32(self.taps, channels) / 2,
            decay_rates=(inputs.float32(heads) - 3).exp(),  # The state must last from one step to the next.
            dt_bias=inputs.float32(heads),
            norm=1 + inputs.float32(self.value_dim) / 4,
            eps=_EPS,
        )
        x = inputs.activations(_TOKENS, channels + heads * (self.value_dim + 2))
        op = functools.partial(ops.gated_delta_net, weights=weights)
        return _recurrent_results(op, x, state=ops.new_delta_net_state(weights, 2), inputs=inputs)


@dataclass(frozen=True, kw_only=True)
class ConvolutionForm(Form):
    taps: int = 3
    bias: bool = False

    def features(self) -> set[Feature]:
        return {"short convolution"}

    def results(self, ops: ExtendedOps, inputs: Inputs) -> Iterator[Tensor]:
        taps = inputs.float32(self.taps, _WIDTH)
        bias = inputs.float32(_WIDTH) if self.bias else None
        x = inputs.activations(_TOKENS, 3 * _WIDTH)
        op = functools.partial(ops.short_convolution, taps=taps, bias=bias)
        return _recurrent_results(op, x, state=ops.new_convolution_state(taps, 2), inputs=inputs)


@remembered
def check_form(ops: Ops, form: Form, dtype: torch.dtype, device: torch.device) -> str | None:
    """Return what the ops lack of a form or get wrong in it, if anything."""
    if lacking := form.features() - features_of(ops):
        return f"The {ops.NAME} kernel lacks what this model needs: {', '.join(sorted(lacking))}."

    def pairs() -> Pairs:
        for case in [form] if device.type == "cpu" else form.compiled_forms():
            found = case.results(cast(ExtendedOps, ops), Inputs(dtype, dtype, device))
            right = case.results(cast(ExtendedOps, reference), Inputs(dtype, torch.float32, _CPU))
            yield from zip(found, right, strict=True)

    return verdict_on_ops(ops, device, pairs)


def _tokens_to_experts(kernel: ExpertsKernel, device: torch.device) -> Sequence[int]:
    if kernel is cpu_kernel:
        return _TOKENS_TO_EXPERTS_ON_CPU
    return _TOKENS_TO_EXPERTS if device.type == "cpu" else _TOKENS_TO_EXPERTS_ON_GPU


@remembered
def check_experts(
    kernel: ExpertsKernel,
    scheme: Scheme | None,
    *,
    stored: torch.dtype,
    dtype: torch.dtype,
    device: torch.device,
    gate: GatedActivation | None = None,
) -> str | None:
    """Return what is wrong with a kernel's products of such experts, if anything.

    `stored` is the dtype of the weights' scales or floats, and `dtype` is that of the activations. A
    `gate` is for a `FusingKernel`.
    """

    def pairs() -> Pairs:
        noise = seeded_noise()
        # Among a few gated outputs, one that nearly cancels could make bf16's rounding look like a fault.
        rows = selftest.product_rows(device) if gate else _EXPERT_ROWS
        weights = [
            uneven_weight(noise, rows, scheme, stored, gated=gate is not None) for _ in range(_EXPERTS)
        ]
        for index, weight in enumerate(weights):
            if isinstance(weight, QuantizedWeight) and weight.input_scale is not None:
                weights[index] = replace(weight, input_scale=weight.input_scale / 4**index)
        order = interleaved_rows(rows) if gate else torch.arange(rows)
        packed = PackedExperts((kernel.pack(weight[order].to(device)) for weight in weights), _EXPERTS)
        plain = PackedExperts(map(reference.pack, weights), _EXPERTS)
        bias = noise(_EXPERTS, rows).to(dtype)
        operands = (packed, bias[:, order].to(device))
        options: dict[str, Any] = {"gate": gate} if gate else {}
        for tokens in _tokens_to_experts(kernel, device):
            routes = reference.route(noise(tokens, _EXPERTS), Routing(top_k=2), None)
            on_device = Routes(routes.ids.to(device), routes.gates.to(device))
            for input_rows in (tokens,) if gate else (tokens, routes.ids.numel()):
                x = noise(input_rows, packed.columns).to(dtype)
                right = reference.matmul_experts(x.float(), plain, bias.float(), routes)
                if gate:
                    right = reference.gated_activation(right, gate)
                multiply = functools.partial(
                    kernel.matmul_experts, x.to(device), *operands, on_device, **options
                )
                yield multiply(), right
                if tokens == 1 and device.type != "cpu":
                    with launch.undivided():
                        undivided = multiply()
                    yield undivided, right

    if gate:
        return selftest.verdict(kernel.NAME, device, pairs)
    return verdict_on_products(kernel, device, pairs)
