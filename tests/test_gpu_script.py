"""The script for a GPU machine, on the CPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.gpu_offline, pytest.mark.slow]
SCRIPT = Path(__file__).parents[1] / "benchmarks" / "gpu" / "run.py"


def run(work, *options, **variables):
    command = [sys.executable, SCRIPT, "--toy", "--work", work, "--patience", "5", *options]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    assert done.stdout == (work / "results.md").read_text(), done.stderr
    return done, json.loads((work / "results.json").read_text())["steps"]


def test_every_step_gives_its_figures(tmp_path):
    done, steps = run(tmp_path)
    assert done.returncode == 0 and len(steps) == 6, done.stdout
    assert {row["kernel"] for row in steps["timings"]["rows"] if row.get("us")} == {
        "cuBLAS",
        "torch int4",
        "triton",
    }
    assert 0 < steps["gptq"]["rows"][0]["worst output error"] < 0.2
    assert steps["decode"]["rows"][0]["decode tokens/s"] > 0 < steps["export"]["rows"][1]["decode tokens/s"]


def test_it_goes_on_past_a_failed_step(tmp_path):
    done, steps = run(tmp_path, "--only", "correctness,gptq", QTOOL_SKIP_KERNELS="triton")
    assert done.returncode == 1 and "correctness: FAILED" in done.stdout and steps["gptq"]["error"] is None
