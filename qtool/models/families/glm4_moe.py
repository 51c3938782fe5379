"""GLM-4.5 and its successors: a sigmoid router that chooses among groups, and a shared expert."""

from dataclasses import replace

from qtool.models.config import DecoderConfig
from qtool.models.config_reader import ConfigReader
from qtool.models.families.common import common
from qtool.models.families.experts import ExpertsBlock, ExpertsLayout, expert_count
from qtool.models.families.viewed import ViewedFamily
from qtool.models.mixers.experts import Router, SharedExpert


def glm4_moe(settings: ConfigReader) -> DecoderConfig:
    settings = settings.with_defaults(partial_rotary_factor=0.5, rms_norm_eps=1e-5)
    config = common(settings, default_positions=131072, default_kv_heads=8, partial_rotary=True)
    intermediate = settings.count("moe_intermediate_size", 1408)
    shared_width = intermediate * settings.count("n_shared_experts", 1)
    experts = ExpertsLayout(
        count=expert_count(settings, "num_local_experts", "n_routed_experts", default=128),
        intermediate=intermediate,
        router=Router(
            name="gate",
            top_k=settings.count("num_experts_per_tok", 8),
            scoring="sigmoid",
            normalize=settings.flag("norm_topk_prob", True),
            choice_bias="gate.e_score_correction_bias",
            groups=settings.count("n_group", 1),
            top_groups=settings.count("topk_group", 1),
            scale=settings.number("routed_scaling_factor", 1.0),
        ),
        shared=SharedExpert(name="shared_experts", intermediate=shared_width),
    )
    first_sparse = settings.count("first_k_dense_replace", 1, least=0)
    return replace(
        config,
        qkv_bias=settings.flag("attention_bias"),
        qk_norm=settings.flag("use_qk_norm"),
        block=ExpertsBlock(experts, dense_blocks=frozenset(range(min(first_sparse, config.layers)))),
    )


GLM4_MOE = ViewedFamily(glm4_moe, "Glm4MoeForCausalLM")
