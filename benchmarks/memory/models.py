"""Random checkpoints of real widths: models.py FOLDER SHAPE BLOCKS."""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from qtool.models.families import read_config
from qtool.models.structure import tensor_shapes

_SIZES = "vocab_size hidden_size intermediate_size num_attention_heads num_key_value_heads"
SHAPES = {
    "135M": (49152, 576, 1536, 9, 3),
    "8B": (128256, 4096, 14336, 32, 8),
    "70B": (128256, 8192, 28672, 64, 8),
}


def random_tensor(shape: tuple[int, ...]) -> torch.Tensor:
    if len(shape) == 1:
        return torch.ones(shape, dtype=torch.bfloat16)
    rows = (torch.randn(min(shape[0], 4099), shape[1]) * shape[1] ** -0.5).bfloat16()
    return rows[torch.arange(shape[0]) % len(rows)]


def write_tokenizer(folder: Path, vocab_size: int) -> None:
    alphabet = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "th"]  # GGUF wants a merge
    tokens = [*alphabet, "<|end|>"]
    # qtool refuses a tokenizer that is far smaller than the embedding. No text encodes to these.
    tokens += [f"<unused{index}>" for index in range(len(tokens), vocab_size)]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [("t", "h")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))


def write(folder: Path, shape: str, blocks: int) -> None:
    """In bf16, with a token for each byte. Blocks have the same rows in another order."""
    config = dict(zip(_SIZES.split(), SHAPES[shape], strict=True)) | {
        "model_type": "llama",
        "eos_token_id": 257,
    }
    torch.manual_seed(0)
    folder.mkdir(parents=True, exist_ok=True)
    shapes = dict(tensor_shapes(read_config(config | {"num_hidden_layers": 1})))
    files = {}
    block = {name: random_tensor(size) for name, size in shapes.items() if ".layers." in name}

    def save(file: str, tensors: dict) -> None:
        save_file(tensors, folder / file)
        files.update(dict.fromkeys(tensors, file))

    for name in sorted(shapes.keys() - block.keys()):
        save(f"{name}.safetensors", {name: random_tensor(shapes[name])})
    for index in range(blocks):
        save(
            f"{index}.safetensors",
            {name.replace(".0.", f".{index}."): t.roll(index, 0) for name, t in block.items()},
        )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    write_tokenizer(folder, config["vocab_size"])
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": blocks}))


if __name__ == "__main__":
    write(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
