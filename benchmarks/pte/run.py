"""qtool's mobile .pte beside one from ExecuTorch's own exporter: size, speed and KL from the original.

Both run in this process, on the same runtime. What it builds is kept in --work.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import executorch.kernels.quantized
import peer
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from qtool import hub
from qtool.kernels import Backend
from qtool.models.decoder import Decoder
from qtool.models.native import NativeModel
from qtool.runtime.runners import executorch
from qtool.runtime.runners.base import EagerRunner

sys.path.append(str(Path(__file__).parents[1] / "quality"))
import texts

LENGTH = 2048
PROMPT = 512
NEW = 128
Forward = Callable[[list[int], int], Tensor]


def build(model: str, work: Path) -> dict[str, Path]:
    folder = work / "mobile"
    ours = work / "mobile.pte"
    theirs = work / "peer.pte"
    for path, *arguments in [(folder, "quantize", model, "--quant", "mobile"), (ours, "export", folder)]:
        if not path.exists():
            subprocess.run([sys.executable, "-m", "qtool", *arguments, "-o", path], check=True)
    if not theirs.exists():
        peer.export(hub.resolve(model).path, theirs, LENGTH)
    return {"qtool": ours, "ExecuTorch": theirs}


def load(path: Path) -> Forward:
    method = executorch.runtime().load_program(path).load_method("forward")
    most = method.metadata.input_tensor_meta(1).sizes()[0]  # as the stock runner decides

    def forward(ids: list[int], start: int) -> Tensor:
        return method.execute((torch.tensor([ids]), torch.arange(start, start + min(len(ids), most))))[0]

    return forward


def rates(forward: Forward) -> dict[str, float]:
    started = time.perf_counter()
    forward(list(range(1000, 1000 + PROMPT)), 0)
    prefilled = time.perf_counter()
    for position in range(PROMPT, PROMPT + NEW):
        forward([position], position)
    return {"prefill": PROMPT / (prefilled - started), "decode": NEW / (time.perf_counter() - prefilled)}


def speed(models: dict[str, Forward], rounds: int) -> dict:
    runs = [
        {name: rates(models[name]) for name in sorted(models, reverse=turn % 2)} for turn in range(rounds + 1)
    ][1:]
    found = {}
    for test in ("prefill", "decode"):
        ratios = [run["qtool"][test] / run["ExecuTorch"][test] for run in runs]
        found[test] = {name: median(run[name][test] for run in runs) for name in models}
        found[test] |= {"ratio": median(ratios), "lowest": min(ratios), "highest": max(ratios)}
    return found


@torch.no_grad()
def quality(models: dict[str, Forward], model: str, folder: Path, wikitext: Path, count: int) -> dict:
    files = {"WikiText": [wikitext], "code": texts.CODE, "legal": texts.LEGAL}
    original, _, domains = texts.prepare(model, Path(__file__), 1, files, count)
    judge = AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32)
    plain = Backend(torch.device("cpu"), torch.float32, own_kernels=False)
    alone = EagerRunner(Decoder(NativeModel(folder), plain, texts.LENGTH))
    found: dict[str, dict[str, float]] = {}
    for domain, windows in domains.items():
        for ids in windows:
            p = judge(torch.tensor([ids])).logits[0].log_softmax(-1)
            logits = {name: [f([t], at) for at, t in enumerate(ids)] for name, f in models.items()}
            for name, rows in (logits | {"qtool's weights alone": list(alone.every_logit(ids))}).items():
                kl = float((p.exp() * (p - torch.cat(rows).log_softmax(-1))).sum(-1).mean())
                found.setdefault(name, dict.fromkeys(domains, 0.0))[domain] += kl / count
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="smollm2-135m", help="A Llama in one safetensors file.")
    parser.add_argument("--work", type=Path, default=Path("build/pte"))
    parser.add_argument("--rounds", type=int, default=7, help="0 leaves out the speed.")
    parser.add_argument("--wikitext", type=Path, help="wiki.test.raw. Without it, KL is left out.")
    parser.add_argument("--windows", type=int, default=texts.WINDOWS, help="Of 512 tokens, in each domain.")
    given = parser.parse_args()
    work = given.work.absolute()
    work.mkdir(parents=True, exist_ok=True)
    paths = build(given.model, work)
    models = {name: load(path) for name, path in paths.items()}
    found: dict = {"MB": {name: path.stat().st_size / 1e6 for name, path in paths.items()}}
    if given.rounds:
        found["tokens a second"] = speed(models, given.rounds)
    if given.wikitext:
        found["KL"] = quality(models, given.model, work / "mobile", given.wikitext, given.windows)
    print(json.dumps(found, indent=1))


if __name__ == "__main__":
    main()
