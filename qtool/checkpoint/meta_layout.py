"""Meta's layout of a Llama, which torchchat keeps, and torchtune's: from their keys to Hugging Face's."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from qtool.errors import InputError
from qtool.formats.stored import Stored, rope_rows

Tensors = dict[str, Stored]

_TOP = {"tok_embeddings": "model.embed_tokens", "norm": "model.norm", "output": "lm_head"}
_BLOCK = {
    **{f"attention.w{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "o", "qkv")},
    **{f"attn.{part}_proj": f"self_attn.{part}_proj" for part in "qkv"},
    "attn.output_proj": "self_attn.o_proj",
    **{
        f"{mlp}.w{number}": f"mlp.{part}_proj"
        for mlp in ("feed_forward", "mlp")
        for number, part in enumerate(("gate", "down", "up"), 1)
    },
    **dict.fromkeys(("attention_norm", "sa_norm"), "input_layernorm"),
    **dict.fromkeys(("ffn_norm", "mlp_norm"), "post_attention_layernorm"),
}
_KEY = re.compile(r"(?:model\.)?(layers\.\d+\.)?(.+?)\.(weight|scale|bias|lora_[ab]\.weight|magnitude)")
_IDLE = {  # in params.json: what the tensors' shapes say too, or what changes no logit
    *("vocab_size", "multiple_of", "ffn_dim_multiplier", "hidden_dim", "max_batch_size", "dropout"),
    *("use_tiktoken", "use_tokenizers", "model_type", "transformer_args_name"),
}
_KINDS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "use_scaled_rope": ("true or false", lambda v: v in (True, False)),
    "rope_scaling": ("an object", lambda v: isinstance(v, dict)),
    **dict.fromkeys(
        ("norm_eps", "rope_theta", "rope_base", "rope_scale_factor"),
        ("a positive number", lambda v: type(v) in (int, float) and 1e-20 <= v <= 1e20),
    ),
    **dict.fromkeys(
        ("n_kv_heads", "n_local_heads"),
        ("a whole number from 1", lambda v: type(v) is int and (v > 0 or v == -1)),
    ),
    **dict.fromkeys(
        ("head_dim", "max_seq_len", "max_seq_length", "block_size"),
        ("a whole number from 1", lambda v: type(v) is int and v > 0),
    ),
}
# Meta's params.json says only that RoPE is scaled. The factor is that of the release, by width and blocks.
_ROPE_FACTORS = {(2048, 16): 32.0, (3072, 28): 32.0, (4096, 32): 8.0, (8192, 80): 8.0, (16384, 126): 8.0}


def rename(key: str) -> str | None:
    """Hugging Face's name for one of Meta's or torchtune's keys."""
    if not (found := _KEY.fullmatch(key)) or not (module := (_BLOCK if found[1] else _TOP).get(found[2])):
        return None
    return f"{'model.' + found[1] if found[1] else ''}{module}.{found[3].replace('scale', 'weight')}"


def is_foreign(keys: Iterable[str]) -> bool:
    """Whether these are Meta's or torchtune's keys. Some of Hugging Face's families borrow a few."""
    keys = list(keys)
    if any("embed_tokens." in key for key in keys):
        return False
    return any(rename(key) for key in keys if not key.endswith(("norm.weight", "norm.bias")))


def join(slices: Sequence[Tensors]) -> Tensors:
    """Tensor-parallel slices as one model."""
    if len(slices) == 1:
        return slices[0]
    shapes = [{key: stored.shape for key, stored in each.items()} for each in slices]
    if any(each != shapes[0] for each in shapes) or "norm.weight" not in shapes[0]:
        folder = next(iter(slices[0].values())).file.parent
        raise InputError(
            f"The consolidated files in {folder} are not slices of one model. Download it again."
        )
    return {key: _joined([each[key] for each in slices], shapes[0]["norm.weight"][0]) for key in slices[0]}


def _joined(parts: Sequence[Stored], hidden: int) -> Stored:
    first = parts[0]
    if len(first.shape) != 2:
        return first
    (height, width), count = first.shape, len(parts)
    if first.name.endswith(("wo.weight", "w2.weight")) or (
        "tok_embeddings" in first.name and width != hidden
    ):
        return replace(
            first,
            shape=(height, width * count),
            fetch=lambda rows: torch.cat([p.read(rows=rows) for p in parts], 1),
        )

    def fetch(rows: slice) -> Tensor:
        start, stop, _ = rows.indices(height * count)
        spans = (slice(max(start - at * height, 0), max(stop - at * height, 0)) for at in range(count))
        return torch.cat([part.read(rows=span) for part, span in zip(parts, spans, strict=True)])

    return replace(first, shape=(height * count, width), fetch=fetch)


def renamed(tensors: Tensors) -> Tensors:
    """A key that has no place keeps its name, and is refused by that name later."""
    return {
        rename(key) or key: each
        for key, each in tensors.items()
        if not key.endswith(("rope.freqs", "freqs_cis"))
    }


def reordered(tensors: Tensors, config: Mapping[str, Any]) -> Tensors:
    """Renamed tensors with q, k and v apart, and the rows of q and k in Hugging Face's order."""
    if config.get("model_type") not in ("llama", "mistral", "ministral"):
        raise InputError(
            f"These weights have Meta's or torchtune's keys, which qtool reads only for Llama and Mistral, "
            f"and the model_type is {config.get('model_type')!r}. Save them under Hugging Face's keys."
        )
    heads = _count(config, "num_attention_heads")
    kv_heads = _count(config, "num_key_value_heads", heads)
    dim, found = _count(config, "head_dim", _count(config, "hidden_size") // heads), {}
    for name, stored in tensors.items():
        parts = {name: stored}
        if "qkv_proj" in name and stored.shape[0] == (heads + 2 * kv_heads) * dim:
            cuts = [0, *accumulate(count * dim for count in (heads, kv_heads, kv_heads))]
            parts = {
                name.replace("qkv", x): stored.picked(torch.arange(*cuts[i : i + 2]))
                for i, x in enumerate("qkv")
            }
        for key, part in parts.items():
            turns = (
                re.search(r"[qk]_proj\.(weight|bias|lora_b|magnitude)", key)
                and dim % 2 == part.shape[0] % dim == 0
            )
            found[key] = part.picked(rope_rows(part.shape[0], dim)) if turns else part
    return found


def _count(values: Mapping[str, Any], key: str, default: int | None = None) -> int:
    value = default if values.get(key) is None else values[key]
    if type(value) is not int or value < 1:
        raise InputError(
            f"{key} in the model's params or config is {value!r}. Set it to a whole number from 1."
        )
    return value


def config_from(params: Mapping[str, Any], tensors: Tensors, source: object) -> dict[str, Any]:
    """config.json for Meta's or torchchat's params, and renamed tensors."""
    left = {key: value for key, value in params.items() if key not in _IDLE and value is not None}
    for key, (wanted, valid) in _KINDS.items():
        if key in left and not valid(left[key]):
            raise InputError(f"{key} in {source} is {left[key]!r:.40}. Set it to {wanted}.")

    def take(*keys: str, default: Any = None) -> Any:
        return next(iter([left.pop(key) for key in keys if key in left]), default)

    embedding, gate = (
        tensors.get(f"model.{name}.weight") for name in ("embed_tokens", "layers.0.mlp.gate_proj")
    )
    if not embedding or not gate or len(embedding.shape) != 2 or len(gate.shape) != 2:
        raise InputError(
            f"The weights beside {source} lack the embedding or the first block. Download them again."
        )
    head, top = tensors.get("lm_head.weight"), slice(4)
    hidden, heads, layers = (_count(left, key) for key in ("dim", "n_heads", "n_layers"))
    kv_heads = take("n_kv_heads", "n_local_heads", default=-1)
    config = {
        "model_type": "mistral" if "sliding_window" in left else "llama",
        "architectures": ["MistralForCausalLM" if "sliding_window" in left else "LlamaForCausalLM"],
        "vocab_size": embedding.shape[0],
        "hidden_size": take("dim"),
        "intermediate_size": gate.shape[0],
        "num_hidden_layers": take("n_layers"),
        "num_attention_heads": take("n_heads"),
        "num_key_value_heads": heads if kv_heads == -1 else kv_heads,
        "head_dim": take("head_dim", default=hidden // heads),
        "rms_norm_eps": take("norm_eps", default=1e-5),
        "rope_theta": take("rope_theta", "rope_base", default=10000.0),
        "tie_word_embeddings": not head or head.read(rows=top).equal(embedding.read(rows=top)),
        **({"sliding_window": take("sliding_window")} if "sliding_window" in left else {}),
    }
    factor = take("rope_scale_factor", default=_ROPE_FACTORS.get((hidden, layers)))
    given = take("rope_scaling")
    if scaled := take("use_scaled_rope") or given:
        usual = {"factor": factor, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        usual |= {"original_max_position_embeddings": 8192, **(given or {})}
        if usual["factor"] is None:
            raise InputError(
                f"{source} scales RoPE without saying by how much, and no Llama release has these sizes. "
                "Add rope_scale_factor to it: 8 for a model made from Llama 3.1 or 3.3, and 32 for one "
                "from Llama 3.2 1B or 3B."
            )
        config["rope_scaling"] = {"rope_type": "llama3", **usual}
    known = 131072 if scaled else 8192 if embedding.shape[0] >= 128000 else 4096
    config["max_position_embeddings"] = take("max_seq_len", "max_seq_length", "block_size", default=known)
    if unknown := [key for key, value in left.items() if value]:
        raise InputError(
            f"{source} sets {unknown[0]}, which qtool cannot run. Use the Hugging Face checkpoint."
        )
    return config
