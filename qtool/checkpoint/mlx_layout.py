"""From the config and tensors of mlx-lm's folders to those of Hugging Face's layout.

mlx-lm stacks each linear of a block's experts, and puts a convolution's taps before its input channels. It
stores some families' norms with the one added that transformers adds as it runs. It drops towers, or leaves
them to mlx-vlm in a layout of its own, so such a model is read as its text model alone.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qtool.checkpoint import tensor_names
from qtool.errors import InputError
from qtool.formats import mlx
from qtool.formats.stored import FLOATS, Stored

# mlx-lm's code may change any value as it converts a model. These are the text models for which it changes
# only what this module undoes.
_FAMILIES = (
    *("cohere", "cohere2", "exaone4", "gemma", "gemma2", "gemma3_text", "gemma4_text", "gemma4_unified_text"),
    *("glm4", "glm4_moe", "gpt_oss", "granite", "granitemoe", "lfm2", "llama", "ministral3", "mistral"),
    *("mixtral", "olmo2", "olmo3", "olmoe", "phi", "phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_5_moe_text"),
    *("qwen3_5_text", "qwen3_moe", "qwen3_next", "seed_oss", "smollm3", "stablelm", "starcoder2"),
)
# The type of each wrapper's text model, where its text_config names none.
_TEXT_TYPES = {"mistral3": "mistral", "lfm2_vl": "lfm2"}
_OUTER_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id", "dtype", "torch_dtype", mlx.SETTINGS_KEY)

_STACKED = re.compile(
    r"(?P<owner>.*?)\.(switch_mlp|experts|experts\.switch_glu)\.(?P<linear>(gate|up|down)_proj)"
    r"\.(?P<part>weight|bias|scales|biases|global_scale)"
)
_MIXTRAL_LINEARS = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
_CONVOLUTION = re.compile(r".*\.((linear_attn|mixer|mamba)\.conv1d|conv\.conv)\.weight")
_RAISED_NORM = re.compile(r".*(\.input_layernorm|\.post_attention_layernorm|model\.norm|\.[qk]_norm)\.weight")
_FAMILIES_WITH_RAISED_NORMS = ("qwen3_5", "qwen3_next")


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return a config.json as it is, unless it is MLX's and has its text model's within it."""
    text = config.get("text_config")
    if not mlx.stated_settings(config) or not isinstance(text, dict):
        return config
    outer_type = str(config.get("model_type"))
    text_type = str(text.get("model_type") or _TEXT_TYPES.get(outer_type, f"{outer_type}_text"))
    outer_name = str((config.get("architectures") or [""])[0]).partition("For")[0]
    name = outer_name if text_type.startswith(outer_type) else text_type.capitalize()
    own = {"model_type": text_type, "architectures": [f"{name}ForCausalLM"] if name else None}
    return text | {key: config[key] for key in _OUTER_KEYS if config.get(key) is not None} | own


def standard(
    config: dict[str, Any], tensors: dict[str, Stored], *, warn: bool = False
) -> tuple[dict[str, Any], dict[str, Stored]]:
    """Return a checkpoint as it is, unless it is in mlx-lm's layout. Its tensors or config show that."""
    turned = [name for name, stored in tensors.items() if _is_turned(name, stored)]
    has_stacks = any(".switch_" in name and _STACKED.fullmatch(name) for name in tensors)
    if not (mlx.stated_settings(config) or turned or has_stacks or _has_gpt_oss_stacks(tensors)):
        return config, tensors
    _check_readable(config)

    family = str(config.get("model_type"))
    found: dict[str, Stored] = {}
    for name, stored in tensors.items():
        if stack := _STACKED.fullmatch(name):
            found |= _experts_apart(stack, stored, family)
        elif name in turned:
            found[name] = _turned_back(stored)
        elif turned and family.startswith(_FAMILIES_WITH_RAISED_NORMS) and _RAISED_NORM.fullmatch(name):
            found[name] = _lowered(stored)
        else:
            found[name] = stored
    text = text_config(config)
    if text is config:
        return config, found
    inside = {name: each for name, each in found.items() if name.startswith(mlx.TEXT_PREFIX)}
    if warn:
        towers = {name.partition(".")[0] for name in found.keys() - inside.keys()}
        tensor_names.report_left_out(towers, "This MLX folder")
    found = {name.removeprefix(mlx.TEXT_PREFIX): each for name, each in inside.items()}
    return text | {"tie_word_embeddings": tensor_names.HEAD not in found}, found


def _check_readable(config: Mapping[str, Any]) -> None:
    family = str(config.get("model_type"))
    if isinstance(text := config.get("text_config"), dict):
        family = text.get("model_type") or _TEXT_TYPES.get(family, f"{family}_text")
    if family not in _FAMILIES:
        raise InputError(
            f"This is a {family} model in MLX's layout, and qtool does not know how mlx-lm changes that "
            "family's tensors. Use the model that it was converted from."
        )
    if config.get("quantize_activations"):
        raise InputError(
            "config.json has quantize_activations, which qtool cannot run. "
            "Delete it, to use the weights alone."
        )


def _is_turned(name: str, stored: Stored) -> bool:
    """A convolution with a kernel for each channel is [channels, 1, taps], and in MLX [channels, taps, 1]."""
    has_mlx_shape = len(stored.shape) == 3 and stored.shape[1] > 1 and stored.shape[2] == 1
    return has_mlx_shape and _CONVOLUTION.fullmatch(name) is not None


def _has_gpt_oss_stacks(tensors: Mapping[str, Stored]) -> bool:
    first = tensors.get("model.layers.0.mlp.experts.gate_proj.weight")
    return first is not None and len(first.shape) == 3


def _turned_back(stored: Stored) -> Stored:
    channels, taps, _ = stored.shape
    return replace(stored, shape=(channels, 1, taps), fetch=lambda rows: stored.read(rows=rows).mT)


def _lowered(stored: Stored) -> Stored:
    def fetch(rows: slice) -> Tensor:
        return (stored.read(torch.float32, rows) - 1).to(FLOATS.get(stored.dtype, torch.float32))

    return replace(stored, fetch=fetch)


def _experts_apart(stack: re.Match[str], stored: Stored, family: str) -> dict[str, Stored]:
    linear = _MIXTRAL_LINEARS[stack["linear"]] if family == "mixtral" else stack["linear"]
    if not stored.shape:
        raise InputError(f"{stored.name} in {stored.file} is one number, and no stack. Download it again.")

    def view(expert: int) -> Stored:
        def fetch(rows: slice) -> Tensor:
            own = stored.fetch(slice(expert, expert + 1))[0]
            return own[rows] if own.dim() else own

        return replace(stored, shape=stored.shape[1:], fetch=fetch)

    experts = range(stored.shape[0])
    return {f"{stack['owner']}.experts.{expert}.{linear}.{stack['part']}": view(expert) for expert in experts}
