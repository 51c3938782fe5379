"""A random checkpoint in the shape of Qwen3.5-0.8B's text model, for benchmarks/speed.

    python benchmarks/models/qwen3_5.py FOLDER

It takes 1.5 GB.
"""

import argparse
import json
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file

from qtool.models.families import read_config
from qtool.models.structure import tensor_shapes

BLOCKS = 24
VOCABULARY = 248320
CONFIG = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "dtype": "bfloat16",
    "vocab_size": VOCABULARY,
    "tie_word_embeddings": True,
    "eos_token_id": 50256,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "num_hidden_layers": BLOCKS,
    "full_attention_interval": 4,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * (BLOCKS // 4),
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "attn_output_gate": True,
    "max_position_embeddings": 262144,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    },
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}


def random_tensor(name: str, shape: tuple[int, ...]) -> torch.Tensor:
    """The values keep every activation in its usual range, since subnormal numbers would slow some CPUs."""
    if name.endswith("A_log"):
        return torch.linspace(-5, 1, shape[0])  # The heads remember from hundreds of tokens down to one.
    if name.endswith("linear_attn.norm.weight"):
        return torch.ones(shape)
    if len(shape) == 1:
        return torch.zeros(shape)  # The other norms add 1 to their weights.
    return torch.randn(shape) * shape[-1] ** -0.5


def write_tokenizer(folder: Path) -> None:
    """llama.cpp's converter takes only a tokenizer that it knows, so this is GPT-2's.

    It is filled up with tokens to which no text encodes, since qtool refuses one that is far too small.
    """
    tokenizer = json.loads(Path(hf_hub_download("openai-community/gpt2", "tokenizer.json")).read_text())
    tokenizer["model"]["type"] = "BPE"
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {f"<unused{index}>": index for index in range(len(vocabulary), VOCABULARY)}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "GPT2Tokenizer"}))


def write(folder: Path) -> None:
    torch.manual_seed(0)
    folder.mkdir(parents=True, exist_ok=True)
    shapes = dict(tensor_shapes(read_config(CONFIG)))
    del shapes["lm_head.weight"]  # The head is tied to the embedding.
    tensors = {name: random_tensor(name, shape).bfloat16() for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    write_tokenizer(folder)
    (folder / "config.json").write_text(json.dumps(CONFIG, indent=2))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    write(parser.parse_args().folder)
