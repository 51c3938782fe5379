"""From config.json's rotary settings to a `Rope`."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field

from qtool.errors import InputError
from qtool.models.config import DecoderConfig, Rope
from qtool.models.config_reader import ConfigReader, PositiveNumber, UnsupportedSettingError

_ORIGINAL_LENGTH = "original_max_position_embeddings"
_LAYER_TYPES = ("full_attention", "sliding_attention")


def rope_section(settings: ConfigReader) -> ConfigReader:
    """Return the object that holds the rotary settings, under either of its names."""
    key = "rope_scaling" if settings.values.get("rope_scaling") else "rope_parameters"
    section = settings.section(key)
    if section.values.keys() & _LAYER_TYPES:
        raise InputError(
            f"{key} in config.json has settings for each type of layer, which qtool runs only in "
            "the rope_parameters of Gemma and Olmo 3. Give one setting for all layers."
        )
    return section


def with_default_rope(settings: ConfigReader, parameters: Mapping[str, Any]) -> ConfigReader:
    """Give a config that states no rotary settings its family's. One that states any gets none of those."""
    if settings.values.get("rope_parameters") is None:
        return settings.with_values(rope_parameters=dict(parameters))
    return settings


def sections_by_layer_type(settings: ConfigReader) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the rotary settings of the blocks that see the whole text, and of those with a window."""
    parameters = settings.section("rope_parameters")
    if parameters.values.keys() - _LAYER_TYPES:
        remedy = "Put them under full_attention and sliding_attention."
        raise UnsupportedSettingError("one rope_parameters for all layers of this family", remedy)
    full, sliding = (dict(parameters.section(layer_type).values) for layer_type in _LAYER_TYPES)
    return full, sliding


def read_layer_rope(values: Mapping[str, Any], config: DecoderConfig, head_dim: int | None = None) -> Rope:
    """Read the rotary settings of one type of layer, whose heads may have a width of their own."""
    section = ConfigReader({**values, "truncate": None})  # transformers does not read that one here.
    width = head_dim or config.head_dim
    theta = section.number("rope_theta")
    share = section.number("partial_rotary_factor", 1)
    if values.get("rope_type") == "proportional" and share <= 1:
        turned = 2 * int(share * width // 2)
        return Rope(
            theta, "proportional", factor=section.number("factor", 1), width=turned, head_dim=head_dim
        )
    rope = read_rope(ConfigReader({}), section, positions=config.max_positions, width=width)
    if share != 1 or rope.type == "longrope":
        raise UnsupportedSettingError(
            "a partial_rotary_factor or LongRoPE for one type of layer", "Use a model without it."
        )
    return replace(rope, head_dim=head_dim)


def read_rope(settings: ConfigReader, section: ConfigReader, *, positions: int, width: int) -> Rope:
    """Read the rotary settings in `section`, for a head of which `width` channels turn."""
    theta = section.number("rope_theta", settings.number("rope_theta", 10000.0))
    if theta <= 1:
        raise InputError(
            f"rope_theta in config.json is {theta}. Set it to the model's own, which is above 1."
        )
    kind = section.values.get("rope_type") or section.values.get("type") or "default"
    if kind in ("default", "dynamic"):  # Dynamic scaling starts only past max_position_embeddings.
        return Rope(theta)
    if kind == "linear":
        return Rope(theta, kind, factor=section.number("factor"))
    original_length = settings.count(_ORIGINAL_LENGTH, section.count(_ORIGINAL_LENGTH, positions))
    if kind == "llama3":
        return Rope(
            theta,
            kind,
            low=section.number("low_freq_factor"),
            high=section.number("high_freq_factor"),
            factor=section.number("factor"),
            original_length=original_length,
        )
    if kind == "longrope":
        return _long_rope(section, theta, positions=positions, original_length=original_length, width=width)
    if kind == "yarn":
        return _yarn(section, theta, positions=positions, original_length=original_length)
    raise UnsupportedSettingError(
        f"the RoPE type {kind!r}", "Use a model with default, linear, dynamic, llama3, yarn or longrope."
    )


def _long_rope(
    section: ConfigReader, theta: float, *, positions: int, original_length: int, width: int
) -> Rope:
    """Unless it is given, the attention factor is sqrt(1 + ln(factor) / ln(original_length))."""
    section.refuse("short_mscale", "long_mscale")
    pairs = width // 2
    factors = Annotated[list[PositiveNumber], Field(min_length=pairs, max_length=pairs)]
    short = section.get("short_factor", factors, wanted=f"{pairs} positive numbers")
    long = section.get("long_factor", factors, wanted=f"{pairs} positive numbers")
    factor = section.number("factor", positions / original_length)
    usual_attention_factor = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(original_length, 2)))
    return Rope(
        theta,
        "longrope",
        original_length=original_length,
        attention_factor=section.number("attention_factor", usual_attention_factor),
        short=tuple(short),
        long=tuple(long),
    )


def _yarn(section: ConfigReader, theta: float, *, positions: int, original_length: int) -> Rope:
    """Unless it is given, the attention factor is 1 + 0.1 ln(factor).

    DeepSeek's form is the ratio of two such terms, whose logarithms `mscale` and `mscale_all_dim` multiply.
    """
    factor = section.number("factor", positions / original_length)
    mscale = section.number("mscale") if section.values.get("mscale") else 0
    mscale_all_dim = section.number("mscale_all_dim") if section.values.get("mscale_all_dim") else 0
    growth = 0.1 * math.log(max(factor, 1))
    usual_attention_factor = 1 + growth
    if mscale and mscale_all_dim:
        usual_attention_factor = (1 + growth * mscale) / (1 + growth * mscale_all_dim)
    return Rope(
        theta,
        "yarn",
        factor=factor,
        original_length=original_length,
        low=section.number("beta_slow", 1),
        high=section.number("beta_fast", 32),
        attention_factor=section.number("attention_factor", usual_attention_factor),
        truncate=section.flag("truncate", True),
    )
