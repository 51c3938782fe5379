"""A .pte from ExecuTorch's own Llama exporter, by its documented recipe for XNNPACK."""

import json
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "model.": "",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{letter}_proj": f"attention.w{letter}" for letter in "qkvo"},
    **{f"mlp.{name}_proj": f"feed_forward.w{n}" for n, name in enumerate(("gate", "down", "up"), 1)},
}


def _meta_layout(model: Path, work: Path) -> None:
    config = json.loads((model / "config.json").read_text())
    tensors = {}
    dim = config["hidden_size"] // config["num_attention_heads"]
    for name, tensor in load_file(model / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:
            tensor = tensor.unflatten(0, (-1, 2, dim // 2)).transpose(1, 2).flatten(0, 2)
        for old, new in NAMES.items():
            name = name.replace(old, new)
        tensors[name] = tensor
    tensors.setdefault("output.weight", tensors["tok_embeddings.weight"])
    torch.save(tensors, work / "model.pth")
    params = {
        "dim": config["hidden_size"],
        "hidden_dim": config["intermediate_size"],
        "n_heads": config["num_attention_heads"],
        "n_kv_heads": config["num_key_value_heads"],
        "n_layers": config["num_hidden_layers"],
        "norm_eps": config["rms_norm_eps"],
        "rope_theta": config["rope_theta"],
        "vocab_size": config["vocab_size"],
    }
    (work / "params.json").write_text(json.dumps(params))


def export(model: Path, path: Path, length: int) -> None:
    """8da4w in groups of 32, with an 8-bit embedding: the schemes of qtool's mobile preset."""
    work = path.parent
    _meta_layout(model, work)
    command = [sys.executable, "-m", "executorch.examples.models.llama.export_llama", "--model", "llama3"]
    command += ["--checkpoint", work / "model.pth", "--params", work / "params.json", "-d", "fp32"]
    command += ["-kv", "--use_sdpa_with_kv_cache", "-X", "--xnnpack-extended-ops"]
    command += ["-qmode", "8da4w", "--group_size", 32, "-E", "8,0", "--output_name", path]
    command += ["--max_seq_length", length, "--max_context_length", length]
    with (work / "peer.log").open("w") as log:
        subprocess.run(list(map(str, command)), stdout=log, stderr=log, check=True, cwd=work)
