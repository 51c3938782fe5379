"""Which tensors a decoder has, and how its linears group. No torch."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from qtool.models.config import EMBEDDING, FINAL_NORM, HEAD, DecoderConfig


@dataclass(frozen=True)
class InputGroup:
    """Linears that read one input: they share its statistics, and run as one product."""

    rows: dict[str, int]  # by module name, in the order of their outputs
    width: int
    bias: bool
    producer: str = ""  # the norm or linear whose outputs are these inputs, channel for channel
    sharing: tuple[int, int] = (1, 1)  # under GQA: each run of [1] of its outputs feeds [0] runs of inputs


@dataclass(frozen=True)
class BranchLayout:
    """x + outward(mixer(inward(norm(x)))). A block is a list of these."""

    norm: str
    inward: InputGroup
    mixer: Literal["attention", "swiglu"]
    outward: InputGroup
    head_norms: tuple[str, ...] = ()
    window: int = 0

    @property
    def groups(self) -> tuple[InputGroup, InputGroup]:
        return self.inward, self.outward


def block_layout(c: DecoderConfig, index: int) -> list[BranchLayout]:
    block = f"model.layers.{index}"
    attn, mlp = f"{block}.self_attn", f"{block}.mlp"
    q, kv = c.heads * c.head_dim, c.kv_heads * c.head_dim
    first, second = f"{block}.input_layernorm", f"{block}.post_attention_layernorm"
    qkv = {f"{attn}.q_proj": q, f"{attn}.k_proj": kv, f"{attn}.v_proj": kv}
    gate_up = {f"{mlp}.gate_proj": c.intermediate, f"{mlp}.up_proj": c.intermediate}
    return [
        BranchLayout(
            first,
            InputGroup(qkv, c.hidden, c.qkv_bias, first),
            "attention",
            InputGroup(
                {f"{attn}.o_proj": c.hidden}, q, c.output_bias, f"{attn}.v_proj", (q // kv, c.head_dim)
            ),
            (f"{attn}.q_norm", f"{attn}.k_norm") if c.qk_norm else (),
            c.windows[index],
        ),
        BranchLayout(
            second,
            InputGroup(gate_up, c.hidden, c.mlp_bias, second),
            "swiglu",
            InputGroup({f"{mlp}.down_proj": c.hidden}, c.intermediate, c.mlp_bias, f"{mlp}.up_proj"),
        ),
    ]


def table_group(c: DecoderConfig, module: str) -> InputGroup:
    """The embedding or the head, as a group of its own."""
    return InputGroup({module: c.vocab_size}, c.hidden, False, FINAL_NORM if module == HEAD else "")


def branch_shapes(config: DecoderConfig, branch: BranchLayout) -> Iterator[tuple[str, tuple[int, ...]]]:
    yield f"{branch.norm}.weight", (config.hidden,)
    for norm in branch.head_norms:
        yield f"{norm}.weight", (config.head_dim,)
    for group in branch.groups:
        for module, rows in group.rows.items():
            yield f"{module}.weight", (rows, group.width)
            if group.bias:
                yield f"{module}.bias", (rows,)


def tensor_shapes(config: DecoderConfig) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Every tensor's name and shape, the head's too even where it is tied."""
    yield f"{EMBEDDING}.weight", (config.vocab_size, config.hidden)
    for index in range(config.layers):
        for branch in block_layout(config, index):
            yield from branch_shapes(config, branch)
    yield f"{FINAL_NORM}.weight", (config.hidden,)
    yield f"{HEAD}.weight", (config.vocab_size, config.hidden)


def matrix_shapes(config: DecoderConfig) -> dict[str, tuple[int, int]]:
    """The modules that can be quantized."""
    return {name.removesuffix(".weight"): (s[0], s[1]) for name, s in tensor_shapes(config) if len(s) == 2}
