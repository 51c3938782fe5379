"""Tiny random checkpoints of the architectures that only transformers runs, which it also writes."""

import json

import torch

from tests.helpers import tiny

SIZES = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": tiny.END,
}
_ROUTED = {"num_experts_per_tok": 2}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
SETTINGS = {
    "llama": {},
    "olmo2": {},
    "gpt_neox": {},
    "granitemoe": _ROUTED | {"num_local_experts": 6, "intermediate_size": 64, "residual_multiplier": 0.5},
    "mixtral": _ROUTED | {"num_local_experts": 6},
    "qwen3_moe": _ROUTED | {"num_experts": 6, "moe_intermediate_size": 64},
    "gpt_oss": _ROUTED | {"num_local_experts": 6, "intermediate_size": 64, "sliding_window": 9},
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": _ROUTED
    | _DELTA_NET
    | {"num_experts": 6, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64},
    "gemma4_text": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 9,
        "num_kv_shared_layers": 2,
        "global_head_dim": 32,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": 512,
    },
}


def randomize(model):
    """Give a model weights under which each part matters. transformers' own are too small and too even."""
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if weight.dim() > 1:
            weight.data = noise * 0.7 * weight.shape[-1] ** -0.5
        else:
            weight.data = weight.data + 0.2 * noise
    return model


def add_tokenizer(folder):
    (folder / "tokenizer.json").write_text(tiny.tokenizer_json(), encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|end|>"}))
    (folder / "chat_template.jinja").write_text(tiny.TEMPLATE)
    return folder


def write(folder, family, dtype=torch.float32, **changes):
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(family, **SIZES | SETTINGS[family] | changes)
    randomize(AutoModelForCausalLM.from_config(config)).to(dtype).save_pretrained(folder)
    return add_tokenizer(folder)
