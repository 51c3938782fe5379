"""Quantizing a source that another tool has quantized."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from qtool import hub
from qtool.checkpoint.reader import Checkpoint
from qtool.errors import InputError
from qtool.models.messages import decode_address, encode_address
from qtool.models.opening import open_address, open_pretrained
from tests.helpers import architectures, tiny
from tests.helpers.quantized_sources import (
    by_bitsandbytes,
    config_of,
    gpt_oss_in_mxfp4,
    tensors_in,
    to_block_fp8,
)

pytestmark = pytest.mark.slow

INT4 = {"linear:int4": {"groupsize": 32}}
EXPERT = "model.layers.0.mlp.experts.0.up_proj.weight"


def to_int4_experts(folder):
    """Quantize only the experts, with Kimi's settings, and return the floats that the folder then means.

    The settings target every Linear, and do not mention the routers.
    """
    from compressed_tensors.compressors import pack_to_int32
    from compressed_tensors.quantization import QuantizationArgs, dequantize, quantize

    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}
    arguments = QuantizationArgs(**weights)
    expected = {}

    def pack(tensors):
        expected.update(tensors)
        for name in [name for name in tensors if ".experts." in name]:
            weight = tensors.pop(name)
            scales = weight.unflatten(1, (-1, 32)).abs().amax(2) / 7
            codes = quantize(weight, scales, None, arguments, dtype=torch.int8)
            tensors[f"{name}_packed"] = pack_to_int32(codes, 4).contiguous()
            tensors[f"{name}_scale"] = scales
            tensors[f"{name}_shape"] = torch.tensor(weight.shape, dtype=torch.int32)
            expected[name] = dequantize(codes, scales, None, arguments)

    settings = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head", "re:.*self_attn.*"],
    }
    tiny.configure(tiny.edit(folder, pack), quantization_config=settings)
    return expected


@pytest.fixture
def mixture(tmp_path):
    return architectures.write(tmp_path / "mixture", "qwen3_moe")


@pytest.mark.parametrize(
    "fixture, quantize, name",
    [
        ("model", lambda folder: to_block_fp8(folder, (64, 64)), "block FP8"),
        ("mixture", to_int4_experts, "compressed-tensors int4-g32"),
    ],
)
def test_the_result_is_that_of_its_floats_and_says_so(qtool, request, fixture, quantize, name):
    source = request.getfixturevalue(fixture)
    floats = quantize(source)
    plan = qtool("quantize", source, "--quant", INT4, "--dry-run", "--json").json
    assert any(name in warning and "rounded twice" in warning for warning in plan["warnings"])
    summary = qtool("quantize", source, "--quant", INT4, "-o", "out").err
    assert f"twice: to {name} in the source" in summary
    assert f"from the {name} source" in summary
    refusal = qtool("quantize", source, "--quant", INT4, "-o", "strict", "--max-kl", "0")
    refusal.refused(4, f"KL from the {name} source is")
    card = Path("out/README.md").read_text()
    assert f"from the {name} source" in card and f"quantized already, as {name}" in card
    assert json.loads(Path("out/qtool.json").read_text())["source_quantization"] == name

    save_file({key: each.contiguous() for key, each in floats.items()}, source / "model.safetensors")
    tiny.configure(source, quantization_config=None)
    assert "twice" not in qtool("quantize", source, "--quant", INT4, "-o", "plain", "--no-verify").err
    assert config_of("out") == config_of("plain")
    torch.testing.assert_close(tensors_in("out"), tensors_in("plain"), rtol=0, atol=0)


@pytest.mark.thorough
def test_the_first_rounding_stays_on_record_through_a_float_folder(qtool, model):
    to_block_fp8(model, (64, 64))
    assert "once: to block FP8" in qtool("export", model, "--format", "hf", "-o", "floats").err
    assert qtool("quantize", "floats", "--quant", INT4, "-o", "out").code == 0
    assert "twice: to block FP8" in qtool("inspect", "out").out


def test_codes_are_kept_unless_the_model_is_quantized_again_and_other_ranks_agree(mixture):
    floats = to_int4_experts(mixture)
    assert EXPERT in Checkpoint(mixture, keep_names=True).schemes
    address = open_pretrained(mixture, dequantize=True).address
    assert open_address(decode_address(encode_address(address))).checkpoint[EXPERT].equal(floats[EXPERT])


def test_a_recorded_shape_is_checked_when_its_weight_is_read(mixture):
    to_int4_experts(mixture)
    tiny.edit(mixture, lambda tensors: tensors[f"{EXPERT}_shape"].sub_(1))
    checkpoint = Checkpoint(mixture, keep_names=True)
    with pytest.raises(InputError, match="do not fit together"):
        checkpoint[EXPERT]


@pytest.mark.parametrize(
    "quantize",
    [
        lambda folder: to_block_fp8(folder, (32, 32), "ue8m0"),
        lambda folder: by_bitsandbytes(folder, folder, load_in_4bit=True),
    ],
    ids=["block FP8", "bitsandbytes"],
)
def test_a_dry_run_downloads_no_weights(qtool, stand_in, model, quantize):
    quantize(model)
    stand_in.publish("acme/tiny", {file.name: file.read_bytes() for file in model.iterdir()})
    remote = qtool("quantize", "acme/tiny", "--quant", INT4, "--dry-run", "--json").json
    local = qtool("quantize", model, "--quant", INT4, "--dry-run", "--json").json
    assert (remote["plan"], remote["estimated_bytes"]) == (local["plan"], local["estimated_bytes"])
    assert not hub.cached()


def test_the_plan_warns_of_an_output_that_is_larger_than_its_source(qtool, model, tmp_path):
    def warns(source):
        result = qtool("export", source, "--quant", INT4, "--for", "vllm", "--dry-run")
        assert result.code == 0, result.err
        return "larger than the source" in result.err

    to_block_fp8(model, (64, 64))
    assert not warns(model)
    assert warns(gpt_oss_in_mxfp4(tmp_path / "gpt-oss"))
