"""A model's settings and tensors in llama.cpp's terms. It fixes in code much that config.json can vary."""

import logging
import math
import re
from typing import Any

import torch
from torch import Tensor

from qtool.errors import InputError
from qtool.models.config import DecoderConfig
from qtool.models.rope import stretch_factors

log = logging.getLogger(__name__)

ARCHITECTURES = {
    **{name: name for name in ("llama", "qwen2", "qwen3", "gemma2", "phi3", "granite", "smollm3")},
    "mistral": "llama",
    "ministral": "llama",
    "gemma3_text": "gemma3",
}
METAS_ORDER = ("llama", "granite", "smollm3")
_PERIODS = {"gemma2": (2, 46), "gemma3": (6, 62)}  # of the layers without a window; and the 27B's depth
_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_up_proj": "ffn_up",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in ("q", "k", "v", "qkv")},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}


def architecture(c: DecoderConfig) -> str:
    if c.family not in ARCHITECTURES:
        raise InputError(f"qtool writes no GGUF of a {c.family} model. Export another format.")
    return ARCHITECTURES[c.family]


def tensor_name(c: DecoderConfig, name: str) -> str:
    found = re.fullmatch(r"(?:model\.layers\.(\d+)\.)?(.+)\.(\w+)", name)
    assert found
    names = _NAMES | {"post_attention_layernorm": "post_attention_norm" if c.post_norms else "ffn_norm"}
    return f"{f'blk.{found[1]}.' if found[1] else ''}{names[found[2]]}.{found[3]}"


def check(c: DecoderConfig, tied: bool) -> None:
    """Refuse what llama.cpp would load, and then run as another model."""
    name, rope, layers = architecture(c), c.rope, range(c.layers)
    ropes = {"llama": ["llama3"], "granite": ["llama3"], "phi3": ["longrope"]}.get(name, [])
    usual_yarn = (rope.low, rope.high, rope.truncate) == (1, 32, True) and math.isclose(
        rope.attention_factor, 1 + 0.1 * math.log(max(rope.factor, 1))
    )
    faults = {
        f"this RoPE ({rope.type})": rope.type not in ["default", "linear", *ropes, *["yarn"] * usual_yarn],
        "these biases": (c.output_bias or c.mlp_bias) and name not in ("llama", "granite"),
        "this head_dim": c.heads * c.head_dim != c.hidden and name in ("qwen2", "phi3"),
        "these no_rope_layers": name == "smollm3" and c.rope_choices != tuple(i % 4 == 3 for i in layers),
        "a head apart from the embedding": name == "gemma2" and not tied,
    }
    if name in _PERIODS:
        period, largest = _PERIODS[name]
        gain = (c.head_dim * c.heads / c.hidden) ** 0.5 if c.layers == largest else 1
        faults |= {
            "these layer_types": [w > 0 for w in c.windows] != [(i + 1) % period > 0 for i in layers],
            "this query_pre_attn_scalar": not math.isclose(c.attention_gain, gain),
            "a stretched local RoPE": c.second_rope is not None and c.second_rope.type != "default",
            "no soft caps": name == "gemma2" and not (c.attention_cap and c.logit_cap),
        }
    if fault := next((what for what, found in faults.items() if found), None):
        raise InputError(f"llama.cpp cannot run a {c.family} model with {fault}. Export another format.")


def write_settings(writer: Any, library: Any, c: DecoderConfig, config: dict[str, Any]) -> None:
    name, rope, length = architecture(c), c.rope, c.max_positions
    window = max(c.windows)
    if name in _PERIODS:
        writer.add_sliding_window(window)
    elif 0 < window < length:
        log.warning(
            "llama.cpp has no sliding window for this family, so the file's context is %d tokens.", window
        )
        length = window
    share = config.get("residual_multiplier", 1) if name == "granite" else 1
    writer.add_context_length(length)
    writer.add_embedding_length(c.hidden)
    writer.add_feed_forward_length(c.intermediate)
    writer.add_block_count(c.layers)
    writer.add_head_count(c.heads)
    writer.add_head_count_kv(c.kv_heads)
    writer.add_key_length(c.head_dim)
    writer.add_value_length(c.head_dim)
    writer.add_vocab_size(c.vocab_size)
    writer.add_layer_norm_rms_eps(c.eps * share**2)
    writer.add_rope_dimension_count(rope.width or c.head_dim)
    writer.add_rope_freq_base(rope.theta)
    if rope.type in ("linear", "yarn"):
        writer.add_rope_scaling_type(library.RopeScalingType(rope.type))
        writer.add_rope_scaling_factor(rope.factor)
    if rope.type in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(rope.original_length)
    if rope.type == "longrope":
        writer.add_rope_scaling_attn_factors(rope.attention_factor)
    if name == "gemma3" and c.second_rope:
        writer.add_rope_freq_base_swa(c.second_rope.theta)
    if c.attention_cap:
        writer.add_attn_logit_softcapping(c.attention_cap)
    if c.logit_cap:
        writer.add_final_logit_softcapping(c.logit_cap)
    if name == "granite":
        writer.add_residual_scale(share)
        writer.add_embedding_scale(c.embedding_gain * share)
        writer.add_attention_scale(c.attention_gain / c.head_dim**0.5)
        writer.add_logit_scale(1 / c.logit_gain)


def rope_tensors(c: DecoderConfig) -> dict[str, Tensor]:
    if c.rope.type == "longrope":
        factors = {"long": c.rope.long, "short": c.rope.short}
        return {
            f"rope_factors_{name}.weight": torch.tensor(each, dtype=torch.float32)
            for name, each in factors.items()
        }
    return {"rope_freqs.weight": stretch_factors(c.rope, c.head_dim)} if c.rope.type == "llama3" else {}
