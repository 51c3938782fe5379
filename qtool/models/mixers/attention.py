"""Causal grouped-query attention with rotary positions."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from qtool.models.branch import Norm, group_after
from qtool.models.linears import InputGroup, LinearInfo, Role, Rows, TensorShapes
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
    hidden: int
    input_norm: Norm | None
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
    output_name: str = "o_proj"
    head_order: tuple[int, ...] = ()
    """The order that the rotary table needs of the rows of a head of q or k, unless they are stored in it."""
    gated: bool = False
    """Whether q_proj has a gate after each head's query. The gate's sigmoid multiplies the head's output."""
    sinks: bool = False
    """Whether each head has a learned score that joins its softmax, and attends to nothing."""
    value_norm: bool = False
    """Whether each head of v passes a norm that has no weight, and the eps of `q_norm`."""
    values_from_keys: bool = False
    """Whether there is no v_proj, and v is k_proj's output before its norm and rotation."""
    borrows_from: str = ""
    """The name of an earlier `Attention`, if this one has no k and v of its own and attends to that one's.

    The two must agree in their KV heads, window and rotary table. This one has no `k_norm`.
    """
    query_growth: tuple[float, int] | None = None
    """(beta, length): the query at position p is multiplied by 1 + beta * ln(1 + p // length)."""

    def __post_init__(self) -> None:
        query_eps, key_eps = (norm.eps if norm else None for norm in (self.q_norm, self.k_norm))
        if self.borrows_from and self.k_norm:
            raise ValueError(f"{self.name} borrows its keys, so it cannot have a k_norm")
        if not self.borrows_from and query_eps != key_eps:
            raise ValueError(f"{self.name} must have both q_norm and k_norm, with one eps, or neither")
        if self.value_norm and not self.q_norm:
            raise ValueError(f"{self.name} needs a q_norm, whose eps its value norm takes")

    @property
    def head_norm_eps(self) -> float:
        """The eps of the norms of q, k and v. The ops take one even where there are no such norms."""
        norm = self.q_norm or self.input_norm
        return norm.eps if norm else 0.0

    @property
    def wide_norms(self) -> bool:
        """Whether `q_norm` and `k_norm` each span all the heads. Their widths say so."""
        return self.q_norm is not None and self.q_norm.width != self.head_dim

    @cached_property
    def in_proj(self) -> InputGroup:
        query_shape = (self.heads * self.head_dim * (2 if self.gated else 1), self.hidden)
        kv_shape = (self.kv_heads * self.head_dim, self.hidden)
        linears = [LinearInfo(f"{self.name}.q_proj", query_shape, Role.QUERY, self.block)]
        if not self.borrows_from:
            linears.append(LinearInfo(f"{self.name}.k_proj", kv_shape, Role.KEY, self.block))
        if not self.borrows_from and not self.values_from_keys:
            linears.append(LinearInfo(f"{self.name}.v_proj", kv_shape, Role.VALUE, self.block))
        stacked_as = f"{self.name}.qkv_proj" if self.stacked else ""
        return group_after(
            self.input_norm, "in_proj", tuple(linears), bias=self.qkv_bias, stacked_as=stacked_as
        )

    @cached_property
    def out_proj(self) -> InputGroup:
        shape = (self.hidden, self.heads * self.head_dim)
        output = LinearInfo(f"{self.name}.{self.output_name}", shape, Role.ATTENTION_OUTPUT, self.block)
        last = self.in_proj.linears[-1]
        return InputGroup(
            "out_proj",
            (output,),
            bias=self.output_bias,
            producer=last.name if last.role == Role.VALUE and not self.value_norm else "",
            sharing=(self.heads // self.kv_heads, self.head_dim),
        )

    def product_rows(self, group: InputGroup) -> list[Rows]:
        """The attention op takes [q | k | v | gate], with each head of q and of k in `head_order`."""
        if group != self.in_proj:
            return group.whole_rows
        query, *key_and_value = group.rows_by_module
        rows = [Rows(query, self.rotary_rows(self.heads, gated=self.gated))]
        if key_and_value:
            rows += [Rows(key_and_value[0], self.rotary_rows(self.kv_heads)), Rows(key_and_value[-1])]
        if self.gated:
            gates = range(self.head_dim, 2 * self.heads * self.head_dim, 2 * self.head_dim)
            rows.append(Rows(query, [start + row for start in gates for row in range(self.head_dim)]))
        return rows

    def rotary_rows(self, heads: int, gated: bool = False) -> list[int] | None:
        """Return the stored rows of some heads in `head_order`, without gates. None leaves all in place."""
        if not self.head_order and not gated:
            return None
        stride = self.head_dim * (2 if gated else 1)
        return [
            head * stride + row for head in range(heads) for row in self.head_order or range(self.head_dim)
        ]

    @property
    def input_groups(self) -> tuple[InputGroup, ...]:
        return self.in_proj, self.out_proj

    @property
    def sole_reader(self) -> InputGroup:
        return self.in_proj

    @property
    def output_group(self) -> InputGroup:
        return self.out_proj

    def tensors(self) -> TensorShapes:
        shapes: TensorShapes = {}
        for norm in (self.q_norm, self.k_norm):
            if norm:
                shapes |= norm.tensors()
        if self.sinks:
            shapes[f"{self.name}.sinks"] = (self.heads,)
        return shapes

    def float32_names(self) -> tuple[str, ...]:
        return (f"{self.name}.sinks",) if self.sinks else ()

    def cache_scale_names(self) -> tuple[str, ...]:
        owner = self.borrows_from or self.name
        return f"{owner}.k_scale", f"{owner}.v_scale"

    def adds_bias_of(self, group: InputGroup, backend: Backend) -> bool:
        """With 16-bit activations, the attention op adds the biases of q, k and v, in float32.

        Qwen2's keys have biases in the hundreds, beside which a 16-bit sum would keep little of the key.
        """
        return group == self.in_proj and group.bias and backend.activation_dtype.itemsize == 2

    def load(self, weights: Mapping[str, Weight], backend: Backend, ropes: RopeTables) -> AttentionParameters:
        # This imports torch, which planning does without.
        from qtool.models.mixers.attention_parameters import AttentionParameters

        return AttentionParameters(self, weights, backend, ropes)

    def state(
        self, parameters: AttentionParameters, backend: Backend, capacity: int, slots: int
    ) -> KvCache | None:
        return None if self.borrows_from else parameters.new_cache(backend, capacity, slots)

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
        """Store each sequence's keys and values in its slot, and attend to all that the slot holds.

        Where the keys and values are borrowed, `state` is that of the mixer that stored them.
        """
        if state is None and self.borrows_from:
            raise ValueError(f"{self.name} needs the cache of {self.borrows_from}")
        caches = None if state is None else parameters.slots_of(state)
        qkv = linear(self.in_proj, x)
        attention = self._bind(ops, parameters)
        rope_choices = {span.long_rope for span in step.spans}
        # One call has one rotary table, so it cannot serve sequences that differ in LongRoPE's factors.
        if parameters.is_batched and caches is not None and step.slots is not None and len(rope_choices) == 1:
            attended = attention(
                qkv,
                step.positions,
                rope=parameters.rope(rope_choices.pop()),
                cache=caches,
                sequence_starts=step.sequence_starts,
                slots=step.slots,
            )
            return linear(self.out_proj, attended)

        outputs = []
        for span, rows, positions in zip(
            step.spans, step.split(qkv), step.split(step.positions), strict=True
        ):
            cache = self._temporary_cache(rows, ops) if caches is None else caches[span.slot]
            outputs.append(attention(rows, positions, rope=parameters.rope(span.long_rope), cache=cache))
        return linear(self.out_proj, step.join(outputs))

    def _bind(self, ops: Ops, parameters: AttentionParameters) -> Callable[..., Tensor]:
        """Return the attention op, with all of its arguments that do not depend on the step."""
        # Only the ops that can have 16-bit activations take a bias, and only some take the rest.
        optional: dict[str, Any] = {}
        if parameters.bias is not None:
            optional["bias"] = parameters.bias
        if parameters.extras is not None:
            optional["extras"] = parameters.extras
        if parameters.arrivals is not None:
            optional["arrivals"] = parameters.arrivals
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
            **optional,
        )

    def _temporary_cache(self, qkv: Tensor, ops: Ops) -> Tensor:
        """Return a cache for a whole sequence of which nothing is kept."""
        return ops.new_cache(
            kv_heads=self.kv_heads, capacity=len(qkv), dim=self.head_dim, dtype=qkv.dtype, device=qkv.device
        )
