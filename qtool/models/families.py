"""A family is a function from config.json to a DecoderConfig. Defaults are those of transformers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from qtool.errors import InputError
from qtool.models.config import DecoderConfig, Rope
from qtool.models.fields import Fields, read_rope, rope_fields


def _common(
    fields: Fields, positions: int, kv_heads: int | None, head_dim: int | None = None, partial: bool = False
) -> DecoderConfig:
    fields.get("hidden_act", "silu", lambda v: v in ("silu", "swish"), "silu, the only one that qtool runs")
    hidden, heads = fields.count("hidden_size"), fields.count("num_attention_heads")
    layers = fields.count("num_hidden_layers")
    positions = fields.count("max_position_embeddings", positions)
    fields.refuse("attention_chunk_size", "per_layer_config", "use_bidirectional_attention")
    fields.get("is_causal", True, lambda v: v is True, "true, since qtool runs only causal models")
    head_dim, given = fields.count("head_dim", head_dim or hidden // heads), rope_fields(fields)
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
        vocab_size=fields.count("vocab_size"),
        hidden=hidden,
        intermediate=fields.count("intermediate_size"),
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
    if config.heads % config.kv_heads or config.head_dim % 2:
        raise InputError(
            "In config.json, num_key_value_heads must divide num_attention_heads, and head_dim must be even."
        )
    return config


def llama(fields: Fields) -> DecoderConfig:
    bias = fields.flag("attention_bias")
    return replace(
        _common(fields, 2048, None), qkv_bias=bias, output_bias=bias, mlp_bias=fields.flag("mlp_bias")
    )


def mistral(fields: Fields) -> DecoderConfig:
    config = _common(fields, 131072, 8)
    return replace(config, windows=_windows(fields, fields.window(), [True] * config.layers))


def _windows(fields: Fields, window: int, sliding: list[bool]) -> tuple[int, ...]:
    """`sliding` says which layers have the window, where layer_types does not."""
    names = ("full_attention", "sliding_attention")
    kinds = fields.get(
        "layer_types",
        [names[each] for each in sliding],
        lambda v: isinstance(v, list) and len(v) == len(sliding) and all(kind in names for kind in v),
        "full_attention or sliding_attention for each layer",
    )
    return tuple(window if kind == "sliding_attention" else 0 for kind in kinds)


def _qwen(fields: Fields, head_dim: int | None) -> DecoderConfig:
    config = _common(fields, 32768, 32, head_dim)
    window = fields.window() if fields.flag("use_sliding_window") else 0
    first = fields.count("max_window_layers", 28, 0)
    return replace(
        config, windows=_windows(fields, window, [index >= first for index in range(config.layers)])
    )


def qwen2(fields: Fields) -> DecoderConfig:
    return replace(_qwen(fields, None), qkv_bias=True)


def qwen3(fields: Fields) -> DecoderConfig:
    bias = fields.flag("attention_bias")
    return replace(_qwen(fields, 128), qkv_bias=bias, output_bias=bias, qk_norm=True)


def _gemma(fields: Fields, vocabulary: int, positions: int, period: int) -> DecoderConfig:
    """Every `period`-th layer sees the whole text."""
    sizes = {
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
    }
    defaults = {"vocab_size": vocabulary, "tie_word_embeddings": True, **sizes}
    fields = Fields(
        {**defaults, **fields.values, "hidden_act": None}
    )  # an old field, which transformers ignores
    fields.get("hidden_activation", "", lambda v: v == "gelu_pytorch_tanh", "gelu_pytorch_tanh")
    config, bias = _common(fields, positions, 4, 256), fields.flag("attention_bias")
    return replace(
        config,
        windows=_windows(
            fields, fields.window(), [(index + 1) % period > 0 for index in range(config.layers)]
        ),
        qkv_bias=bias,
        output_bias=bias,
        attention_gain=(config.head_dim / fields.number("query_pre_attn_scalar", 256)) ** 0.5,
        embedding_gain=config.hidden**0.5,
        logit_cap=float(fields.number("final_logit_softcapping", 0)),
        norm_offset=1.0,
        post_norms=True,
        gate="geglu",
    )


def gemma2(fields: Fields) -> DecoderConfig:
    fields = Fields({"final_logit_softcapping": 30.0, "attn_logit_softcapping": 50.0, **fields.values})
    cap = float(fields.number("attn_logit_softcapping", 0))
    return replace(_gemma(fields, 256000, 8192, 2), attention_cap=cap)


def gemma3_text(fields: Fields) -> DecoderConfig:
    fields.refuse("attn_logit_softcapping")
    both = fields.part("rope_parameters")
    whole = {**both.part("full_attention").values, **fields.part("rope_scaling").values}
    flat = Fields({"rope_theta": 1e6, **fields.values, "rope_scaling": whole, "rope_parameters": None})
    config = _gemma(flat, 262208, 131072, fields.count("sliding_window_pattern", 6))
    base = Fields({"rope_theta": fields.number("rope_local_base_freq", 1e4)})
    local = read_rope(base, both.part("sliding_attention"), config.max_positions, config.head_dim)
    return replace(
        config, qk_norm=True, second_rope=local, rope_choices=tuple(int(w > 0) for w in config.windows)
    )


def phi3(fields: Fields) -> DecoderConfig:
    given = dict(rope_fields(fields).values)
    if (given.get("rope_type") or given.get("type")) in ("su", "yarn"):  # its earlier names
        given["rope_type"] = "longrope"
    defaults = {"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096}
    config = _common(Fields({**defaults, **fields.values, "rope_scaling": given}), 4096, None, partial=True)
    return replace(config, windows=(fields.count("sliding_window", 0),) * config.layers, stacked=True)


def granite(fields: Fields) -> DecoderConfig:
    # Its branches add a share of their output. Here the stream is divided instead, which only eps feels.
    config, share = llama(fields), fields.number("residual_multiplier", 1)
    return replace(
        config,
        eps=config.eps / share**2,
        embedding_gain=fields.number("embedding_multiplier", 1) / share,
        attention_gain=fields.number("attention_multiplier", 1) * config.head_dim**0.5,
        logit_gain=1 / fields.number("logits_scaling", 1),
    )


def smollm3(fields: Fields) -> DecoderConfig:
    defaults = {"rope_theta": 2e6, "num_key_value_heads": 4, "max_position_embeddings": 32768}
    config = llama(Fields({**defaults, "tie_word_embeddings": True, **fields.values}))
    period, layers = fields.count("no_rope_layer_interval", 4), config.layers
    turns = fields.get(  # whatever its name says, 1 is a layer that has RoPE
        "no_rope_layers",
        [(index + 1) % period for index in range(layers)],
        lambda v: isinstance(v, list) and len(v) >= layers and all(each in (0, 1) for each in v),
        "0 or 1 for each layer",
    )
    still, slides = [not each for each in turns[:layers]], fields.flag("use_sliding_window")
    windows = _windows(fields, fields.count("sliding_window", 0), [each and slides for each in still])
    return replace(
        config, windows=windows, second_rope=Rope(2.0, width=0), rope_choices=tuple(map(int, still))
    )


FAMILIES = {
    family.__name__: family
    for family in (llama, mistral, qwen2, qwen3, gemma2, gemma3_text, phi3, granite, smollm3)
}


def read_config(values: Mapping[str, Any]) -> DecoderConfig:
    family = values.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        raise InputError(
            f"config.json has the model_type {family!r}, an architecture that qtool does not know. "
            f"Use a model of one of these: {', '.join(FAMILIES)}."
        )
    return FAMILIES[family](Fields(values))
