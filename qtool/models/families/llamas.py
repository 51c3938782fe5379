"""Llama, and the families that differ from it in a few settings."""

from dataclasses import replace

from qtool.models.config import DecoderConfig, Rope
from qtool.models.families.common import common, read_windows
from qtool.models.fields import Fields


def llama(fields: Fields) -> DecoderConfig:
    bias = fields.flag("attention_bias")
    return replace(
        common(fields, 2048, None), qkv_bias=bias, output_bias=bias, mlp_bias=fields.flag("mlp_bias")
    )


def mistral(fields: Fields) -> DecoderConfig:
    config = common(fields, 131072, 8)
    return replace(config, windows=read_windows(fields, fields.window(), [True] * config.layers))


def ministral(fields: Fields) -> DecoderConfig:
    """transformers' name for a Mistral in which only some layers have the window."""
    return mistral(fields)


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
    windows = read_windows(fields, fields.count("sliding_window", 0), [each and slides for each in still])
    return replace(
        config, windows=windows, second_rope=Rope(2.0, width=0), rope_choices=tuple(map(int, still))
    )
