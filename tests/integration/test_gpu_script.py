"""The script for a GPU machine, on the CPU."""

import contextlib
import dataclasses
import functools
import importlib
import json
import os
import signal
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton

from qtool.models.native import NativeModel
from tests.helpers import gpu
from tests.helpers.paths import ROOT

pytestmark = pytest.mark.gpu_offline


def run(tmp_path, *options, packages=True, **variables):
    """Without `site`, Python finds the dependencies, but not a qtool that is installed for editing."""
    out = tmp_path / "results"
    command = [sys.executable, "-S", ROOT / "benchmarks/gpu/run.py", "--out", out, *options]
    # The first folder differs where another Triton has been put ahead of the installed one.
    folders = [str(Path(triton.__file__).parents[1]), sysconfig.get_path("purelib")]
    variables |= {"PYTHONPATH": os.pathsep.join(folders) if packages else "", "PIP_NO_INDEX": "1"}
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, env=os.environ | variables)
    assert "Traceback" not in done.stderr
    assert done.stdout == (out / "results.md").read_text()
    assert sorted(path.name for path in out.iterdir()) == ["log.txt", "results.json", "results.md"]
    return done, json.loads((out / "results.json").read_text())["steps"]


@pytest.fixture
def script(monkeypatch):
    """Imports one of the script's modules."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks/gpu")
    yield importlib.import_module
    for path in (ROOT / "benchmarks/gpu").glob("*.py"):  # Other benchmarks have modules of these names.
        sys.modules.pop(path.stem, None)


@pytest.mark.thorough
def test_the_steps_give_their_figures_for_what_the_cuda_preset_writes(tmp_path):
    """The last step is left out, since at toy sizes it repeats the tiny export."""
    done, steps = run(
        tmp_path, "--toy", "--only", "decode,gptq,grids,timings,correctness,tiny-export,machine"
    )
    assert done.returncode == 0, done.stdout
    assert list(steps) == ["machine", "tiny-export", "correctness", "timings", "grids", "gptq", "decode"]
    assert steps["tiny-export"]["rows"][1]["decode tokens/s"] > 0
    timed = {row["kernel"] for row in steps["timings"]["rows"] if row.get("times cuBLAS")}
    assert timed == {"cuBLAS", "torch int4", "triton"}
    assert steps["grids"]["rows"][1]["time over int4-g32"] > 0
    (quantized,) = steps["gptq"]["rows"]
    (decoded,) = steps["decode"]["rows"]
    assert 0 < quantized["worst output error"] < 0.2
    assert decoded["decode tokens/s"] > 0
    assert decoded["head"] == "float"
    assert all(decoded[part] == quantized[part] for part in ("blocks", "head", "embedding"))


@pytest.mark.thorough
@pytest.mark.slow
def test_a_whole_toy_run(tmp_path):
    done, steps = run(tmp_path, "--toy")
    assert done.returncode == 0, done.stdout
    assert steps["export"]["rows"][1]["decode tokens/s"] > 0


@pytest.mark.slow
def test_without_a_gpu_it_says_so_and_runs_nothing_else(tmp_path):
    done, steps = run(tmp_path, "--patience", "10", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1
    assert "There is no cuda:0 device" in steps.pop("machine")["rows"][-1]["failure"]
    assert [step["rows"][0]["failure"][:7] for step in steps.values()] == ["not run"] * 7


@pytest.mark.thorough
def test_its_cases_of_experts_and_mixers_pass_in_the_interpreter(script, tmp_path, monkeypatch):
    """So a case that fails on a GPU shows a fault there, and not in the case."""
    steps = script("steps")
    gpu.use_large_tiles(monkeypatch)
    monkeypatch.setattr(steps.Setting, "device", gpu.DEVICE)
    # The interpreter runs a program for each head, and for each block of a state's columns.
    smaller = {"heads_per_kv_head": 1, "values_per_key_head": 1, "value_dim": 16}
    for name, form in steps.FORMS.items():
        changes = {field: value for field, value in smaller.items() if hasattr(form, field)}
        steps.FORMS[name] = dataclasses.replace(form, **changes)
    for case in steps.correctness(steps.Setting(tmp_path, toy=False)).cases:
        labels = case.labels
        if labels["dtype"] == "torch.bfloat16" and (
            labels["case"] in steps.FORMS or "experts" in labels["kernel"]
        ):
            assert case.run() == {}, labels


@pytest.mark.slow
def test_qtool_accepts_the_tokenizer_of_the_full_size_model(script, tmp_path):
    models = script("models")
    narrow = models.LLAMA_3_8B | {"hidden_size": 8, "intermediate_size": 8, "head_dim": 8}
    model = NativeModel(models.one_block(tmp_path / "model", narrow, torch.device("cpu")))
    assert model.tokenizer.vocab_size == 128256
    assert set(model.tokenizer.stop_ids) == {256}


def test_it_begins_by_naming_the_packages_that_it_lacks(tmp_path):
    done, steps = run(tmp_path, "--toy", packages=False)
    assert done.returncode == 1
    assert done.stderr.startswith("Lacking ")
    (remedy,) = (line for line in done.stderr.splitlines() if "pip install" in line)
    assert "'pydantic>=" in remedy and "'torch>=" in remedy
    assert all("cannot be imported" in step["rows"][0]["failure"] for step in steps.values())


def test_a_package_that_is_too_old_is_named(script, tmp_path):
    (tmp_path / "pyproject.toml").write_text('[project]\ndependencies = ["numpy>=1.26,<3", "torch>=2.100"]')
    assert script("packages").lacking(tmp_path) == {"torch>=2.100": f"{torch.__version__} is too old"}


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheels", "pip's own", "none"])
def test_a_package_that_it_lacks_is_installed_for_the_run_alone(script, tmp_path, monkeypatch, capfd, source):
    (tmp_path / "pyproject.toml").write_text('[project]\ndependencies = ["tiny-dependency>=2", "torch>=2"]')
    with zipfile.ZipFile(tmp_path / "tiny_dependency-2.0-py3-none-any.whl", "w") as wheel:
        info = "tiny_dependency-2.0.dist-info"
        wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: tiny-dependency\nVersion: 2.0\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")
        wheel.writestr("tiny_dependency.py", "")
    monkeypatch.setenv("PYTHONPATH", "")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    if source == "pip's own":
        monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    wheels = tmp_path if source == "wheels" else None
    lacking = script("packages").supply(tmp_path, tmp_path / "packages", wheels)
    if source == "none":
        assert lacking == {"tiny-dependency>=2": "not installed"}
        assert "pass --wheels the folder" in capfd.readouterr().err
    else:
        assert not lacking
        command = [sys.executable, "-c", "import tiny_dependency; print(tiny_dependency.__file__)"]
        assert subprocess.check_output(command, text=True).startswith(str(tmp_path / "packages"))


@pytest.mark.parametrize("count", [1, 2])
def test_a_case_that_fails_crashes_or_hangs_loses_only_its_own_row(script, tmp_path, count):
    workers = script("workers")
    faults = []

    def use_the_gpu():
        if faults:
            raise RuntimeError("CUDA error: an illegal memory access was encountered\nAdvice follows.")
        return {"us": 1.0}

    def illegal_address():
        faults.append(True)  # As on a GPU, all that this process tries afterwards fails too.
        return use_the_gpu()

    def crash():
        os.kill(os.getpid(), signal.SIGKILL)

    works = [use_the_gpu, illegal_address, use_the_gpu, crash, use_the_gpu, signal.pause, use_the_gpu]
    cases = [workers.Case({"case": index}, work) for index, work in enumerate(works)]
    rows = workers.run_cases(cases, workers=count, seconds=60, case_seconds=1.5, log=tmp_path / "log.txt")
    assert sorted(rows, key=lambda row: row["case"]) == [
        {"case": 0, "us": 1.0},
        {"case": 1, "failure": "CUDA error: an illegal memory access was encountered"},
        {"case": 2, "us": 1.0},
        {"case": 3, "failure": "its process ended with status -9"},
        {"case": 4, "us": 1.0},
        {"case": 5, "failure": "stopped after 2 s"},
        {"case": 6, "us": 1.0},
    ]
    assert "in illegal_address" in (tmp_path / "log.txt").read_text()


def test_cases_that_find_no_time_get_a_row_too(script, tmp_path):
    workers = script("workers")
    cases = [workers.Case({"case": index}, signal.pause) for index in range(2)]
    rows = workers.run_cases(cases, workers=1, seconds=0.1, case_seconds=60, log=tmp_path / "log.txt")
    assert [row["failure"][:7] for row in rows] == ["stopped", "not run"]


def test_a_product_is_timed_as_many_launches_in_a_graph_over_more_weights_than_l2_holds(script, monkeypatch):
    """On this pretend GPU a launch takes 3 us, and starting a graph 10."""
    timings = script("timings")
    device = torch.device("cuda:0")
    launched = []
    clock = SimpleNamespace(microseconds=0)

    class Graph:
        def replay(self):
            clock.microseconds += 10 + 3 * len(launched)

    class Event:
        def __init__(self, enable_timing):
            self.time = None

        def record(self):
            self.time = clock.microseconds

        def synchronize(self):
            assert self.time is not None

        def elapsed_time(self, end):
            return (end.time - self.time) / 1e3

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "graph", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(L2_cache_size=50e6))
    copies = timings.copies_needed(8_000_000, device)
    assert copies * 8e6 >= 4 * 50e6
    works = [functools.partial(launched.append, copy) for copy in range(copies)]
    assert timings.microseconds(works, device) == pytest.approx(3, rel=0.05)
    assert launched[: 2 * copies] == [*range(copies), *range(copies)]
