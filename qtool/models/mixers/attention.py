"""Causal grouped-query attention with rotary positions."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING

from qtool.models.branch import Norm
from qtool.models.linears import InputGroup, LinearInfo, Role, TensorShapes
from qtool.models.mixers.interface import Mixer, Multiply

if TYPE_CHECKING:
    from torch import Tensor

    from qtool.kernels import Backend, Ops
    from qtool.models.mixers.attention_parameters import AttentionParameters, KvCache
    from qtool.models.rope import RopeTables
    from qtool.models.step import Step
    from qtool.numerics.weight import Weight


@dataclass(frozen=True, kw_only=True)
class Attention(Mixer):
    name: str
    block: int
    input_norm: Norm
    heads: int
    kv_heads: int
    head_dim: int
    rope_index: int = 0
    """Which of the model's rotary tables turns the queries and the keys."""
    window: int = 0
    """How many positions a token sees, with 0 for all of them."""
    softcap: float = 0.0
    """Unless it is 0, a score s becomes softcap * tanh(s / softcap)."""
    qkv_bias: bool = False
    output_bias: bool = False
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    stacked: bool = False
    """Whether the checkpoint stores q, k and v as one tensor."""

    def __post_init__(self) -> None:
        query_eps, key_eps = (norm.eps if norm else None for norm in (self.q_norm, self.k_norm))
        if query_eps != key_eps:
            raise ValueError(f"{self.name} must have both q_norm and k_norm, with one eps, or neither")

    @property
    def head_norm_eps(self) -> float:
        """The eps of `q_norm` and `k_norm`. The ops take one even where there are no such norms."""
        return (self.q_norm or self.input_norm).eps

    @cached_property
    def in_proj(self) -> InputGroup:
        query_shape = (self.heads * self.head_dim, self.input_norm.width)
        kv_shape = (self.kv_heads * self.head_dim, self.input_norm.width)
        linears = (
            LinearInfo(f"{self.name}.q_proj", query_shape, Role.QUERY, self.block),
            LinearInfo(f"{self.name}.k_proj", kv_shape, Role.KEY, self.block),
            LinearInfo(f"{self.name}.v_proj", kv_shape, Role.VALUE, self.block),
        )
        stacked_as = f"{self.name}.qkv_proj" if self.stacked else ""
        return self.input_norm.feeding("in_proj", linears, bias=self.qkv_bias, stacked_as=stacked_as)

    @cached_property
    def out_proj(self) -> InputGroup:
        shape = (self.input_norm.width, self.heads * self.head_dim)
        output = LinearInfo(f"{self.name}.o_proj", shape, Role.ATTENTION_OUTPUT, self.block)
        _, _, value = self.in_proj.linears
        return InputGroup(
            "out_proj",
            (output,),
            bias=self.output_bias,
            producer=value.name,
            sharing=(self.heads // self.kv_heads, self.head_dim),
        )

    @property
    def input_groups(self) -> tuple[InputGroup, ...]:
        return self.in_proj, self.out_proj

    @property
    def output_group(self) -> InputGroup:
        return self.out_proj

    def tensors(self) -> TensorShapes:
        if self.q_norm and self.k_norm:
            return self.q_norm.tensors() | self.k_norm.tensors()
        return {}

    def cache_scale_names(self) -> tuple[str, ...]:
        return f"{self.name}.k_scale", f"{self.name}.v_scale"

    def adds_bias_of(self, group: InputGroup, backend: Backend) -> bool:
        """With 16-bit activations, the attention op adds the biases of q, k and v, in float32.

        Qwen2's keys have biases in the hundreds, beside which a 16-bit sum would keep little of the key.
        """
        return group == self.in_proj and group.bias and backend.activation_dtype.itemsize == 2

    def load(self, weights: Mapping[str, Weight], backend: Backend, ropes: RopeTables) -> AttentionParameters:
        # This imports torch, which planning does without.
        from qtool.models.mixers.attention_parameters import AttentionParameters

        return AttentionParameters(self, weights, backend, ropes)

    def state(self, parameters: AttentionParameters, backend: Backend, capacity: int, slots: int) -> KvCache:
        return parameters.new_cache(backend, capacity, slots)

    def forward(
        self,
        x: Tensor,
        step: Step,
        *,
        state: KvCache | None,
        parameters: AttentionParameters,
        linear: Multiply,
        ops: Ops,
    ) -> Tensor:
        """Store each sequence's keys and values in its slot, and attend to all that the slot holds."""
        qkv = linear(self.in_proj, x)
        attention = self._bind(ops, parameters)
        rope_choices = {span.long_rope for span in step.spans}
        # One call has one rotary table, so it cannot serve sequences that differ in LongRoPE's factors.
        if parameters.is_batched and state is not None and step.slots is not None and len(rope_choices) == 1:
            attended = attention(
                qkv,
                step.positions,
                rope=parameters.rope(rope_choices.pop()),
                cache=state,
                sequence_starts=step.sequence_starts,
                slots=step.slots,
            )
            return linear(self.out_proj, attended)

        outputs = []
        for span, rows, positions in zip(
            step.spans, step.split(qkv), step.split(step.positions), strict=True
        ):
            cache = self._temporary_cache(rows, ops) if state is None else state[span.slot]
            outputs.append(attention(rows, positions, rope=parameters.rope(span.long_rope), cache=cache))
        return linear(self.out_proj, step.join(outputs))

    def _bind(self, ops: Ops, parameters: AttentionParameters) -> Callable[..., Tensor]:
        """Return the attention op, with all of its arguments that do not depend on the step."""
        # Only the ops that can have 16-bit activations take a bias.
        bias = {} if parameters.bias is None else {"bias": parameters.bias}
        return partial(
            ops.attention,
            q_norm=parameters.q_norm,
            k_norm=parameters.k_norm,
            heads=self.heads,
            kv_heads=self.kv_heads,
            window=self.window,
            eps=self.head_norm_eps,
            kv_scales=parameters.kv_scales,
            softcap=self.softcap,
            **bias,
        )

    def _temporary_cache(self, qkv: Tensor, ops: Ops) -> Tensor:
        """Return a cache for a whole sequence of which nothing is kept."""
        return ops.new_cache(
            kv_heads=self.kv_heads, capacity=len(qkv), dim=self.head_dim, dtype=qkv.dtype, device=qkv.device
        )
