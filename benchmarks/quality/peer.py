"""What the peers' drivers share. It runs in their environments, which have no qtool."""

import argparse
import json
import timeit
from importlib.metadata import version
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

GROUP_SIZE = 32


def parser() -> argparse.ArgumentParser:
    result = argparse.ArgumentParser()
    for name in ("model", "tokens", "output"):
        result.add_argument(name, type=Path)
    return result


def fastest_dtype() -> torch.dtype:
    def seconds(dtype: torch.dtype) -> float:
        x = torch.ones(256, 256, dtype=dtype)
        return min(timeit.repeat(lambda: torch.nn.functional.linear(x, x), number=1, repeat=5))

    return min((torch.float32, torch.bfloat16), key=seconds)


def load(arguments: argparse.Namespace):
    """The model, its tokenizer and the calibration tokens, [sequences, length]."""
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=fastest_dtype())
    rows = [json.loads(line)["input_ids"] for line in arguments.tokens.read_text().splitlines()]
    return model, AutoTokenizer.from_pretrained(arguments.model), torch.tensor(rows)


def report(package: str, settings: str, dtype: torch.dtype, tokens: torch.Tensor, folder: Path) -> None:
    facts = {
        "version": f"{package} {version(package)}",
        "settings": f"{settings}, in {str(dtype).removeprefix('torch.')}",
        "calibration_tokens": tokens.numel(),
        "folder": str(folder),
    }
    print(json.dumps(facts))
