"""Which branches, linears and tensors a decoder has. This module does not import torch."""

from collections.abc import Iterator

from qtool.models.branch import Branch, Norm
from qtool.models.config import EMBEDDING, FINAL_NORM, HEAD, DecoderConfig
from qtool.models.linears import InputGroup, LinearInfo, Role
from qtool.models.mixers import Attention, GatedMlp
from qtool.models.outline import BlockOutline, Outline


def stream_norm(config: DecoderConfig, name: str) -> Norm:
    """Return a norm that is as wide as the residual stream."""
    return Norm(name, config.hidden, eps=config.eps, offset=config.norm_offset)


def transformer_block(config: DecoderConfig, index: int) -> list[Branch]:
    """Return the usual block: attention and then a gated MLP, under transformers' names."""
    block = f"model.layers.{index}"
    attention_norm = stream_norm(config, f"{block}.input_layernorm")
    mlp_norm = stream_norm(config, f"{block}.post_attention_layernorm")
    attention_post_norm = None
    mlp_post_norm = None
    if config.post_norms:
        attention_post_norm = mlp_norm
        mlp_norm = stream_norm(config, f"{block}.pre_feedforward_layernorm")
        mlp_post_norm = stream_norm(config, f"{block}.post_feedforward_layernorm")

    def head_norm(name: str) -> Norm | None:
        if not config.qk_norm:
            return None
        return Norm(f"{block}.self_attn.{name}", config.head_dim, eps=config.eps, offset=config.norm_offset)

    attention = Attention(
        name=f"{block}.self_attn",
        block=index,
        input_norm=attention_norm,
        heads=config.heads,
        kv_heads=config.kv_heads,
        head_dim=config.head_dim,
        rope_index=config.rope_choices[index] if config.rope_choices else 0,
        window=config.windows[index],
        softcap=config.attention_softcap,
        qkv_bias=config.qkv_bias,
        output_bias=config.output_bias,
        q_norm=head_norm("q_norm"),
        k_norm=head_norm("k_norm"),
        stacked=config.stacked,
    )
    mlp = GatedMlp(
        name=f"{block}.mlp",
        block=index,
        input_norm=mlp_norm,
        intermediate=config.intermediate,
        activation=config.gate,
        bias=config.mlp_bias,
        stacked=config.stacked,
    )
    return [Branch(attention_norm, attention, attention_post_norm), Branch(mlp_norm, mlp, mlp_post_norm)]


def block_branches(config: DecoderConfig, index: int) -> list[Branch]:
    """Return the branches of one block."""
    return (config.block or transformer_block)(config, index)


def all_branches(config: DecoderConfig) -> list[Branch]:
    """Return the branches of all the blocks, in the order in which they run."""
    return [branch for index in range(config.layers) for branch in block_branches(config, index)]


def vocabulary_group(config: DecoderConfig, module: str) -> InputGroup:
    """Return the embedding or the head as a group of its own."""
    shape = (config.vocab_size, config.hidden)
    if module == HEAD:
        return stream_norm(config, FINAL_NORM).feeding("head", (LinearInfo(HEAD, shape, Role.HEAD),))
    return InputGroup("embedding", (LinearInfo(EMBEDDING, shape, Role.EMBEDDING),))


def linear_infos(config: DecoderConfig) -> dict[str, LinearInfo]:
    """Return the modules that can be quantized, by their names, from the embedding to the head."""
    return outline_of(config).linears


def matrix_shapes(config: DecoderConfig) -> dict[str, tuple[int, int]]:
    return {name: linear.shape for name, linear in linear_infos(config).items()}


def tensor_shapes(config: DecoderConfig) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yield every tensor's name and shape. The head is among them even where it is tied."""
    yield f"{EMBEDDING}.weight", (config.vocab_size, config.hidden)
    for index in range(config.layers):
        for branch in block_branches(config, index):
            yield from branch.tensors().items()
    yield f"{FINAL_NORM}.weight", (config.hidden,)
    yield f"{HEAD}.weight", (config.vocab_size, config.hidden)


def outline_of(config: DecoderConfig) -> Outline:
    blocks = []
    for index in range(config.layers):
        branches = block_branches(config, index)
        tensors = {name: shape for branch in branches for name, shape in branch.tensors().items()}
        blocks.append(BlockOutline(tensors, parts=tuple(branch.groups for branch in branches)))
    return Outline(
        family=config.family,
        max_positions=config.max_positions,
        tied=config.tied,
        embedding=vocabulary_group(config, EMBEDDING),
        blocks=tuple(blocks),
        head=vocabulary_group(config, HEAD),
        beside_head=stream_norm(config, FINAL_NORM).tensors(),
    )


def stacked_rows(config: DecoderConfig) -> dict[str, dict[str, list[int]]]:
    """For each module in which the checkpoint stacks linears, return the rows of it that each linear has."""
    if not config.stacked:
        return {}
    groups = [group for branch in all_branches(config) for group in branch.groups]
    return {group.stacked_as: _rows_in_stack(config, group) for group in groups if group.stacked_as}


def _rows_in_stack(config: DecoderConfig, group: InputGroup) -> dict[str, list[int]]:
    head_order = _rotary_order(config)
    parts = {}
    start = 0
    for linear in group.linears:
        stop = start + linear.shape[0]
        if linear.role in (Role.QUERY, Role.KEY):
            heads = range(start, stop, config.head_dim)
            parts[linear.name] = [head + row for head in heads for row in head_order]
        else:
            parts[linear.name] = list(range(start, stop))
        start = stop
    return parts


def _rotary_order(config: DecoderConfig) -> list[int]:
    """Return an order of a head's rows in which the two rows of each rotary pair lie half a head apart.

    Where only part of a head turns, a checkpoint has [first of each pair, second of each pair, unturned].
    The kernels want half of the unturned rows after each of the first two parts.
    """
    turned = config.rope.width or config.head_dim
    middle_of_unturned = (turned + config.head_dim) // 2
    return [
        *range(turned // 2),
        *range(turned, middle_of_unturned),
        *range(turned // 2, turned),
        *range(middle_of_unturned, config.head_dim),
    ]
