"""Tiny checkpoints of the families that transformers' modules quantize and qtool's own decoder runs.

Each config.json is spelled as the family's published ones are. transformers writes the tensors, and is the
judge. Every linear's width is a multiple of 32, and every window is shorter than `tiny.IDS`.
"""

import copy
import json
import re

import torch

from tests.helpers import architectures, tiny

_SIZES = {
    "vocab_size": 512,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": tiny.END,
}
_HEAD = {"head_dim": 32}
_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32}
_QWEN3_MOE = _HEAD | {
    "model_type": "qwen3_moe",
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "norm_topk_prob": True,
    "rope_theta": 1e6,
}
_QWEN3_5 = _HEAD | {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "attn_output_gate": True,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e3,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [2, 1, 1],
    },
}
_QWEN3_5_MOE = _QWEN3_5 | {
    "model_type": "qwen3_5_moe_text",
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 96,
}
_GEMMA4 = {
    "model_type": "gemma4_text",
    "head_dim": 32,
    "global_head_dim": 64,
    "sliding_window": 9,
    "final_logit_softcapping": 5.0,
    "pad_token_id": 0,
    "vocab_size_per_layer_input": 512,
}
# As Gemma 4 E2B, this has per-layer embeddings, and later blocks that read earlier ones' keys and values.
_SMALL_GEMMA4 = _GEMMA4 | {
    "num_hidden_layers": 5,
    "layer_types": [f"{kind}_attention" for kind in ("sliding", "sliding", "full", "sliding", "full")],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
}
# As Gemma 4 31B, this has neither. Its global blocks have fewer key heads, and project no values.
_LARGE_GEMMA4 = _GEMMA4 | {
    "layer_types": ["sliding_attention", "full_attention"],
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "hidden_size_per_layer_input": 0,
}
_MINISTRAL3 = _HEAD | {
    "model_type": "ministral3",
    "rope_parameters": _YARN
    | {"type": "yarn", "rope_theta": 1e6, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5}
    | {"factor": 16.0, "original_max_position_embeddings": 16},
}
_LFM2 = {
    "model_type": "lfm2",
    "num_hidden_layers": 3,
    "hidden_size": 128,
    "full_attn_idxs": [1],
    "block_ff_dim": 224,
    "block_multiple_of": 32,
    "rope_theta": 1e6,
}
TEXT_MODELS = {
    "granitemoe": {
        "model_type": "granitemoe",
        "hidden_size": 128,
        "intermediate_size": 64,
        "num_local_experts": 6,
        "num_experts_per_tok": 3,
        "embedding_multiplier": 0.5,
        "residual_multiplier": 0.22,
        "attention_multiplier": 0.1,
        "logits_scaling": 2.0,
        "rms_norm_eps": 1e-3,
        "rope_theta": 1.5e6,
        "tie_word_embeddings": True,
    },
    "qwen3_moe": _QWEN3_MOE,
    "qwen3_moe_mixed": _QWEN3_MOE
    | {"norm_topk_prob": False, "mlp_only_layers": [0], "use_sliding_window": True, "sliding_window": 9},
    "mixtral": _HEAD
    | {"model_type": "mixtral", "num_local_experts": 6, "num_experts_per_tok": 2, "sliding_window": 9},
    "gpt_oss": _HEAD
    | {
        "model_type": "gpt_oss",
        "intermediate_size": 64,
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "sliding_window": 9,
        "swiglu_limit": 7.0,
        "rope_theta": 150000,
        "rope_scaling": _YARN | {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False},
    },
    "glm4_moe": _HEAD
    | {
        "model_type": "glm4_moe",
        "num_hidden_layers": 3,
        "attention_bias": True,
        "use_qk_norm": True,
        "partial_rotary_factor": 0.5,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 32,
        "n_routed_experts": 12,
        "n_shared_experts": 2,
        "n_group": 4,
        "topk_group": 2,
        "num_experts_per_tok": 3,
        "routed_scaling_factor": 2.5,
        "num_nextn_predict_layers": 1,
    },
    "qwen3_5_text": _QWEN3_5 | {"tie_word_embeddings": True},
    "qwen3_5_moe_text": _QWEN3_5_MOE,
    "lfm2": _LFM2,
    "lfm2_biased": _LFM2
    | {"full_attn_idxs": None, "layer_types": ["conv", "full_attention", "conv"]}
    | {"conv_bias": True, "conv_L_cache": 4, "block_auto_adjust_ff_dim": False, "tie_embedding": False},
    "gemma4_text": _SMALL_GEMMA4,
    "gemma4_text_k_eq_v": _LARGE_GEMMA4,
    "ministral3": _MINISTRAL3,
    "olmo3": {
        "model_type": "olmo3",
        "hidden_size": 128,
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 9,
        "rope_theta": 500000,
        "rope_scaling": _YARN | {"attention_factor": 1.2, "beta_fast": 32, "beta_slow": 1},
    },
    "glm4": _HEAD | {"model_type": "glm4", "partial_rotary_factor": 0.5, "attention_bias": True},
}

_TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOWER = {
    "depth": 1,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_heads": 2,
    "out_hidden_size": 96,
    "patch_size": 4,
    "num_position_embeddings": 16,
}
_GEMMA4_TOWER = _TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16}
_PIXTRAL = _TOWER | {"model_type": "pixtral", "head_dim": 16, "image_size": 8, "patch_size": 4}
# Each wrapper has its text model's settings, and then its own.
WRAPPERS = {
    "qwen3_5": (_QWEN3_5, {"model_type": "qwen3_5", "vision_config": _QWEN_TOWER}),
    "qwen3_5_moe": (_QWEN3_5_MOE, {"model_type": "qwen3_5_moe", "vision_config": _QWEN_TOWER}),
    "gemma4": (_SMALL_GEMMA4, {"model_type": "gemma4", "vision_config": _GEMMA4_TOWER}),
    "mistral3": (
        _HEAD | {"model_type": "mistral", "sliding_window": None, "rope_theta": 1e9},
        {"model_type": "mistral3", "vision_config": _PIXTRAL, "image_token_index": 510}
        | {"tie_word_embeddings": False},
    ),
    "mistral3_ministral3": (
        _MINISTRAL3 | {"tie_word_embeddings": True},
        {"model_type": "mistral3", "vision_config": _PIXTRAL, "image_token_index": 510},
    ),
}
NAMES = (*TEXT_MODELS, *WRAPPERS)
# These differ from the wrappers above only in their configs and their towers.
OTHER_WRAPPERS = {
    "lfm2_vl": (_LFM2, {"model_type": "lfm2_vl", "vision_config": _TOWER, "projector_hidden_size": 32}),
    "gemma4_unified": (
        _LARGE_GEMMA4 | {"model_type": "gemma4_unified_text"},
        {"model_type": "gemma4_unified"},
    ),
}


def config_of(name, **changes):
    """Return a config.json. The changes are to its text model's settings."""
    if name in TEXT_MODELS:
        return copy.deepcopy(_SIZES | TEXT_MODELS[name] | changes)
    text, whole = (WRAPPERS | OTHER_WRAPPERS)[name]
    return copy.deepcopy(whole | {"text_config": _SIZES | text | changes})


def _auto_class(config):
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    return AutoModelForImageTextToText if "text_config" in config else AutoModelForCausalLM


def _values(name, start, *, family, generator):
    """Return a tensor under which its part of the model matters. `start` is transformers' own."""
    noise = torch.randn(start.shape, generator=generator)
    if re.search(r"norm\w*\.weight$", name):
        values = start + 0.3 * noise
        if family.startswith("gemma4") and name.endswith("q_norm.weight"):
            return values * 0.25  # Its scores are not divided by the root of the head's size.
        values[3] += 2  # This is an outlier channel.
        return values
    if name.endswith("layer_scalar"):
        return 0.7 + 0.15 * noise
    if name.endswith("A_log"):  # The heads range from a long memory to almost none.
        return torch.linspace(-4, 1, len(start)) + 0.2 * noise
    if name.endswith(("sinks", "dt_bias")):
        return 2 * noise
    if name.endswith("e_score_correction_bias"):
        return 0.2 * noise
    if name.endswith("bias"):
        return noise * (2 if "k_proj" in name else 0.3)
    if "embed_tokens" in name:
        return noise * 0.3
    if start.dim() < 2:
        return start + 0.2 * noise
    if family == "gpt_oss" and start.dim() == 3:  # Some gates must pass the limit at which they are clamped.
        return noise * start.shape[1] ** -0.5 * (3.5 if "gate_up" in name else 0.08)
    is_sharp = re.search(r"(q_proj|k_proj|router|\.gate|experts\.\w+|in_proj_[ab])(\.weight)?$", name)
    values = noise * start.shape[-1] ** -0.5 * (1.3 if is_sharp else 0.7)
    if name.endswith("_proj.weight") and len(values) >= 32:  # These groups are awkward to quantize.
        values[0, :32] = 0
        values[1, :32] = 0.05
        values[2, :32] = values[2, :32].abs()
    return values


def _as_published(tensors, config):
    """Add the heads that predict further tokens, which transformers drops, and fuse what ships fused."""
    text = config.get("text_config", config)
    generator = torch.Generator().manual_seed(1)
    hidden = text["hidden_size"]
    dtype = next(tensor.dtype for name, tensor in tensors.items() if "embed_tokens" in name)
    projection = torch.randn(hidden, 2 * hidden, generator=generator).to(dtype)
    if text.get("mtp_num_hidden_layers"):
        tensors["mtp.fc.weight"] = projection
        tensors["mtp.layers.0.input_layernorm.weight"] = projection[:, 0].clone()
    if text.get("num_nextn_predict_layers"):
        last, extra = (f"model.layers.{text['num_hidden_layers'] + step}." for step in (-1, 0))
        for name in [name for name in tensors if name.startswith(last)]:
            tensors[name.replace(last, extra)] = tensors[name].clone()
        tensors[f"{extra}eh_proj.weight"] = projection
    if config["model_type"] == "qwen3_5_moe":
        _fuse_experts(tensors, text["num_experts"])


def _fuse_experts(tensors, count):
    for first in [name for name in tensors if name.endswith("experts.0.down_proj.weight")]:
        module = first.removesuffix(".0.down_proj.weight")
        gate, up, down = (
            torch.stack([tensors.pop(f"{module}.{expert}.{linear}_proj.weight") for expert in range(count)])
            for linear in ("gate", "up", "down")
        )
        tensors[f"{module}.gate_up_proj"] = torch.cat([gate, up], 1)
        tensors[f"{module}.down_proj"] = down


def write(folder, name, dtype=torch.float32, **changes):
    from transformers import AutoConfig

    config = config_of(name, **changes)
    model = _auto_class(config).from_config(AutoConfig.for_model(**copy.deepcopy(config)))
    generator = torch.Generator().manual_seed(0)
    for tensor_name, tensor in model.state_dict().items():
        if tensor_name != "lm_head.weight" or not model.config.tie_word_embeddings:
            tensor.copy_(_values(tensor_name, tensor, family=config["model_type"], generator=generator))
    model.to(dtype).save_pretrained(folder)
    tiny.edit(folder, lambda tensors: _as_published(tensors, config))
    config |= {"architectures": [type(model).__name__], "dtype": str(dtype).removeprefix("torch.")}
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [tiny.END, tiny.SECOND_END]}))
    return architectures.add_tokenizer(folder)


def load(folder):
    """Load a folder in transformers, which must find each of its weights."""
    config = json.loads((folder / "config.json").read_text())
    model, report = _auto_class(config).from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"]
    return model


@torch.no_grad()
def logits(folder, ids=tiny.IDS):
    """Return transformers' logits [len(ids), vocabulary]."""
    return load(folder)(input_ids=torch.tensor([ids]), use_cache=False).logits[0]
