"""From config.json's rotary settings to a `Rope`."""

import math
from typing import Annotated

from pydantic import Field

from qtool.errors import InputError
from qtool.models.config import Rope
from qtool.models.config_reader import ConfigReader, PositiveNumber, UnsupportedSettingError

_ORIGINAL_LENGTH = "original_max_position_embeddings"


def rope_section(settings: ConfigReader) -> ConfigReader:
    """Return the object that holds the rotary settings, under either of its names."""
    key = "rope_scaling" if settings.values.get("rope_scaling") else "rope_parameters"
    section = settings.section(key)
    if section.values.keys() & {"full_attention", "sliding_attention"}:
        raise InputError(
            f"{key} in config.json has settings for each type of layer, which qtool runs only in "
            "Gemma 3's rope_parameters. Give one setting for all layers."
        )
    return section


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
