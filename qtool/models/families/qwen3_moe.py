"""Qwen3 with experts."""

from dataclasses import replace

from qtool.models.config import DecoderConfig
from qtool.models.config_reader import ConfigReader
from qtool.models.families.common import common, read_window, same_windows
from qtool.models.families.experts import ExpertsBlock, ExpertsLayout, expert_count
from qtool.models.families.viewed import ViewedFamily
from qtool.models.mixers.experts import Router


def qwen3_moe(settings: ConfigReader) -> DecoderConfig:
    settings = settings.with_defaults(intermediate_size=6144)
    config = common(settings, default_positions=32768, default_kv_heads=4)
    experts = ExpertsLayout(
        count=expert_count(settings, "num_local_experts", "num_experts", default=128),
        intermediate=settings.count("moe_intermediate_size", 768),
        router=Router(
            name="gate",
            top_k=settings.count("num_experts_per_tok", 8),
            normalize=settings.flag("norm_topk_prob"),
        ),
    )
    period = settings.count("decoder_sparse_step", 1)
    listed = settings.get("mlp_only_layers", list[int], wanted="a list of layers' indices", default=[])
    dense = frozenset(index for index in range(config.layers) if index in listed or (index + 1) % period)
    window = read_window(settings) if settings.flag("use_sliding_window") else 0
    bias = settings.flag("attention_bias")
    return replace(
        config,
        windows=same_windows(settings, window, config.layers),
        qkv_bias=bias,
        output_bias=bias,
        qk_norm=True,
        block=ExpertsBlock(experts, dense_blocks=dense),
    )


QWEN3_MOE = ViewedFamily(qwen3_moe, "Qwen3MoeForCausalLM")
