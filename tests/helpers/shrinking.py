"""A tiny config of any model type in transformers, made from its default one by rules on the keys' names.

It keeps one layer of each kind that the default has. `CHANGES` holds what the rules get wrong, and turns on
what a family's released models have and its default config lacks.
"""

import re

from tests.helpers import tiny

VOCABULARY = 512
WIDTH = 64
HEADS = 4
EXPERTS = 6

_LAYER_COUNT = re.compile(
    r"(num|n)_(hidden_|decoder_|encoder_|input_|output_|recurrent_)?layers?|(en|de)coder_layers|depth"
    r"|num_blocks|conf_num_hidden_layers|num_layers_per_stack"
)
_LAYER_INDICES = re.compile(r"\w+_(layers|layer_ids|idxs|indexes|indices)")
# The first pattern that matches all of a key gives its value, unless the default is smaller.
_SIZES = {
    r"(decoder_|unpadded_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"\w*vocab(_size)?(_base)?|codebook_size|num_centroids": 128,
    r"\w*max_position_embeddings|n_positions|n_ctx|max_seq_len|context_length|max_target_positions": 256,
    r"num_(local_)?experts|n_routed_experts|moe_num_experts": EXPERTS,
    r"num_experts_per_tok(en)?|moe_k|moe_top_?k|zero_expert_num": 2,
    r"n_groups?|num_expert_group|o_groups|mamba_n_groups": 2,
    r"topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"mamba_(n|num)_heads": 8,
    r"\w*(key_value|kv|key)_heads|num_query_groups": 2,
    r"\w*heads?": HEADS,
    r"qk_head_dim": 32,
    r"\w*head_?(dim|size)|\w*d_head|dim_head|kv_channels": 16,
    r"rotary_dim": 8,
    r"\w*d_state|\w*state_size|\w*chunk_size|index_topk|indexer_budget": 16,
    r"sliding_window(_size)?|(attention_|keep_)?window_size|local_attention": 12,
    r"\w*_rank|hc_lowrank|hidden_size_per_layer_input|router_hidden_size": 32,
    r"\w*(moe|expert)\w*_size": WIDTH,
    r"\w*intermediate_size\w*|\w*ffn_(dim|hidden_size)|d_inner|dff|dim_ff|mlp_dim|feed_forward_size": 128,
    r"mamba_d_ssm": 128,
    r"\w*hidden_size\w*|d_model|n_embd|\w*emb(ed|edding)?_(dim|size)|word_embed_proj_dim|lru_width": WIDTH,
    r"\w*(in|out|input|output)_(dim|size|channels?)": WIDTH,
}
_FIRST_SPECIAL_TOKEN = tiny.TOKENS

_ROUTED = {"num_experts_per_tok": 2}
_ALTERNATING = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
_SHARED_KEYS = _ALTERNATING | {"num_kv_shared_layers": 2}
_WIDE_GLOBAL_HEADS = {"per_layer_config": {"1": {"head_dim": 32}, "3": {"head_dim": 32}}}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16}
_SHARED_BLOCK = {
    "num_hidden_layers": 6,
    "layers_block_type": ["hybrid", "linear_attention", "linear_attention"] * 2,
}
_SHARED_INDEXER = {
    "num_hidden_layers": 3,
    "layer_types": None,
    "mlp_layer_types": ["dense", "sparse", "sparse"],
    "indexer_types": ["full", "full", "shared"],
}
_THREE_AXES = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
_HALF_ON_THREE_AXES = _THREE_AXES | {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
CHANGES = {
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "blt": {"vocab_size": VOCABULARY},
    "blt_local_decoder": {"vocab_size": VOCABULARY},
    "blt_local_encoder": {"vocab_size": VOCABULARY},
    "blt_patcher": {"vocab_size": VOCABULARY},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _THREE_AXES}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"moe_top_k": 2}},
    "deepseek_v2": _ROUTED,
    "dory": {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "full_attention", "full_attention"],
        "initializer_range": 1.0,  # Its scales start at this, and noise must not swamp them.
        "n_input_layers": 1,
        "n_recurrent_layers": 1,
        "n_output_layers": 1,
    },
    "dots1": _ROUTED | {"n_routed_experts": EXPERTS, "n_shared_experts": 1},
    "dots3_note_text": {"head_dim": 32, "per_layer_config": {}},
    "emu3": {"vocabulary_map": {"<image>": VOCABULARY - 1, "<|extra_200|>": VOCABULARY - 2}},
    "emu3_vqgan": {"base_channels": 32, "channel_multiplier": [1], "num_res_blocks": 1},
    "falcon_h1": _MAMBA,
    "gemma3n_text": _SHARED_KEYS | {"intermediate_size": 128, "activation_sparsity_pattern": [0.5] * 4},
    "gemma4_text": _SHARED_KEYS
    | _WIDE_GLOBAL_HEADS
    | {"enable_moe_block": True, "num_experts": EXPERTS, "top_k_experts": 2, "moe_intermediate_size": WIDTH},
    "gemma4_unified_text": _SHARED_KEYS | _WIDE_GLOBAL_HEADS | {"attention_k_eq_v": True},
    "glm4v_moe_text": {"rope_parameters": _HALF_ON_THREE_AXES},
    "glm4v_text": {"rope_parameters": _HALF_ON_THREE_AXES},
    "glm_moe_dsa": _SHARED_INDEXER,
    "granitemoehybrid": _MAMBA | {"layer_types": ["linear_attention", "full_attention"]},
    "granitemoeshared": {"shared_intermediate_size": 128},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16, "num_experts": EXPERTS, "moe_topk": 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "indexed_attention", "indexed_attention"],
        "index_layers": [1],
        "kv_source_layers": [0, 1, 1],
        "mlp_only_layers": [0],
        "index_num_heads": 2,
        "index_pool_size": 64,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8},
    "ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 2},
    "nemotron_h": {"moe_latent_size": 32},
    "qwen2_5_vl_text": {"rope_parameters": _THREE_AXES},
    "qwen2_vl_text": {"rope_parameters": _THREE_AXES},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
    },
    "reformer": {
        "vocab_size": VOCABULARY,
        "axial_pos_embds": False,
        "attn_layers": ["local", "local"],
        "local_attn_chunk_length": 16,
    },
    "xlnet": {"d_head": 16, "d_inner": 4 * WIDTH},
    "xmod": {"default_language": "en_XX"},
    "zamba": _SHARED_BLOCK | {"attention_hidden_size": 2 * WIDTH},
    "zamba2": _SHARED_BLOCK
    | {"attention_hidden_size": 2 * WIDTH, "attention_head_dim": 32, "hybrid_layer_ids": [0, 3]}
    | {"n_mamba_heads": 8},
}


def tiny_config(model_type):
    from transformers import CONFIG_MAPPING

    config_class = CONFIG_MAPPING[model_type]
    return config_class.from_dict(_shrunk(config_class().to_dict()))


def _shrunk(values):
    values = _with_few_layers(values)
    shrunk = {key: _shrunk_value(key, value) for key, value in values.items()}
    if "num_key_value_heads" in values and values["num_key_value_heads"] == values.get("num_attention_heads"):
        shrunk["num_key_value_heads"] = shrunk["num_attention_heads"]
    if "is_decoder" in values:  # BERT and its like are causal only as decoders.
        shrunk["is_decoder"] = True
    for key, value in CHANGES.get(values.get("model_type"), {}).items():
        is_section = isinstance(value, dict) and isinstance(shrunk.get(key), dict)
        shrunk[key] = shrunk[key] | value if is_section and key != "per_layer_config" else value
    return shrunk


def _shrunk_value(key, value):
    if isinstance(value, dict):
        return _shrunk(value) if key.endswith("config") or key.isdigit() else value
    if isinstance(value, list | tuple):
        return type(value)(_shrunk_value(key, item) for item in value)
    if type(value) is not int:
        return value
    if re.search("token_(id|index)$", key):
        return value if value < 3 else _FIRST_SPECIAL_TOKEN + value % (VOCABULARY - _FIRST_SPECIAL_TOKEN)
    for pattern, size in _SIZES.items():
        if re.fullmatch(pattern, key):
            return min(value, size)
    return value


def _with_few_layers(values):
    """Keep the first layer of each kind, and two at least."""
    counts = {key: count for key, count in values.items() if _LAYER_COUNT.fullmatch(key) and count}
    if not counts:
        return values
    count = counts.get("num_hidden_layers") or max(counts.values())
    lists = {key: items for key, items in values.items() if isinstance(items, list | tuple)}
    for_each_layer = {key: items for key, items in lists.items() if len(items) == count > 2}
    indices = {
        key: items for key, items in lists.items() if _LAYER_INDICES.fullmatch(key) and len(items) < count
    }

    first_of_kind = {}
    for layer in range(count):
        kind = [items[layer] for items in for_each_layer.values() if items[layer] != layer]
        kind += [layer in items for items in indices.values()]
        kind.append(layer < (values.get("first_k_dense_replace") or 0))
        first_of_kind.setdefault(str(kind), layer)
    kept = sorted(first_of_kind.values()) if len(first_of_kind) > 1 else [0, 1][:count]

    changes = dict.fromkeys(counts, len(kept))
    changes |= {key: [items[layer] for layer in kept] for key, items in for_each_layer.items()}
    changes |= {
        key: [kept.index(layer) for layer in kept if layer in items] for key, items in indices.items()
    }
    if values.get("per_layer_config"):
        by_layer = {int(layer): settings for layer, settings in values["per_layer_config"].items()}
        changes["per_layer_config"] = {
            str(kept.index(layer)): by_layer[layer] for layer in kept if layer in by_layer
        }
    return values | changes
