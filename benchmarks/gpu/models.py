"""Random checkpoints of Llama-3-8B's shape, on disk."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor

from qtool.models.families import read_config
from qtool.models.structure import tensor_shapes

_COMMON = {
    "model_type": "llama",
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": 256,
}
_SIZES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
LLAMA_3_8B = _COMMON | dict(zip(_SIZES.split(), (128256, 4096, 14336, 32, 32, 8), strict=True))
TINY = _COMMON | dict(zip(_SIZES.split(), (272, 128, 128, 2, 2, 1), strict=True))


def random_tensor(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Return a matrix that keeps its input's size, or a norm's gains, which are near 1."""
    return (torch.randn(shape, device=device) * shape[-1] ** -0.5 + (len(shape) == 1)).bfloat16()


def tokenizer_json(vocab_size: int) -> str:
    """It has a token for each byte."""
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<|end|>"]
    # qtool refuses a tokenizer that is far smaller than the embedding. No text encodes to these.
    tokens += [f"<unused{index}>" for index in range(len(tokens), vocab_size)]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>"])
    return tokenizer.to_str()


def write_floats(folder: Path, config: dict, *, blocks: int, device: torch.device) -> Path:
    """Write a bf16 checkpoint with only so many blocks, unless the folder has one already."""
    if (folder / "config.json").exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    config = config | {"num_hidden_layers": blocks}
    torch.manual_seed(0)
    tensors = {name: random_tensor(shape, device).cpu() for name, shape in tensor_shapes(read_config(config))}
    save_file(tensors, folder / "model.safetensors")
    (folder / "tokenizer.json").write_text(tokenizer_json(config["vocab_size"]), encoding="utf-8")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _in_block(name: str, index: int) -> str:
    return name.replace(".layers.0.", f".layers.{index}.")


def deepen(source: Path, folder: Path, layers: int) -> Path:
    """A quantized checkpoint with its one block repeated, which is as much work to run as a real one."""
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {
        name: value for file in source.glob("*.safetensors") for name, value in load_file(file).items()
    }
    shards = [{name: value for name, value in tensors.items() if ".layers." not in name}]
    block = {name: value for name, value in tensors.items() if ".layers." in name}
    shards += [{_in_block(name, index): value for name, value in block.items()} for index in range(layers)]
    for index, shard in enumerate(shards):
        save_file(shard, folder / f"{index}.safetensors")
    files = {name: f"{index}.safetensors" for index, shard in enumerate(shards) for name in shard}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    shutil.copy(source / "tokenizer.json", folder)
    config = json.loads((source / "config.json").read_text()) | {"num_hidden_layers": layers}
    for group in config["quantization_config"]["config_groups"].values():
        repeated = (_in_block(target, index) for index in range(layers) for target in group["targets"])
        group["targets"] = list(dict.fromkeys(repeated))
    (folder / "config.json").write_text(json.dumps(config))
    return folder
