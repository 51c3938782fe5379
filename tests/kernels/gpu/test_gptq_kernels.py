"""The kernels for GPTQ's loops, against the same loops in plain torch."""

import json
import os
import subprocess
import sys

import pytest
import torch

from qtool.kernels.gpu import gptq_ops
from qtool.numerics.grids import GRIDS, grid_of
from qtool.numerics.grids.integer import IntegerGrid
from qtool.quantize.methods import gptq, hessian, loops
from qtool.spec import Scheme
from tests.helpers import gpu
from tests.helpers.compile_gptq import GRIDS_TO_TRY
from tests.helpers.paths import ROOT

pytestmark = pytest.mark.gpu_offline
QUICK = ("int4-g32", "q2_k")
NAMES = [pytest.param(name, marks=() if name in QUICK else pytest.mark.thorough) for name in GRIDS_TO_TRY]


@pytest.fixture(autouse=True)
def on_kernels(monkeypatch):
    if gpu.DEVICE.type == "cpu":  # The interpreter's time follows the number of programs.
        monkeypatch.setattr(gptq_ops, "ROWS", 128)
    monkeypatch.setattr(loops, "_GPU_TYPES", (gpu.DEVICE.type,))
    loops._obstacle.cache_clear()
    loops._announce.cache_clear()


def problem(grid, *, rows, columns):
    inputs = torch.randn(4 * columns, columns) @ (torch.eye(columns) + torch.randn(columns, columns) / 8)
    gram = (inputs.T @ inputs).to(gpu.DEVICE)
    factored = hessian.factorize(gram, 0.01, True, gptq.swept_together(grid.scheme))
    return (torch.randn(rows, columns) / 20).to(gpu.DEVICE), factored


def solved(monkeypatch, chosen, grid, problems, blocksize):
    monkeypatch.setattr(gptq, "loops_for", lambda grid, device: chosen)
    return gptq.solve_batch(*zip(*problems, strict=True), grid, blocksize=blocksize)


def assert_same_solutions(monkeypatch, grid, problems, blocksize):
    expected = solved(monkeypatch, loops.PLAIN, grid, problems, blocksize)
    found = solved(monkeypatch, loops.KERNELS, grid, problems, blocksize)
    for (weight, factored), plain, ours in zip(problems, expected, found, strict=True):
        losses = [hessian.squared_output(weight - each.dequantize(), factored.gram) for each in (plain, ours)]
        assert losses[1] == pytest.approx(losses[0], rel=0.02)
        # A tie that is broken the other way changes the rest of its row. Ties are common at 8 bits.
        same_rows = (plain.codes == ours.codes).all(1).float().mean()
        assert same_rows >= (0.5 if grid.scheme.bits == 8 else 0.85)


def test_the_kernels_know_every_grid():
    assert {grid.scheme.type for grid in GRIDS_TO_TRY.values()} == set(GRIDS)
    assert all(map(gptq_ops.knows, GRIDS_TO_TRY.values()))


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_solve_gives_what_plain_torch_gives(seed, monkeypatch, name):
    grid = GRIDS_TO_TRY[name]
    columns = max(grid.scheme.grid_info.width_multiple, 2 * (grid.scheme.groupsize or 40))
    assert_same_solutions(monkeypatch, grid, [problem(grid, rows=40, columns=columns)], blocksize=200)


@pytest.mark.slow
def test_a_batch_whose_groups_and_rows_fill_no_tile(seed, monkeypatch):
    monkeypatch.setattr(gptq_ops, "ROWS", 16)
    grid = grid_of(Scheme(bits=3, groupsize=12, symmetric=False), torch.float16)
    problems = [problem(grid, rows=21, columns=24) for _ in range(2)]
    assert_same_solutions(monkeypatch, grid, problems, blocksize=20)


def test_a_weight_that_is_not_finite_is_unsolvable(seed, monkeypatch):
    grid = grid_of(Scheme(bits=4, groupsize=8), torch.float16)
    weight, factored = problem(grid, rows=3, columns=8)
    weight[1, 2] = torch.nan
    with pytest.raises(hessian.UnsolvableError):
        solved(monkeypatch, loops.KERNELS, grid, [(weight, factored)], blocksize=8)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [NAMES[0], *(pytest.param(each, marks=pytest.mark.thorough) for each in list(GRIDS_TO_TRY)[1:])]
)
def test_the_self_test_passes(name, caplog):
    assert loops.loops_for(GRIDS_TO_TRY[name], gpu.DEVICE) is loops.KERNELS
    assert not caplog.text


def ignoring_shares(values, remainders, *, shares, **others):
    return loops.PLAIN.round_in_turn(values, remainders, shares=0 * shares, **others)


def ignoring_importance(groups, importance, spanning, grid):
    return loops.PLAIN.search_groups(groups, torch.ones_like(importance), spanning, grid)


def ignoring_correlations(*directions, H, **others):
    return loops.PLAIN.refit_in_turn(*directions, H=H.triu(), **others)


def not_compiling(*arguments, **keywords):
    raise RuntimeError("ptxas is missing")


@pytest.mark.parametrize("name", QUICK)
@pytest.mark.parametrize(
    "fault, cause",
    [
        ({"round_in_turn": ignoring_shares}, "is wrong here"),
        ({"search_groups": ignoring_importance}, "is wrong here"),
        ({"refit_in_turn": ignoring_correlations}, "is wrong here"),
        ({"search_groups": not_compiling}, "ptxas is missing"),
    ],
)
def test_a_faulty_kernel_gives_way_with_one_notice(monkeypatch, caplog, name, fault, cause):
    monkeypatch.setattr(loops, "KERNELS", loops.PLAIN._replace(**fault))
    assert all(loops.loops_for(GRIDS_TO_TRY[name], gpu.DEVICE) is loops.PLAIN for _ in range(2))
    assert caplog.text.count("plain torch") == 1 and cause in caplog.text


def test_the_kernels_can_be_skipped_and_leave_a_new_grid_alone(monkeypatch, caplog):
    class Subclass(IntegerGrid):
        pass

    grid = GRIDS_TO_TRY["int4-g32"]
    assert loops.loops_for(Subclass(grid.scheme, grid.scale_dtype), gpu.DEVICE) is loops.PLAIN
    monkeypatch.setenv("QTOOL_SKIP_KERNELS", "gptq")
    assert loops.loops_for(grid, gpu.DEVICE) is loops.PLAIN
    assert "cannot round to" in caplog.text and "QTOOL_SKIP_KERNELS" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    "target, names",
    [
        ("90", ["q2_k"]),
        *(pytest.param(each, list(GRIDS_TO_TRY), marks=pytest.mark.thorough) for each in ("80", "120")),
        pytest.param("gfx942", ["q2_k", "nvfp4"], marks=pytest.mark.thorough),
    ],
)
def test_the_kernels_compile_and_spill_nothing(target, names):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.helpers.compile_gptq", target, *names]
    output = subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
    kernels = [json.loads(line) for line in output.splitlines()]
    assert len({each["kernel"] for each in kernels}) == 3
    assert not [each for each in kernels if each.get("stack") or each["shared"] > 48 << 10]
