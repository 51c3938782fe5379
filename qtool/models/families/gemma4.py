"""The text models of Gemma 4, without experts.

A *global* block sees the whole text, with wider heads, and a *local* one has a window.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from qtool.errors import InputError
from qtool.models.branch import Branch
from qtool.models.config import DecoderConfig
from qtool.models.config_reader import ConfigReader, UnsupportedSettingError
from qtool.models.families.common import common, layer_windows
from qtool.models.families.rope_settings import read_layer_rope, sections_by_layer_type, with_default_rope
from qtool.models.families.viewed import ViewedFamily
from qtool.models.mixers import Attention, BlockInputGate
from qtool.models.structure import attention_of, mlp_of, stream_norm
from qtool.system import input_limits

_ROPE = {
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
_OTHER_MODEL = "Use a Gemma 4 without it."


@dataclass(frozen=True, kw_only=True)
class _Block:
    global_kv_heads: int
    values_from_keys: bool
    """Whether the global blocks have no v_proj."""
    first_borrower: int
    """From this block on, each attends to the keys and values of the last earlier one of its kind."""
    borrowers_intermediate: int

    def __call__(self, config: DecoderConfig, index: int) -> list[Branch]:
        block = f"model.layers.{index}"
        attention = self._attention(config, index)
        mlp_norm = stream_norm(config, f"{block}.pre_feedforward_layernorm")
        intermediate = self.borrowers_intermediate if attention.borrows_from else config.intermediate
        mlp = mlp_of(config, index, mlp_norm, intermediate=intermediate)
        branches = [
            Branch(attention.input_norm, attention, stream_norm(config, f"{block}.post_attention_layernorm")),
            Branch(mlp_norm, mlp, stream_norm(config, f"{block}.post_feedforward_layernorm")),
        ]
        if config.block_input_width:
            gate = BlockInputGate(
                name=block, block=index, hidden=config.hidden, width=config.block_input_width
            )
            branches.append(Branch(None, gate, stream_norm(config, f"{block}.post_per_layer_input_norm")))
        branches[-1] = replace(branches[-1], stream_scale=f"{block}.layer_scalar")
        return branches

    def _attention(self, config: DecoderConfig, index: int) -> Attention:
        norm = stream_norm(config, f"model.layers.{index}.input_layernorm")
        window = config.windows[index]
        kv_heads = config.kv_heads if window else self.global_kv_heads
        if index < self.first_borrower:
            from_keys = self.values_from_keys and not window
            return attention_of(
                config, index, norm, kv_heads=kv_heads, value_norm=True, values_from_keys=from_keys
            )
        lender = max(earlier for earlier in range(self.first_borrower) if config.windows[earlier] == window)
        return attention_of(
            config, index, norm, kv_heads=kv_heads, borrows_from=f"model.layers.{lender}.self_attn"
        )


def _global_heads(settings: ConfigReader, config: DecoderConfig) -> tuple[int, int]:
    """Return the width of a global block's heads, and how many of them have keys."""
    changes: Mapping[str, Any] = {"head_dim": settings.count("global_head_dim", 512)}
    if "per_layer_config" in settings.values:  # transformers saves this in the place of the other two keys.
        by_layer = settings.get(
            "per_layer_config", dict[str, dict], wanted="an object for each layer", default={}
        )
        by_index = {key.lstrip("0") or "0": each for key, each in by_layer.items() if each}
        changes = by_index.get(str(config.layers - 1), {})
        alike = {str(index): changes for index, window in enumerate(config.windows) if changes and not window}
        if by_index != alike or changes.keys() - {"head_dim", "num_key_value_heads"}:
            setting = "a per_layer_config that sets more than the heads of all the global layers"
            raise UnsupportedSettingError(setting, _OTHER_MODEL)
    elif settings.flag("attention_k_eq_v"):
        changes = {**changes, "num_key_value_heads": settings.count("num_global_key_value_heads", None)}
    reader = ConfigReader(changes)
    head_dim = reader.count("head_dim", config.head_dim, most=input_limits.WIDTH // config.heads)
    kv_heads = reader.count("num_key_value_heads", config.kv_heads)
    if config.heads % kv_heads or head_dim % 2:
        raise InputError(
            "In config.json, the global layers' key heads must divide num_attention_heads, "
            "and their head_dim must be even."
        )
    return head_dim, kv_heads


def _first_borrower(settings: ConfigReader, windows: tuple[int, ...]) -> int:
    first = len(windows) - settings.count("num_kv_shared_layers", 0, least=0, most=len(windows))
    if set(windows[:first]) != set(windows):
        raise InputError(
            "num_kv_shared_layers in config.json leaves some layers no earlier one of their type "
            "whose keys they could share. Set it to the model's own."
        )
    return first


def gemma4_text(settings: ConfigReader) -> DecoderConfig:
    if settings.flag("enable_moe_block"):
        raise UnsupportedSettingError("experts beside the MLP (enable_moe_block)", _OTHER_MODEL)
    # The other value, "vision", concerns only an image's tokens.
    if settings.values.get("use_bidirectional_attention") == "all":
        raise UnsupportedSettingError("bidirectional attention", _OTHER_MODEL)
    settings.refuse("rope_scaling")
    settings.require_activation("hidden_activation", "gelu_pytorch_tanh")
    read_here = ("hidden_act", "rope_parameters", "per_layer_config", "use_bidirectional_attention")
    as_llama = settings.with_defaults(tie_word_embeddings=True, vocab_size=262144)
    as_llama = as_llama.with_values(**dict.fromkeys(read_here))
    config = common(as_llama, default_positions=131072, default_kv_heads=4, default_head_dim=256)

    slides = [(index + 1) % 6 > 0 for index in range(config.layers)]
    windows = layer_windows(settings, settings.count("sliding_window", 512), slides)
    config = replace(config, windows=(*windows[:-1], 0))  # transformers makes the last block global.
    global_head_dim, global_kv_heads = _global_heads(settings, config)
    full, sliding = sections_by_layer_type(with_default_rope(settings, _ROPE))
    bias = settings.flag("attention_bias")
    return replace(
        config,
        rope=read_layer_rope(full, config, head_dim=global_head_dim),
        second_rope=read_layer_rope(sliding, config) if any(config.windows) else None,
        rope_choices=tuple(int(window > 0) for window in config.windows),
        qkv_bias=bias,
        output_bias=bias,
        qk_norm=True,
        attention_scale=config.head_dim**0.5,
        embedding_scale=config.hidden**0.5,
        logit_softcap=float(settings.number("final_logit_softcapping", 0)),
        post_norms=True,
        gate="geglu",
        block_input_width=settings.count("hidden_size_per_layer_input", 256, least=0),
        block=_Block(
            global_kv_heads=global_kv_heads,
            values_from_keys=settings.flag("attention_k_eq_v"),
            first_borrower=_first_borrower(settings, config.windows),
            borrowers_intermediate=config.intermediate * (2 if settings.flag("use_double_wide_mlp") else 1),
        ),
    )


def gemma4_unified_text(settings: ConfigReader) -> DecoderConfig:
    settings = settings.with_defaults(max_position_embeddings=262144, sliding_window=1024)
    return gemma4_text(settings.with_values(hidden_size_per_layer_input=0, enable_moe_block=False))


# The published checkpoints hold keys' and values' weights even for the blocks that borrow those.
_UNREAD = r"\.self_attn\.[kv]_(proj|norm)\."
GEMMA4 = ViewedFamily(gemma4_text, "Gemma4ForCausalLM", unread=_UNREAD)
GEMMA4_UNIFIED = ViewedFamily(gemma4_unified_text, "Gemma4UnifiedForCausalLM", unread=_UNREAD)
