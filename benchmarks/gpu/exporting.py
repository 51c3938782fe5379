"""The steps that export a folder and run the `.so`, through the command line."""

import json
import time
from functools import partial
from pathlib import Path

import models
from setting import PRESET, Setting, Step, run_qtool
from workers import Case

from qtool.spec.load import presets


def _preset_model(setting: Setting, config: dict, folder: Path) -> Path:
    """Write a model as the preset stores it. Its codes are plainly rounded, which costs the same to run."""
    whole = folder / "whole"
    if not (whole / "config.json").exists():
        spec = json.dumps({key.removesuffix("-gptq"): options for key, options in presets()[PRESET].items()})
        source = models.write_floats(folder / "float", config, blocks=1, device=setting.device)
        run_qtool(setting, "quantize", source, "--quant", spec, "-o", folder / "rounded", "--force")
        models.deepen(folder / "rounded", whole, config["num_hidden_layers"])
    return whole


def _export(setting: Setting, config: dict, folder: Path) -> dict:
    model = _preset_model(setting, config, folder)
    started = time.monotonic()
    result = run_qtool(setting, "export", model, "-o", folder / "model.so")
    return {
        "seconds": time.monotonic() - started,
        "GiB": result["size_bytes"] / 2**30,
        **result["verification"],
        "warnings": " ".join(result["warnings"]),
    }


def _bench(setting: Setting, folder: Path) -> dict:
    if not (folder / "model.so").exists():
        return {"failure": "not run, since the export failed"}
    result = run_qtool(setting, "bench", folder / "model.so", "--repeats", 3)
    return {
        "prefill tokens/s": result["prefill_tokens_per_second"],
        "decode tokens/s": result["decode_tokens_per_second"],
        "warnings": " ".join(result.get("warnings", [])),
    }


def tiny_export(setting: Setting) -> Step:
    """This is one case, since the cases of its stage run side by side."""
    folder = setting.work / "tiny"

    def export_and_bench() -> list[dict]:
        return [_export(setting, models.TINY, folder), {"case": "bench", **_bench(setting, folder)}]

    return Step([Case({"case": "export"}, export_and_bench)])


def export(setting: Setting) -> Step:
    folder = setting.work / "export"
    cases = [
        Case({"case": "export"}, partial(_export, setting, setting.config, folder)),
        Case({"case": "bench"}, partial(_bench, setting, folder)),
    ]
    return Step(cases, [partial(_preset_model, setting, setting.config, folder)])
