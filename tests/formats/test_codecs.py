"""Every scheme through every format that can hold it, and back."""

import itertools
import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from qtool.errors import InputError
from qtool.formats import awq, gguf, gptq
from qtool.formats.codecs import CODECS
from qtool.formats.stored import Stored
from qtool.models.native import NativeModel
from qtool.numerics.packing import pack_bits
from qtool.numerics.weight import QuantizedWeight, dense
from qtool.spec import Scheme
from tests.helpers import tiny

MODULE = "model.layers.0.mlp.up_proj"
NAME = f"{MODULE}.weight"
DTYPES = {
    torch.int32: "I32",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.int64: "I64",
}
ROUNDINGS = [None, "int8", "int8-asym", "fp8", "fp8-static"]
SCHEMES = [
    Scheme(bits=bits, groupsize=size, symmetric=symmetric, activations=rounding, ordered=ordered)
    for bits, size, symmetric, rounding, ordered in itertools.product(
        (2, 3, 4, 8), (None, 16, 32, 64), (True, False), ROUNDINGS, (False, True)
    )
    if not (ordered and (rounding or not size))
] + [Scheme(bits=8, groupsize=None, type="fp", activations=each) for each in (None, "fp8", "fp8-static")]
CONSTRAINTS = {name: codec.CONSTRAINTS for name, codec in CODECS.items()} | {"gguf": gguf.CONSTRAINTS}


def random_weight(scheme, rows, width, seed):
    generator = torch.Generator().manual_seed(seed)
    groups = width // scheme.group(width)

    def codes(*shape):
        return torch.randint(1 << scheme.bits, shape, generator=generator, dtype=torch.uint8)

    scales = (torch.rand(rows, groups, generator=generator) + 0.01).half()
    data, zeros = codes(rows, width), None if scheme.symmetric else codes(rows, groups)
    if scheme.type == "fp":
        data, scales = data & 0xFE, scales[:1].repeat(rows, 1) if scheme.static else scales
    elif scheme.symmetric:
        scales[::3, ::2].neg_()
    if zeros is not None:
        zeros[:2, 0] = torch.tensor([0, (1 << scheme.bits) - 1])
    order = torch.randperm(width, generator=generator).view(groups, -1).sort().values.flatten().int()
    input_scale = torch.tensor([0.02]) if scheme.static else None
    return QuantizedWeight(data, scales, zeros, scheme, input_scale, order if scheme.ordered else None)


def held(tensors):
    def one(name, t):
        return Stored(Path("memory"), name, tuple(t.shape), DTYPES.get(t.dtype, "F32"), lambda rows: t)

    return {name: one(name, tensor) for name, tensor in tensors.items()}


def there_and_back(format, weight):
    if format == "gguf":
        return gguf.decode(gguf.encode(weight), weight.scheme)
    codec = CODECS[format]
    described = json.loads(json.dumps(codec.describe({MODULE: weight.scheme}, [], "model.embed_tokens")))
    found, _ = codec.find(described, held(codec.encode(NAME, weight)), "config.json")
    assert found[NAME].shape == weight.shape
    return found[NAME].read()


@pytest.mark.slow
@pytest.mark.parametrize("format", CONSTRAINTS)
@settings(max_examples=4, derandomize=True, deadline=None, database=None)
@given(rows=st.sampled_from([32, 64, 7, 40]), width=st.sampled_from([128, 192]), seed=st.integers(0, 999))
def test_every_scheme_comes_back_exactly(format, rows, width, seed):
    assert any(not CONSTRAINTS[format].obstacle(MODULE, scheme, (32, width)) for scheme in SCHEMES)
    for scheme in (each for each in SCHEMES if not CONSTRAINTS[format].obstacle(MODULE, each, (rows, width))):
        weight = random_weight(scheme, rows, width, seed)
        read = there_and_back(format, weight)
        assert read.scheme == scheme and read.codes.equal(weight.codes), scheme
        assert read.dequantize().equal(weight.dequantize()) and read.input_scale == weight.input_scale, scheme


def test_zero_to_seven_pack_as_each_format_says():
    codes, scheme = torch.arange(8, dtype=torch.uint8).repeat(8, 1), Scheme(bits=4, groupsize=None)
    weight = QuantizedWeight(codes, torch.ones(8, 1), None, scheme)
    tensors = gptq.encode(NAME, weight)
    assert (int(tensors[f"{MODULE}.qweight"][0, 0]), int(tensors[f"{MODULE}.qzeros"])) == (
        0x76543210,
        0x77777777,
    )
    assert int(awq.encode(NAME, replace(weight, codes=codes.T))[f"{MODULE}.qweight"][0, 0]) == 0x75316420


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("writer", ["auto_gptq", "gptqmodel:2.2.0"])
def test_version_one_is_read_by_its_writers_rule(bits, writer):
    weight = random_weight(Scheme(bits=bits, groupsize=32, symmetric=False), 32, 64, 0)
    tensors, ones = gptq.encode(NAME, weight), pack_bits(torch.ones(1, 32 // bits, dtype=torch.uint8), bits)
    each = pack_bits((weight.zeros.T - 1) & ((1 << bits) - 1), bits)
    tensors[f"{MODULE}.qzeros"] = each if writer == "auto_gptq" else tensors[f"{MODULE}.qzeros"] - ones
    found, _ = gptq.find(
        {"bits": bits, "group_size": 32, "meta": {"quantizer": [writer]}}, held(tensors), "config.json"
    )
    assert found[NAME].read().dequantize().equal(weight.dequantize())


@pytest.mark.parametrize("ordered", [False, True])
def test_a_last_group_that_is_cut_short(seed, ordered):
    weight = random_weight(Scheme(bits=4, groupsize=64), 8, 192, 0)
    tensors, g_idx = gptq.encode(NAME, weight), torch.arange(160, dtype=torch.int32) // 64
    g_idx = g_idx[torch.randperm(160)] if ordered else g_idx
    tensors |= {f"{MODULE}.qweight": tensors[f"{MODULE}.qweight"][:20], f"{MODULE}.g_idx": g_idx}
    read = gptq.find({"bits": 4, "group_size": 64}, held(tensors), "config.json")[0][NAME].read()
    assert read.scheme.groupsize == 32
    assert read.dequantize().equal((weight.codes[:, :160] - 8.0) * weight.scales[:, g_idx.long()])


FOLDERS = ["compressed-tensors", "gptq", "awq", "modelopt", "hf"]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_a_model_passes_through_every_format(qtool, tmp_path, family):
    sizes = {"hidden_size": 192, "intermediate_size": 128, "num_attention_heads": 8}  # for groups of 64
    model = tiny.family(tmp_path / "m", family, torch.float16, **sizes)
    (model / "LICENSE.txt").write_text("Terms")
    assert qtool("quantize", model, "--quant", "linear:int4", "-o", "first").code == 0
    original = NativeModel(last := Path("first")).checkpoint
    for format in [*FOLDERS[1:4], FOLDERS[0], "gguf"]:
        result = qtool("export", last, "--format", format, "--json").json
        assert result["verification"]["distance_weights"] == 0
        read = NativeModel(last := Path(result["path"])).checkpoint
        assert read.format == qtool("inspect", last, "--json").json["format"] == format
        assert read.schemes == original.schemes and all(
            dense(read[n]).equal(dense(original[n])) for n in original
        )
        if format != "gguf":
            wanted = {
                "LICENSE.txt",
                "README.md",
                "chat_template.jinja",
                "generation_config.json",
                "tokenizer.json",
            }
            assert wanted < {file.name for file in last.iterdir()}
    options = ["--chat", "--prompt", "The", "--max-new-tokens", 5]
    assert qtool("generate", last, *options).out == qtool("generate", "first", *options).out
    assert qtool("export", last, "--format", "hf", "--dtype", "fp32", "-o", "hf").code == 0
    assert tiny.kl(tiny.transformers_logits("hf"), tiny.logits(Path("first"))) < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize(
    "format, spec, words",
    [
        ("gptq", {"linear:fp8": {}}, "FP8"),
        (
            "gptq",
            {"linear:int4": {}, "overrides": [{"match": "*.0.*", "use": {"linear:int8": {}}}]},
            "beside",
        ),
        ("gptq", {"linear:auto": {"bits": 5}}, "mix of schemes"),
        ("awq", {"linear:int8": {}}, "int4"),
        ("awq", {"linear:int4": {}, "overrides": [{"match": "*.0.*", "use": None}]}, "float beside"),
        ("modelopt", {"linear:int4-awq": {"symmetric": False}}, "zero points"),
        ("modelopt", {"linear:int3": {}}, "any scheme but"),
        ("gguf", {"linear:int4-gptq": {"groupsize": 16}}, "multiple of 32"),
        ("gguf", {"linear:int8-sq": {}}, "rounded activations"),
    ],
)
def test_a_scheme_that_does_not_fit_is_refused_with_one_that_does(qtool, model, format, spec, words):
    result = qtool("export", model, "--quant", spec, "--format", format)
    result.refused(2, words)
    offered = result.err.split("--quant '")[1].split("'")[0]
    assert "Quantizing" not in result.err
    assert qtool("export", model, "--quant", offered, "--format", format, "--dry-run").code == 0


@pytest.mark.slow
def test_what_is_only_close_is_said_with_its_figure(qtool, model):
    spec = {"linear:int4": {"groupsize": 32}, "embedding": {"bitwidth": 8}}
    assert qtool("quantize", model, "--quant", spec, "-o", "first").code == 0
    result = qtool("export", "first", "--format", "gptq", "--json").json
    distance, warnings = result["verification"]["distance_weights"], " ".join(result["warnings"])
    assert (
        0 < distance < 5e-4
        and f"{100 * distance:.2g}%" in warnings
        and "embed_tokens and lm_head" in warnings
    )
    direct = qtool("export", model, "--quant", "int4", "--format", "gptq", "-o", "direct", "--json").json
    assert direct["verification"]["distance_weights"] == 0 and not direct["warnings"]


@pytest.mark.slow
def test_scales_beyond_float16_are_not_written(qtool, model):
    tiny.edit(model, lambda tensors: tensors[NAME].mul_(1e-7))
    assert qtool("quantize", model, "--quant", "int4", "-o", "first").code == 0
    for format in ("awq", "gguf"):
        qtool("export", "first", "--format", format).refused(4, "would change by")
    assert [path.name for path in Path().iterdir()] == ["first"]


@pytest.mark.slow
def test_modelopts_static_fp8_has_one_scale_and_the_caches(qtool, model):
    spec = {"linear:fp8": {"activations": "static", "calibration_limit": 2}, "kv_cache": {"dtype": "fp8"}}
    assert qtool("export", model, "--quant", spec, "--format", "modelopt", "-o", "out").code == 0
    tensors = load_file("out/model-00002-of-00004.safetensors")
    assert all(tensors[n].shape == () for n in (f"{NAME}_scale", "model.layers.0.self_attn.k_proj.k_scale"))
    assert json.loads(Path("out/hf_quant_config.json").read_text())["quantization"] == {
        "quant_algo": "FP8",
        "kv_cache_quant_algo": "FP8",
        "exclude_modules": ["lm_head"],
    }
    assert tiny.kl(tiny.logits(model), tiny.logits(Path("out"))) < 0.05
    assert qtool("quantize", model, "--quant", spec, "-o", "by-row").code == 0
    qtool("export", "by-row", "--format", "modelopt").refused(2, "a scale for each row")


@pytest.mark.slow
@pytest.mark.parametrize(
    "format, change, words",
    [
        ("gptq", {"checkpoint_format": "gptq_v2"}, "zero points"),
        ("gptq", {"checkpoint_format": "marlin"}, "marlin"),
        ("gptq", {"bits": 8}, "do not fit"),
        ("awq", {"version": "GEMV"}, "gemv"),
        ("modelopt", {"quant_algo": "NVFP4"}, "do not fit"),
        ("modelopt", {"quant_algo": "MXFP8"}, "MXFP8"),
    ],
)
def test_settings_that_would_be_misread_are_refused(qtool, model, format, change, words):
    spec = "fp8" if format == "modelopt" else "int4"
    assert qtool("export", model, "--quant", spec, "--format", format, "-o", "out").code == 0
    for file in ("quantize_config.json", "hf_quant_config.json"):
        Path("out", file).unlink(missing_ok=True)
    found = json.loads(Path("out/config.json").read_text())["quantization_config"]
    with pytest.raises(InputError, match=words):
        NativeModel(tiny.configure(Path("out"), quantization_config=found | change))


@pytest.mark.slow
@pytest.mark.parametrize(
    "format, fields",
    [
        ("gptq", {"packing_format": None}),
        ("gptq", {"packing_format": "auto"}),
        ("gptq", {"packing_format": "auto_round:gptq"}),
        ("gptq", {"packing_format": "auto_round:auto_gptq"}),
        ("gptq", {"quant_method": "intel/auto-round", "backend": "auto_round:gptq:exllamav2"}),
        ("awq", {"quant_method": "intel/auto-round", "backend": "auto_round:awq:gemm"}),
    ],
)
def test_auto_rounds_packing_is_read_as_it_is_named(qtool, model, format, fields):
    assert qtool("export", model, "--quant", "int4", "--format", format, "-o", "out").code == 0
    folder = Path("out")
    expected = tiny.logits(folder)
    (folder / "quantize_config.json").unlink(missing_ok=True)
    settings = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "sym": False} | fields
    assert tiny.logits(tiny.configure(folder, quantization_config=settings)).equal(expected)


@pytest.mark.slow
def test_compressed_tensors_settings_under_their_early_name(qtool, model):
    assert qtool("quantize", model, "--quant", "int4", "-o", "early").code == 0
    folder = Path("early")
    expected = tiny.logits(folder)
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    tiny.configure(folder, quantization_config=None, compression_config=settings)
    assert tiny.logits(folder).equal(expected)
    assert qtool("export", folder, "--format", "hf", "-o", "out").code == 0
    assert tiny.kl(tiny.transformers_logits("out"), expected) < 1e-6


def as_fp8(tensors, scale_name, static):
    """Round the blocks' linears as AutoFP8 does, with one scale for each."""
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        scale = tensors[name].abs().max() / 448
        tensors[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)
        tensors[name.removesuffix("weight") + scale_name] = scale
        if static:
            tensors[name.removesuffix("weight") + "input_scale"] = torch.tensor(0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "family, scale_name, activations",
    [
        ("llama", "weight_scale", "static"),
        ("phi3", "weight_scale", "dynamic"),
        ("llama", "weight_scale_inv", "dynamic"),
    ],
)
def test_fp8_with_a_scale_for_each_tensor(qtool, tmp_path, family, scale_name, activations):
    folder = tiny.family(tmp_path / "m", family)
    tiny.edit(folder, lambda tensors: as_fp8(tensors, scale_name, activations == "static"))
    settings = {"quant_method": "fp8", "activation_scheme": activations, "ignored_layers": ["lm_head"]}
    tiny.configure(folder, quantization_config=settings)
    assert {scheme.static for scheme in NativeModel(folder).schemes.values()} == {activations == "static"}

    assert qtool("export", folder, "--format", "hf", "--dtype", "fp32", "-o", "out").code == 0
    given = load_file(folder / "model.safetensors")
    module = "model.layers.0.mlp." + ("gate_up_proj" if family == "phi3" else "up_proj")
    floats = load_file("out/model-00002-of-00004.safetensors")[f"{module}.weight"]
    assert floats.equal(given[f"{module}.weight"].float() * given[f"{module}.{scale_name}"])
    assert tiny.kl(tiny.transformers_logits("out"), tiny.logits(folder)) < 0.02
    assert qtool("export", folder, "--for", "vllm", "-o", "served").code == 0
    assert tiny.logits(Path("served")).equal(tiny.logits(folder))

    tiny.configure(folder, quantization_config=settings | {"weight_block_size": [128, 128]})
    qtool("inspect", folder).refused(2, "in blocks of [128, 128]")


def test_a_folder_names_no_code_that_it_lacks(qtool, model):
    assert qtool("export", tiny.configure(model, auto_map={}), "--format", "hf", "-o", "out").code == 0
    assert "auto_map" not in Path("out/config.json").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("format, file", [("gptq", "quantize_config.json"), ("awq", "quant_config.json")])
def test_settings_in_a_file_of_their_own_under_old_names(qtool, model, format, file):
    assert qtool("export", model, "--quant", "int4", "--format", format, "-o", "out").code == 0
    expected = tiny.logits(folder := Path("out"))
    tiny.configure(folder, quantization_config=None)
    (folder / file).write_text(json.dumps({"w_bit": 4.0, "q_group_size": 32, "version": "GEMM"}))
    assert tiny.logits(folder).equal(expected)
