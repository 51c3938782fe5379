"""The calibrated methods: what each gains, that folding is exact, and how they fail."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from qtool.models.native import NativeModel
from qtool.numerics.grids import grid_of
from qtool.numerics.grids.fp8 import FP8_MAX
from qtool.quantize.methods import gptq, hessian, rtn
from qtool.quantize.methods.table import METHODS
from qtool.spec import Scheme
from tests.helpers import tiny
from tests.helpers.quantizing import FEW, GPTQ, quantize


@pytest.fixture
def held_out(qtool, tmp_path):
    """From a key and its options to the KL on text that was not calibrated on."""
    model = tiny.write(tmp_path / "m", num_hidden_layers=3)
    tiny.edit(model, lambda t: [t[name][7].mul_(6) for name in t if name.endswith("layernorm.weight")])
    (tmp_path / "seen.txt").write_text(tiny.prose()[:20000], encoding="utf-8")
    ids = NativeModel(model).tokenizer.encode(tiny.prose()[20000:23000])

    def logits(folder):
        runner = tiny.runner(Path(folder))
        return torch.cat(
            [part for at in range(0, 1024, 64) for part in runner.every_logit(ids[at : at + 64])]
        )

    original = logits(model)

    def kl(key, calibrated=True, **options):
        options |= {"calibration_limit": 32, "calibration_seq_length": 64} if calibrated else {}
        files = ["--calibration", tmp_path / "seen.txt"] if calibrated else []
        quantize(qtool, model, {key: options}, "--force", *files)
        return tiny.kl(original, logits("out"))

    return kl


@pytest.mark.parametrize("bits", [2, 3, 4])
@pytest.mark.slow
def test_calibration_beats_rounding(held_out, bits):
    rounded = held_out(f"linear:int{bits}", False, symmetric=False)
    assert held_out(f"linear:int{bits}-gptq", symmetric=False) < 0.6 * rounded
    assert held_out(f"linear:int{bits}-awq") < 0.7 * rounded


@pytest.mark.slow
def test_equalizing_helps_a_layer_with_outlier_channels(qtool, model):
    tiny.edit(model, lambda t: t["model.layers.0.input_layernorm.weight"][7::8].fill_(20))
    errors = [
        quantize(qtool, model, {"linear:gptq": FEW | {"equalize": on}}, "--force")["layers"]
        for on in (True, False)
    ]
    on, off = (layers["model.layers.0.self_attn.q_proj"]["output_error"] for layers in errors)
    assert on < 0.85 * off


@pytest.mark.slow
def test_aiming_at_the_float_model_helps(held_out, monkeypatch):
    whole = held_out("linear:gptq")
    monkeypatch.setattr(hessian, "CORRECTION", 0)
    assert whole < held_out("linear:gptq")


@pytest.mark.slow
def test_smoothing_beats_none(held_out, monkeypatch):
    smoothed = held_out("linear:int8-sq")
    monkeypatch.setitem(METHODS, "smoothquant", rtn.METHOD)
    assert smoothed < 0.7 * held_out("linear:int8-sq")


@pytest.mark.slow
@pytest.mark.parametrize("key", ["linear:int4-awq", "linear:int8-sq", "linear:int4-gptq"])
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "gemma3_text"])
def test_folding_with_rounding_off_moves_no_logit(qtool, tmp_path, monkeypatch, key, family):
    model = tiny.write(tmp_path / "m", family, attention_bias=True, mlp_bias=True, tie_word_embeddings=True)
    tiny.edit(model, lambda t: t["model.layers.0.input_layernorm.weight"][40].fill_(-("gemma" in family)))
    monkeypatch.setattr(hessian, "CORRECTION", 0)
    for name in ("awq", "gptq", "smoothquant"):
        method = METHODS[name]
        exact = (
            replace(method, solve=lambda rows, _: rows.weight)
            if method.solve
            else replace(method, round=lambda rows: rows.weight.clone())
        )
        monkeypatch.setitem(METHODS, name, exact)
    # Some servers would not read Gemma's own head, but the judge here is transformers, which does.
    monkeypatch.setattr("qtool.export.delivery.Delivery.consumer", lambda *_: None)
    quantize(qtool, model, {key: FEW | {"node_type": "*"}})
    before, after = NativeModel(model), NativeModel(tiny.configure(Path("out"), quantization_config=None))
    for name in (
        "model.norm.weight",
        "model.layers.1.self_attn.v_proj.bias",
        "model.layers.1.mlp.down_proj.weight",
    ):
        assert not torch.allclose(before.checkpoint[name], after.checkpoint[name], rtol=0.02)
    assert_close(tiny.transformers_logits(Path("out")), tiny.transformers_logits(model), atol=1e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_folding_into_quantized_rows_and_short_floats_stays_close(qtool, tmp_path, dtype):
    model = tiny.write(tmp_path / "m", dtype=getattr(torch, dtype), attention_bias=True, mlp_bias=True)
    quantize(qtool, model, {"linear:int8-awq": FEW | {"groupsize": 32}})
    assert tiny.kl(tiny.logits(model), tiny.logits(Path("out"))) < 5e-4


@pytest.mark.slow
def test_a_layer_kept_float_keeps_its_very_weights_under_gptq(qtool, model):
    kept = ["model.layers.0.self_attn.k_proj", "model.layers.1.mlp.up_proj"]
    quantize(qtool, model, GPTQ | {"overrides": [{"match": name, "use": None} for name in kept]})
    for name in kept:
        assert torch.equal(NativeModel(Path("out")).matrix(name), NativeModel(model).matrix(name))


@pytest.fixture
def layer():
    torch.manual_seed(0)
    X = torch.randn(200, 32) @ torch.randn(32, 32) * torch.rand(32)
    return torch.randn(24, 32), hessian.factorize(X.T @ X, 0.01, actorder=True)


def test_the_sweep_equals_the_slow_definition(layer, monkeypatch):
    """Optimal brain quantization: round a column, then refit all that are left by least squares."""
    (W, factored), H = layer, damped(layer[1]).double()
    monkeypatch.setattr(gptq, "PASSES", 0)
    result = gptq.solve(W, factored, grid_of(Scheme(bits=4, groupsize=8), torch.float32), blocksize=5)
    order, error = H.diagonal().argsort(descending=True), (W - result.dequantize()).double()
    for step, column in enumerate(order):
        done, left = order[:step], order[step:]
        best = W[:, left] + error[:, done] @ H[done][:, left] @ H[left][:, left].inverse()
        codes = (best[:, 0] / result.scales[:, column // 8]).round().clamp(-8, 7) + 8
        assert torch.equal(codes, result.codes[:, column].double())


@pytest.mark.parametrize("symmetric", [True, False])
def test_each_pass_lowers_every_row_s_error(layer, monkeypatch, symmetric):
    (W, factored), scheme = layer, Scheme(bits=3, groupsize=16, symmetric=symmetric)
    results = [rtn.solve(W, scheme)]
    for passes in range(3):
        monkeypatch.setattr(gptq, "PASSES", passes)
        results.append(gptq.solve(W, factored, grid_of(scheme, torch.float32), blocksize=5))
    rounded, none, one, two = (
        ((E := W - each.dequantize()) @ damped(factored) * E).sum(1) for each in results
    )
    assert (two <= one * 1.0001).all() and (one <= none * 1.0001).all()
    assert two.sum() < one.sum() < none.sum() < 0.7 * rounded.sum()


def test_static_and_cache_scales_span_what_transformers_sees(qtool, model):
    Path("ids.jsonl").write_text(f'{{"input_ids": {tiny.IDS}}}')
    spec = {"linear:fp8": {"activations": "static"}, "kv_cache": {"dtype": "fp8"}}
    quantize(qtool, model, spec, "--calibration", "ids.jsonl")
    judge, peaks, out = tiny.transformers_model(model), {}, NativeModel(Path("out"))
    for name, module in judge.named_modules():
        if name.endswith("_proj"):
            module.register_forward_pre_hook(lambda _, x, name=name: peaks.update({name: x[0].abs().max()}))
    with torch.no_grad():
        cache = judge(torch.tensor([tiny.IDS])).past_key_values
    assert len(peaks) == 14
    for name, peak in peaks.items():
        assert float(out.matrix(name).input_scale) * FP8_MAX == pytest.approx(float(peak), rel=0.15)
    for index, layer in enumerate(cache.layers):
        for name, values in (("k_scale", layer.keys), ("v_scale", layer.values)):
            scale = out.checkpoint[f"model.layers.{index}.self_attn.{name}"]
            assert float(scale) * FP8_MAX == pytest.approx(float(values.abs().max()), rel=0.1)


@pytest.mark.parametrize(
    ("spec", "most"),
    [
        ({"kv_cache": FEW}, 0.01),
        ({"linear:fp8": FEW | {"activations": "static"}}, 0.03),
        ({"linear:w4a8-awq": FEW | {"activations": "static"}}, 0.08),
        ({"linear:w4a8-awq": FEW}, 0.08),
        ({"linear:a8w4dq": FEW | {"method": "gptq"}}, 0.08),
        ({"linear:a8w4dq": FEW | {"method": "awq"}}, 0.08),
    ],
)
@pytest.mark.slow
def test_calibrated_activation_schemes_run_near_the_original(qtool, model, spec, most):
    quantize(qtool, model, spec)
    for fused in (False, True):
        assert 1e-6 < tiny.kl(tiny.logits(model), tiny.logits(Path("out"), own_kernels=fused)) < most
    qtool("quantize", "out", "--quant", "int4").refused(2, "quantized already")


@pytest.mark.slow
@pytest.mark.parametrize("key", ["linear:int4-gptq", "linear:int4-awq"])
def test_identical_tokens_and_a_dead_channel(qtool, model, key):
    tiny.edit(model, lambda t: t["model.layers.0.input_layernorm.weight"][40].zero_())
    # AWQ refuses a text of one token, so it gets one line again and again.
    Path("same.txt").write_text(" the" * 600 if "gptq" in key else tiny.prose()[:60] * 30)
    options = {"percdamp": 0, "equalize": False} if "gptq" in key else {}
    result = qtool(
        "quantize", model, "--quant", {key: FEW | options}, "--calibration", "same.txt", "-o", "out", "--json"
    )
    assert result.json["manifest"]["layers"]["model.layers.0.self_attn.q_proj"]["damping"] == 0.01
    assert ("damping was raised" in result.err) == ("gptq" in key)
    assert torch.cosine_similarity(tiny.logits(Path("out")), tiny.logits(model)).mean() > 0.6
    before, after = (NativeModel(f).matrix("model.layers.0.self_attn.q_proj") for f in (model, Path("out")))
    assert torch.cosine_similarity(before[:, 40], after.dequantize()[:, 40], dim=0) > 0.95


@pytest.mark.slow
@pytest.mark.parametrize("key", ["linear:int4-gptq", "linear:int4-awq"])
def test_a_layer_that_cannot_be_solved_is_counted_or_fails_strict(qtool, model, key):
    tiny.edit(model, lambda t: t["model.layers.1.post_attention_layernorm.weight"].zero_())
    qtool("quantize", model, "--quant", {key: FEW}, "--strict").refused(4, "model.layers.1.mlp.gate_proj")
    assert [entry.suffix for entry in Path().iterdir()] == [".partial"]
    result = qtool("quantize", model, "--quant", {key: FEW}, "--json")
    assert "3 layers were rounded" in result.err
    manifest = result.json["manifest"]
    layer = manifest["layers"]["model.layers.1.mlp.down_proj"]
    assert (manifest["fallbacks"], layer["method"]) == (3, "rtn") and "all zero" in layer["fallback"]


def test_activations_that_overflow_are_named(qtool, model):
    tiny.edit(model, lambda t: [t[f"model.layers.0.mlp.{n}_proj.weight"].mul_(1e25) for n in ("gate", "up")])
    qtool("quantize", model, "--quant", GPTQ).refused(2, "model.layers.0.mlp.down_proj", "overflow")
    qtool("quantize", model, "--quant", {"kv_cache": FEW}).refused(2, "model.layers.1.self_attn", "overflow")


@pytest.mark.slow
def test_folding_keeps_a_large_producer_inside_fp16(qtool, model):
    def change(tensors):
        tensors["model.layers.0.mlp.up_proj.weight"][5] *= 3000
        tensors["model.layers.0.mlp.gate_proj.weight"][5] *= 1e-6

    quantize(qtool, tiny.edit(model, change), {"linear:int8-sq": FEW}, "--dtype", "fp16")
    with torch.no_grad():
        assert (
            tiny.transformers_model(Path("out"), torch.float16)(torch.tensor([tiny.IDS]))
            .logits.isfinite()
            .all()
        )


@pytest.mark.slow
def test_who_chooses_the_scales_of_a_mixed_group(qtool, model):
    def run(key, use):
        spec = {key: FEW, "overrides": [{"match": "*.q_proj", "use": use}]}
        result = qtool("quantize", model, "--quant", spec, "-o", "out", "--force", "--json").json
        return result["manifest"]["layers"]["model.layers.0.self_attn.k_proj"]["scaled"], result["warnings"]

    unwilling = {"linear:int8-gptq": {"equalize": False}}
    assert run("linear:int8-sq", unwilling) == (True, [])
    assert run("linear:gptq", unwilling) == (False, [])
    assert "first layer's are used" in run("linear:int8-sq", {"linear:int8-sq": {"alpha": 1}})[1][0]


@pytest.mark.slow
def test_bf16_products_calibrate_as_well_as_float32(qtool, tmp_path, monkeypatch):
    source, losses = tiny.write(tmp_path / "bf16", "qwen2", torch.bfloat16), {}
    spec = {"linear:int4-gptq": {"groupsize": 32, "calibration_limit": 16, "calibration_seq_length": 64}}
    for name in ("float32", "bfloat16"):
        monkeypatch.setattr("qtool.quantize.job.operand_dtype", lambda *_, name=name: getattr(torch, name))
        manifest = qtool("quantize", source, "--quant", spec, "-o", name, "--json").json["manifest"]
        assert manifest["calibration_dtype"] == name
        losses[name] = tiny.kl(tiny.logits(source), tiny.logits(tmp_path / "work" / name))
    assert losses["float32"] != losses["bfloat16"] < 1.2 * losses["float32"]


def test_the_hessians_triangular_shortcuts_equal_plain_algebra(seed):
    z, weight, correlation = torch.randn(900, 600) * torch.rand(600), torch.randn(5, 600), torch.randn(5, 600)
    solved = hessian.factorize(products := z.T @ z, 0.01, True)
    inverse = damped(solved).double().inverse()
    torch.testing.assert_close(
        solved.U.double().T @ solved.U.double(),
        inverse[solved.sweep_order][:, solved.sweep_order],
        atol=1e-5,
        rtol=1e-4,
    )
    torch.testing.assert_close(
        solved.corrected_target(weight, correlation),
        weight + hessian.CORRECTION * correlation @ inverse.float(),
        atol=1e-4,
        rtol=0,
    )
    assert hessian.squared_output(weight, products) == pytest.approx(
        float((z @ weight.T).square().sum()), rel=1e-4
    )


def damped(factored):
    return factored.rows(slice(0, len(factored.U)))
