"""A family is a function from config.json to a DecoderConfig. Defaults are those of transformers."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from qtool.errors import InputError
from qtool.models.config import DecoderConfig, Rope

_REQUIRED: Any = object()


class _Fields:
    """Typed access to one JSON object of config.json."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values

    def get(self, key: str, default: Any, valid: Callable[[Any], bool], wanted: str) -> Any:
        value = self.values.get(key)
        if value is None and default is not _REQUIRED:
            return default
        if value is None or not valid(value):
            found = "is missing" if value is None else f"is {value!r}"
            raise InputError(f"{key} in config.json {found}. Set it to {wanted}.")
        return value

    def count(self, key: str, default: Any = _REQUIRED, least: int = 1) -> int:
        return self.get(key, default, lambda v: type(v) is int and v >= least, f"a whole number from {least}")

    def number(self, key: str, default: Any = _REQUIRED) -> float:
        return self.get(
            key, default, lambda v: type(v) in (int, float) and 0 < v < math.inf, "a positive number"
        )

    def flag(self, key: str, default: bool = False) -> bool:
        return self.get(key, default, lambda v: type(v) is bool, "true or false")

    def window(self) -> int:
        """An absent sliding_window is 4096, and a null one is none."""
        return self.count("sliding_window", 0 if "sliding_window" in self.values else 4096)


def _rope(fields: _Fields, positions: int) -> Rope:
    key = "rope_scaling" if fields.values.get("rope_scaling") else "rope_parameters"
    given = _Fields(fields.get(key, {}, lambda v: isinstance(v, dict), "an object"))
    if {fields.number("partial_rotary_factor", 1), given.number("partial_rotary_factor", 1)} != {1}:
        raise InputError(
            "config.json has a partial_rotary_factor, which qtool cannot run. Use another model."
        )
    theta = given.number("rope_theta", fields.number("rope_theta", 10000.0))
    if theta <= 1:
        raise InputError(
            f"rope_theta in config.json is {theta}. Set it to the model's own, which is above 1."
        )
    kind = given.values.get("rope_type") or given.values.get("type") or "default"
    if kind in ("default", "dynamic"):  # dynamic scaling starts only past max_position_embeddings
        return Rope(theta)
    if kind == "linear":
        return Rope(theta, kind, given.number("factor"))
    length_key = "original_max_position_embeddings"
    original = fields.count(length_key, given.count(length_key, positions))
    if kind == "llama3":
        low, high = given.number("low_freq_factor"), given.number("high_freq_factor")
        return Rope(theta, kind, given.number("factor"), original, low, high)
    if kind == "yarn":
        factor = given.number("factor", positions / original)
        mscale, every = (
            given.number(key) if given.values.get(key) else 0 for key in ("mscale", "mscale_all_dim")
        )
        stretch = 0.1 * math.log(max(factor, 1))
        gain = (1 + stretch * mscale) / (1 + stretch * every) if mscale and every else 1 + stretch
        low, high = given.number("beta_slow", 1), given.number("beta_fast", 32)
        gain = given.number("attention_factor", gain)
        return Rope(theta, kind, factor, original, low, high, given.flag("truncate", True), gain)
    raise InputError(
        f"config.json asks for the RoPE type {kind!r}, which qtool cannot run. "
        "Use a model with default, linear, dynamic, llama3 or yarn."
    )


def _common(
    fields: _Fields, positions: int, kv_heads: int | None, head_dim: int | None = None
) -> DecoderConfig:
    fields.get("hidden_act", "silu", lambda v: v in ("silu", "swish"), "silu, the only one that qtool runs")
    hidden, heads = fields.count("hidden_size"), fields.count("num_attention_heads")
    layers = fields.count("num_hidden_layers")
    positions = fields.count("max_position_embeddings", positions)
    rope = _rope(fields, positions)
    absent = "num_key_value_heads" not in fields.values
    config = DecoderConfig(
        family=fields.values["model_type"],
        vocab_size=fields.count("vocab_size"),
        hidden=hidden,
        intermediate=fields.count("intermediate_size"),
        layers=layers,
        heads=heads,
        kv_heads=fields.count("num_key_value_heads", kv_heads if absent and kv_heads else heads),
        head_dim=fields.count("head_dim", head_dim or hidden // heads),
        eps=fields.number("rms_norm_eps", 1e-6),
        rope=rope,
        max_positions=max(positions, int(rope.original_length * rope.factor) * (rope.type == "yarn")),
        tied=fields.flag("tie_word_embeddings"),
        windows=(0,) * layers,
    )
    if config.heads % config.kv_heads or config.head_dim % 2:
        raise InputError(
            "In config.json, num_key_value_heads must divide num_attention_heads, and head_dim must be even."
        )
    return config


def llama(fields: _Fields) -> DecoderConfig:
    bias = fields.flag("attention_bias")
    return replace(
        _common(fields, 2048, None), qkv_bias=bias, output_bias=bias, mlp_bias=fields.flag("mlp_bias")
    )


def mistral(fields: _Fields) -> DecoderConfig:
    config = _common(fields, 131072, 8)
    return replace(config, windows=_windows(fields, config.layers, fields.window(), 0))


def _windows(fields: _Fields, layers: int, window: int, first: int) -> tuple[int, ...]:
    names = ("full_attention", "sliding_attention")
    kinds = fields.get(
        "layer_types",
        [names[index >= first] for index in range(layers)],
        lambda v: isinstance(v, list) and len(v) == layers and all(kind in names for kind in v),
        "full_attention or sliding_attention for each layer",
    )
    return tuple(window if kind == "sliding_attention" else 0 for kind in kinds)


def _qwen(fields: _Fields, head_dim: int | None) -> DecoderConfig:
    config = _common(fields, 32768, 32, head_dim)
    window = fields.window() if fields.flag("use_sliding_window") else 0
    return replace(
        config, windows=_windows(fields, config.layers, window, fields.count("max_window_layers", 28, 0))
    )


def qwen2(fields: _Fields) -> DecoderConfig:
    return replace(_qwen(fields, None), qkv_bias=True)


def qwen3(fields: _Fields) -> DecoderConfig:
    bias = fields.flag("attention_bias")
    return replace(_qwen(fields, 128), qkv_bias=bias, output_bias=bias, qk_norm=True)


FAMILIES = {"llama": llama, "mistral": mistral, "qwen2": qwen2, "qwen3": qwen3}


def read_config(values: Mapping[str, Any]) -> DecoderConfig:
    family = values.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        raise InputError(
            f"config.json has the model_type {family!r}, an architecture that qtool does not know. "
            f"Use a model of one of these: {', '.join(FAMILIES)}."
        )
    return FAMILIES[family](_Fields(values))
