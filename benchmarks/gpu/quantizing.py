"""The step that times GPTQ, with the preset's settings."""

import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import models
import torch
from drawn_model import describe
from setting import PRESET, Setting, Step
from workers import Case

from qtool import api
from qtool.models.native import NativeModel
from qtool.spec.load import presets

_BLOCKS = 2  # The first block also pays for compiling and for starting the libraries, so the second is timed.


def _source(setting: Setting) -> Path:
    return models.write_floats(
        setting.work / "gptq-float", setting.config, blocks=_BLOCKS, device=setting.device
    )


def _time_gptq(setting: Setting, max_memory: str | None) -> dict:
    """Every block of a model takes the same time and memory."""
    source = _source(setting)
    spec = presets()[PRESET]
    if setting.tiny:
        spec["linear:int4-gptq"] |= {"calibration_limit": 2}
    if setting.on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    ended = {}

    def progress(task: str, done: int, total: int) -> None:
        if task == "Quantizing":
            ended[done] = time.monotonic()

    started = time.monotonic()
    options = {"device": str(setting.device), "max_memory": max_memory, "force": True}
    written = api.quantize(source, spec, setting.work / "gptq", progress=progress, **options)
    whole = time.monotonic() - started
    block = ended[_BLOCKS + 1] - ended[_BLOCKS]  # The embedding is the first part.
    layers = setting.config["num_hidden_layers"]
    errors = [layer.get("output_error") for layer in written.manifest["layers"].values()]
    return {
        **describe(NativeModel(written.path).schemes),
        "tokens": written.manifest["calibration"]["tokens"],
        "seconds a block": block,
        "seconds for the rest": whole - _BLOCKS * block,
        "minutes, projected": (whole + (layers - _BLOCKS) * block) / 60,
        "peak GiB on the GPU": torch.cuda.max_memory_reserved() / 2**30 if setting.on_gpu else None,
        "worst output error": max(error for error in errors if error is not None),
    }


def _compile_kernels(setting: Setting) -> None:
    _time_gptq(replace(setting, work=setting.work / "tiny", tiny=True), max_memory=None)


def gptq(setting: Setting) -> Step:
    """Without a limit on its memory, it keeps the activations on a GPU that has room for them."""
    cases = [
        Case({"max_memory": limit or "none"}, partial(_time_gptq, setting, limit)) for limit in ("8GiB", None)
    ]
    return Step(cases, [partial(_source, setting), partial(_compile_kernels, setting)])
