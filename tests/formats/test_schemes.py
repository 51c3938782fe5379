"""Every scheme stored, read back and run, with compressed-tensors and transformers as the judges."""

import json
import logging
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from qtool.errors import CheckError, InputError
from qtool.export.artifact_writer import write_artifact
from qtool.export.exporter import ExportSettings
from qtool.export.verify import logits as verify
from qtool.export.verify import plain_torch
from qtool.formats import compressed_tensors
from qtool.formats.manifest import Manifest
from qtool.models.config import EMBEDDING, HEAD
from qtool.models.native import NativeModel
from qtool.models.structure import matrix_shapes
from qtool.numerics.activations import round_activations
from qtool.numerics.grids.fp8 import FP8_MAX
from qtool.quantize.methods import rtn
from qtool.runtime.loading import open_model
from qtool.spec import Scheme
from tests.helpers import tiny
from tests.helpers.distances import distance

FP8 = Scheme(bits=8, groupsize=None, type="fp", activations="fp8")
STATIC = Scheme(bits=8, groupsize=None, type="fp", activations="fp8-static")
W8A8 = Scheme(bits=8, groupsize=None, activations="int8")
INT3 = Scheme(bits=3, groupsize=32, symmetric=False)
SCHEMES = [
    FP8,
    STATIC,
    W8A8,
    INT3,
    Scheme(bits=2, groupsize=16),
    Scheme(bits=2, groupsize=32, symmetric=False),
    Scheme(bits=3, groupsize=None),
    Scheme(bits=4, groupsize=32, activations="int8-asym"),
    Scheme(bits=4, groupsize=32, symmetric=False, activations="fp8"),
    Scheme(bits=4, groupsize=32, activations="fp8-static"),
    Scheme(bits=8, groupsize=32, symmetric=False, activations="int8"),
    Scheme(bits=8, groupsize=None, type="fp"),
]
DOWN = "model.layers.1.mlp.down_proj"


def store(folder, schemes, fp8_cache=False):
    """Round a folder's linears in place, to each scheme in turn, and return their weights."""
    shapes = matrix_shapes(NativeModel(folder).config)
    linears = [module for module in shapes if module not in (EMBEDDING, HEAD)] if schemes else []
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    weights = {}
    for index, module in enumerate(linears):
        weight = rtn.solve(tensors.pop(f"{module}.weight"), schemes[index % len(schemes)])
        if weight.scheme.static:
            weight = replace(weight, input_scale=torch.tensor([(9 + index) / FP8_MAX]))
        weights[module] = weight
        tensors |= compressed_tensors.encode(f"{module}.weight", weight)
    for layer in range(2 * fp8_cache):
        for name, largest in (("k_scale", 31), ("v_scale", 2)):
            tensors[f"model.layers.{layer}.self_attn.{name}"] = torch.tensor([(largest + layer) / FP8_MAX])
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    ignored = [module for module in shapes if module not in weights and module != EMBEDDING]
    described = {module: weight.scheme for module, weight in weights.items()}
    settings = compressed_tensors.describe(described, ignored, EMBEDDING, fp8_cache)
    tiny.configure(folder, quantization_config=settings)
    return weights


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_mixed_folder_is_read_back_as_it_was_written(tmp_path, dtype):
    folder = tiny.write(tmp_path / "tiny", dtype=dtype)
    weights, checkpoint = store(folder, SCHEMES, fp8_cache=True), NativeModel(folder).checkpoint
    assert checkpoint.config["quantization_config"]["format"] == "mixed-precision"
    assert checkpoint.dtype == dtype and checkpoint.fp8_cache
    assert checkpoint["model.layers.0.self_attn.k_scale"].equal(torch.tensor([31 / FP8_MAX]))
    for module, weight in weights.items():
        read = checkpoint[f"{module}.weight"]
        assert (read.scheme, read.input_scale) == (weight.scheme, weight.input_scale)
        assert read.dequantize().equal(weight.dequantize())
        assert (read.scales > 0).all() and not read.dequantize()[4].any()


@torch.no_grad()
def test_transformers_holds_our_weights_and_rounds_as_we_do(tmp_path):
    folder = tiny.write(tmp_path / "tiny", "qwen2")
    weights = store(folder, SCHEMES)
    theirs = tiny.transformers_model(folder)
    theirs(torch.tensor([tiny.IDS]))
    for module, weight in weights.items():
        linear = theirs.get_submodule(module)
        assert linear.weight.equal(weight.dequantize()), weight.scheme
        x = 5 * torch.randn(1, 9, weight.shape[1], generator=torch.Generator().manual_seed(0))
        rounded = round_activations(x, weight.scheme.activations, weight.input_scale)
        expected = torch.nn.functional.linear(rounded, linear.weight, linear.bias)
        # compressed-tensors divides a symmetric int8 range by 127.5, and vLLM's kernels by 127.
        assert distance(linear(x), expected) < (0.02 if weight.scheme.activations == "int8" else 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "schemes, fp8_cache",
    [([FP8], False), ([STATIC], True), ([W8A8], False), ([INT3], False), ([], True), (SCHEMES[3:10], True)],
    ids=["fp8", "static-kv", "w8a8", "int3", "kv", "mixed-kv"],
)
def test_transformers_gives_our_logits(tmp_path, schemes, fp8_cache):
    folder = tiny.write(tmp_path / "tiny", "qwen3")
    store(folder, schemes, fp8_cache)
    ids = tiny.IDS[:12]
    limit = 0.05 if schemes == [W8A8] else 1e-4
    assert distance(tiny.logits(folder, ids), tiny.transformers_logits(folder, ids)) < limit


@pytest.mark.slow
@pytest.mark.parametrize("scheme", [FP8, STATIC, W8A8], ids=str)
def test_the_kernels_give_the_references_logits_and_say_how(model, scheme, caplog):
    store(model, [scheme], fp8_cache=scheme.static)
    ids = tiny.IDS[:12]
    with caplog.at_level(logging.INFO):
        assert distance(tiny.logits(model, ids, own_kernels=True), tiny.logits(model, ids)) < 1e-4
    assert caplog.text.count("run weight-only") == 1 and "plain torch" not in caplog.text


def group(settings):
    return settings["config_groups"]["group_0"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "scheme, change, words",
    [
        (FP8, lambda s: group(s)["input_activations"].update(strategy="tensor"), "activations other than"),
        (W8A8, lambda s: group(s)["input_activations"].update(num_bits=4), "activations other than"),
        (FP8, lambda s: group(s).update(output_activations={"num_bits": 8}), "quantized outputs"),
        (FP8, lambda s: group(s)["weights"].update(strategy="block"), "neither per channel"),
        (FP8, lambda s: group(s)["weights"].update(num_bits=4), "weights other than"),
        (FP8, lambda s: group(s).update(format="mxfp8-quantized"), "mxfp8-quantized layout"),
        (FP8, lambda s: group(s).update(targets=["re:("]), "broken pattern"),
        (FP8, lambda s: s["ignore"].append("re:.*down"), "down_proj.weight .* no scheme"),
        (FP8, lambda s: s["ignore"].clear(), "lm_head.weight do not fit"),
        (FP8, lambda s: s["kv_cache_scheme"].update(type="int"), "kv_cache_scheme other than"),
        (FP8, lambda s: s.pop("kv_cache_scheme"), "k_scale, for which"),
        (STATIC, lambda s: group(s).update(input_activations=None), "do not fit"),
        (INT3, lambda s: group(s)["weights"].update(num_bits=4), "do not fit"),
        (INT3, lambda s: group(s)["weights"].update(symmetric=True), "do not fit"),
        (INT3, lambda s: group(s)["weights"].update(actorder="group"), "g_idx"),
    ],
)
def test_a_config_that_would_be_misread_is_refused(model, scheme, change, words):
    store(model, [scheme], fp8_cache=True)
    settings = json.loads((model / "config.json").read_text())["quantization_config"]
    change(settings)
    with pytest.raises(InputError, match=words):
        NativeModel(tiny.configure(model, quantization_config=settings))


def test_a_name_beats_a_pattern_and_a_pattern_beats_a_class():
    targets = {"Linear": FP8, "re:.*mlp": W8A8, DOWN: INT3}
    scheme = compressed_tensors.Description(targets, [HEAD], False).scheme
    modules = DOWN, "model.layers.0.mlp.up_proj", "model.layers.0.self_attn.q_proj", HEAD, EMBEDDING
    assert [scheme(module) for module in modules] == [INT3, W8A8, FP8, None, None]


@pytest.mark.slow
@pytest.mark.parametrize(
    "change, words",
    [
        (lambda t: t.pop(f"{DOWN}.input_scale"), "down_proj.weight do not fit"),
        (lambda t: t[f"{DOWN}.input_scale"].zero_(), "input_scale .* must be positive"),
        (lambda t: t[f"{DOWN}.weight"].view(torch.uint8)[3].fill_(0xFF), "down_proj.weight .* NaN"),
        (lambda t: t.pop("model.layers.1.self_attn.v_scale"), "lacks the tensor .*v_scale"),
        (lambda t: t["model.layers.1.self_attn.k_scale"].fill_(torch.nan), "k_scale .* must be positive"),
    ],
)
def test_damaged_tensors_are_named(model, change, words):
    store(model, [STATIC], fp8_cache=True)
    with pytest.raises(InputError, match=words):
        tiny.runner(tiny.edit(model, change))


@pytest.mark.slow
def test_verification_allows_for_the_flips_of_a_deep_model(tmp_path):
    folder = tiny.write(tmp_path / "tiny", "qwen3", torch.bfloat16, num_hidden_layers=24)
    store(folder, [Scheme(bits=4, groupsize=32, activations="fp8")])
    calls = plain_torch.probe_calls(model := NativeModel(folder), 64)
    plain, fused = (
        plain_torch.run_plain(model, calls),
        plain_torch.run(tiny.runner(folder, True).decoder, calls),
    )
    assert plain_torch.PLAIN_TORCH_LIMIT < plain.limit < plain_torch.LOOSEST_LIMIT
    assert distance(fused, plain.logits) < plain.limit < distance(fused.roll(1, 0), plain.logits)


@pytest.mark.slow
def test_an_artifact_holds_every_scheme_and_the_fp8_cache(tmp_path):
    folder, path = tiny.write(tmp_path / "tiny", "qwen3", torch.bfloat16), tmp_path / "mixed.so"
    store(folder, SCHEMES, fp8_cache=True)
    model = NativeModel(folder)
    manifest = Manifest(source="tiny", dtype="bfloat16")
    measured = write_artifact(model, manifest, path, format="so", settings=ExportSettings(64)).distances
    assert measured["distance_same_kernels"] == 0
    logits = torch.cat(list(open_model(path).load(64).every_logit(tiny.IDS)))
    assert_close(logits, tiny.logits(folder, own_kernels=True))
    assert distance(logits, tiny.logits(folder)) < 0.1

    calls = plain_torch.probe_calls(model, 64)
    same = plain_torch.run(tiny.runner(folder, own_kernels=True).decoder, calls)
    tiny.edit(folder, lambda t: t["model.layers.0.self_attn.v_scale"].div_(16))
    wrong = NativeModel(folder)
    plain = plain_torch.run_plain(wrong, calls)
    for expected, words in [
        (plain_torch.run(tiny.runner(folder, True).decoder, calls), "model's"),
        (same, "plain"),
    ]:
        with pytest.raises(CheckError, match=words):
            verify.check(path, "so", verify.Expected(calls, expected, plain), tmp_path)
