"""Olmo 3, which normalizes each branch's output and not its input, and q and k across all their heads."""

from dataclasses import replace

from qtool.errors import InputError
from qtool.models.branch import Branch, Norm
from qtool.models.config import DecoderConfig
from qtool.models.config_reader import ConfigReader
from qtool.models.families.common import common, layer_windows, read_window
from qtool.models.families.rope_settings import read_layer_rope, sections_by_layer_type
from qtool.models.families.viewed import ViewedFamily
from qtool.models.rope_spellings import with_scaling
from qtool.models.structure import attention_of, mlp_of, stream_norm

_THETA = 500000.0


def _block(config: DecoderConfig, index: int) -> list[Branch]:
    block = f"model.layers.{index}"
    q_norm = Norm(f"{block}.self_attn.q_norm", config.heads * config.head_dim, eps=config.eps)
    k_norm = Norm(f"{block}.self_attn.k_norm", config.kv_heads * config.head_dim, eps=config.eps)
    attention = attention_of(config, index, None, q_norm=q_norm, k_norm=k_norm)
    return [
        Branch(None, attention, stream_norm(config, f"{block}.post_attention_layernorm")),
        Branch(None, mlp_of(config, index, None), stream_norm(config, f"{block}.post_feedforward_layernorm")),
    ]


def check_rope_is_by_layer_type(settings: ConfigReader) -> None:
    """Refuse the one `rope_parameters` for all blocks that early releases of transformers 5 saved.

    Those applied it to every block, and vLLM only to the blocks without a window. Later releases ignore it.
    """
    parameters = settings.section("rope_parameters").values
    kind = parameters.get("rope_type") or parameters.get("type") or "default"
    if kind != "default" or parameters.get("rope_theta", _THETA) != _THETA:
        raise InputError(
            "config.json has one rope_parameters for all layers of an Olmo 3, which transformers would "
            'ignore. Write it as {"full_attention": {...}, "sliding_attention": {...}}. In the published '
            "models, the first has all these settings, and the second only their rope_theta."
        )


def olmo3(settings: ConfigReader) -> DecoderConfig:
    """As in transformers, `rope_theta` and `rope_scaling` are only for the blocks that see the whole text."""
    check_rope_is_by_layer_type(settings)
    without_rope = settings.with_values(rope_scaling=None, rope_parameters=None)
    config = common(without_rope.with_defaults(rms_norm_eps=1e-5), default_positions=2048)
    full, sliding = sections_by_layer_type(settings)
    full = with_scaling(full, settings.section("rope_scaling").values)
    rope = read_layer_rope({"rope_theta": settings.number("rope_theta", _THETA)} | full, config)
    slides = [(index + 1) % 4 > 0 for index in range(config.layers)]
    windows = layer_windows(settings, read_window(settings), slides)
    bias = settings.flag("attention_bias")
    return replace(
        config,
        windows=windows,
        rope=rope,
        second_rope=read_layer_rope({"rope_theta": _THETA} | sliding, config),
        rope_choices=tuple(int(window > 0) for window in windows),
        qkv_bias=bias,
        output_bias=bias,
        qk_norm=True,
        block=_block,
    )


OLMO3 = ViewedFamily(olmo3, "Olmo3ForCausalLM")
