"""Calibrating experts: in batches, by every method, and when the text hardly reaches them."""

from pathlib import Path

import pytest
import torch

from qtool.models.opening import open_pretrained
from qtool.numerics.grids import grid_of
from qtool.quantize import solver
from qtool.quantize.methods import gptq, hessian
from qtool.quantize.sources.transformers import experts
from qtool.spec import Scheme
from tests.helpers import architectures, tiny
from tests.helpers.quantizing import FEW, GPTQ, quantize
from tests.helpers.stored_logits import stored_logits

EXPERTS = 6
ACTIVE = 2


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return architectures.write(tmp_path_factory.mktemp("experts"), "qwen3_moe", num_hidden_layers=1)


def kl(model, folder):
    """The text is none that the tests calibrate on."""
    ids = open_pretrained(model).tokenizer.encode(tiny.prose()[20000:25000])
    windows = torch.tensor(ids[:1024]).reshape(-1, 64)
    with torch.no_grad():
        return tiny.kl(*(stored_logits(Path(each), windows).flatten(0, 1) for each in (model, folder)))


def of_experts(manifest, field, linear=""):
    layers = manifest["layers"]
    return [
        layers[module].get(field) for module in layers if ".experts." in module and module.endswith(linear)
    ]


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("groupsize", [8, 0])
def test_each_matrix_of_a_batch_gets_what_it_would_alone(symmetric, groupsize):
    torch.manual_seed(0)
    inputs = [torch.randn(200, 32) @ torch.randn(32, 32) * torch.rand(32) for _ in range(3)]
    hessians = [hessian.factorize(X.T @ X, 0.01, actorder=True) for X in inputs]
    weights = [torch.randn(24, 32) for _ in inputs]
    scheme = Scheme(bits=4, groupsize=groupsize, symmetric=symmetric)
    together = gptq.solve_batch(weights, hessians, grid_of(scheme, torch.bfloat16), blocksize=5)
    for weight, own, result in zip(weights, hessians, together, strict=True):
        alone = gptq.solve(weight, own, grid_of(scheme, torch.bfloat16), blocksize=5)
        assert torch.equal(result.dequantize(), alone.dequantize())


def test_bfloat16_products_cost_the_solve_nothing():
    torch.manual_seed(0)
    X = torch.randn(400, 64) @ torch.randn(64, 64) + 4 * torch.randn(64)
    weight = torch.randn(128, 64)
    losses = []
    for dtype in (torch.float32, torch.bfloat16):
        factored = hessian.factorize(X.T @ X, 0.01, actorder=True, operand_dtype=dtype)
        result = gptq.solve(
            weight, factored, grid_of(Scheme(bits=4, groupsize=32), torch.bfloat16), blocksize=16
        )
        error = weight - result.dequantize()
        losses.append(float((error @ hessian.regularize(X.T @ X, 0.01) * error).sum()))
    assert losses[1] == pytest.approx(losses[0], rel=0.005)


@pytest.mark.slow
def test_batches_of_experts_equal_one_at_a_time(qtool, model, monkeypatch):
    sizes = []
    solve_parts = solver.solve_parts
    monkeypatch.setattr(solver, "solve_parts", lambda parts: sizes.append(len(parts)) or solve_parts(parts))
    errors = []
    for size in (4, 1):
        sizes.clear()
        monkeypatch.setattr(experts, "groups_per_batch", lambda *_, size=size: size)
        errors.append(of_experts(quantize(qtool, model, GPTQ, "--no-verify", "--force"), "output_error"))
        assert max(sizes) == size
    assert errors[0] == pytest.approx(errors[1], rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["gptq", pytest.param("awq", marks=pytest.mark.thorough)])
def test_calibrated_experts_beat_rounded_ones(qtool, model, tmp_path, method):
    (tmp_path / "seen.txt").write_text(tiny.prose()[:20000], encoding="utf-8")
    quantize(qtool, model, {"linear:int4": {}}, "--no-verify", output="rounded")
    spec = {f"linear:int4-{method}": FEW | {"calibration_limit": 32}}
    manifest = quantize(qtool, model, spec, "--no-verify", "--calibration", tmp_path / "seen.txt")
    assert kl(model, "out") < 0.8 * kl(model, "rounded")
    assert set(of_experts(manifest, "method")) == {method}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spec", "is_calibrated"),
    [
        ({"linear:hqq": {}}, False),
        ({"linear:int8-sq": FEW}, True),
        ({"linear:fp8": {"activations": "static", **FEW}}, True),
    ],
)
def test_other_methods_quantize_every_expert(qtool, model, spec, is_calibrated):
    manifest = quantize(qtool, model, spec, "--no-verify")
    assert [count is not None for count in of_experts(manifest, "tokens")] == [is_calibrated] * 3 * EXPERTS
    assert kl(model, "out") < 0.05


@pytest.mark.slow
def test_each_expert_records_the_tokens_that_transformers_routes_to_it(qtool, model, tmp_path):
    ids = torch.randint(400, (16, 64), generator=torch.Generator().manual_seed(0))
    (tmp_path / "ids.jsonl").write_text("".join(f'{{"input_ids": {row}}}\n' for row in ids.tolist()))
    spec = {"linear:int4-gptq": {"calibration_limit": 16, "calibration_seq_length": 64}}
    options = ["--calibration", tmp_path / "ids.jsonl", "--no-verify", "--json"]
    result = qtool("quantize", model, "--quant", spec, "-o", "out", *options)

    router_logits = tiny.transformers_model(model)(ids, output_router_logits=True).router_logits[0]
    expected = router_logits.topk(ACTIVE).indices.flatten().bincount().tolist()
    assert of_experts(result.json["manifest"], "tokens", "down_proj") == expected
    assert f"each got {min(expected)} to {max(expected)} calibration tokens" in result.err
    assert "fewer than" not in result.err


@pytest.mark.slow
def test_starved_experts_are_calibrated_and_reported(qtool, tmp_path):
    model = architectures.write(tmp_path / "many", "qwen3_moe", num_hidden_layers=1, num_experts=20)
    spec = {"linear:int4-gptq": {"calibration_limit": 1, "calibration_seq_length": 8}}
    result = qtool("quantize", model, "--quant", spec, "-o", "out", "--strict", "--no-verify", "--json")
    manifest = result.json["manifest"]
    counts = of_experts(manifest, "tokens", "down_proj")
    assert sum(counts) == 8 * ACTIVE
    assert set(of_experts(manifest, "method")) == {"gptq"}
    assert max(of_experts(manifest, "weight_error")) < 0.2
    words = f"20 of 20 experts got fewer than 128 calibration tokens, and {counts.count(0)} got none"
    assert " ".join(result.err.split()).count(words) == 2  # The warning and the summary both say it.


@pytest.mark.slow
def test_an_expert_that_cannot_be_solved_leaves_the_rest_of_its_batch_solved(qtool, tmp_path):
    model = architectures.write(tmp_path / "dead", "qwen3_moe", num_hidden_layers=1)
    tiny.edit(model, lambda tensors: tensors["model.layers.0.mlp.experts.2.gate_proj.weight"].zero_())
    layers = quantize(qtool, model, GPTQ, "--no-verify")["layers"]
    assert [module for module in layers if layers[module]["method"] != "gptq"] == [
        "model.layers.0.mlp.experts.2.down_proj"
    ]


@pytest.mark.slow
@pytest.mark.thorough
def test_two_ranks_share_the_experts(qtool, model):
    one, two = (quantize(qtool, model, GPTQ, "--no-verify", "--devices", n, output=str(n)) for n in (1, 2))
    assert of_experts(two, "tokens") == of_experts(one, "tokens")
    assert of_experts(two, "output_error") == pytest.approx(of_experts(one, "output_error"), rel=0.1)
    assert kl(model, "2") < 1.3 * kl(model, "1")
