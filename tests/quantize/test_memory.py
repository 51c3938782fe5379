"""Saving memory changes no result, and a run knows its needs before it starts."""

import json
import os
import re
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from qtool.formats.stored import Stored
from qtool.models.native import NativeModel
from qtool.numerics.weight import dense
from qtool.quantize import memory_settings
from qtool.quantize.calibration import activation_store
from qtool.quantize.solver import Solver
from qtool.system import memory
from tests.helpers import tiny
from tests.helpers.quantizing import contents

FEW = {"calibration_limit": 8, "calibration_seq_length": 32}
GPTQ = {"linear:int4-gptq": FEW | {"node_type": "*"}, "embedding": {}}


@pytest.mark.slow
def test_activations_on_disk_change_no_byte(qtool, model, monkeypatch):
    assert qtool("quantize", model, "--quant", GPTQ, "-o", "held").code == 0
    monkeypatch.setattr(activation_store, "_HOST_BYTES", 0)
    assert "on disk" in qtool("quantize", model, "--quant", GPTQ, "-o", "spilled").err
    assert contents("spilled") == contents("held")


@pytest.mark.slow
def test_gptq_gives_the_same_rows_in_chunks(qtool, model, monkeypatch):
    """A product's last bits follow its shape, and one code that flips would change all the later linears.

    So each group is solved both ways, on the same statistics.
    """
    solve = Solver.solve_batch
    shares = {}

    def solve_both_ways(solver, batch, weights):
        in_chunks = dict(weights)
        with monkeypatch.context() as patch:
            patch.setattr(solver, "chunk_size", 3500)  # This cuts across q, k and v.
            solve(solver, batch, in_chunks)
        solve(solver, batch, weights)
        for module in batch[0].group.rows_by_module:
            found, expected = (dense(each[f"{module}.weight"]) for each in (in_chunks, weights))
            is_same = (found - expected).norm(dim=1) <= 1e-3 * expected.norm(dim=1)
            shares[module] = float(is_same.float().mean())

    monkeypatch.setattr(Solver, "solve_batch", solve_both_ways)
    assert qtool("quantize", model, "--quant", GPTQ, "-o", "out", "--no-verify").code == 0
    assert "lm_head" in shares and min(shares.values()) > 0.9, shares


@pytest.mark.slow
@pytest.mark.parametrize(
    "spec",
    [{"linear:int4-awq": FEW}, {"linear:hqq": {}}, {"linear:fp8": {"activations": "static", **FEW}}],
)
def test_chunks_of_rows_give_the_same_model(qtool, model, monkeypatch, spec):
    command = (
        "export",
        model,
        "--quant",
        spec,
        "--format",
        "modelopt" if "linear:fp8" in spec else "hf",
        "-o",
    )
    assert qtool(*command, "whole").code == 0
    monkeypatch.setattr(memory_settings, "CHUNK", 3500)  # which cuts across q, k and v
    layers = qtool(*command, "chunks", "--json").json["manifest"]["layers"]
    original, whole = tiny.logits(model), tiny.logits(Path("whole"))
    assert tiny.kl(whole, tiny.logits(Path("chunks"))) < tiny.kl(original, whole) / 20
    if not layers[name := "model.layers.0.self_attn.k_proj"]["scaled"]:
        given = NativeModel(model).matrix(name)
        error = float((dense(NativeModel(Path("chunks")).matrix(name)) - given).norm() / given.norm())
        assert layers[name]["weight_error"] == pytest.approx(error, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "spec, options",
    [
        (GPTQ, []),
        ({"linear:int3": {"symmetric": False}}, ["--format", "gptq"]),
        ({"linear:int4": {}, "embedding": {}}, ["--format", "awq", "--tensor-parallel", 2]),
        ("fp8", ["--format", "modelopt"]),
        ("int8", ["--format", "hf", "--dtype", "bf16"]),
        ({"linear:hqq": {}, "embedding": {}}, ["--format", "gguf"]),
    ],
)
def test_a_dry_run_reads_no_weight_and_knows_the_size(qtool, tmp_path, monkeypatch, spec, options):
    model = tiny.write(tmp_path / "m", hidden_size=256, intermediate_size=512, head_dim=64, vocab_size=2048)
    command = ("export" if options else "quantize", model, "--quant", spec, *options, "--json")
    with monkeypatch.context() as patch:
        patch.setattr(Stored, "read", None)
        ahead = qtool(*command, "--dry-run").json
    assert not list(Path().iterdir()) and ahead["disk_bytes"] >= ahead["estimated_bytes"]
    assert ahead["estimated_bytes"] == pytest.approx(qtool(*command).json["size_bytes"], rel=0.01)


@pytest.fixture
def wide(qtool, model, monkeypatch):
    """A dry run whose batches take most of its memory."""
    monkeypatch.setattr(memory, "resident", lambda: 0)
    command = ("quantize", model, "--quant", {"linear:gptq": {}}, "--batch-size", 128, "--dry-run", "--json")
    return lambda *options: qtool(*command, *options)


@pytest.mark.slow
def test_a_cap_shrinks_the_batch_or_names_the_least_that_would_do(wide):
    usual = wide().json
    assert wide("--max-memory", "1G").json["batch_size"] == 128
    capped = wide("--max-memory", f"{usual['host_memory_bytes'] * 2 // 3}B").json
    assert 1 < capped["batch_size"] < 128 and capped["host_memory_bytes"] < usual["host_memory_bytes"] * 2 / 3
    (result := wide("--max-memory", "10 MB")).refused(3, "The least that would do")
    assert wide("--max-memory", re.search(r"--max-memory (\w+)", result.err)[1]).json["batch_size"] < 8
    for text in ("lots", "20", "0GiB", "-1G"):
        wide(f"--max-memory={text}").refused(2, "20GiB")


@pytest.mark.slow
def test_freed_memory_is_kept_only_within_the_cap(qtool, tmp_path, monkeypatch):
    model = tiny.write(tmp_path / "m", num_hidden_layers=2, hidden_size=64, intermediate_size=64)
    monkeypatch.setattr(memory, "resident", lambda: 0)
    monkeypatch.setattr(memory, "available", lambda: 1 << 40)
    ceilings = []
    monkeypatch.setattr(memory, "reusing", lambda ceiling: ceilings.append(ceiling) or nullcontext())
    command = ("quantize", model, "--quant", {"linear:int8-sq": FEW}, "--no-verify", "--json", "-o")
    assert qtool(*command, "free").code == 0
    needed = qtool(*command, "capped", "--dry-run").json["host_memory_bytes"]
    assert qtool(*command, "capped", "--max-memory", f"{2 * needed}B").code == 0
    assert ceilings[0] == 1 << 30 and 0 < ceilings[1] < needed


@pytest.mark.slow
def test_a_run_that_would_be_killed_is_refused_with_a_remedy(wide, monkeypatch):
    usual = wide().json["host_memory_bytes"]
    monkeypatch.setattr(memory, "available", lambda: usual / 2)
    (result := wide()).refused(3, "can be had")
    assert wide("--max-memory", re.search(r"--max-memory (\w+)", result.err)[1]).code == 0
    monkeypatch.setattr(memory, "available", lambda: 1 << 20)
    wide().refused(3, "container's limit")


@pytest.mark.parametrize(
    "line, files",
    [
        (
            "0::/a/b",
            {
                "a/memory.max": "5000",
                "a/memory.stat": "anon 1000\nfile 3000",
                "a/b/memory.max": "max",
                "a/memory.swap.max": "5000",
            },
        ),
        ("4:memory:/x", {"memory/memory.limit_in_bytes": "5000", "memory/memory.stat": "total_rss 1000"}),
    ],
)
def test_the_containers_limit_counts(tmp_path, line, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/meminfo": "MemAvailable:  8 kB\nSwapFree: 0 kB", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory.available(tmp_path) == 8192
    (tmp_path / "proc/self").mkdir()
    (tmp_path / "proc/self/cgroup").write_text(line)
    assert memory.available(tmp_path) == 4000


def test_spilled_tensors_leave_memory_and_keep_their_values(tmp_path):
    spill, values = memory.Spill(1 << 26, tmp_path), torch.arange(1 << 23)
    kept = spill.put(values).add_(1)
    before = memory.resident()
    spill.evict()
    assert before - memory.resident() > 1 << 25 and kept.equal(values + 1)


PEAK = "from qtool import cli; cli.main(); import qtool.evaluate.timing as t; print(t.peak_memory())"


@pytest.mark.thorough
def test_memory_does_not_grow_with_depth(tmp_path):
    """glibc is told to keep no freed tensor. How many it keeps varies by chance, by more than this limit."""
    peaks, spec = (
        [],
        {"linear:int8-sq": FEW, "overrides": [{"match": "*.o_proj", "use": {"linear:gptq": FEW}}]},
    )
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
    for layers in (4, 32):  # of 24 and 190 MB
        model = tiny.write(
            tmp_path / str(layers), num_hidden_layers=layers, hidden_size=512, intermediate_size=896
        )
        command = [
            sys.executable,
            "-c",
            PEAK,
            "quantize",
            model,
            "--quant",
            json.dumps(spec),
            "-o",
            model / "out",
        ]
        peaks.append(
            int(subprocess.run(command, capture_output=True, check=True, env=environment).stdout.split()[-1])
        )
        assert (model / "out/qtool.json").exists()
    assert peaks[1] - peaks[0] < 24 << 20  # the deeper one has 42 MB more of codes alone
