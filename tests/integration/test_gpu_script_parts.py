"""The parts of the script for a GPU machine."""

import contextlib
import dataclasses
import functools
import importlib
import logging
import os
import signal
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import pytest
import torch

from qtool.kernels.gpu.launch import Launch
from qtool.models.native import NativeModel
from tests.helpers import gpu
from tests.helpers.paths import ROOT

pytestmark = pytest.mark.gpu_offline


@pytest.fixture
def script(monkeypatch):
    """Imports one of the script's modules."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks/gpu")
    yield importlib.import_module
    for path in (ROOT / "benchmarks/gpu").glob("*.py"):  # Other benchmarks have modules of these names.
        sys.modules.pop(path.stem, None)


@pytest.mark.thorough
def test_its_cases_of_experts_and_mixers_pass_in_the_interpreter(script, monkeypatch):
    """So a case that fails on a GPU shows a fault there, and not in the case."""
    correctness = script("correctness")
    gpu.use_large_tiles(monkeypatch)
    # The interpreter runs a program for each head, and for each block of a state's columns.
    smaller = {"heads_per_kv_head": 1, "values_per_key_head": 1, "value_dim": 16}
    for name, form in correctness.FORMS.items():
        changes = {field: value for field, value in smaller.items() if hasattr(form, field)}
        correctness.FORMS[name] = dataclasses.replace(form, **changes)
    for case in correctness.all_cases(gpu.DEVICE):
        labels = case.labels
        if labels["dtype"] == "torch.bfloat16" and (
            labels["case"] in correctness.FORMS or labels["kernel"] == "triton experts"
        ):
            assert case.run() == {}, labels


@pytest.mark.slow
def test_qtool_accepts_the_tokenizer_of_the_full_size_model(script, tmp_path):
    models = script("models")
    narrow = models.LLAMA_3_8B | {"hidden_size": 8, "intermediate_size": 8, "head_dim": 8}
    model = NativeModel(models.write_floats(tmp_path / "model", narrow, blocks=1, device=torch.device("cpu")))
    assert model.tokenizer.vocab_size == 128256
    assert set(model.tokenizer.stop_ids) == {256}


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
    assert sorted((row for _, row in rows), key=lambda row: row["case"]) == [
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
    assert [row["failure"][:7] for _, row in rows] == ["stopped", "not run"]


def test_a_product_is_timed_as_many_launches_in_a_graph_over_more_weights_than_l2_holds(script, monkeypatch):
    """On this pretend GPU a launch takes 3 us, and starting a graph 10."""
    timing = script("clock")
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
    copies = timing.copies_needed(8_000_000, device)
    assert copies * 8e6 >= 4 * 50e6
    works = [functools.partial(launched.append, copy) for copy in range(copies)]
    assert timing.microseconds(works, device) == pytest.approx(3, rel=0.05)
    assert launched[: 2 * copies] == [*range(copies), *range(copies)]


def test_a_row_has_its_warnings_and_a_spoilt_process_runs_no_other_case(script, tmp_path):
    workers = script("workers")

    def fall_back():
        logging.getLogger("qtool.kernels").warning("Falling back.")
        return [{"process": os.getpid()}, {"process": os.getpid()}]

    cases = [workers.Case({}, fall_back, spoils_process=index == 1) for index in range(3)]
    rows = [row for _, row in workers.run_cases(cases, workers=1, seconds=60, log=tmp_path / "log.txt")]
    assert [row.get("warnings") for row in rows] == ["Falling back.", None] * 3
    first, spoiling, last = (row["process"] for row in rows[::2])
    assert first == spoiling != last
    strict = [workers.Case({}, fall_back, may_warn=False)]
    (_, row), _ = workers.run_cases(strict, workers=1, seconds=60, log=tmp_path / "log.txt")
    assert row["failure"] == "Falling back."


def test_the_stages_end_in_time_and_share_what_one_leaves(script, monkeypatch):
    schedule = script("schedule")
    clock = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(schedule, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    alone = [name for name in schedule.STEPS if name not in schedule.SIDE_BY_SIDE]
    stages = [alone[0], "side by side", *alone[1:]]

    def allowances(used):
        clock.seconds = 0.0
        plan = schedule.Schedule(list(schedule.STEPS), patience=1)
        for stage in stages:
            allowed = plan.take(stage)
            clock.seconds += allowed * used
            yield allowed

    slow = list(allowances(used=1))
    assert 500 < sum(slow) < 580
    assert all(more > less for more, less in list(zip(allowances(used=0.5), slow, strict=True))[1:])


def test_a_profile_charges_a_kernel_that_starts_early_from_the_end_of_the_last(script):
    profile = script("token_profile")
    weights = [torch.empty(size, dtype=torch.uint8, device="meta") for size in (8_000_000, 2_000_000)]
    program = [Launch("cuda.matmul", grid=(1,), arguments=(weight, 1), constants={}) for weight in weights]
    token = [(0, 1, "Memcpy HtoD"), (3, 13, "matmul"), (5, 17, "matmul")]
    spans = [profile.Span(start + at, end + at, name) for at in (0, 19) for start, end, name in token]
    rows = profile.by_kernel(spans, program, tokens=2)
    assert [(row["kernel"], row["launches"], row["us"]) for row in rows] == [
        ("all", 3, 18),
        ("cuda.matmul, 8.0 MB", 1, 10),
        ("cuda.matmul, 2.0 MB", 1, 4),
        (profile.IDLE, 0, 3),
        ("Memcpy HtoD", 1, 1),
    ]


@pytest.mark.parametrize(
    ("last_line", "status", "column"),
    [
        ("RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)", 0, "found"),
        ("RACECHECK SUMMARY: 2 hazards displayed (0 errors, 2 warnings)", 0, "failure"),
        ("ERROR SUMMARY: 0 errors", 0, "found"),
        ("ERROR SUMMARY: 0 errors", 1, "failure"),
        ("ERROR SUMMARY: 10 errors", 0, "failure"),
        ("Error: Target application terminated before first instrumented API call", 0, "failure"),
        ("Error: Device not supported.\n========= ERROR SUMMARY: 1 error", 1, "lacks"),
    ],
)
def test_only_a_whole_run_without_a_finding_passes_the_sanitizer(script, last_line, status, column):
    output = f"========= COMPUTE-SANITIZER\n========= {last_line}\n"
    assert list(script("sanitizer").outcome_of(output, status)) == [column]


def test_an_aim_is_judged_by_its_worst_case_and_only_if_all_its_rows_are_there(script):
    shapes = script("products")._shapes(script("models").LLAMA_3_8B)
    products = [
        {"kernel": kernel, "shape": f"{rows}x{columns}", "batch": batch, "us": us}
        for rows, columns in shapes
        for batch in (1, 2, 4, 8, 16, 512)
        for kernel, us in (("cuBLAS", 36.0), ("cuda", {16: 12.0, 512: 45.0}.get(batch, 9.0)))
    ]
    rows = {
        "timings": products,
        "decode": [{"switched off": "nothing", "failure": "It hung."}],
        "gptq": [{"minutes, projected": 4.0, "peak GiB on the GPU": 9.0}],
    }
    judged = [(aim["found"], aim["met"]) for aim in script("aims").judged(rows, tiny=False)]
    assert judged == [(None, None), (None, None), (3.0, False), (1.25, True), (4.0, True), (9.0, False)]
    del products[-1]
    assert script("aims").judged(rows, tiny=False)[3]["met"] is None
