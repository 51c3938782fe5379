"""Granite with experts."""

from dataclasses import replace

from qtool.models.config import DecoderConfig
from qtool.models.config_reader import ConfigReader
from qtool.models.families.experts import ExpertsBlock, ExpertsLayout, expert_count
from qtool.models.families.llamas import granite
from qtool.models.families.viewed import ViewedFamily
from qtool.models.mixers.experts import Router


def granitemoe(settings: ConfigReader) -> DecoderConfig:
    config = granite(settings.with_values(mlp_bias=False))
    experts = ExpertsLayout(
        module="block_sparse_moe",
        count=expert_count(settings, "num_local_experts", default=8),
        intermediate=config.intermediate,
        router=Router(name="router.layer", top_k=settings.count("num_experts_per_tok", 2)),
    )
    return replace(config, block=ExpertsBlock(experts))


GRANITEMOE = ViewedFamily(
    granitemoe,
    "GraniteMoeForCausalLM",
    respellings={
        r"\.input_linear\.weight$": ".experts.gate_up_proj",
        r"\.output_linear\.weight$": ".experts.down_proj",
        r"\.router\.weight$": ".router.layer.weight",
    },
)
