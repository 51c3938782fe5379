"""Llama, and the families that differ from it in a few settings."""

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field

from qtool.models.config import DecoderConfig, Rope
from qtool.models.config_reader import ConfigReader
from qtool.models.families.common import common, layer_windows, read_window

_NO_ROTATION = Rope(theta=2.0, width=0)  # No channel turns, so theta does not matter.


def llama(settings: ConfigReader) -> DecoderConfig:
    bias = settings.flag("attention_bias")
    config = common(settings, default_positions=2048)
    return replace(config, qkv_bias=bias, output_bias=bias, mlp_bias=settings.flag("mlp_bias"))


def mistral(settings: ConfigReader) -> DecoderConfig:
    config = common(settings, default_positions=131072, default_kv_heads=8)
    return replace(config, windows=layer_windows(settings, read_window(settings), [True] * config.layers))


def ministral(settings: ConfigReader) -> DecoderConfig:
    """This is transformers' name for a Mistral in which only some blocks have the window."""
    return mistral(settings)


def granite(settings: ConfigReader) -> DecoderConfig:
    """Granite multiplies each branch's output by r, its `residual_multiplier`.

    Dividing the whole residual stream by r gives the same model with plain branches, which every kernel runs.
    Only norms read the stream, and they are unchanged once their eps is divided by r².
    """
    config = llama(settings)
    residual_multiplier = settings.number("residual_multiplier", 1)
    return replace(
        config,
        eps=config.eps / residual_multiplier**2,
        embedding_scale=settings.number("embedding_multiplier", 1) / residual_multiplier,
        attention_scale=settings.number("attention_multiplier", 1) * config.head_dim**0.5,
        logit_scale=1 / settings.number("logits_scaling", 1),
    )


def smollm3(settings: ConfigReader) -> DecoderConfig:
    """Some blocks have no rotary positions, and only those may have a window."""
    config = llama(
        settings.with_defaults(
            rope_theta=2e6, num_key_value_heads=4, max_position_embeddings=32768, tie_word_embeddings=True
        )
    )
    period = settings.count("no_rope_layer_interval", 4)
    has_rope = settings.get(  # Despite its name, this setting has a 1 for each block that has RoPE.
        "no_rope_layers",
        Annotated[list[Literal[0, 1] | bool], Field(min_length=config.layers)],
        wanted="0 or 1 for each layer",
        default=[(index + 1) % period > 0 for index in range(config.layers)],
    )
    lacks_rope = [not turns for turns in has_rope[: config.layers]]
    sliding = lacks_rope if settings.flag("use_sliding_window") else [False] * config.layers
    return replace(
        config,
        windows=layer_windows(settings, settings.count("sliding_window", 0), sliding),
        second_rope=_NO_ROTATION,
        rope_choices=tuple(map(int, lacks_rope)),
    )
