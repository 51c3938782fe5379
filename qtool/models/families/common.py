"""The settings that every family has."""

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field

from qtool.errors import InputError
from qtool.models.config import DecoderConfig, Rope
from qtool.models.config_reader import ConfigReader, UnsupportedSettingError
from qtool.models.families.rope_settings import read_rope, rope_section
from qtool.system import input_limits

_DEFAULT_WINDOW = 4096
MOST_TAPS = 64  # A short convolution sees three or four tokens.


def common(
    settings: ConfigReader,
    *,
    default_positions: int,
    default_kv_heads: int | None = None,
    default_head_dim: int | None = None,
    partial_rotary: bool = False,
) -> DecoderConfig:
    """Read a plain Llama, which a family then changes. `partial_rotary` lets only part of a head turn."""
    settings.require_activation("hidden_act", "silu", "swish")
    hidden = settings.count("hidden_size", most=input_limits.WIDTH)
    heads = settings.count("num_attention_heads", most=input_limits.WIDTH)
    layers = settings.count("num_hidden_layers", most=input_limits.LAYERS)
    positions = settings.count("max_position_embeddings", default_positions)
    settings.refuse("attention_chunk_size", "per_layer_config", "use_bidirectional_attention")
    only_true = Annotated[bool, Field(ge=True)]  # Literal[True] would also accept 1.
    settings.get("is_causal", only_true, wanted="true, since qtool runs only causal models", default=True)
    head_dim = settings.count(
        "head_dim", default_head_dim or hidden // heads, most=input_limits.WIDTH // heads
    )
    rope = _read_main_rope(settings, positions=positions, head_dim=head_dim, partial_rotary=partial_rotary)
    if rope.type == "yarn":
        positions = max(positions, int(rope.original_length * rope.factor))

    # As in transformers, an absent count is the family's default, and a null one gives each head its own.
    if "num_key_value_heads" in settings.values or default_kv_heads is None:
        default_kv_heads = heads
    config = DecoderConfig(
        family=settings.values["model_type"],
        vocab_size=settings.count("vocab_size", most=input_limits.VOCABULARY),
        hidden=hidden,
        intermediate=settings.count("intermediate_size", most=input_limits.WIDTH),
        layers=layers,
        heads=heads,
        kv_heads=settings.count("num_key_value_heads", default_kv_heads),
        head_dim=head_dim,
        eps=settings.number("rms_norm_eps", 1e-6),
        rope=rope,
        max_positions=positions,
        tied=settings.flag("tie_word_embeddings"),
        windows=(0,) * layers,
    )
    if config.heads % config.kv_heads or config.head_dim % 2 or not config.head_dim:
        raise InputError(
            "In config.json, num_key_value_heads must divide num_attention_heads, and head_dim must be even."
        )
    return config


def _read_main_rope(settings: ConfigReader, *, positions: int, head_dim: int, partial_rotary: bool) -> Rope:
    section = rope_section(settings)
    turned_share = section.number("partial_rotary_factor", settings.number("partial_rotary_factor", 1))
    if turned_share == 1:
        return read_rope(settings, section, positions=positions, width=head_dim)
    width = int(head_dim * turned_share)
    if not partial_rotary or width not in range(2, head_dim, 2):
        raise InputError(
            "config.json has a partial_rotary_factor, which qtool cannot run. Use another model."
        )
    return replace(read_rope(settings, section, positions=positions, width=width), width=width)


def read_window(settings: ConfigReader) -> int:
    """Return `sliding_window`. An absent one is transformers' default, and a null one is 0, for none."""
    return settings.count("sliding_window", 0 if "sliding_window" in settings.values else _DEFAULT_WINDOW)


def blocks_of_type(settings: ConfigReader, layer_type: str, usual: list[bool]) -> tuple[bool, ...]:
    """Tell which blocks have this type and not full attention. `usual` says so, unless `layer_types` does."""
    either = Literal["full_attention", layer_type]  # type: ignore[valid-type]
    layer_types = settings.get(
        "layer_types",
        Annotated[list[either], Field(min_length=len(usual), max_length=len(usual))],
        wanted=f"full_attention or {layer_type} for each layer",
        default=None,
    )
    return tuple(usual if layer_types is None else (kind == layer_type for kind in layer_types))


def layer_windows(settings: ConfigReader, window: int, sliding: list[bool]) -> tuple[int, ...]:
    """Return each block's window. `sliding` says which blocks have one, unless `layer_types` does."""
    return tuple(window if slides else 0 for slides in blocks_of_type(settings, "sliding_attention", sliding))


def same_windows(settings: ConfigReader, window: int, layers: int) -> tuple[int, ...]:
    """Return each block's window, for a family whose masks in transformers take no heed of `layer_types`."""
    windows = (window,) * layers
    if layer_windows(settings, window, [True] * layers) != windows:
        raise UnsupportedSettingError("a window in only some layers of this family", "Delete layer_types.")
    return windows
