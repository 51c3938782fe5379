"""Mixtral: a Mistral with experts."""

from dataclasses import replace

from qtool.models.config import DecoderConfig
from qtool.models.config_reader import ConfigReader
from qtool.models.families.common import common, same_windows
from qtool.models.families.experts import ExpertsBlock, ExpertsLayout, expert_count
from qtool.models.families.viewed import ViewedFamily
from qtool.models.mixers.experts import Router


def mixtral(settings: ConfigReader) -> DecoderConfig:
    settings = settings.with_defaults(rope_theta=1e6, rms_norm_eps=1e-5)
    config = common(settings, default_positions=131072, default_kv_heads=8)
    experts = ExpertsLayout(
        module="block_sparse_moe",
        count=expert_count(settings, "num_experts", "num_local_experts", default=8),
        intermediate=config.intermediate,
        router=Router(name="gate", top_k=settings.count("num_experts_per_tok", 2)),
        linear_names=("w1", "w3", "w2"),
    )
    windows = same_windows(settings, settings.count("sliding_window", 0), config.layers)
    return replace(config, windows=windows, block=ExpertsBlock(experts))


# transformers' modules have the first of these spellings, and llm-compressor writes the others.
MIXTRAL = ViewedFamily(
    mixtral,
    "MixtralForCausalLM",
    respellings={
        r"\.mlp\.": ".block_sparse_moe.",
        r"(?<=\d)\.gate_proj\.": ".w1.",
        r"(?<=\d)\.up_proj\.": ".w3.",
        r"(?<=\d)\.down_proj\.": ".w2.",
    },
)
