"""The block source on transformers' modules does all that the one on qtool's own decoder does."""

from pathlib import Path

import pytest
import torch

from qtool.checkpoint.shards import ShardWriter
from qtool.formats.stored import Stored
from qtool.models import opening
from qtool.quantize.calibration import activation_store
from qtool.quantize.loop import BlockLoop
from qtool.quantize.solver import Solver
from tests.helpers import architectures, tiny
from tests.helpers.quantizing import contents, quantize

pytestmark = pytest.mark.slow

FEW = {"calibration_limit": 6, "calibration_seq_length": 48}
GPTQ = {"linear:int4-gptq": {"groupsize": 32, **FEW}}


@pytest.fixture(scope="module")
def experts_model(tmp_path_factory):
    return architectures.write(tmp_path_factory.mktemp("experts") / "m", "qwen3_moe", num_experts=4)


def divergence(source, output):
    """The KL between two folders, which transformers runs."""
    return tiny.kl(*(tiny.transformers_logits(Path(folder), tiny.IDS) for folder in (source, output)))


def test_a_llama_gets_the_same_statistics_and_quality_from_both_sources(qtool, tmp_path, monkeypatch):
    source = architectures.write(tmp_path / "m", "llama")
    hessians = {"own": {}, "theirs": {}}
    solve = Solver.solve
    manifests = {}
    for name, seen in hessians.items():

        def watching(solver, group, weights, inputs=None, seen=seen):
            if inputs is not None:
                seen[group.linears[0].name] = (group.producer, inputs.gram.clone())
            return solve(solver, group, weights, inputs)

        monkeypatch.setattr(Solver, "solve", watching)
        monkeypatch.setattr(opening, "is_native", lambda config, name=name: name == "own")
        manifests[name] = quantize(qtool, source, GPTQ, output=name)

    assert hessians["theirs"].keys() == hessians["own"].keys() and len(hessians["own"]) == 8
    for module, (producer, expected) in hessians["own"].items():
        assert hessians["theirs"][module][0] == producer
        assert (hessians["theirs"][module][1] - expected).norm() < 1e-4 * expected.norm(), module
    assert divergence(source, "theirs") == pytest.approx(divergence(source, "own"), rel=0.02)


@pytest.mark.parametrize(
    ("spec", "most"),
    [
        ({"linear:int4-awq": {"groupsize": 32, **FEW}}, 0.1),
        ({"linear:hqq": {"groupsize": 32, "symmetric": True}}, 0.1),
        ({"linear:int8-sq": FEW}, 0.01),
        ({"linear:fp8": {"activations": "static", **FEW}}, 0.05),
        ({"linear:int4-gptq": {"groupsize": 32, "node_type": "*", **FEW}, "embedding": {}}, 0.1),
    ],
)
def test_each_method_quantizes_experts_and_stays_close(qtool, experts_model, spec, most):
    manifest = quantize(qtool, experts_model, spec)
    assert sum(".experts." in module for module in manifest["layers"]) == 2 * 4 * 3
    assert 0 < manifest["verification"]["kl"] < most


def test_a_warning_counts_the_layers_that_smoothquant_could_not_scale(qtool, tmp_path):
    """OLMo 2 has its norms after the branches, so only o_proj and down_proj have a producer."""
    source = architectures.write(tmp_path / "m", "olmo2")
    result = qtool("quantize", source, "--quant", {"linear:int8-sq": FEW}, "--no-verify", "-o", "out")
    assert result.code == 0
    assert "10 of 14 layers, such as model.layers.0.self_attn.q_proj, got no channel scales" in result.err
    rounded = qtool("quantize", source, "--quant", "int8", "--no-verify", "-o", "rounded")
    assert rounded.code == 0 and "channel scales" not in rounded.err


@pytest.mark.parametrize(
    ("family", "left"),
    [pytest.param("qwen3_moe", [1], marks=pytest.mark.thorough), ("gemma4_text", [1, 2, 3])],
)
def test_a_stopped_run_goes_on_and_gives_the_same_bytes(qtool, tmp_path, monkeypatch, family, left):
    """Gemma 4's last blocks need the keys and values that its first block made before the stop."""
    spec = GPTQ | {"embedding": {}}
    command = ("quantize", architectures.write(tmp_path / "m", family), "--quant", spec, "--no-verify", "-o")
    assert qtool(*command, "clean").code == 0

    write = ShardWriter.write
    written = []

    def stopping(*arguments):
        written.append(1)
        if len(written) == 3:
            raise KeyboardInterrupt
        return write(*arguments)

    monkeypatch.setattr(ShardWriter, "write", stopping)
    assert qtool(*command, "out").code == 130
    blocks = []
    block = BlockLoop._block
    monkeypatch.setattr(BlockLoop, "_block", lambda loop, index: blocks.append(index) or block(loop, index))
    assert qtool(*command, "out").code == 0
    assert blocks == left and contents("out") == contents("clean")


def test_activations_on_disk_change_no_byte(qtool, experts_model, monkeypatch):
    command = ("quantize", experts_model, "--quant", GPTQ, "--no-verify", "-o")
    assert qtool(*command, "held").code == 0
    monkeypatch.setattr(activation_store, "_HOST_BYTES", 0)
    assert "on disk" in qtool(*command, "spilled").err
    assert contents("spilled") == contents("held")


@pytest.mark.thorough
def test_two_ranks_count_the_same_tokens_and_come_as_close_as_one(qtool, experts_model):
    one, two = (quantize(qtool, experts_model, GPTQ, "--devices", n, output=str(n))["layers"] for n in (1, 2))
    assert two.keys() == one.keys()
    assert all(two[module].get("tokens") == one[module].get("tokens") for module in one)
    assert divergence(experts_model, "2") == pytest.approx(divergence(experts_model, "1"), rel=0.35)


def test_a_dry_run_reads_no_weight_and_knows_the_size(qtool, tmp_path, monkeypatch):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 256, "num_experts": 4}
    source = architectures.write(tmp_path / "m", "qwen3_moe", dtype=torch.bfloat16, **sizes)
    command = ("quantize", source, "--quant", "int8", "--no-verify", "--json")
    with monkeypatch.context() as patch:
        patch.setattr(Stored, "read", None)
        ahead = qtool(*command, "--dry-run").json
    assert not list(Path().iterdir())
    assert ahead["estimated_bytes"] == pytest.approx(qtool(*command).json["size_bytes"], rel=0.02)
