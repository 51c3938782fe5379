"""Qwen2 and Qwen3."""

from dataclasses import replace

from qtool.models.config import DecoderConfig
from qtool.models.config_reader import ConfigReader
from qtool.models.families.common import common, layer_windows, read_window


def _qwen(settings: ConfigReader, default_head_dim: int | None) -> DecoderConfig:
    config = common(settings, default_positions=32768, default_kv_heads=32, default_head_dim=default_head_dim)
    window = read_window(settings) if settings.flag("use_sliding_window") else 0
    first_sliding = settings.count("max_window_layers", 28, least=0)
    sliding = [index >= first_sliding for index in range(config.layers)]
    return replace(config, windows=layer_windows(settings, window, sliding))


def qwen2(settings: ConfigReader) -> DecoderConfig:
    return replace(_qwen(settings, default_head_dim=None), qkv_bias=True)


def qwen3(settings: ConfigReader) -> DecoderConfig:
    bias = settings.flag("attention_bias")
    return replace(_qwen(settings, default_head_dim=128), qkv_bias=bias, output_bias=bias, qk_norm=True)
