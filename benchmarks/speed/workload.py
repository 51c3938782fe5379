"""The tests, and the bytes and multiply-adds that a model needs for them."""

import json
import math
import sys
from dataclasses import dataclass
from pathlib import Path

CACHE_ELEMENT = 2  # bytes: both sides keep keys and values in fp16


@dataclass(frozen=True)
class Test:
    """`tokens` random tokens from position `depth`: in one call if `prefill`, else one a call."""

    tokens: int
    depth: int = 0
    prefill: bool = False

    @property
    def title(self) -> str:
        return f"{'Prefill' if self.prefill else 'Decode'} {self.tokens} at {self.depth:,}"


def folder_facts(folder: Path) -> dict[str, int]:
    """Sizes from a quantized folder's tensors. Unless it is the head too, the embedding is barely read."""
    config = json.loads((folder / "config.json").read_text())
    tensors: dict[str, int] = {}
    weights: dict[str, int] = {}
    for file in folder.glob("*.safetensors"):
        with file.open("rb") as stream:
            header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
            header.pop("__metadata__", None)
            base = stream.tell()
            for name, entry in header.items():
                start, end = entry["data_offsets"]
                if name.endswith(".weight_shape"):  # two int64: the size of a packed matrix
                    stream.seek(base + start)
                    weights[name] = math.prod(int.from_bytes(stream.read(8), "little") for _ in range(2))
                else:
                    tensors[name] = end - start
    tied = not any(name.startswith("lm_head.") for name in tensors)
    heads = config["num_attention_heads"]
    head_dim = config.get("head_dim") or config["hidden_size"] // heads
    cached = 2 * config["num_hidden_layers"] * config.get("num_key_value_heads", heads) * head_dim
    return {
        "vocabulary": config["vocab_size"],
        "weight_bytes": sum(tensors.values()),
        "read_bytes": sum(size for name, size in tensors.items() if tied or "embed_tokens" not in name),
        "cache_bytes_a_token": cached * CACHE_ELEMENT,
        "layer_weights": sum(count for name, count in weights.items() if ".layers." in name),
        "head_weights": config["vocab_size"] * config["hidden_size"],
    }


def gguf_read_bytes(file: Path, source: Path) -> int:
    """The same count as `read_bytes`, by the reader in llama.cpp's source."""
    sys.path.insert(0, str(source / "gguf-py"))
    from gguf import GGUFReader

    tensors = {tensor.name: int(tensor.n_bytes) for tensor in GGUFReader(file).tensors}
    return sum(tensors.values()) - (tensors["token_embd.weight"] if "output.weight" in tensors else 0)


def decode_bytes(test: Test, read_bytes: int, facts: dict[str, int]) -> float:
    """The weights and the cache that a token of this test reads, on average."""
    return read_bytes + (test.depth + (test.tokens + 1) / 2) * facts["cache_bytes_a_token"]


def prefill_multiply_adds(test: Test, facts: dict[str, int]) -> float:
    """For a token, in the linear layers. The head runs once a prompt, and attention is not counted."""
    return facts["layer_weights"] + facts["head_weights"] / test.tokens
