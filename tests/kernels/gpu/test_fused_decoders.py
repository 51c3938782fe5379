"""Whole decoders on the GPU's kernels: their launches, their switches, and what a failed self-test does."""

import itertools
from collections import Counter

import pytest
import torch

from qtool import api
from qtool.kernels import Backend, selftest, selftest_fusions
from qtool.kernels.gpu import (
    attention_ops,
    cuda_kernel,
    launch,
    ops,
    optimizations,
    tile_sizes,
    triton_kernel,
)
from qtool.models.packed_linear import PackedLinear
from qtool.runtime.replay.inputs import StepShape
from qtool.runtime.replay.recording import record_step, token_launches
from qtool.runtime.runners.base import EagerRunner
from tests.helpers import gpu, tiny

pytestmark = [
    pytest.mark.gpu_offline,
    pytest.mark.filterwarnings("ignore:overflow:RuntimeWarning"),  # A large gate overflows its sigmoid's exp.
]
IDS = tiny.IDS[:4]
BLOCKS_OF_THE_8B = 32
WITHIN_A_STEP = [name for name in optimizations.NAMES if name != "graph-sampling"]


@pytest.fixture(autouse=True)
def nothing_given_up(monkeypatch):
    monkeypatch.setattr(optimizations, "_given_up", {})


def step_launches(decoder, tokens):
    """Return the launches from the ids to the float32 logits of every token."""
    return record_step(decoder, decoder.new_cache(), StepShape(tokens), head=decoder.logits).launches


@pytest.fixture(scope="module")
def deep_model(tmp_path_factory):
    """It is as deep as Llama-3-8B, and just wide enough for its products to be split."""
    folder = tmp_path_factory.mktemp("deep")
    source = tiny.write(
        folder / "float",
        "mistral",
        torch.bfloat16,
        num_hidden_layers=BLOCKS_OF_THE_8B,
        hidden_size=256,
        intermediate_size=256,
        sliding_window=None,
    )
    api.quantize(source, {"linear:int4": {"groupsize": 32}}, folder / "int4", verify=False)
    return folder / "int4"


@pytest.fixture
def as_on_an_h100(monkeypatch):
    gpu.skip_self_tests(monkeypatch)
    for module in (attention_ops, tile_sizes):
        monkeypatch.setattr(module, "multiprocessors_to_fill", lambda device: 132)


@pytest.mark.usefixtures("as_on_an_h100")
@pytest.mark.parametrize("kind, product", [("cuda", "cuda.matmul"), ("xpu", "matmul.gemv")])
def test_a_short_step_of_an_8b_takes_at_most_170_launches(deep_model, monkeypatch, kind, product):
    """They are five for each block, the embedding, the head, and any sampling."""
    monkeypatch.setattr(cuda_kernel, "missing", lambda device: None)
    decoder = gpu.decoder(deep_model, 1024, kind, self_contained=True)
    kernels = Counter(each.kernel for each in token_launches(decoder))
    assert kernels.total() <= 170
    assert kernels["attention.attend"] == BLOCKS_OF_THE_8B and kernels[product] >= 4 * BLOCKS_OF_THE_8B

    for shape in (
        StepShape(1),
        StepShape(2),
        StepShape(16),
        StepShape(16, sequences=3),
        StepShape(16, sequences=16),
    ):
        program = record_step(decoder, decoder.new_cache(shape.sequences), shape)
        assert len(program.launches) == 5 * BLOCKS_OF_THE_8B + 2


@pytest.mark.usefixtures("as_on_an_h100")
@pytest.mark.parametrize(
    "name, in_each_block, at_the_head",
    [
        ("fused-norm", 2, 2),
        ("fused-gate", 1, 0),
        ("fused-residual", 2, 0),
        ("fused-rope", 1, 0),
        ("fused-merge", 1, 0),
    ],
)
def test_each_switch_brings_back_its_own_launches(tmp_path, monkeypatch, name, in_each_block, at_the_head):
    monkeypatch.setenv("QTOOL_GPU_DISABLE", name)
    decoder = gpu.decoder(tiny.write(tmp_path / "model", dtype=torch.bfloat16), 256, self_contained=True)
    assert len(step_launches(decoder, 1)) == 2 * (5 + in_each_block) + 2 + at_the_head


@pytest.mark.usefixtures("as_on_an_h100")
@pytest.mark.parametrize(
    "capability, is_on, dependent", [(90, True, True), (89, True, False), (90, False, False)]
)
def test_launches_begin_early_only_from_sm_90_on(tmp_path, monkeypatch, capability, is_on, dependent):
    """Without the fused gate, one launch has only meta tensors, which do not tell of the device."""
    monkeypatch.setenv("QTOOL_GPU_DISABLE", "fused-gate" if is_on else "dependent-launch")
    decoder = gpu.decoder(tiny.write(tmp_path / "model"), 16, self_contained=True)
    monkeypatch.setattr(launch, "is_nvidia", lambda device: device.type != "meta")
    monkeypatch.setattr(launch.driver, "capability", lambda device: capability)
    for each in step_launches(decoder, 1):
        assert each.dependent == dependent
        keywords = each.triton_keywords(nvidia=True)
        assert keywords["DEPENDENT"] == keywords.get("launch_pdl", False) == dependent


def cases_of_switches():
    yield pytest.param("llama", (), id="all on")
    yield pytest.param("llama", WITHIN_A_STEP, id="all off")
    for name in WITHIN_A_STEP:
        yield pytest.param("llama", (name,), id=name, marks=pytest.mark.thorough)
    for family in ("gemma3_text", "phi3", "granite"):
        yield pytest.param(family, (), id=family, marks=pytest.mark.thorough)


@pytest.mark.parametrize("family, switched_off", list(cases_of_switches()))
def test_the_logits_are_those_of_transformers(tmp_path, monkeypatch, family, switched_off):
    gpu.skip_self_tests(monkeypatch)
    gpu.use_large_tiles(monkeypatch)
    monkeypatch.setenv("QTOOL_GPU_DISABLE", ",".join(switched_off))
    sizes = {"num_hidden_layers": 1, "intermediate_size": 256, **gpu.SMALL_ATTENTION}
    folder = tiny.write(tmp_path / "model", family, **sizes)
    runner = EagerRunner(gpu.decoder(folder, 16, self_contained=True))
    found = torch.stack([runner.advance_to_cpu(IDS[:3], 0), runner.advance_to_cpu(IDS[3:], 3)])
    assert gpu.distance(found, tiny.transformers_logits(folder, IDS)[2:]) < 1e-4


def new_backend():
    return Backend(gpu.DEVICE, torch.float32, kind="xpu", self_contained=True)


@pytest.mark.parametrize("faulty", ["norm", "gate"])
def test_a_fusion_that_fails_its_self_test_runs_apart_with_a_notice(monkeypatch, caplog, faulty):
    check_fusion = selftest_fusions.check_fusion.__wrapped__
    gpu.skip_self_tests(monkeypatch)
    gpu.use_large_tiles(monkeypatch)
    monkeypatch.setattr(selftest_fusions, "check_fusion", check_fusion)
    monkeypatch.setattr(selftest, "_COLUMNS", 128)
    monkeypatch.setattr(triton_kernel, "REGIMES", (1,))
    matmul = triton_kernel.matmul

    def mistaken(*arguments, **options):
        if faulty == "norm" and options["norm"]:
            options["norm"] = options["norm"]._replace(eps=0.0)
        return matmul(*arguments, **options) * (1.1 if faulty == "gate" and options["gate"] else 1)

    monkeypatch.setattr(triton_kernel, "matmul", mistaken)
    backend = new_backend()
    linear = PackedLinear(torch.ones(8, 64), None, backend, after_norm=True, gate="swiglu")
    assert linear.kernel is triton_kernel
    assert linear.fuses_norm(torch.ones(1, 64)) == (faulty != "norm")
    assert (linear.gate is None) == (faulty == "gate")
    [reason] = backend.fallbacks
    assert f"With fused-{faulty}: The triton kernel is wrong" in reason and reason in caplog.text


@pytest.mark.parametrize("culprits", [["fused-rope"], ["dependent-launch", "fused-merge", "fused-rope"]])
def test_ops_that_are_wrong_only_with_an_optimization_give_that_up(monkeypatch, caplog, culprits):
    def results(tested, *arguments, **options):
        is_wrong = tested is ops and any(map(optimizations.enabled, culprits))
        yield torch.full((1, 4), 2.0 if is_wrong else 1.0)

    monkeypatch.setattr(selftest, "_ops_results", results)
    monkeypatch.setattr(selftest, "check_ops", selftest.check_ops.__wrapped__)
    backend = new_backend()
    assert backend.ops is ops
    assert {name for name in optimizations.NAMES if not optimizations.enabled(name)} == set(culprits)
    assert [reason.partition(":")[0] for reason in backend.fallbacks] == [f"With {name}" for name in culprits]
    assert "Running without an optimization" in caplog.text


@pytest.mark.parametrize("wrong_runs", [{0}, {0, 3}, {0, 3, 4}])
def test_a_fault_that_comes_and_goes_is_not_blamed_on_an_optimization(wrong_runs):
    runs = itertools.count()

    def pairs():
        yield torch.full((1, 4), 2.0 if next(runs) in wrong_runs else 1.0), torch.ones(1, 4)

    assert "is wrong here" in selftest.verdict_on_ops(ops, gpu.DEVICE, pairs)
    assert not optimizations.given_up()


def test_a_verdict_does_not_vouch_for_optimizations_that_were_off():
    calls = []
    check = selftest.remembered(calls.append)
    with optimizations.disabled("fused-rope"):
        check("case")
        check("case")
    check("case")
    assert len(calls) == 2
