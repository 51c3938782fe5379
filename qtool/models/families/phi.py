"""Phi-3 and Phi-4."""

from dataclasses import replace

from qtool.models.config import DecoderConfig
from qtool.models.config_reader import ConfigReader
from qtool.models.families.common import common
from qtool.models.families.rope_settings import rope_section


def phi3(settings: ConfigReader) -> DecoderConfig:
    rope = dict(rope_section(settings).values)
    if (rope.get("rope_type") or rope.get("type")) in ("su", "yarn"):  # Early Phis call LongRoPE so.
        rope["rope_type"] = "longrope"
    settings = settings.with_defaults(rms_norm_eps=1e-5, original_max_position_embeddings=4096)
    config = common(settings.with_values(rope_scaling=rope), default_positions=4096, partial_rotary=True)
    return replace(config, windows=(settings.count("sliding_window", 0),) * config.layers, stacked=True)
