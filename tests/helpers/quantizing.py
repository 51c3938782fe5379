"""Small specs, and ways to quantize and compare folders."""

from pathlib import Path

FEW = {"calibration_limit": 8, "calibration_seq_length": 64}
GPTQ = {"linear:int4-gptq": FEW}


def quantize(qtool, model, spec, *more, output="out"):
    return qtool("quantize", model, "--quant", spec, "-o", output, "--json", *more).json["manifest"]


def contents(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}
