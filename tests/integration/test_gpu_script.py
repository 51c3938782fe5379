"""Whole runs of the script for a GPU machine: on the CPU, and on the pretend GPU."""

import json
import os
import runpy
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import triton

from qtool.kernels.gpu import optimizations
from tests.helpers.paths import ROOT
from tests.helpers.pretend_gpu.machine import TORCHES, machine_or_skip

pytestmark = pytest.mark.gpu_offline

SCRIPT = ROOT / "benchmarks/gpu/run.py"


def run(tmp_path, *options, packages=True, **variables):
    """Without `site`, Python finds the dependencies, but not a qtool that is installed for editing."""
    out = tmp_path / "results"
    command = [sys.executable, "-S", SCRIPT, "--out", out, *options]
    # The first folder differs where another Triton has been put ahead of the installed one.
    folders = [str(Path(triton.__file__).parents[1]), sysconfig.get_path("purelib")]
    variables |= {"PYTHONPATH": os.pathsep.join(folders) if packages else "", "PIP_NO_INDEX": "1"}
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, env=os.environ | variables)
    assert "Traceback" not in done.stderr
    assert done.stdout == (out / "results.md").read_text()
    assert sorted(path.name for path in out.iterdir()) == ["log.txt", "results.json", "results.md"]
    return done, json.loads((out / "results.json").read_text())


def rows_of(results):
    return {name: step["rows"] for name, step in results["steps"].items()}


@pytest.mark.thorough
def test_a_toy_run_gives_every_figure_for_what_the_cuda_preset_writes(tmp_path):
    done, results = run(tmp_path, "--toy")
    assert done.returncode == 0, done.stdout
    rows = rows_of(results)
    assert [aim["met"] for aim in results["aims"]] == [True, None, None, None, None, None]
    timed = {row["kernel"] for row in rows["timings"] if row.get("times cuBLAS")}
    assert timed == {"cuBLAS", "torch int4", "triton"}
    assert rows["grids"][1]["time over int4-g32"] > 0
    assert rows["transformers"][0]["our decode, times"]
    for step in ("tiny-export", "export"):
        assert rows[step][1]["decode tokens/s"] > 0
    quantized = rows["gptq"][0]
    assert 0 < quantized["worst output error"] < 0.2
    assert all(rows["decode"][0][part] == quantized[part] for part in ("blocks", "head", "embedding"))


@pytest.mark.thorough
@pytest.mark.parametrize("torch", TORCHES)
def test_a_tiny_run_makes_only_right_calls_of_a_gpu(tmp_path, torch):
    """The pretend GPU has no profiler, and none of the sanitizer's hooks."""
    machine = machine_or_skip(torch)
    steps = [
        name for name in runpy.run_path(str(SCRIPT.with_name("schedule.py")))["STEPS"] if name != "races"
    ]
    done = machine.run(
        machine.python, SCRIPT, "--tiny", "--patience", 10, "--only", ",".join(steps), "--out", tmp_path
    )
    results = json.loads((tmp_path / "results.json").read_text())
    assert not done.refusals
    assert [name for name, step in results["steps"].items() if step["error"]] == ["profile"], done.out
    rows = rows_of(results)
    assert not [row for name in ("decode", "steps", "gptq") for row in rows[name] if row.get("warnings")]
    assert {row["kernel"] for row in rows["timings"]} == {"cuBLAS", "torch int4", "cuda", "triton"}

    decoded = {row["switched off"]: row for row in rows["decode"]}
    assert set(optimizations.NAMES) < decoded.keys()
    usual = decoded["nothing"]
    for name in ("fused-norm", "fused-gate", "fused-residual", "fused-rope", "fused-merge"):
        assert decoded[name]["launches"] > usual["launches"], name
    for name in ("graph-sampling", "dependent-launch"):
        assert name in usual["kernels"] and name not in decoded[name]["kernels"]
    # The driver saw a graph of this length, from which the true shape differs only by its further blocks.
    assert usual["launches"] in map(len, done.replays)
    assert (results["launches_per_token_8b"] - usual["launches"]) % (32 - 2) == 0


@pytest.mark.slow
def test_without_a_gpu_it_says_so_and_only_counts_a_tokens_launches(tmp_path):
    done, results = run(tmp_path, "--patience", "10", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1
    rows = rows_of(results)
    assert "There is no cuda:0 device" in rows.pop("machine")[-1]["failure"]
    whole, *kernels = rows.pop("launches")
    assert {step[0]["failure"][:7] for step in rows.values()} == {"not run"}

    counts = {row["kernel"]: row["launches"] for row in kernels}
    assert counts["cuda.matmul"] >= 4 * 32
    assert any(kernel.startswith("sampling.") for kernel in counts)
    assert results["launches_per_token_8b"] == whole["launches"] == sum(counts.values()) <= 170


def test_it_begins_by_naming_the_packages_that_it_lacks(tmp_path):
    done, results = run(tmp_path, "--toy", packages=False)
    assert done.returncode == 1
    assert done.stderr.startswith("Lacking ")
    (remedy,) = (line for line in done.stderr.splitlines() if "pip install" in line)
    assert "'pydantic>=" in remedy and "'torch>=" in remedy
    assert all("cannot be imported" in step["rows"][0]["failure"] for step in results["steps"].values())
