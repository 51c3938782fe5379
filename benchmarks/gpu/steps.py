"""The steps of run.py. Each lists its cases, which touch the GPU only once a worker runs them."""

import json
import math
import os
import platform
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import models
import timings
import torch
from schemes import EACH_GRID
from workers import Case

from qtool import api
from qtool.kernels import dispatch, selftest, selftest_features
from qtool.kernels.gpu import cuda_kernel, triton_kernel
from qtool.kernels.interface import Kernel, Routing
from qtool.kernels.selftest_features import (
    ClampedGateForm,
    ConvolutionForm,
    DeltaNetForm,
    ExtrasForm,
    Form,
    RingForm,
    RoutingForm,
)
from qtool.models.config import EMBEDDING, HEAD
from qtool.models.native import NativeModel
from qtool.models.placement import choose_device
from qtool.runtime import doctor
from qtool.spec import Scheme
from qtool.spec.load import presets

PRESET = "cuda"
INT4 = [timings.SCHEME, Scheme(bits=4, groupsize=32, symmetric=False)]
SCHEMES = [
    *INT4,
    Scheme(bits=2, groupsize=64, symmetric=False),
    Scheme(bits=3, groupsize=128),
    Scheme(bits=8, groupsize=32),
    Scheme(bits=4, groupsize=8, activations="int8-asym"),
    Scheme(bits=8, groupsize=None, activations="int8"),
    Scheme(bits=8, groupsize=None, type="fp", activations="fp8"),
    None,
]
ATTENTIONS = {
    "plain": selftest.AttentionForm(heads_per_kv_head=4, dim=128),
    "biases": selftest.AttentionForm(heads_per_kv_head=7, dim=128, bias=True),
    "head norms, window, FP8 cache": selftest.AttentionForm(
        heads_per_kv_head=4, dim=128, norms=True, window=True, fp8=True
    ),
}
# These have the sizes of the models that use them.
FORMS: dict[str, Form] = {
    "softmax router": RoutingForm(experts=256, routing=Routing(top_k=8), shared=True, shared_gate=True),
    "sigmoid router in groups": RoutingForm(
        experts=160,
        routing=Routing(top_k=8, sigmoid=True, groups=8, top_groups=4, scale=2.5),
        choice_bias=True,
        shared=True,
    ),
    "clamped gate": ClampedGateForm(alpha=1.702, limit=7.0),
    "Gated DeltaNet": DeltaNetForm(key_dim=128, value_dim=128),
    "short convolution": ConvolutionForm(bias=True),
    "ring": RingForm(ATTENTIONS["plain"]),
    "gated attention": ExtrasForm(heads_per_kv_head=8, dim=256, norms=True, gated=True),
    "sinks": ExtrasForm(heads_per_kv_head=8, window=True, bias=True, sinks=True),
    "wide norms, growing queries": ExtrasForm(dim=128, norms=True, wide_norms=True, query_growth=True),
    "borrowed heads of 512": ExtrasForm(
        heads_per_kv_head=8, dim=512, norms=True, value_norm=True, borrows=True
    ),
}
EXPERT_SCHEMES = [*INT4, Scheme(bits=8, groupsize=None, type="fp", activations="fp8-static"), None]
ROUNDED_IN_GROUPS = [
    Scheme.on("nvfp4", "nvfp4"),
    Scheme.on("mxfp4", "mxfp4"),
    Scheme.on("fp8_block", "fp8-group"),
]
# Those of `qtool doctor`'s tools that these steps use.
TOOLS = ("torch", "triton", "C++ compiler", "Python headers", "NVRTC", "CUDA headers")


@dataclass(frozen=True)
class Setting:
    work: Path
    toy: bool

    @property
    def device(self) -> torch.device:
        return torch.device("cpu" if self.toy else "cuda:0")

    @property
    def config(self) -> dict:
        return models.TOY if self.toy else models.LLAMA_3_8B


@dataclass(frozen=True)
class Step:
    """`annotate` adds the columns that compare a row with earlier ones."""

    cases: list[Case]
    workers: int = 1
    case_seconds: float = math.inf
    annotate: Callable[[Iterable[dict]], Iterable[dict]] = iter


def _qtool(setting: Setting, *arguments: object) -> dict:
    """The command line's result. What it says on the way goes to the log."""
    command = [sys.executable, "-P", "-m", "qtool", *map(str, arguments)]
    done = subprocess.run([*command, "--device", str(setting.device), "--json"], stdout=subprocess.PIPE)
    if not done.stdout:
        raise RuntimeError(f"qtool {arguments[0]} ended with status {done.returncode}. See log.txt.")
    result = json.loads(done.stdout)
    if not result["ok"]:
        raise RuntimeError(result["error"]["message"])
    return result


def machine(setting: Setting) -> Step:
    def device() -> dict:
        return {"found": doctor.describe(choose_device(str(setting.device)))}

    def tool(name: str) -> dict:
        (found,) = (each for each in doctor.tools() if each.name == name)
        return (
            {"found": found.found}
            if found.found
            else {"lacks": f"needed for {found.purpose}. {found.remedy}"}
        )

    cases = [Case({"name": "Python"}, lambda: {"found": platform.python_version()})]
    cases += [Case({"name": name}, partial(tool, name)) for name in TOOLS]
    return Step([*cases, Case({"name": str(setting.device)}, device)])


def _passes(check: Callable[..., str | None], *arguments: object) -> dict:
    failure = check(*arguments)
    return {"failure": failure} if failure else {}


def correctness(setting: Setting) -> Step:
    """Compiling takes most of the time, so several workers share the GPU."""

    def ops_case(name: str, dtype: torch.dtype) -> Case:
        check = partial(
            _passes, selftest.check_ops, dispatch.gpu_ops, dtype, setting.device, ATTENTIONS[name]
        )
        return Case({"kernel": "ops", "case": name, "dtype": str(dtype)}, check)

    def product_case(kernel: Kernel, scheme: Scheme | None, dtype: torch.dtype) -> Case:
        check = partial(_passes, selftest.check_kernel, kernel, scheme, dtype, dtype, setting.device)
        return Case({"kernel": kernel.NAME, "case": str(scheme or "float"), "dtype": str(dtype)}, check)

    def form_case(name: str, dtype: torch.dtype) -> Case:
        check = partial(
            _passes, selftest_features.check_form, dispatch.gpu_ops, FORMS[name], dtype, setting.device
        )
        return Case({"kernel": "ops", "case": name, "dtype": str(dtype)}, check)

    def experts_case(scheme: Scheme | None, dtype: torch.dtype) -> Case:
        test = partial(selftest_features.check_experts, stored=dtype, dtype=dtype, device=setting.device)
        check = partial(_passes, test, triton_kernel, scheme)
        return Case({"kernel": "triton experts", "case": str(scheme or "float"), "dtype": str(dtype)}, check)

    if setting.toy:
        product = product_case(triton_kernel, Scheme(bits=8, groupsize=32), torch.float16)
        return Step([product, form_case("short convolution", torch.float16)])
    cases = []
    for dtype in (torch.bfloat16, torch.float16):
        cases += [ops_case(name, dtype) for name in ATTENTIONS]
        cases += [product_case(cuda_kernel, scheme, dtype) for scheme in (*INT4, Scheme.on("iq4_nl"))]
        cases += [product_case(triton_kernel, scheme, dtype) for scheme in SCHEMES]
        cases += [form_case(name, dtype) for name in FORMS]
        cases += [experts_case(scheme, dtype) for scheme in EXPERT_SCHEMES]
    # The grids differ in how they make float32 weights, so one dtype is enough for them.
    cases += [product_case(triton_kernel, scheme, torch.bfloat16) for scheme in EACH_GRID + ROUNDED_IN_GROUPS]
    cases += [experts_case(scheme, torch.bfloat16) for scheme in (Scheme.on("q5_k"), ROUNDED_IN_GROUPS[0])]
    return Step(cases, workers=min(14, len(os.sched_getaffinity(0))))


def time_products(setting: Setting) -> Step:
    hidden = setting.config["hidden_size"]
    inner = setting.config["intermediate_size"]
    shapes = [(hidden, hidden), (hidden * 3 // 2, hidden), (2 * inner, hidden), (hidden, inner)]
    batches = [1, 4, 16, 32, 64, 128, 512]
    if setting.toy:
        shapes = shapes[:1]
        batches = batches[:2]
    return Step(timings.cases(shapes, batches, setting.device), case_seconds=30, annotate=timings.with_ratios)


def time_grids(setting: Setting) -> Step:
    shape = (2 * setting.config["intermediate_size"], setting.config["hidden_size"])
    schemes = [EACH_GRID[0], Scheme.on("mxfp4")] if setting.toy else EACH_GRID
    batches = [1] if setting.toy else [1, 64]
    cases = timings.grid_cases(schemes, shape=shape, batches=batches, device=setting.device)
    return Step(cases, case_seconds=30, annotate=timings.over_the_first_grid)


def _stored(folder: Path) -> dict:
    """How a checkpoint holds its blocks, head and embedding, for a row to say what was measured."""
    schemes = dict(NativeModel(folder).schemes)
    tables = {"head": schemes.pop(HEAD, "float"), "embedding": schemes.pop(EMBEDDING, "float")}
    blocks = ", ".join(sorted({str(scheme) for scheme in schemes.values()}))
    return {"blocks": blocks, **{name: str(scheme) for name, scheme in tables.items()}}


def _time_gptq(setting: Setting) -> dict:
    """One block, on the default number of tokens. Every block of a model takes the same time and memory."""
    source = models.one_block(setting.work / "float", setting.config, setting.device)
    spec = presets()[PRESET]
    if setting.toy:
        spec["linear:int4-gptq"] |= {"calibration_limit": 2}
    else:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    ended = {}

    def progress(task: str, done: int, total: int) -> None:
        if task == "Quantizing":
            ended[done] = time.monotonic()

    started = time.monotonic()
    written = api.quantize(source, spec, setting.work / "gptq", device=str(setting.device), progress=progress)
    whole = time.monotonic() - started
    block = ended[2] - ended[1]  # The embedding is the first part, and the block the second.
    layers = setting.config["num_hidden_layers"]
    return {
        **_stored(written.path),
        "tokens": written.manifest["calibration"]["tokens"],
        "seconds a block": block,
        f"minutes for {layers}, projected": (whole + (layers - 1) * block) / 60,
        "peak GiB on the GPU": None if setting.toy else torch.cuda.max_memory_reserved() / 2**30,
        "worst output error": max(layer["output_error"] for layer in written.manifest["layers"].values()),
    }


def gptq(setting: Setting) -> Step:
    return Step([Case({"preset": PRESET}, partial(_time_gptq, setting))])


def _preset_model(setting: Setting, config: dict, folder: Path) -> Path:
    """A model as the preset stores it. Its codes are plainly rounded, which costs the same to run."""
    whole = folder / "whole"
    if not (whole / "config.json").exists():
        spec = {key.removesuffix("-gptq"): options for key, options in presets()[PRESET].items()}
        source = models.one_block(folder / "float", config, setting.device)
        _qtool(setting, "quantize", source, "--quant", json.dumps(spec), "-o", folder / "rounded", "--force")
        models.deepen(folder / "rounded", whole, config["num_hidden_layers"])
    return whole


def _bench(setting: Setting, path: Path) -> dict:
    result = _qtool(setting, "bench", path, "--repeats", 3)
    return {
        "prefill tokens/s": result["prefill_tokens_per_second"],
        "decode tokens/s": result["decode_tokens_per_second"],
        "kernels": ", ".join(result["kernels"]),
        "warnings": " ".join(result.get("warnings", [])),
    }


def decode(setting: Setting) -> Step:
    def run() -> dict:
        model = _preset_model(setting, setting.config, setting.work)
        return _stored(model) | _bench(setting, model)

    return Step([Case({"preset": PRESET}, run)])


def _export_and_bench(setting: Setting, config: dict, folder: Path) -> Step:
    artifact = folder / "model.so"

    def build() -> dict:
        model = _preset_model(setting, config, folder)
        started = time.monotonic()
        result = _qtool(setting, "export", model, "-o", artifact)
        return {
            "seconds": time.monotonic() - started,
            "GiB": result["size_bytes"] / 2**30,
            **result["verification"],
            "warnings": " ".join(result["warnings"]),
        }

    bench = partial(_bench, setting, artifact)
    return Step([Case({"case": "export"}, build), Case({"case": "bench"}, bench)])


def tiny_export(setting: Setting) -> Step:
    """The whole way to a running artifact, before any time is spent on large models."""
    return _export_and_bench(setting, models.TOY, setting.work / "tiny")


def export(setting: Setting) -> Step:
    return _export_and_bench(setting, setting.config, setting.work)


STEPS = {
    "machine": machine,
    "tiny-export": tiny_export,
    "correctness": correctness,
    "timings": time_products,
    "grids": time_grids,
    "gptq": gptq,
    "decode": decode,
    "export": export,
}
