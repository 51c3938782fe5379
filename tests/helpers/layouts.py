"""A Hugging Face checkpoint, saved again as Meta, torchchat and torchtune save theirs."""

import json
import shutil

import torch
from safetensors.torch import load_file

TOP = {"model.embed_tokens": "tok_embeddings", "lm_head": "output", "model.": ""}
META = {
    **{f"self_attn.{x}_proj": f"attention.w{x}" for x in "qkvo"},
    **{f"mlp.{name}_proj": f"feed_forward.w{n}" for n, name in enumerate(("gate", "down", "up"), 1)},
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
}
TORCHTUNE = {
    "self_attn.o_proj": "attn.output_proj",
    "self_attn": "attn",
    **{f"{name}_proj": f"w{n}" for n, name in enumerate(("gate", "down", "up"), 1)},
    "input_layernorm": "sa_norm",
    "post_attention_layernorm": "mlp_norm",
    "norm.weight": "norm.scale",
}


def paired(rows, dim):
    """Hugging Face's rows j and dim / 2 + j become rows 2j and 2j + 1."""
    result = torch.empty_like(heads := rows.unflatten(0, (-1, dim)))
    result[:, 0::2], result[:, 1::2] = heads.chunk(2, 1)
    return result.flatten(0, 1)


def params(folder):
    config = json.loads((folder / "config.json").read_text())
    dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    return {
        "dim": config["hidden_size"],
        "n_layers": config["num_hidden_layers"],
        "n_heads": config["num_attention_heads"],
        "n_kv_heads": config["num_key_value_heads"],
        "norm_eps": config["rms_norm_eps"],
        "rope_theta": config.get("rope_theta", 10000.0),
        "vocab_size": -1,
        "multiple_of": 32,
        **({} if dim * config["num_attention_heads"] == config["hidden_size"] else {"head_dim": dim}),
    }


def renamed(tensors, names, dim):
    found = {}
    for key, tensor in tensors.items():
        turns = ("q_proj" in key or "k_proj" in key) and "lora_a" not in key
        for old, new in (TOP | names).items():
            key = key.replace(old, new)
        found[key] = paired(tensor, dim) if turns else tensor
    return found


def state(folder, names):
    given = params(folder)
    dim = given.get("head_dim", given["dim"] // given["n_heads"])
    return renamed(load_file(folder / "model.safetensors"), names, dim)


def _start(source, folder):
    folder.mkdir()
    (folder / "params.json").write_text(json.dumps(params(source)))
    for file in source.glob("tokenizer*"):
        shutil.copyfile(file, folder / file.name)


def meta(source, folder, slices=1, embedding_dim=0):
    _start(source, folder)
    tensors = state(source, META) | {"rope.freqs": torch.ones(8)}
    tensors.setdefault("output.weight", tensors["tok_embeddings.weight"])
    for index in range(slices):
        part = {}
        for key, tensor in tensors.items():
            dim = embedding_dim if "tok_" in key else int(key.endswith(("wo.weight", "w2.weight")))
            part[key] = tensor if tensor.dim() == 1 else tensor.chunk(slices, dim)[index].clone()
        torch.save(part, folder / f"consolidated.{index:02}.pth")
    return folder


def torchchat(source, folder):
    _start(source, folder)
    tensors = state(source, META)
    for key in [key for key in tensors if "wq" in key]:
        tensors[key.replace("wq", "wqkv")] = torch.cat(
            [tensors.pop(key.replace("wq", f"w{x}")) for x in "qkv"]
        )
    torch.save(tensors, folder / "model.pth")
    return folder


def torchtune(source, folder):
    _start(source, folder)
    torch.save(state(source, TORCHTUNE), folder / "torchtune_model_0.pt")
    torch.save({"optimizer": {}, "epochs_run": 1}, folder / "recipe_state.pt")
    return folder
