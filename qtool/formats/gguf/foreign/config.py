"""A config.json from a GGUF's metadata, for each of llama.cpp's architectures that qtool's decoder runs.

What llama.cpp fixes in its code is written out here. What it tells from the presence of a tensor, such as a
bias, is told so here too.
"""

from collections.abc import Callable
from typing import Any

from qtool.errors import InputError
from qtool.formats.gguf.foreign.rope import original_length, rope_parameters
from qtool.formats.gguf.foreign.settings import Settings
from qtool.formats.gguf.header import Header

Config = dict[str, Any]

_FULL = "full_attention"
_SLIDING = "sliding_attention"
_SOFTMAX, _SIGMOID = 1, 2  # These are values of expert_gating_func.


def read_config(header: Header) -> Config:
    settings = Settings(header)
    if settings.architecture not in _ARCHITECTURES:
        raise InputError(
            f"{header.path} has the architecture '{settings.architecture}', which qtool cannot read from a "
            f"GGUF. Name the model that it was converted from, or a file of {', '.join(_ARCHITECTURES)}."
        )
    config = _ARCHITECTURES[settings.architecture](settings)
    settings.refuse_unread()
    return config


def _has(settings: Settings, *tensors: str) -> bool:
    """Tell whether any block has one of these tensors."""
    return any(name.split(".", 2)[-1] in tensors for name in settings.header.entries)


def _has_attention_bias(settings: Settings) -> bool:
    return _has(settings, "attn_q.bias", "attn_qkv.bias")


def _common(settings: Settings, model_type: str, class_prefix: str, **own: Any) -> Config:
    """Return a plain Llama's settings under another name. Those in `own` are not read from the file."""
    entries = settings.header.entries
    if "token_embd.weight" not in entries:
        raise InputError(f"{settings.header.path} lacks the tensor token_embd.weight. Name a whole model.")
    settings.require("attention.causal", True)
    hidden = settings.count("embedding_length")
    heads = settings.shared("attention.head_count")
    head_dim = settings.count("attention.key_length", hidden // heads)
    settings.require("attention.value_length", head_dim)
    config = {
        "model_type": model_type,
        "architectures": [f"{class_prefix}ForCausalLM"],
        "vocab_size": entries["token_embd.weight"].shape[0],
        "hidden_size": hidden,
        "num_hidden_layers": settings.layers,
        "num_attention_heads": heads,
        "head_dim": head_dim,
        "max_position_embeddings": settings.count("context_length"),
        "rms_norm_eps": settings.number("attention.layer_norm_rms_epsilon"),
        "rope_parameters": rope_parameters(settings, head_dim),
        "tie_word_embeddings": "output.weight" not in entries,
    }
    if "num_key_value_heads" not in own:
        config["num_key_value_heads"] = settings.shared("attention.head_count_kv", heads)
    if "intermediate_size" not in own:
        config["intermediate_size"] = settings.shared("feed_forward_length")
    if model_type not in _WITH_EXPERTS:
        settings.require("expert_count", 0)
        settings.require("expert_used_count", 0)
    return config | own


_WITH_EXPERTS = ("mixtral", "granitemoe", "qwen3_moe", "qwen3_5_moe_text", "gpt_oss", "glm4_moe")


def _with_share_on_top(config: Config) -> Config:
    """Some families have a default for the share of a head that turns, which must not apply."""
    share = config["rope_parameters"].get("partial_rotary_factor", 1.0)
    return config | {"partial_rotary_factor": share}


def _layer_types(settings: Settings, period: int) -> list[str]:
    """The file gives a flag for each block, or else the period at whose ends the full attention lies."""
    key = "attention.sliding_window_pattern"
    stated = settings.get(key, Any, period)
    slides = settings.by_block(key, period)
    if not isinstance(stated, list):
        slides = [stated == 0 or (index + 1) % stated for index in range(settings.layers)]
    has_window = settings.count("attention.sliding_window", 1) > 0
    return [_SLIDING if has_window and flag else _FULL for flag in slides]


def _windows(settings: Settings, *, period: int, window: int = 0) -> Config:
    """`period` and `window` are the architecture's defaults."""
    window = settings.count("attention.sliding_window", window)
    layer_types = _layer_types(settings, period)
    if not window:
        return {"layer_types": [_FULL] * settings.layers}
    return {"sliding_window": window, "layer_types": layer_types}


def _two_ropes(config: Config, sliding_theta: float) -> Config:
    sliding = {"rope_type": "default", "rope_theta": sliding_theta}
    return config | {"rope_parameters": {_FULL: config["rope_parameters"], _SLIDING: sliding}}


def _one_rope(settings: Settings, config: Config) -> Config:
    theta = config["rope_parameters"]["rope_theta"]
    if settings.number("rope.freq_base_swa", theta) != theta:
        raise settings.refusal("rope.freq_base_swa")
    return config


def _routing(settings: Settings, count_key: str) -> Config:
    return {
        count_key: settings.count("expert_count"),
        "num_experts_per_tok": settings.shared("expert_used_count"),
    }


def _softmax_experts(settings: Settings, count_key: str) -> Config:
    settings.require("expert_gating_func", _SOFTMAX)
    return _routing(settings, count_key)


def _biases(settings: Settings) -> Config:
    return {"attention_bias": _has_attention_bias(settings), "mlp_bias": _has(settings, "ffn_up.bias")}


def _llama(settings: Settings) -> Config:
    window = settings.count("attention.sliding_window", 0) or None
    if settings.count("expert_count", 0):
        settings.ignore("expert_feed_forward_length")
        experts = _softmax_experts(settings, "num_local_experts")
        return _common(settings, "mixtral", "Mixtral", sliding_window=window, **experts)
    if window:
        return _common(settings, "mistral", "Mistral", sliding_window=window)
    return _common(settings, "llama", "Llama", **_biases(settings))


def _mistral3(settings: Settings) -> Config:
    window = settings.count("attention.sliding_window", 0) or None
    config = _common(settings, "ministral3", "Ministral3", sliding_window=window)
    config["rope_parameters"] |= {
        "llama_4_scaling_beta": settings.number("attention.temperature_scale", 0),
        "original_max_position_embeddings": original_length(settings),
    }
    return config


def _smollm3(settings: Settings) -> Config:
    usual = [(index + 1) % 4 > 0 for index in range(settings.layers)]
    has_rope = settings.by_block("attention.rope_pattern", usual)
    return _common(settings, "smollm3", "SmolLM3", no_rope_layers=has_rope, **_biases(settings))


def _granite(settings: Settings) -> Config:
    settings.require("rope.scaling.finetuned", True)  # Without it, llama.cpp turns nothing.
    settings.require("expert_shared_feed_forward_length", 0)
    if settings.count("expert_count", 0):
        settings.ignore("expert_feed_forward_length")
        experts = _softmax_experts(settings, "num_local_experts")
        bias = _has_attention_bias(settings)
        config = _common(settings, "granitemoe", "GraniteMoe", attention_bias=bias, **experts)
    else:
        config = _common(settings, "granite", "Granite", **_biases(settings))
    return config | {
        "logits_scaling": settings.number("logit_scale"),
        "residual_multiplier": settings.number("residual_scale", 0) or 1.0,
        "embedding_multiplier": settings.number("embedding_scale", 0) or 1.0,
        "attention_multiplier": settings.number("attention.scale", 0) or config["head_dim"] ** -0.5,
    }


def _qwen2(settings: Settings) -> Config:
    return _common(settings, "qwen2", "Qwen2")


def _qwen3(settings: Settings) -> Config:
    return _common(settings, "qwen3", "Qwen3")


def _qwen3_moe(settings: Settings) -> Config:
    experts = _softmax_experts(settings, "num_experts")
    config = _common(settings, "qwen3_moe", "Qwen3Moe", norm_topk_prob=True, **experts)
    usual_width = config["intermediate_size"] // config["num_experts_per_tok"]
    return config | {"moe_intermediate_size": settings.shared("expert_feed_forward_length", usual_width)}


def _delta_net(settings: Settings, config: Config) -> Config:
    period = settings.count("full_attention_interval", 4)
    usual = [(index + 1) % period > 0 for index in range(settings.layers)]
    recurrent = settings.by_block("attention.recurrent_layers", usual)
    value_heads = settings.count("ssm.time_step_rank")
    sections = settings.get("rope.dimension_sections", list[int])
    config["rope_parameters"] |= {"mrope_section": sections[:3], "mrope_interleaved": True}
    return _with_share_on_top(config) | {
        "layer_types": ["linear_attention" if flag else _FULL for flag in recurrent],
        "linear_conv_kernel_dim": settings.count("ssm.conv_kernel"),
        "linear_num_key_heads": settings.count("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": settings.count("ssm.state_size"),
        "linear_value_head_dim": settings.count("ssm.inner_size") // value_heads,
    }


def _qwen35(settings: Settings) -> Config:
    return _delta_net(settings, _common(settings, "qwen3_5_text", "Qwen3_5"))


def _qwen35_moe(settings: Settings) -> Config:
    settings.ignore("feed_forward_length")
    width = settings.shared("expert_feed_forward_length")
    config = _common(
        settings,
        "qwen3_5_moe_text",
        "Qwen3_5Moe",
        intermediate_size=width,
        moe_intermediate_size=width,
        shared_expert_intermediate_size=settings.count("expert_shared_feed_forward_length"),
        **_softmax_experts(settings, "num_experts"),
    )
    return _delta_net(settings, config)


def _with_gemma_scale(config: Config, layers_of_27b: int) -> Config:
    """llama.cpp knows a 27B by its depth."""
    is_27b = config["num_hidden_layers"] == layers_of_27b
    scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    return config | {"query_pre_attn_scalar": scalar}


def _gemma2(settings: Settings) -> Config:
    config = _common(
        settings,
        "gemma2",
        "Gemma2",
        attn_logit_softcapping=settings.number("attn_logit_softcapping", 50),
        final_logit_softcapping=settings.number("final_logit_softcapping", 30),
        **_windows(settings, period=2, window=4096),
    )
    return _with_gemma_scale(_one_rope(settings, config), layers_of_27b=46)


def _gemma3(settings: Settings) -> Config:
    softcap = settings.number("final_logit_softcapping", 0) or None
    config = _common(
        settings, "gemma3_text", "Gemma3", final_logit_softcapping=softcap, **_windows(settings, period=6)
    )
    config = _two_ropes(config, settings.number("rope.freq_base_swa", 10000))
    return _with_gemma_scale(config, layers_of_27b=62)


def _gemma4(settings: Settings) -> Config:
    windows = _windows(settings, period=6)
    slides = [kind == _SLIDING for kind in windows["layer_types"]]
    if slides[-1]:  # transformers would make the last block global.
        raise settings.refusal("attention.sliding_window_pattern")
    kv_heads = settings.by_block("attention.head_count_kv")
    local_kv_heads = kv_heads[slides.index(True)] if any(slides) else kv_heads[0]
    widths = settings.by_block("feed_forward_length")
    config = _common(
        settings,
        "gemma4_text",
        "Gemma4",
        num_key_value_heads=local_kv_heads,
        intermediate_size=widths[0],
        use_double_wide_mlp=widths[-1] != widths[0],
        num_kv_shared_layers=settings.count("attention.shared_kv_layers", 0),
        hidden_size_per_layer_input=settings.count("embedding_length_per_layer_input"),
        final_logit_softcapping=settings.number("final_logit_softcapping", 30),
        **windows,
    )
    local_dim = settings.count("attention.key_length_swa")
    settings.require("attention.value_length_swa", local_dim)
    settings.require("rope.dimension_count_swa", local_dim)
    first_global = f"blk.{slides.index(False)}"
    entries = settings.header.entries
    values_from_keys = f"{first_global}.attn_k.weight" in entries
    values_from_keys &= f"{first_global}.attn_v.weight" not in entries
    return _two_ropes(config, settings.number("rope.freq_base_swa", 10000)) | {
        "head_dim": local_dim,
        "global_head_dim": config["head_dim"],
        "attention_k_eq_v": values_from_keys,
        "num_global_key_value_heads": kv_heads[-1],
        "vocab_size_per_layer_input": config["vocab_size"],
    }


def _phi3(settings: Settings) -> Config:
    config = _common(
        settings,
        "phi3",
        "Phi3",
        sliding_window=settings.count("attention.sliding_window", 0) or None,
        original_max_position_embeddings=original_length(settings),
    )
    # In this family, transformers takes YaRN for LongRoPE.
    if config["rope_parameters"]["rope_type"] == "yarn":
        raise settings.refusal("rope.scaling.type")
    return _with_share_on_top(config)


def _glm4(settings: Settings) -> Config:
    # With sections, the converter also reorders the rows of q and k.
    settings.require("rope.dimension_sections", [0, 0, 0, 0])
    return _with_share_on_top(_common(settings, "glm4", "Glm4", attention_bias=_has_attention_bias(settings)))


def _glm4_moe(settings: Settings) -> Config:
    settings.require("expert_gating_func", _SIGMOID)
    settings.ignore("rope.dimension_sections", "expert_shared_feed_forward_length")
    config = _common(
        settings,
        "glm4_moe",
        "Glm4Moe",
        attention_bias=_has_attention_bias(settings),
        use_qk_norm=_has(settings, "attn_q_norm.weight"),
        moe_intermediate_size=settings.shared("expert_feed_forward_length"),
        n_shared_experts=settings.count("expert_shared_count"),
        first_k_dense_replace=settings.count("leading_dense_block_count", 0),
        routed_scaling_factor=settings.number("expert_weights_scale", 0) or 1.0,
        norm_topk_prob=settings.flag("expert_weights_norm", False),
        n_group=settings.count("expert_group_count", 0) or 1,
        topk_group=settings.count("expert_group_used_count", 0) or 1,
        **_routing(settings, "n_routed_experts"),
    )
    return _with_share_on_top(config)


def _gpt_oss(settings: Settings) -> Config:
    settings.ignore("feed_forward_length")
    config = _common(
        settings,
        "gpt_oss",
        "GptOss",
        intermediate_size=settings.shared("expert_feed_forward_length"),
        **_routing(settings, "num_local_experts"),
        **_windows(settings, period=2),
    )
    return _one_rope(settings, config)


def _lfm2(settings: Settings) -> Config:
    config = _common(settings, "lfm2", "Lfm2")
    attends = settings.by_block("attention.head_count_kv")
    return config | {
        "layer_types": [_FULL if heads else "conv" for heads in attends],
        "conv_L_cache": settings.count("shortconv.l_cache"),
        "norm_eps": config["rms_norm_eps"],
        "block_auto_adjust_ff_dim": False,
    }


def _olmo2(settings: Settings) -> Config:
    """An Olmo 2 is an Olmo 3 without windows."""
    config = _common(settings, "olmo3", "Olmo3", **_windows(settings, period=4))
    return _two_ropes(config, settings.number("rope.freq_base_swa", config["rope_parameters"]["rope_theta"]))


_ARCHITECTURES: dict[str, Callable[[Settings], Config]] = {
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "glm4": _glm4,
    "glm4moe": _glm4_moe,
    "gpt-oss": _gpt_oss,
    "granite": _granite,
    "granitemoe": _granite,
    "lfm2": _lfm2,
    "llama": _llama,
    "mistral3": _mistral3,
    "olmo2": _olmo2,
    "phi3": _phi3,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen35": _qwen35,
    "qwen35moe": _qwen35_moe,
    "qwen3moe": _qwen3_moe,
    "smollm3": _smollm3,
}
