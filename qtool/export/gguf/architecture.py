"""A model's settings in llama.cpp's terms.

llama.cpp fixes in its code much that config.json can vary. It would load such a model and compute another, so
`check` refuses it.
"""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from qtool.errors import InputError
from qtool.formats.gguf import library
from qtool.models.config import DecoderConfig, Rope
from qtool.models.rope import stretch_factors
from qtool.models.standard import require_standard
from qtool.models.structure import all_branches

if TYPE_CHECKING:
    from gguf import GGUFWriter, TensorNameMap

log = logging.getLogger(__name__)

ARCHITECTURES = {
    "gemma2": "gemma2",
    "gemma3_text": "gemma3",
    "granite": "granite",
    "llama": "llama",
    "ministral": "llama",
    "mistral": "llama",
    "phi3": "phi3",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "smollm3": "smollm3",
}
"""llama.cpp's name for each `model_type`."""

INTERLEAVED_ROPE = ("llama", "granite", "smollm3")
"""llama.cpp rotates neighbouring channels in these, as Meta does, so the rows of q and k are reordered."""

_OWN_ROPE_TYPES = {"llama": "llama3", "granite": "llama3", "phi3": "longrope"}
_SMOLLM3_NO_ROPE_PERIOD = 4


@dataclass(frozen=True)
class _Gemma:
    """What llama.cpp assumes of a generation of Gemma."""

    full_attention_period: int
    """The last of every so many blocks has no sliding window."""
    layers_of_27b: int
    """The 27B model, which is known by its depth, scales attention by (hidden / heads) ** -0.5."""


_GEMMAS = {
    "gemma2": _Gemma(full_attention_period=2, layers_of_27b=46),
    "gemma3": _Gemma(full_attention_period=6, layers_of_27b=62),
}


def name_of(config: DecoderConfig) -> str:
    if config.family not in ARCHITECTURES:
        raise InputError(f"qtool writes no GGUF of a {config.family} model. Export another format.")
    return ARCHITECTURES[config.family]


def tensor_names(config: DecoderConfig) -> "TensorNameMap":
    """Return the gguf package's map from Hugging Face's names of tensors to llama.cpp's."""
    gguf = library()
    by_name = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
    return gguf.get_tensor_name_map(by_name[name_of(config)], config.layers)


def check(config: DecoderConfig, tied: bool) -> None:
    """Refuse what llama.cpp would load, and then run as another model."""
    require_standard(config, "A GGUF")
    fault = next(_unsupported(config, tied), None)
    if fault:
        raise InputError(f"llama.cpp cannot run a {config.family} model with {fault}. Export another format.")


def _unsupported(config: DecoderConfig, tied: bool) -> Iterator[str]:
    name = name_of(config)
    if all_branches(config) != all_branches(replace(config, block=None)):
        yield "blocks of its own"  # The file describes every block by the config alone.
    if not _supports_rope(name, config.rope):
        yield f"this RoPE ({config.rope.type})"
    if (config.output_bias or config.mlp_bias) and name not in ("llama", "granite"):
        yield "these biases"
    if name in ("qwen2", "phi3") and config.heads * config.head_dim != config.hidden:
        yield "this head_dim"
    if name == "smollm3" and list(config.rope_choices) != _every(_SMOLLM3_NO_ROPE_PERIOD, config.layers):
        yield "these no_rope_layers"
    if name == "gemma2" and not tied:
        yield "a head apart from the embedding"
    if name in _GEMMAS:
        yield from _unsupported_in_gemma(config, _GEMMAS[name])
    if name == "gemma2" and not (config.attention_softcap and config.logit_softcap):
        yield "no soft caps"


def _unsupported_in_gemma(config: DecoderConfig, gemma: _Gemma) -> Iterator[str]:
    has_full_attention = [window == 0 for window in config.windows]
    if has_full_attention != _every(gemma.full_attention_period, config.layers):
        yield "these layer_types"
    assumed_scale = 1.0  # This is relative to head_dim ** -0.5.
    if config.layers == gemma.layers_of_27b:
        assumed_scale = (config.head_dim * config.heads / config.hidden) ** 0.5
    if not math.isclose(config.attention_scale, assumed_scale):
        yield "this query_pre_attn_scalar"
    if config.second_rope is not None and config.second_rope.type != "default":
        yield "a stretched local RoPE"


def _every(period: int, layers: int) -> list[bool]:
    """Return for each block whether it is the last of a period."""
    return [(layer + 1) % period == 0 for layer in range(layers)]


def _supports_rope(name: str, rope: Rope) -> bool:
    if rope.type == "yarn":
        # llama.cpp has only the paper's ramp, from 1 to 32 turns, and its scale of 1 + 0.1 ln(factor).
        has_default_ramp = (rope.low, rope.high, rope.truncate) == (1, 32, True)
        default_scale = 1 + 0.1 * math.log(max(rope.factor, 1))
        return has_default_ramp and math.isclose(rope.attention_factor, default_scale)
    return rope.type in ("default", "linear", _OWN_ROPE_TYPES.get(name))


def write_settings(writer: "GGUFWriter", config: DecoderConfig, config_json: dict[str, Any]) -> None:
    name = name_of(config)
    # qtool runs Granite with its residual stream divided by this multiplier, and with the embedding's scale
    # and the norms' epsilon changed to match. llama.cpp wants them as they were.
    residual_multiplier = config_json.get("residual_multiplier", 1) if name == "granite" else 1
    _write_context(writer, config)
    writer.add_embedding_length(config.hidden)
    writer.add_feed_forward_length(config.intermediate)
    writer.add_block_count(config.layers)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_vocab_size(config.vocab_size)
    writer.add_layer_norm_rms_eps(config.eps * residual_multiplier**2)
    _write_rope(writer, config)
    if config.attention_softcap:
        writer.add_attn_logit_softcapping(config.attention_softcap)
    if config.logit_softcap:
        writer.add_final_logit_softcapping(config.logit_softcap)
    if name == "granite":
        writer.add_residual_scale(residual_multiplier)
        writer.add_embedding_scale(config.embedding_scale * residual_multiplier)
        writer.add_attention_scale(config.attention_scale / config.head_dim**0.5)
        writer.add_logit_scale(1 / config.logit_scale)


def _write_context(writer: "GGUFWriter", config: DecoderConfig) -> None:
    length = config.max_positions
    window = max(config.windows)
    if name_of(config) in _GEMMAS:
        writer.add_sliding_window(window)
    elif 0 < window < length:
        log.warning(
            "llama.cpp has no sliding window for this family, so the file's context is %d tokens.", window
        )
        length = window
    writer.add_context_length(length)


def _write_rope(writer: "GGUFWriter", config: DecoderConfig) -> None:
    rope = config.rope
    writer.add_rope_dimension_count(rope.width or config.head_dim)
    writer.add_rope_freq_base(rope.theta)
    if rope.type in ("linear", "yarn"):
        writer.add_rope_scaling_type(library().RopeScalingType(rope.type))
        writer.add_rope_scaling_factor(rope.factor)
    if rope.type in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(rope.original_length)
    if rope.type == "longrope":
        writer.add_rope_scaling_attn_factors(rope.attention_factor)
    if name_of(config) == "gemma3" and config.second_rope:
        writer.add_rope_freq_base_swa(config.second_rope.theta)


def rope_tensors(config: DecoderConfig) -> dict[str, Tensor]:
    """Return the factors by which RoPE's frequencies are divided, where llama.cpp takes them as tensors."""
    gguf = library()
    rope = config.rope
    factors = {}
    if rope.type == "longrope":
        factors[gguf.MODEL_TENSOR.ROPE_FACTORS_LONG] = torch.tensor(rope.long, dtype=torch.float32)
        factors[gguf.MODEL_TENSOR.ROPE_FACTORS_SHORT] = torch.tensor(rope.short, dtype=torch.float32)
    elif rope.type == "llama3":
        factors[gguf.MODEL_TENSOR.ROPE_FREQS] = stretch_factors(rope, config.head_dim)
    return {f"{gguf.TENSOR_NAMES[role]}.weight": tensor for role, tensor in factors.items()}
