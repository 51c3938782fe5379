"""Phi-3 and 4."""

from dataclasses import replace

from qtool.models.config import DecoderConfig
from qtool.models.families.common import common
from qtool.models.fields import Fields, rope_fields


def phi3(fields: Fields) -> DecoderConfig:
    given = dict(rope_fields(fields).values)
    if (given.get("rope_type") or given.get("type")) in ("su", "yarn"):  # its earlier names
        given["rope_type"] = "longrope"
    defaults = {"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096}
    config = common(Fields({**defaults, **fields.values, "rope_scaling": given}), 4096, None, partial=True)
    return replace(config, windows=(fields.count("sliding_window", 0),) * config.layers, stacked=True)
