"""Decode speed of an exported .so against transformers in bf16, interleaved in one process.

    python benchmarks/versus_transformers.py [MODEL] [--rounds 7]

Both sides prefill the same prompt untimed, then decode greedily from their own KV cache.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from qtool import hub
from qtool.kernels import native
from qtool.runtime.loading import open_model

SPEC = {"linear:int4": {"groupsize": 32}, "embedding": {"bitwidth": 8, "groupsize": 32}}
PROMPT = list(range(1000, 1032))

Step = Callable[[list[int], int], torch.Tensor]


def transformers_step(folder: Path) -> Step:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    cache = None

    def step(ids: list[int], start: int) -> torch.Tensor:
        nonlocal cache
        output = model(torch.tensor([ids]), past_key_values=cache if start else None, use_cache=True)
        cache = output.past_key_values
        return output.logits[0, -1]

    return step


@torch.inference_mode()
def decode_rate(step: Step, tokens: int) -> float:
    logits = step(PROMPT, 0)
    started = time.perf_counter()
    for position in range(len(PROMPT), len(PROMPT) + tokens):
        logits = step([int(logits.argmax())], position)
    return tokens / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--tokens", type=int, default=128)
    arguments = parser.parse_args()
    folder = hub.resolve(arguments.model).path
    with tempfile.TemporaryDirectory() as work:
        path = Path(work) / "model.so"
        export = [sys.executable, "-m", "qtool", "export", folder, "--quant", json.dumps(SPEC), "-o", path]
        subprocess.run(export, check=True, stdout=subprocess.DEVNULL)
        steps = [open_model(path).load(len(PROMPT) + arguments.tokens).feed, transformers_step(folder)]
        for step in steps:
            decode_rate(step, 8)
        rounds = [[decode_rate(step, arguments.tokens) for step in steps] for _ in range(arguments.rounds)]
    ours, theirs = (statistics.median(rates) for rates in zip(*rounds, strict=True))
    ratios = [a / b for a, b in rounds]
    print(f"{arguments.model}, {torch.get_num_threads()} threads, {native.path()}")
    print(f"qtool .so {ours:.1f} tokens/s, transformers bf16 {theirs:.1f} tokens/s")
    print(f"ratio {statistics.median(ratios):.2f}, from {min(ratios):.2f} to {max(ratios):.2f}")


if __name__ == "__main__":
    main()
