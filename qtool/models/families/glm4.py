"""GLM-4, which normalizes each branch's output too, and turns neighbouring channels in half of a head."""

from dataclasses import replace

from qtool.models.branch import Branch
from qtool.models.config import DecoderConfig
from qtool.models.config_reader import ConfigReader
from qtool.models.families.common import common
from qtool.models.families.viewed import ViewedFamily
from qtool.models.structure import attention_of, mlp_of, stream_norm


def _block(config: DecoderConfig, index: int) -> list[Branch]:
    block = f"model.layers.{index}"
    attention_norm = stream_norm(config, f"{block}.input_layernorm")
    mlp_norm = stream_norm(config, f"{block}.post_attention_layernorm")
    attention = attention_of(config, index, attention_norm)
    mlp = mlp_of(config, index, mlp_norm, stacked=True)
    return [
        Branch(attention_norm, attention, stream_norm(config, f"{block}.post_self_attn_layernorm")),
        Branch(mlp_norm, mlp, stream_norm(config, f"{block}.post_mlp_layernorm")),
    ]


def glm4(settings: ConfigReader) -> DecoderConfig:
    config = common(
        settings.with_defaults(partial_rotary_factor=0.5, rms_norm_eps=1.5625e-7),
        default_positions=131072,
        default_kv_heads=2,
        default_head_dim=128,
        partial_rotary=True,
    )
    return replace(
        config,
        rope=replace(config.rope, interleaved=True),
        qkv_bias=settings.flag("attention_bias", True),
        post_norms=True,
        block=_block,
    )


GLM4 = ViewedFamily(glm4, "Glm4ForCausalLM")
