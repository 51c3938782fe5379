"""A GGUF's rotary settings, as config.json's `rope_parameters`.

Some are keys, and some are tensors of the factors by which each pair's frequency is divided.
"""

import math
from typing import Any

import numpy as np

from qtool.errors import InputError
from qtool.formats.gguf.foreign.settings import Settings, lacking, shortest

FACTORS = "rope_freqs.weight"
LONG_FACTORS = "rope_factors_long.weight"
SHORT_FACTORS = "rope_factors_short.weight"
TENSORS = (FACTORS, LONG_FACTORS, SHORT_FACTORS)
NEVER_TURNS = 1e30
"""A frequency that is divided by this is as good as zero."""

_ORIGINAL_LENGTH = "original_max_position_embeddings"
_LLAMA3_LENGTH = 8192
_TOLERANCE = 1e-5


def rope_parameters(settings: Settings, head_dim: int) -> dict[str, Any]:
    theta = settings.number("rope.freq_base", 10000.0)
    width = settings.count("rope.dimension_count", head_dim)
    parameters = {"rope_type": "default", "rope_theta": theta} | _scaling(settings)
    if width != head_dim:
        parameters["partial_rotary_factor"] = _share(width, head_dim)

    present = [name for name in TENSORS if name in settings.header.entries]
    if present and parameters["rope_type"] != "default":
        raise lacking(settings.header, f"{present[0]} beside another scaling of RoPE")
    if present == [LONG_FACTORS, SHORT_FACTORS]:
        return parameters | _long_rope(settings, width)
    if settings.number("rope.scaling.attn_factor", 1) != 1 and parameters["rope_type"] != "yarn":
        raise settings.refusal("rope.scaling.attn_factor")
    if present == [FACTORS]:
        factors = _factors(settings, FACTORS, width)
        if settings.architecture == "gemma4":
            return parameters | _proportional(settings, factors)
        return parameters | _llama3(settings, factors, theta)
    if present:
        raise _unknown_factors(settings, present[0])
    return parameters


def _share(width: int, head_dim: int) -> float:
    """Return the share of a head that turns. Loaders multiply by it and round down."""
    share = width / head_dim
    return share if int(head_dim * share) == width else math.nextafter(share, 1)


def original_length(settings: Settings) -> int:
    return settings.count("rope.scaling.original_context_length", 0) or settings.count("context_length")


def _scaling(settings: Settings) -> dict[str, Any]:
    kind = settings.get("rope.scaling.type", str, "linear")
    factor = settings.number("rope.scaling.factor", settings.number("rope.scale_linear", 0)) or 1.0
    length = original_length(settings)
    if kind == "yarn":
        return _yarn(settings, factor) | {_ORIGINAL_LENGTH: length}
    if kind not in ("none", "linear", "longrope"):
        raise settings.refusal("rope.scaling.type")
    return {} if kind == "none" or factor == 1 else {"rope_type": "linear", "factor": factor}


def _yarn(settings: Settings, factor: float) -> dict[str, Any]:
    parameters: dict[str, Any] = {
        "rope_type": "yarn",
        "factor": factor,
        "beta_fast": settings.number("rope.scaling.yarn_beta_fast", 32),
        "beta_slow": settings.number("rope.scaling.yarn_beta_slow", 1),
    }
    # No published gpt-oss rounds the ends of the ramp, and only recent files say so.
    if not settings.flag("rope.scaling.yarn_truncate", settings.architecture != "gpt-oss"):
        parameters["truncate"] = False
    settings.require("rope.scaling.yarn_ext_factor", 1)

    growth = 0.1 * math.log(max(factor, 1))
    scale = (1 + growth) * settings.number("rope.scaling.attn_factor", 1)
    if settings.architecture == "mistral3":
        scale /= 1 + growth * settings.number("rope.scaling.yarn_log_multiplier", 0)
    # The converter also fills this key from an `attn_factor`, which transformers and llama.cpp both ignore.
    stated = settings.number("rope.scaling.yarn_attn_factor", 0)
    if stated and settings.architecture == "olmo2":
        scale = stated
    if not math.isclose(scale, 1 + growth, rel_tol=1e-6):
        parameters["attention_factor"] = shortest(scale)
    return parameters


def _unknown_factors(settings: Settings, name: str) -> InputError:
    return lacking(settings.header, f"rotary factors in {name} that no type of RoPE gives")


def _factors(settings: Settings, name: str, width: int) -> np.ndarray:
    entry = settings.header.entries[name]
    if entry.kind != "F32" or entry.shape != (width // 2,):
        raise _unknown_factors(settings, name)
    factors = np.fromfile(entry.file, np.float32, count=width // 2, offset=entry.start)
    if not (np.isfinite(factors) & (factors > 0)).all():
        raise _unknown_factors(settings, name)
    return factors.astype(np.float64)


def _long_rope(settings: Settings, width: int) -> dict[str, Any]:
    return {
        "rope_type": "longrope",
        "long_factor": list(map(shortest, _factors(settings, LONG_FACTORS, width))),
        "short_factor": list(map(shortest, _factors(settings, SHORT_FACTORS, width))),
        "attention_factor": settings.number("rope.scaling.attn_factor", 1),
        _ORIGINAL_LENGTH: original_length(settings),
    }


def _proportional(settings: Settings, factors: np.ndarray) -> dict[str, Any]:
    """The first pairs share one factor, and the others do not turn."""
    turning = int((factors < NEVER_TURNS / 2).sum())
    if not turning or (factors[:turning] != factors[0]).any():
        raise _unknown_factors(settings, FACTORS)
    parameters = {"rope_type": "proportional", "partial_rotary_factor": _share(turning, len(factors))}
    return parameters if factors[0] == 1 else parameters | {"factor": shortest(factors[0])}


def _llama3(settings: Settings, factors: np.ndarray, theta: float) -> dict[str, Any]:
    """Find the settings of Llama 3's RoPE that give these factors.

    With t the turns that a pair makes over the original length, its factor f has
    1 / f = (1 - s) / factor + s, where s = clip((t - low) / (high - low), 0, 1).
    """
    factor = factors.max()
    if (factors == 1).all():
        return {}
    if factor <= 1 or theta <= 1:
        raise _unknown_factors(settings, FACTORS)
    length = min(_LLAMA3_LENGTH, settings.count("context_length") // 2 or 1)
    turns = length / (2 * math.pi) * theta ** -(np.arange(len(factors)) / len(factors))
    shares = (1 / factors - 1 / factor) / (1 - 1 / factor)
    low, high = _ramp_ends(turns, shares)
    # The first that fits is taken, so Llama's own round numbers come back.
    for digits in (2, 4, 12):
        near_low, near_high = (float(f"{end:.{digits}g}") for end in (low, high))
        if not 0 < near_low < near_high:
            continue
        fitted = np.clip((turns - near_low) / (near_high - near_low), 0, 1)
        if np.allclose(((1 - fitted) / factor + fitted) * factors, 1, rtol=_TOLERANCE):
            return {
                "rope_type": "llama3",
                "factor": shortest(factor),
                "low_freq_factor": near_low,
                "high_freq_factor": near_high,
                _ORIGINAL_LENGTH: length,
            }
    raise _unknown_factors(settings, FACTORS)


def _ramp_ends(turns: np.ndarray, shares: np.ndarray) -> tuple[float, float]:
    """Return the turns at which a line through the pairs on the ramp reaches 0 and 1."""
    on_ramp = (shares > 0) & (shares < 1)
    if on_ramp.sum() > 1:
        slope, intercept = np.polyfit(turns[on_ramp], shares[on_ramp], 1)
        return -intercept / slope, (1 - intercept) / slope
    # Many lines fit. The steepest step between neighbouring pairs gives one of them.
    slopes = np.diff(shares) / np.diff(turns)
    if not (slopes > 0).any():  # Every pair has the same factor.
        return turns[0], 2 * turns[0]
    steepest = slopes.argmax()
    low = turns[steepest] - shares[steepest] / slopes[steepest]
    return low, low + 1 / slopes[steepest]
