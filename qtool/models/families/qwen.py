"""Qwen2 and 3."""

from dataclasses import replace

from qtool.models.config import DecoderConfig
from qtool.models.families.common import common, read_windows
from qtool.models.fields import Fields


def _qwen(fields: Fields, head_dim: int | None) -> DecoderConfig:
    config = common(fields, 32768, 32, head_dim)
    window = fields.window() if fields.flag("use_sliding_window") else 0
    first = fields.count("max_window_layers", 28, 0)
    return replace(
        config, windows=read_windows(fields, window, [index >= first for index in range(config.layers)])
    )


def qwen2(fields: Fields) -> DecoderConfig:
    return replace(_qwen(fields, None), qkv_bias=True)


def qwen3(fields: Fields) -> DecoderConfig:
    bias = fields.flag("attention_bias")
    return replace(_qwen(fields, 128), qkv_bias=bias, output_bias=bias, qk_norm=True)
