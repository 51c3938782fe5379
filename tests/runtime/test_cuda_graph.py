"""Short steps as CUDA graphs of recorded programs, against transformers."""

from dataclasses import replace

import pytest
import torch

from qtool.export.aoti import launch_plan
from qtool.kernels import selftest_features
from qtool.kernels.gpu import driver, optimizations
from qtool.kernels.gpu.launch import Launch
from qtool.models.cache import Cache
from qtool.models.mtp import MtpWeights
from qtool.models.native import NativeModel
from qtool.models.step import Span
from qtool.runtime.replay import checks, step_graphs
from qtool.runtime.replay.recording import token_launches
from qtool.runtime.runners.cuda_graph import GraphRunner
from qtool.runtime.runners.mtp import EagerMtpRunner
from tests.helpers import fake_driver, families, gpu, graphs, mtp, tiny

pytestmark = pytest.mark.gpu_offline
plays_the_driver = pytest.mark.skipif(gpu.DEVICE.type != "cpu", reason="plays a faulty driver")
SEQUENCES = {3: tiny.IDS[:6], 0: tiny.IDS[20:26], 1: tiny.IDS[40:46]}


@pytest.fixture(autouse=True)
def fake(monkeypatch):
    return graphs.prepare(monkeypatch)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("graphs") / "tiny", **graphs.SIZES)


def decoder_of(folder, capacity=8):
    return gpu.decoder(folder, capacity, self_contained=True)


def check_first_token(runner, folder):
    expected = tiny.transformers_logits(folder, tiny.IDS[:1])
    assert gpu.distance(runner.advance_to_cpu(tiny.IDS[:1], 0), expected) < 1e-4


def test_every_draft_and_every_batch_has_a_shape():
    def shapes(slots, capacity):
        return step_graphs.step_shapes(Cache([], slots=slots, capacity=capacity, device=gpu.DEVICE))

    def fitting(*counts):
        spans = [Span(slot, ids=[1] * count) for slot, count in enumerate(counts)]
        return next((shape[:2] for shape in shapes(20, 64) if shape.holds(spans)), None)

    assert [fitting(count) for count in (1, 4, 5, 16, 17)] == [(1, 1), (4, 1), (8, 1), (16, 1), None]
    assert [fitting(*[1] * count) for count in (2, 3, 17)] == [(2, 2), (4, 4), (20, 20)]
    assert [fitting(1, 15), fitting(1, 1, 13), fitting(1, 1, 14)] == [(16, 2), (16, 4), None]
    assert [shape[:2] for shape in shapes(1, 5)] == [(1, 1), (4, 1)]


@plays_the_driver
def test_python_and_an_artifact_replay_the_same_launches(fake, folder, monkeypatch):
    monkeypatch.setattr(launch_plan, "STEP_TOKENS", (1,))
    decoder = decoder_of(folder)
    programs = []
    add_program = launch_plan._PlanWriter.add_program
    monkeypatch.setattr(
        launch_plan._PlanWriter,
        "add_program",
        lambda *given: (programs.append(given[1]), add_program(*given)),
    )
    launch_plan.make_launch_plan(decoder, fake.compile)
    *in_python, _, _, choice = token_launches(decoder)
    assert choice.kernel == "sampling.choose"
    assert [(each.compilation_key(), each.grid) for each in in_python] == [
        (each.compilation_key(), each.grid) for each in programs[0].launches
    ]
    with optimizations.disabled("graph-sampling"):
        assert len(token_launches(decoder)) == len(in_python)


@pytest.mark.slow
def test_a_step_of_several_sequences_is_one_graph(folder, monkeypatch):
    graphs.only_shapes(monkeypatch, (2, 2), (4, 4), (8, 4))
    expected = {slot: tiny.transformers_logits(folder, ids) for slot, ids in SEQUENCES.items()}
    runner = graphs.runner(folder, slots=4)

    def check(counts, rows, logit_rows=None):
        """Append `counts[slot]` tokens to each slot. `rows` are the slots and positions of the logits."""
        ids = {slot: SEQUENCES[slot][runner.cache.length(slot) :][:count] for slot, count in counts.items()}
        found = runner.run(runner.cache.step(ids, logit_rows))
        assert gpu.distance(found, torch.stack([expected[slot][position] for slot, position in rows])) < 1e-4

    check({3: 3, 0: 1, 1: 2}, [(3, 1), (0, 0), (1, 1)], logit_rows=[1, 3, 5])
    check({1: 1, 3: 1, 0: 1}, [(1, 2), (3, 3), (0, 1)])  # The padding of this step points to slot 0.
    check({0: 1, 3: 1}, [(3, 4)], logit_rows=[1])
    runner.cache.truncate(3, 2)
    check({3: 1}, [(3, 2)])
    assert graphs.replays(runner) == {(2, 2): 2, (4, 4): 1, (8, 4): 1}


@pytest.mark.slow
def test_a_draft_is_checked_by_one_graph(folder):
    expected = tiny.transformers_logits(folder, tiny.IDS[:7])
    runner = graphs.runner(folder, capacity=7)
    assert gpu.distance(runner.logits_after(tiny.IDS[:2]), expected[1]) < 1e-4
    runner.logits_along(tiny.IDS[:3], [9, 9, 9])
    found = runner.logits_along(tiny.IDS[:4], tiny.IDS[4:6])
    assert gpu.distance(torch.stack(found), expected[3:6]) < 1e-4
    assert gpu.distance(runner.logits_after(tiny.IDS[:7]), expected[6]) < 1e-4
    assert graphs.replays(runner) == {(1, 1): 1, (4, 1): 3}


@pytest.mark.slow
@pytest.mark.thorough
def test_a_model_of_mixed_grids_and_rounded_activations_decodes_in_a_graph(qtool, tmp_path):
    folder, expected = gpu.write_with_mixed_grids(qtool, tmp_path, activations="rounded")
    runner = graphs.runner(folder, capacity=3)
    for position in range(2):
        found = runner.advance_to_cpu(tiny.IDS[position : position + 1], position)
        assert gpu.distance(found, expected[position]) < (1e-4 if gpu.DEVICE.type == "cpu" else 0.05)


@pytest.mark.slow
@pytest.mark.thorough
def test_each_sequence_keeps_its_own_long_rope_factors(tmp_path, monkeypatch):
    monkeypatch.setattr(step_graphs, "SHORT_STEP_TOKENS", (1,))
    folder = tiny.family(tmp_path / "phi3", "phi3", hidden_size=48, **graphs.SIZES)
    runner = graphs.runner(folder, capacity=32, slots=2)
    long = tiny.IDS[: runner.long_rope_after + 3]
    short = tiny.IDS[40:43]
    runner.cache.slots[1].long_rope = True
    runner.run(runner.cache.step({1: long[:-2], 0: short[:-2]}))
    found = [
        runner.run(runner.cache.step({1: long[-2:-1], 0: short[-2:-1]})),
        runner.run(runner.cache.step({1: long[-1:]})),
        runner.run(runner.cache.step({0: short[-1:]})),
    ]
    long_logits = tiny.transformers_logits(folder, long)
    short_logits = tiny.transformers_logits(folder, short)
    expected = torch.stack([long_logits[-2], short_logits[-2], long_logits[-1], short_logits[-1]])
    assert gpu.distance(torch.cat(found), expected) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, changes",
    [
        ("lfm2_biased", {"num_hidden_layers": 1, "layer_types": ["conv"]}),
        pytest.param("qwen3_5_moe_text", gpu.SMALL_DELTA_NET, marks=pytest.mark.thorough),
    ],
)
def test_neither_capture_nor_padding_advances_a_recurrent_state(tmp_path, monkeypatch, name, changes):
    graphs.only_shapes(monkeypatch, (2, 2), (4, 2))  # A lone sequence is then padded, with slot 0.
    folder = families.write(tmp_path / name, name, **gpu.SMALL_ATTENTION | changes)
    expected = families.logits(folder, tiny.IDS[:4])
    runner = graphs.runner(folder, slots=2)
    assert not any(tensor.any() for tensor in runner.cache.states[0].tensors)

    def check(slot, ids, position):
        assert gpu.distance(runner.run(runner.cache.step({slot: ids})), expected[position]) < 1e-4

    check(0, tiny.IDS[:2], 1)
    check(1, tiny.IDS[:2], 1)
    check(1, tiny.IDS[2:3], 2)
    check(0, tiny.IDS[2:3], 2)
    assert gpu.distance(runner.advance_to_cpu(tiny.IDS[2:3], 2), expected[2]) < 1e-4  # This goes back.


@pytest.mark.slow
def test_experts_that_the_host_must_choose_are_not_captured(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(selftest_features, "check_experts", lambda *arguments, **keywords: "It failed here.")
    runner = GraphRunner(decoder_of(families.write(tmp_path / "tiny", "mixtral", num_hidden_layers=1)))
    assert "cuda-graph" not in runner.kernels and not runner.samples
    assert "experts are chosen on the host" in caplog.text


def refuse_to_load(fake, monkeypatch):
    fake.variable("load_status").value = 209


def fix_the_token(fake, monkeypatch):
    token = torch.tensor([3])
    binary_arguments = Launch.binary_arguments

    def with_fixed_token(launch):
        if launch.kernel == "matmul.read_rows":
            launch = replace(launch, arguments=(token, *launch.arguments[1:]))
        return binary_arguments(launch)

    monkeypatch.setattr(Launch, "binary_arguments", with_fixed_token)


@pytest.mark.slow
@plays_the_driver
@pytest.mark.parametrize(
    "fault, cause", [(refuse_to_load, "refused cuModuleLoadData"), (fix_the_token, "it gave other logits.")]
)
def test_without_a_sound_graph_decoding_goes_on_and_says_why(fake, folder, monkeypatch, caplog, fault, cause):
    fault(fake, monkeypatch)
    runner = GraphRunner(decoder_of(folder))
    assert not {"cuda-graph", "graph-sampling"} & set(runner.kernels)
    assert cause in caplog.text
    check_first_token(runner, folder)


@pytest.mark.slow
@plays_the_driver
@pytest.mark.parametrize("fault", [None, "refused cuLaunchKernelEx", "it gave other logits"])
def test_dependent_launches_are_used_only_if_they_work(fake, folder, monkeypatch, caplog, fault):
    graphs.only_shapes(monkeypatch, (1, 1))
    graphs.make_launches_dependent(monkeypatch)
    if fault == "refused cuLaunchKernelEx":
        fake.variable("dependent_status").value = 801
    elif fault:
        launch = driver.launch

        def lose_a_race(binary, *, dependent, **others):
            if not dependent or binary.name != "attend":
                launch(binary, dependent=dependent, **others)

        monkeypatch.setattr(driver, "launch", lose_a_race)
    before = fake.variable("dependent_launches").value
    runner = graphs.runner(folder)
    assert ("dependent-launch" in runner.kernels) == (fault is None)
    if fault:
        assert "without dependent launches" in caplog.text and fault in caplog.text
    else:
        assert fake.variable("dependent_launches").value - before == len(token_launches(runner.decoder)) - 1
    check_first_token(runner, folder)


@pytest.mark.slow
@plays_the_driver
@pytest.mark.parametrize("case", ["works", "refused", "switched off"])
def test_an_artifact_uses_dependent_launches_if_it_can(fake, folder, monkeypatch, capfd, case):
    monkeypatch.setattr(launch_plan, "STEP_TOKENS", (1,))
    graphs.make_launches_dependent(monkeypatch)
    plan = launch_plan.make_launch_plan(decoder_of(folder), fake.compile)
    if case == "refused":
        fake.variable("dependent_status").value = 801
    elif case == "switched off":
        monkeypatch.setenv("QTOOL_GPU_DISABLE", "fused-norm,dependent-launch")
    before = fake.variable("dependent_launches").value
    found = fake_driver.PlanPlayer(plan, vocab_size=512).run(tiny.IDS[:1], 0)
    assert gpu.distance(found, tiny.transformers_logits(folder, tiny.IDS[:1])) < 1e-4
    assert (fake.variable("dependent_launches").value > before) == (case == "works")
    assert ("without dependent launches" in capfd.readouterr().err) == (case == "refused")


@pytest.mark.slow
@plays_the_driver
def test_an_artifact_checks_a_draft_and_takes_it_back_in_one_graph_each(fake, tmp_path, monkeypatch):
    monkeypatch.setattr(launch_plan, "STEP_TOKENS", (1, 4, 8))
    changes = gpu.SMALL_ATTENTION | {"num_hidden_layers": 1, "layer_types": ["conv"]}
    folder = families.write(tmp_path / "lfm2", "lfm2_biased", **changes)
    ids = tiny.IDS[:12]
    expected = families.logits(folder, ids)
    player = fake_driver.PlanPlayer(launch_plan.make_launch_plan(decoder_of(folder, 16), fake.compile), 512)
    player.run(ids[:3], 0)
    before = fake.variable("graph_launches").value
    assert gpu.distance(player.run([*ids[3:5], 9, 9], 3, rows=4)[:2], expected[3:5]) < 1e-4
    assert gpu.distance(player.run([*ids[5:7], 9], 5, rows=3)[:2], expected[5:7]) < 1e-4
    assert gpu.distance(player.run(ids[7:8], 7), expected[7]) < 1e-4
    assert gpu.distance(player.run(ids[8:12], 8, rows=2), expected[[9, 11]]) < 1e-4
    assert gpu.distance(player.run(ids[3:4], 3), expected[3]) < 1e-4  # The prompt has kept its snapshot.
    assert fake.variable("graph_launches").value - before == 5


@pytest.mark.thorough
def test_a_graph_is_checked_where_attention_splits_its_keys(folder, monkeypatch):
    graphs.only_shapes(monkeypatch, (1, 1), (4, 1))
    runner = graphs.runner(folder, capacity=256)
    written_rows = runner.cache.states[0].flatten(0, 2).abs().sum((0, 2)).nonzero()
    assert written_rows.flatten().tolist() == [200, 201, 202, 203]
    check_first_token(runner, folder)


@pytest.mark.slow
def test_sampling_that_fails_its_self_test_leaves_the_graph(folder, monkeypatch, caplog):
    graphs.only_shapes(monkeypatch, (1, 1))
    monkeypatch.setattr(checks, "check_sampling", lambda *arguments: "it failed here")
    assert "graph-sampling" not in graphs.runner(folder).kernels
    assert "Sampling outside the CUDA graph, which is slower: it failed here." in caplog.text


@pytest.mark.thorough
def test_an_mtp_head_reads_the_streams_of_a_prompt_a_token_and_a_draft(tmp_path, monkeypatch):
    graphs.only_shapes(monkeypatch, (1, 1), (4, 1))
    folder = mtp.write(tmp_path / "tiny")
    runner = graphs.runner(folder, capacity=16)
    head = EagerMtpRunner(runner, MtpWeights(NativeModel(folder)), quantized=False)
    ids = tiny.IDS[:10]
    runner.logits_after(ids[:5])
    runner.logits_along(ids[:6], [])
    runner.logits_along(ids[:7], [ids[7], 9])
    runner.logits_along(ids[:9], [])
    found = torch.stack([head.logits_after(ids), head.extend(11, len(ids) - 1)])
    torch.testing.assert_close(found.cpu(), mtp.Judge(folder).logits(ids, [11]), atol=5e-3, rtol=0)
