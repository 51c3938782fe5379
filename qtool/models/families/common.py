"""The fields that every family has."""

from dataclasses import replace

from qtool.errors import InputError
from qtool.models.config import DecoderConfig
from qtool.models.fields import Fields, read_rope, rope_fields
from qtool.system import input_limits


def common(
    fields: Fields, positions: int, kv_heads: int | None, head_dim: int | None = None, partial: bool = False
) -> DecoderConfig:
    fields.get("hidden_act", "silu", lambda v: v in ("silu", "swish"), "silu, the only one that qtool runs")
    hidden, heads = (
        fields.count(key, most=input_limits.WIDTH) for key in ("hidden_size", "num_attention_heads")
    )
    layers = fields.count("num_hidden_layers", most=input_limits.LAYERS)
    positions = fields.count("max_position_embeddings", positions)
    fields.refuse("attention_chunk_size", "per_layer_config", "use_bidirectional_attention")
    fields.get("is_causal", True, lambda v: v is True, "true, since qtool runs only causal models")
    head_dim, given = (
        fields.count("head_dim", head_dim or hidden // heads, most=input_limits.WIDTH // heads),
        rope_fields(fields),
    )
    share = given.number("partial_rotary_factor", fields.number("partial_rotary_factor", 1))
    if share != 1 and not (partial and share < 1 and int(head_dim * share) in range(2, head_dim, 2)):
        raise InputError(
            "config.json has a partial_rotary_factor, which qtool cannot run. Use another model."
        )
    rope = read_rope(fields, given, positions, int(head_dim * share))
    rope = rope if share == 1 else replace(rope, width=int(head_dim * share))
    absent = "num_key_value_heads" not in fields.values
    config = DecoderConfig(
        family=fields.values["model_type"],
        vocab_size=fields.count("vocab_size", most=input_limits.VOCABULARY),
        hidden=hidden,
        intermediate=fields.count("intermediate_size", most=input_limits.WIDTH),
        layers=layers,
        heads=heads,
        kv_heads=fields.count("num_key_value_heads", kv_heads if absent and kv_heads else heads),
        head_dim=head_dim,
        eps=fields.number("rms_norm_eps", 1e-6),
        rope=rope,
        max_positions=max(positions, int(rope.original_length * rope.factor) * (rope.type == "yarn")),
        tied=fields.flag("tie_word_embeddings"),
        windows=(0,) * layers,
    )
    if config.heads % config.kv_heads or config.head_dim % 2 or not config.head_dim:
        raise InputError(
            "In config.json, num_key_value_heads must divide num_attention_heads, and head_dim must be even."
        )
    return config


def read_windows(fields: Fields, window: int, sliding: list[bool]) -> tuple[int, ...]:
    """`sliding` says which layers have the window, where layer_types does not."""
    names = ("full_attention", "sliding_attention")
    kinds = fields.get(
        "layer_types",
        [names[each] for each in sliding],
        lambda v: isinstance(v, list) and len(v) == len(sliding) and all(kind in names for kind in v),
        "full_attention or sliding_attention for each layer",
    )
    return tuple(window if kind == "sliding_attention" else 0 for kind in kinds)
