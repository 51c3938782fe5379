"""gpt-oss: experts with biases and a clamped gate, and attention with sinks."""

from dataclasses import replace

from qtool.models.config import DecoderConfig
from qtool.models.config_reader import ConfigReader
from qtool.models.families.common import common, layer_windows
from qtool.models.families.experts import ExpertsBlock, ExpertsLayout, expert_count
from qtool.models.families.rope_settings import with_default_rope
from qtool.models.families.viewed import ViewedFamily
from qtool.models.mixers.experts import Clamp, Router

_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def gpt_oss(settings: ConfigReader) -> DecoderConfig:
    settings = settings.with_defaults(rope_theta=150000.0, rms_norm_eps=1e-5, head_dim=64, sliding_window=128)
    settings = with_default_rope(settings, _ROPE).with_values(hidden_act=None)  # The experts do not read it.
    config = common(settings, default_positions=131072, default_kv_heads=8)
    experts = ExpertsLayout(
        count=expert_count(settings, "num_experts", "num_local_experts", default=128),
        intermediate=config.intermediate,
        router=Router(name="router", top_k=settings.count("num_experts_per_tok", 4), bias=True),
        clamp=Clamp(alpha=settings.number("swiglu_alpha", 1.702), limit=settings.number("swiglu_limit", 7.0)),
        bias=True,
    )
    sliding = [index % 2 == 0 for index in range(config.layers)]
    bias = settings.flag("attention_bias", True)
    return replace(
        config,
        windows=layer_windows(settings, settings.count("sliding_window", 0), sliding),
        qkv_bias=bias,
        output_bias=bias,
        block=ExpertsBlock(experts, sinks=True),
    )


GPT_OSS = ViewedFamily(gpt_oss, "GptOssForCausalLM", interleaved_experts=True)
