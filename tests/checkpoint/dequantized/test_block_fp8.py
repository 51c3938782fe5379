"""FP8 with a scale for each block, judged against transformers' own dequantization."""

from pathlib import Path

import pytest
import torch

from qtool.checkpoint.dequantized import tensor
from qtool.checkpoint.reader import Checkpoint
from qtool.errors import InputError
from qtool.numerics.weight import dense
from tests.helpers import architectures, tiny
from tests.helpers.quantized_sources import block_fp8, config_of, tensors_in, to_block_fp8

UP = "model.layers.0.mlp.up_proj.weight"
EXPERTS = "model.layers.0.mlp.experts"


def assert_holds(checkpoint, expected):
    assert set(checkpoint) == set(expected)
    for name, values in expected.items():
        assert checkpoint[name].equal(values), name


@pytest.mark.parametrize("scale_fmt", ["float", "ue8m0"])
@pytest.mark.parametrize("block", [(16, 32), (64, 64), (128, 128), (1, 32)])
def test_whole_and_ragged_blocks_have_transformers_values(model, block, scale_fmt):
    expected = to_block_fp8(model, block, scale_fmt)
    checkpoint = Checkpoint(model)
    assert_holds(checkpoint, expected)
    assert "quantization_config" not in checkpoint.config


@pytest.mark.parametrize("scale_fmt", ["float", "ue8m0"])
def test_blocks_of_128_keep_their_codes_unless_the_model_is_quantized_again(tmp_path, scale_fmt):
    """The last block of k_proj's rows is a short one."""
    sizes = {"hidden_size": 256, "intermediate_size": 128, "head_dim": 96}
    model = tiny.write(tmp_path / "m", **sizes)
    expected = to_block_fp8(model, (128, 128), scale_fmt)
    kept = Checkpoint(model)
    assert set(map(str, kept.schemes.values())) == {"fp8_block-act-fp8-group"}
    assert all(dense(kept[name]).equal(values) for name, values in expected.items())
    assert_holds(Checkpoint(model, dequantize=True), expected)


@pytest.mark.slow
def test_blocks_of_128_convert_with_their_codes(qtool, tmp_path):
    sizes = {"hidden_size": 128, "head_dim": 64, "moe_intermediate_size": 128}
    source = architectures.write(tmp_path / "source", "qwen3_moe", **sizes)
    to_block_fp8(source, (128, 128))
    result = qtool("export", source, "--for", "vllm", "-o", "out", "--json").json
    assert result["verification"]["distance_weights"] == 0
    name = f"{EXPERTS}.3.up_proj.weight"
    given, written = tensors_in(source), tensors_in("out")
    assert written[name].view(torch.uint8).equal(given[name].view(torch.uint8))
    assert written[f"{name}_scale"].equal(given[f"{name}_scale_inv"])
    qtool("export", source, "--format", "gguf").refused(2, "block FP8", "quantize this one again")
    assert "once: to block FP8" in qtool("export", source, "--format", "hf", "-o", "floats").err


@pytest.mark.slow
def test_qtools_own_blocks_keep_their_codes_beside_other_fp8(qtool, tmp_path):
    model = tiny.write(tmp_path / "m", hidden_size=128, intermediate_size=128, head_dim=64)
    few = {"calibration_limit": 2, "calibration_seq_length": 32}
    by_row = {"match": "*.down_proj", "use": {"linear:fp8": few | {"activations": "static"}}}
    spec = {"linear:fp8-block": {}, "kv_cache": few, "overrides": [by_row]}
    assert qtool("quantize", model, "--quant", spec, "-o", "out", "--no-verify").code == 0
    for options in ({}, {"dequantize": True}):
        read = Checkpoint(Path("out"), **options)
        assert read.fp8_cache and {scheme.type for scheme in read.schemes.values()} == {"fp", "fp8_block"}


def test_any_rows_can_be_read_in_pieces_that_cross_blocks(model, monkeypatch):
    monkeypatch.setattr(tensor, "_ELEMENTS_AT_ONCE", 7 * 96)
    expected = to_block_fp8(model, (64, 64))
    assert Checkpoint(model).tensor(UP, slice(60, 150)).equal(expected[UP][60:150])


@pytest.mark.parametrize("is_joined_afterwards", [False, True])
def test_fused_experts(model, is_joined_afterwards):
    name = f"{EXPERTS}.gate_up_proj"
    weight = torch.randn(3, 2 * 40, 96, generator=torch.Generator().manual_seed(0))
    halves = weight.chunk(2 if is_joined_afterwards else 1, dim=1)
    quantized = [block_fp8(half, (32, 64)) for half in halves]
    codes, scales, values = (torch.cat(parts, dim=1) for parts in zip(*quantized, strict=True))
    to_block_fp8(model, (32, 64))
    tiny.edit(model, lambda tensors: tensors.update({name: codes, f"{name}_scale_inv": scales}))
    assert Checkpoint(model, keep_names=True).tensor(name, slice(1, 3)).equal(values[1:])


def test_experts_in_fp4_beside_linears_in_fp8(model):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(-128, 128, (8, 48), generator=generator, dtype=torch.int8)
    scales = (2.0 ** torch.randint(-9, -3, (8, 3), generator=generator)).to(torch.float8_e8m0fnu)
    parts = {f"{EXPERTS}.0.w1.weight": codes, f"{EXPERTS}.0.w1.scale": scales}
    expected = to_block_fp8(model, (32, 32))
    tiny.edit(model, lambda tensors: tensors.update(parts))
    values = Fp8Dequantize(None).convert({"weight": codes, "weight_scale_inv": scales.float()})["weight"]
    assert_holds(Checkpoint(model, keep_names=True), expected | {f"{EXPERTS}.0.w1.weight": values})


def test_as_compressed_tensors_names_it(model):
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme

    def rename(tensors):
        for name in [name for name in tensors if name.endswith("_scale_inv")]:
            tensors[name.removesuffix("_inv")] = tensors.pop(name)

    expected = to_block_fp8(model, (128, 128))
    group = preset_name_to_scheme("FP8_BLOCK", ["Linear"])
    settings = QuantizationConfig(config_groups={"0": group}, format="float-quantized", ignore=["lm_head"])
    tiny.configure(tiny.edit(model, rename), quantization_config=settings.model_dump(mode="json"))
    assert_holds(Checkpoint(model), expected)


@pytest.mark.parametrize(
    "damage, cause",
    [
        (lambda tensors: tensors.pop(f"{UP}_scale_inv"), f"lacks {UP}_scale_inv"),
        (lambda tensors: tensors.update({f"{UP}_scale_inv": torch.ones(3, 5)}), r"not the \[5, 3\] scales"),
        (lambda tensors: tensors.update({UP: tensors[UP].float()}), "not FP8, and yet has the scales"),
        (lambda tensors: tensors.update({UP: tensors[UP].view(torch.uint8)}), "is U8 .* not the FP8"),
        (lambda tensors: tensors[f"{UP}_scale_inv"].fill_(torch.inf), "a scale that is NaN or infinite"),
    ],
)
def test_what_cannot_be_read_exactly_is_refused(model, damage, cause):
    to_block_fp8(model, (32, 32))
    with pytest.raises(InputError, match=cause):
        Checkpoint(tiny.edit(model, damage))[UP]


@pytest.mark.slow
def test_a_mixture_of_experts_becomes_the_float_model_that_transformers_makes_of_it(qtool, tmp_path):
    from transformers import AutoModelForCausalLM, FineGrainedFP8Config

    source = architectures.write(tmp_path / "source", "qwen3_moe")
    names = set(to_block_fp8(source, (32, 32)))
    result = qtool("export", source, "--format", "hf", "-o", "out", "--json").json
    assert any("as floats, and so is larger" in warning for warning in result["warnings"])
    assert set(tensors_in("out")) == names
    assert "quantization_config" not in config_of("out")

    dequantizing = FineGrainedFP8Config(dequantize=True)
    theirs = AutoModelForCausalLM.from_pretrained(source, quantization_config=dequantizing)
    assert tiny.transformers_logits("out").equal(theirs(torch.tensor([tiny.IDS])).logits[0])
