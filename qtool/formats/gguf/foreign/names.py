"""What qtool's decoder calls each of llama.cpp's tensors, by `model_type`.

Names lack their ".weight" or ".bias", and a block's lack its number. "{}" stands for an expert's number.
"""

from collections.abc import Mapping

OUTSIDE_BLOCKS = {"token_embd": "model.embed_tokens", "output": "lm_head", "output_norm": "model.norm"}

OWN_OUTSIDE_BLOCKS = {
    "lfm2": {"token_embd_norm": "model.embedding_norm"},
    "gemma4_text": {
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
    },
}
"""What a family has beyond `OUTSIDE_BLOCKS`."""

WITHOUT_SUFFIX = {
    "attn_sinks.weight": "self_attn.sinks",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    "layer_output_scale.weight": "layer_scalar",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
}
"""These are whole names, since the decoder's end otherwise than llama.cpp's."""


def _mlp(module: str, ending: str = "", names: tuple[str, ...] = ()) -> dict[str, str]:
    gate, up, down = names or ("gate_proj", "up_proj", "down_proj")
    return {
        f"ffn_gate{ending}": f"{module}.{gate}",
        f"ffn_up{ending}": f"{module}.{up}",
        f"ffn_down{ending}": f"{module}.{down}",
    }


def _experts(module: str, router: str, names: tuple[str, ...] = ()) -> dict[str, str]:
    return {"ffn_gate_inp": f"{module}.{router}"} | _mlp(module + ".experts.{}", "_exps", names)


_NUMBERED = ("w1", "w3", "w2")
_ATTENTION = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
}
_QK_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
_BEFORE_MLP = _ATTENTION | {"ffn_norm": "post_attention_layernorm"}
_LLAMA = _BEFORE_MLP | _mlp("mlp")
_STACKED_MLP = {"ffn_up": "mlp.gate_up_proj", "ffn_down": "mlp.down_proj"}
# In some families this norm is of the attention's output, and in others of the MLP's input.
_POST_ATTENTION = _ATTENTION | {"post_attention_norm": "post_attention_layernorm"}
_POST_NORMS = _POST_ATTENTION | _mlp("mlp") | {"post_ffw_norm": "post_feedforward_layernorm"}
_GEMMA = _POST_NORMS | {"ffn_norm": "pre_feedforward_layernorm"}
_DELTA_NET = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
_QWEN35 = _POST_ATTENTION | _QK_NORMS | _DELTA_NET

IN_BLOCKS: Mapping[str, Mapping[str, str]] = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "ministral3": _LLAMA,
    "smollm3": _LLAMA,
    "granite": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA | _QK_NORMS,
    "mixtral": _BEFORE_MLP | _experts("block_sparse_moe", "gate", _NUMBERED),
    "granitemoe": _BEFORE_MLP | _experts("block_sparse_moe", "router.layer"),
    "qwen3_moe": _BEFORE_MLP | _QK_NORMS | _experts("mlp", "gate"),
    "qwen3_5_text": _QWEN35 | _mlp("mlp"),
    "qwen3_5_moe_text": {
        **_QWEN35,
        **_experts("mlp", "gate"),
        **_mlp("mlp.shared_expert", "_shexp"),
        "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    },
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA | _QK_NORMS,
    "gemma4_text": {
        **_GEMMA,
        **_QK_NORMS,
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
    },
    "phi3": _BEFORE_MLP | _STACKED_MLP | {"attn_qkv": "self_attn.qkv_proj"},
    "glm4": {
        **_BEFORE_MLP,
        **_STACKED_MLP,
        "post_attention_norm": "post_self_attn_layernorm",
        "post_ffw_norm": "post_mlp_layernorm",
    },
    "glm4_moe": {
        **_POST_ATTENTION,
        **_QK_NORMS,
        **_mlp("mlp"),
        **_experts("mlp", "gate"),
        **_mlp("mlp.shared_experts", "_shexp"),
    },
    "gpt_oss": _POST_ATTENTION | _experts("mlp", "router"),
    "lfm2": {
        **_ATTENTION,
        **_mlp("feed_forward", names=_NUMBERED),
        "attn_norm": "operator_norm",
        "attn_output": "self_attn.out_proj",
        "attn_q_norm": "self_attn.q_layernorm",
        "attn_k_norm": "self_attn.k_layernorm",
        "ffn_norm": "ffn_norm",
        "shortconv.conv": "conv.conv",
        "shortconv.in_proj": "conv.in_proj",
        "shortconv.out_proj": "conv.out_proj",
    },
    "olmo3": _POST_NORMS | _QK_NORMS,
}

OWN_TENSORS = {
    "gpt_oss": ("attn_sinks.weight",),
    "glm4_moe": ("exp_probs_b.bias",),
    "gemma4_text": ("layer_output_scale.weight",),
    "qwen3_5_text": ("ssm_a", "ssm_dt.bias"),
    "qwen3_5_moe_text": ("ssm_a", "ssm_dt.bias"),
}
"""Which of `WITHOUT_SUFFIX` each family has."""
