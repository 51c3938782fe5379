"""From Meta's layout of a Llama, which torchchat keeps, and from torchtune's, to Hugging Face's.

They differ from Hugging Face's in three ways. The keys are others. Meta splits a large model's matrices over
several files, one for each rank of tensor parallelism. And the rows of q and k are in another order: RoPE
rotates pairs of a head's channels, which are neighbors here, and half a head apart in Hugging Face's layout.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qtool.errors import InputError
from qtool.formats.stored import Stored, rope_rows

Tensors = dict[str, Stored]

_MODULES_OUTSIDE_BLOCKS = {"tok_embeddings": "model.embed_tokens", "norm": "model.norm", "output": "lm_head"}
_MODULES_IN_A_BLOCK = {
    # These are Meta's and torchchat's names.
    "attention.wq": "self_attn.q_proj",
    "attention.wk": "self_attn.k_proj",
    "attention.wv": "self_attn.v_proj",
    "attention.wo": "self_attn.o_proj",
    "attention.wqkv": "self_attn.qkv_proj",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w2": "mlp.down_proj",
    "feed_forward.w3": "mlp.up_proj",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    # These are torchtune's.
    "attn.q_proj": "self_attn.q_proj",
    "attn.k_proj": "self_attn.k_proj",
    "attn.v_proj": "self_attn.v_proj",
    "attn.output_proj": "self_attn.o_proj",
    "mlp.w1": "mlp.gate_proj",
    "mlp.w2": "mlp.down_proj",
    "mlp.w3": "mlp.up_proj",
    "sa_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
}
_KEY = re.compile(
    r"(?:model\.)?(?P<block>layers\.\d+\.)?(?P<module>.+?)"
    r"\.(?P<parameter>weight|scale|bias|lora_[ab]\.weight|magnitude)"
)
_ROPE_BUFFERS = ("rope.freqs", "freqs_cis")
# These tensors have a row for each output of q or k. A LoRA's A does not.
_IN_ROPE_ORDER = re.compile(r"[qk]_proj\.(weight|bias|lora_b|magnitude)")


def _hugging_face_name(key: str) -> str | None:
    """Return Hugging Face's name for a key, or None if the key is neither Meta's nor torchtune's."""
    match = _KEY.fullmatch(key)
    if match is None:
        return None
    modules = _MODULES_IN_A_BLOCK if match["block"] else _MODULES_OUTSIDE_BLOCKS
    if match["module"] not in modules:
        return None
    block = f"model.{match['block']}" if match["block"] else ""
    parameter = "weight" if match["parameter"] == "scale" else match["parameter"]
    return f"{block}{modules[match['module']]}.{parameter}"


def has_meta_keys(keys: Iterable[str]) -> bool:
    """Return whether these are Meta's or torchtune's keys. Some of Hugging Face's families borrow a few."""
    keys = list(keys)
    if any("embed_tokens." in key for key in keys):
        return False
    return any(_hugging_face_name(key) for key in keys if not key.endswith(("norm.weight", "norm.bias")))


def renamed(tensors: Tensors) -> Tensors:
    """Return the tensors under Hugging Face's names. An unknown key is kept, and is refused later."""
    return {
        _hugging_face_name(key) or key: stored
        for key, stored in tensors.items()
        if not key.endswith(_ROPE_BUFFERS)
    }


def join_slices(slices: Sequence[Tensors]) -> Tensors:
    """Return the whole model, given the tensors of each rank of tensor parallelism."""
    first = slices[0]
    if len(slices) == 1:
        return first
    if "norm.weight" not in first or any(_shapes(other) != _shapes(first) for other in slices):
        folder = next(iter(first.values())).file.parent
        raise InputError(
            f"The consolidated files in {folder} are not slices of one model. Download it again."
        )
    hidden_size = first["norm.weight"].shape[0]
    return {key: _join([tensors[key] for tensors in slices], hidden_size) for key in first}


def _shapes(tensors: Tensors) -> dict[str, tuple[int, ...]]:
    return {key: stored.shape for key, stored in tensors.items()}


def _join(parts: Sequence[Stored], hidden_size: int) -> Stored:
    first = parts[0]
    if len(first.shape) != 2:  # Every rank has the whole of a norm.
        return first
    is_output_projection = first.name.endswith(("wo.weight", "w2.weight"))
    # Llama 2 splits the embedding by columns, and Llama 3 by rows.
    is_narrow_embedding = "tok_embeddings" in first.name and first.shape[1] != hidden_size
    if is_output_projection or is_narrow_embedding:
        return _join_columns(parts)
    return _join_rows(parts)


def _join_columns(parts: Sequence[Stored]) -> Stored:
    height, width = parts[0].shape

    def fetch(rows: slice) -> Tensor:
        return torch.cat([part.read(rows=rows) for part in parts], dim=1)

    return replace(parts[0], shape=(height, width * len(parts)), fetch=fetch)


def _join_rows(parts: Sequence[Stored]) -> Stored:
    height, width = parts[0].shape

    def fetch(rows: slice) -> Tensor:
        start, stop, _ = rows.indices(height * len(parts))
        pieces = []
        for index, part in enumerate(parts):
            first_row = index * height
            own_rows = slice(max(start - first_row, 0), max(stop - first_row, 0))
            pieces.append(part.read(rows=own_rows))
        return torch.cat(pieces)

    return replace(parts[0], shape=(height * len(parts), width), fetch=fetch)


def reordered(tensors: Tensors, config: Mapping[str, Any]) -> Tensors:
    """Return renamed tensors with q, k and v apart, and the rows of q and k in Hugging Face's order."""
    if config.get("model_type") not in ("llama", "mistral", "ministral"):
        raise InputError(
            f"These weights have Meta's or torchtune's keys, which qtool reads only for Llama and Mistral, "
            f"and the model_type is {config.get('model_type')!r}. Save them under Hugging Face's keys."
        )
    heads = _count(config, "num_attention_heads")
    kv_heads = _count(config, "num_key_value_heads", default=heads)
    head_dim = _count(config, "head_dim", default=_count(config, "hidden_size") // heads)
    heights = {"q": heads * head_dim, "k": kv_heads * head_dim, "v": kv_heads * head_dim}

    result = _with_qkv_apart(tensors, heights)
    for name, stored in result.items():
        # A tensor that is not made of whole heads is left as it is, and is refused for its shape later.
        if _IN_ROPE_ORDER.search(name) and head_dim % 2 == 0 and stored.shape[0] % head_dim == 0:
            result[name] = stored.picked(rope_rows(stored.shape[0], head_dim))
    return result


def _with_qkv_apart(tensors: Tensors, heights: Mapping[str, int]) -> Tensors:
    result = {}
    for name, stored in tensors.items():
        if "qkv_proj" in name and stored.shape[0] == sum(heights.values()):
            start = 0
            for part, height in heights.items():
                result[name.replace("qkv", part)] = stored.picked(torch.arange(start, start + height))
                start += height
        else:
            result[name] = stored
    return result


def _count(config: Mapping[str, Any], key: str, default: int | None = None) -> int:
    value = default if config.get(key) is None else config[key]
    if type(value) is not int or value < 1:
        raise InputError(
            f"{key} in the model's params or config is {value!r}. Set it to a whole number from 1."
        )
    return value
