"""Ministral 3: a Mistral whose queries grow with their position."""

from dataclasses import dataclass, replace

from qtool.models.branch import Branch
from qtool.models.config import DecoderConfig
from qtool.models.config_reader import ConfigReader
from qtool.models.families.common import common, same_windows
from qtool.models.families.experts import feed_forward
from qtool.models.families.rope_settings import rope_section, with_default_rope
from qtool.models.families.viewed import ViewedFamily
from qtool.models.structure import attention_of, stream_norm

_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


@dataclass(frozen=True)
class _Block:
    query_growth: tuple[float, int]

    def __call__(self, config: DecoderConfig, index: int) -> list[Branch]:
        norm = stream_norm(config, f"model.layers.{index}.input_layernorm")
        attention = attention_of(config, index, norm, query_growth=self.query_growth)
        return [Branch(norm, attention), feed_forward(config, index, experts=None)]


def ministral3(settings: ConfigReader) -> DecoderConfig:
    settings = with_default_rope(settings.with_defaults(rms_norm_eps=1e-5, head_dim=128), _ROPE)
    config = common(settings, default_positions=262144, default_kv_heads=8)
    config = replace(
        config, windows=same_windows(settings, settings.count("sliding_window", 0), config.layers)
    )
    rope = rope_section(settings)
    if not rope.values.get("llama_4_scaling_beta"):
        return config
    length = config.rope.original_length or rope.count("original_max_position_embeddings")
    return replace(config, block=_Block(query_growth=(rope.number("llama_4_scaling_beta"), length)))


MINISTRAL3 = ViewedFamily(ministral3, "Ministral3ForCausalLM")
