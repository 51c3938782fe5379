"""Gemma 2, and the text model of Gemma 3."""

from dataclasses import replace

from qtool.models.config import DecoderConfig
from qtool.models.config_reader import ConfigReader
from qtool.models.families.common import common, layer_windows, read_window
from qtool.models.families.rope_settings import read_rope
from qtool.models.rope_spellings import with_scaling


def _gemma(settings: ConfigReader, *, default_positions: int, period: int) -> DecoderConfig:
    """Every `period`-th block sees the whole text, and the others have a window."""
    settings = settings.with_defaults(
        tie_word_embeddings=True,
        hidden_size=2304,
        intermediate_size=9216,
        num_hidden_layers=26,
        num_attention_heads=8,
    )
    settings = settings.with_values(hidden_act=None)  # transformers ignores this older setting.
    settings.require_activation("hidden_activation", "gelu_pytorch_tanh")
    config = common(settings, default_positions=default_positions, default_kv_heads=4, default_head_dim=256)
    bias = settings.flag("attention_bias")
    sliding = [(index + 1) % period > 0 for index in range(config.layers)]
    return replace(
        config,
        windows=layer_windows(settings, read_window(settings), sliding),
        qkv_bias=bias,
        output_bias=bias,
        attention_scale=(config.head_dim / settings.number("query_pre_attn_scalar", 256)) ** 0.5,
        embedding_scale=config.hidden**0.5,
        logit_softcap=float(settings.number("final_logit_softcapping", 0)),
        norm_offset=1.0,
        post_norms=True,
        gate="geglu",
    )


def gemma2(settings: ConfigReader) -> DecoderConfig:
    settings = settings.with_defaults(
        vocab_size=256000, final_logit_softcapping=30.0, attn_logit_softcapping=50.0
    )
    softcap = float(settings.number("attn_logit_softcapping", 0))
    return replace(_gemma(settings, default_positions=8192, period=2), attention_softcap=softcap)


def gemma3_text(settings: ConfigReader) -> DecoderConfig:
    """The blocks that see the whole text have one rotary table, and those with a window have another."""
    settings.refuse("attn_logit_softcapping")
    by_layer_type = settings.section("rope_parameters")
    global_rope = with_scaling(
        by_layer_type.section("full_attention").values, settings.section("rope_scaling").values
    )
    global_settings = settings.with_defaults(vocab_size=262208, rope_theta=1e6)
    global_settings = global_settings.with_values(rope_scaling=global_rope, rope_parameters=None)
    period = settings.count("sliding_window_pattern", 6)
    config = _gemma(global_settings, default_positions=131072, period=period)
    local_rope = read_rope(
        ConfigReader({"rope_theta": settings.number("rope_local_base_freq", 1e4)}),
        by_layer_type.section("sliding_attention"),
        positions=config.max_positions,
        width=config.head_dim,
    )
    rope_choices = tuple(int(window > 0) for window in config.windows)
    return replace(config, qk_norm=True, second_rope=local_rope, rope_choices=rope_choices)
