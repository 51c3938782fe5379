"""One step of run.py: steps.py NAME WORK [--toy]. It prints a line of JSON for each row."""

import json
import multiprocessing
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import models
import timings
import torch

from qtool import hub
from qtool.kernels import cuda, selection, triton, trust
from qtool.models.placement import choose_device
from qtool.models.pretrained import Pretrained
from qtool.quantize.job import Job, Options
from qtool.runtime import health
from qtool.spec import Scheme, load_spec

TOY, WORK = "--toy" in sys.argv, Path(sys.argv[2])
CONFIG, DEVICE = (models.TOY, choose_device("cpu")) if TOY else (models.LLAMA_3_8B, choose_device("cuda:0"))
SCHEMES = [
    timings.SCHEME,
    Scheme(bits=4, groupsize=32, symmetric=False),
    Scheme(bits=2, groupsize=64, symmetric=False),
    Scheme(bits=3, groupsize=128),
    Scheme(bits=8, groupsize=32),
    Scheme(bits=4, groupsize=8, activations="int8-asym"),
    Scheme(bits=8, groupsize=None, activations="int8"),
    Scheme(bits=8, groupsize=None, type="fp", activations="fp8"),
    None,
]


def qtool(*arguments: object) -> dict:
    command = [sys.executable, "-m", "qtool", *map(str, arguments), "--device", str(DEVICE), "--json"]
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)
    if not result["ok"]:
        sys.exit(result["error"]["message"])
    return result


def machine() -> Iterator[dict]:
    yield {"name": str(DEVICE), "found": health.describe(DEVICE)}
    yield from ({"name": tool.name, "found": tool.found} for tool in health.tools())


def _check(case: tuple[str, Scheme | bool | None, torch.dtype]) -> dict:
    name, what, dtype = case
    if name == "ops":
        failure = trust.check_ops(
            selection.gpu_ops, dtype, DEVICE, trust.AttentionForm(4, 128, what, what, what)
        )
        what = "head norms, window, FP8 cache" if what else "plain"
    else:
        failure = trust.check_kernel({"cuda": cuda, "triton": triton}[name], what, dtype, dtype, DEVICE)
    return {"kernel": name, "case": str(what or "float"), "dtype": str(dtype)} | (
        {"failure": failure} if failure else {}
    )


def correctness() -> Iterator[dict]:
    """Each case has a process, since a bad address ends a process's use of the GPU."""
    kinds = [
        ("ops", False),
        ("ops", True),
        *(("cuda", s) for s in SCHEMES[:2]),
        *(("triton", s) for s in SCHEMES),
    ]
    cases = [(*kind, dtype) for dtype in (torch.bfloat16, torch.float16) for kind in kinds]
    if TOY:
        return (yield _check(("triton", SCHEMES[4], torch.float16)))
    with multiprocessing.get_context("spawn").Pool(
        min(8, multiprocessing.cpu_count()), maxtasksperchild=1
    ) as pool:
        yield from pool.imap_unordered(_check, cases)


def time_kernels() -> Iterator[dict]:
    hidden, inner = CONFIG["hidden_size"], CONFIG["intermediate_size"]
    shapes = [(2 * inner, hidden), (hidden, inner), (hidden * 3 // 2, hidden), (hidden, hidden)]
    return timings.rows(*((shapes[3:], [1, 4]) if TOY else (shapes, [1, 4, 16, 32, 64, 128, 512])), DEVICE)


def gptq() -> Iterator[dict]:
    """One block, on the default number of tokens. Every block of a model takes the same time and memory."""
    source, times = models.one_block(WORK / "float", CONFIG, DEVICE), []
    spec = {"linear:int4-gptq": {"groupsize": 128, **({"calibration_limit": 1} if TOY else {})}}
    job = Job(
        Pretrained(source), hub.resolve(str(source)), load_spec(json.dumps(spec)), Options(device=str(DEVICE))
    )
    (folder := WORK / "gptq").mkdir()
    if not TOY:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    manifest = job.write(folder, lambda *progress: times.append(time.monotonic()))
    block, layers = times[2] - times[1], CONFIG["num_hidden_layers"]
    yield {
        "tokens": manifest["calibration"]["tokens"],
        "seconds a block": block,
        f"minutes for {layers}, projected": (times[-1] - times[0] + (layers - 1) * block) / 60,
        "peak GiB on the GPU": None if TOY else torch.cuda.max_memory_reserved() / 2**30,
        "worst output error": max(layer.get("output_error", 1.0) for layer in manifest["layers"].values()),
    }


def _whole_model() -> Path:
    """int4 in groups of 128, the head too."""
    if not (WORK / "whole" / "config.json").exists():
        spec = {"linear:int4": {"groupsize": 128}, "head": {"bitwidth": 4, "groupsize": 128}}
        source = models.one_block(WORK / "float", CONFIG, DEVICE)
        qtool("quantize", source, "--quant", json.dumps(spec), "-o", WORK / "rounded", "--force")
        models.deepen(WORK / "rounded", WORK / "whole", CONFIG["num_hidden_layers"])
    return WORK / "whole"


def _bench(path: Path) -> dict:
    result = qtool("bench", path, "--repeats", 3)
    rates = {f"{name} tokens/s": result[f"{name}_tokens_per_second"] for name in ("prefill", "decode")}
    return rates | {"kernels": ", ".join(result["kernels"]), "warnings": " ".join(result.get("warnings", []))}


def decode() -> Iterator[dict]:
    yield _bench(_whole_model())


def export() -> Iterator[dict]:
    source, started = _whole_model(), time.monotonic()
    result = qtool("export", source, "-o", WORK / "model.so")
    yield {
        "seconds": time.monotonic() - started,
        "GiB": result["size_bytes"] / 2**30,
        **result["verification"],
    }
    yield _bench(WORK / "model.so")


if __name__ == "__main__":
    steps = {step.__name__: step for step in (machine, correctness, gptq, decode, export)}
    for row in (steps | {"timings": time_kernels})[sys.argv[1]]():
        print(json.dumps(row), flush=True)
