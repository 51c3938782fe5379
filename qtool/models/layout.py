"""Which tensors a decoder has, and how its linears group. No torch."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from qtool.models.config import EMBEDDING, FINAL_NORM, HEAD, DecoderConfig
from qtool.spec import Scheme


@dataclass(frozen=True)
class InputGroup:
    """Linears that read one input: they share its statistics, and run as one product."""

    rows: dict[str, int]  # by module name, in the order of their outputs
    width: int
    bias: bool
    producer: str = ""  # the norm or linear whose outputs are these inputs, channel for channel
    sharing: tuple[int, int] = (1, 1)  # under GQA: each run of [1] of its outputs feeds [0] runs of inputs
    offset: float = 0.0  # which a producing norm adds to its stored weight


@dataclass(frozen=True)
class BranchLayout:
    """x + post_norm(out_proj(mixer(in_proj(norm(x))))). A block is a list of these."""

    norm: str
    in_proj: InputGroup
    mixer: Literal["attention", "swiglu", "geglu"]
    out_proj: InputGroup
    head_norms: tuple[str, ...] = ()
    window: int = 0
    post_norm: str = ""  # few have one
    rope: int = 0  # which of the model's tables

    @property
    def groups(self) -> tuple[InputGroup, InputGroup]:
        return self.in_proj, self.out_proj


def block_layout(c: DecoderConfig, index: int) -> list[BranchLayout]:
    block = f"model.layers.{index}"
    attn, mlp = f"{block}.self_attn", f"{block}.mlp"
    q, kv = c.heads * c.head_dim, c.kv_heads * c.head_dim
    first, second = f"{block}.input_layernorm", f"{block}.post_attention_layernorm"
    after = ("", "")
    if c.post_norms:
        second, after = f"{block}.pre_feedforward_layernorm", (second, f"{block}.post_feedforward_layernorm")
    qkv = {f"{attn}.q_proj": q, f"{attn}.k_proj": kv, f"{attn}.v_proj": kv}
    gate_up = {f"{mlp}.gate_proj": c.intermediate, f"{mlp}.up_proj": c.intermediate}
    return [
        BranchLayout(
            first,
            InputGroup(qkv, c.hidden, c.qkv_bias, first, offset=c.norm_offset),
            "attention",
            InputGroup(
                {f"{attn}.o_proj": c.hidden}, q, c.output_bias, f"{attn}.v_proj", (q // kv, c.head_dim)
            ),
            (f"{attn}.q_norm", f"{attn}.k_norm") if c.qk_norm else (),
            c.windows[index],
            after[0],
            c.rope_choices[index] if c.rope_choices else 0,
        ),
        BranchLayout(
            second,
            InputGroup(gate_up, c.hidden, c.mlp_bias, second, offset=c.norm_offset),
            c.gate,
            InputGroup({f"{mlp}.down_proj": c.hidden}, c.intermediate, c.mlp_bias, f"{mlp}.up_proj"),
            post_norm=after[1],
        ),
    ]


def branch_layouts(c: DecoderConfig) -> list[BranchLayout]:
    return [layout for index in range(c.layers) for layout in block_layout(c, index)]


def stacked_rows(c: DecoderConfig) -> dict[str, dict[str, list[int]]]:
    """For each module that a checkpoint stacks: ours in it, and their rows.

    Where only part of a head turns, the rows of q and k are dealt so that pairs lie half a head apart.
    """
    found, dim = {}, c.head_dim
    turning, still = (c.rope.width or dim) // 2, (dim - (c.rope.width or dim)) // 2
    dealt = [
        *range(turning),
        *range(2 * turning, dim - still),
        *range(turning, 2 * turning),
        *range(dim - still, dim),
    ]
    for branch in branch_layouts(c) if c.stacked else ():
        parts, start = {}, 0
        for module, count in branch.in_proj.rows.items():
            turned = module.endswith(("q_proj", "k_proj"))
            parts[module] = [
                start + (row - row % dim + dealt[row % dim] if turned else row) for row in range(count)
            ]
            start += count
        found[f"{module.rpartition('.')[0]}.{'qkv' if branch.mixer == 'attention' else 'gate_up'}_proj"] = (
            parts
        )
    return found


def table_group(c: DecoderConfig, module: str) -> InputGroup:
    """The embedding or the head, as a group of its own."""
    return InputGroup(
        {module: c.vocab_size}, c.hidden, False, FINAL_NORM if module == HEAD else "", offset=c.norm_offset
    )


def branch_shapes(config: DecoderConfig, branch: BranchLayout) -> Iterator[tuple[str, tuple[int, ...]]]:
    for norm in filter(None, (branch.norm, branch.post_norm)):
        yield f"{norm}.weight", (config.hidden,)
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


def stored_bytes(
    config: DecoderConfig, schemes: Mapping[str, Scheme], itemsize: int, without: Collection[str] = ()
) -> int:
    """Of a checkpoint's tensors, less the weights of some modules. Floats and scales take `itemsize` each."""
    shapes = ((name.removesuffix(".weight"), shape) for name, shape in tensor_shapes(config))
    return sum(
        schemes[module].bytes(shape, itemsize) if module in schemes else math.prod(shape) * itemsize
        for module, shape in shapes
        if module not in without
    )
