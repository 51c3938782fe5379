"""Each grid through each folder format that holds it and back, with every stored number random."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from qtool.errors import InputError
from qtool.formats import codecs, mlx, own
from qtool.formats.fused_scales import share_fused_scales
from qtool.formats.stored import Stored
from qtool.spec import Scheme
from qtool.spec.grids import GRID_INFO
from qtool.spec.keys import INTEGER_BITS
from tests.helpers.matrices import random_weight

MODULE = "model.layers.0.mlp.up_proj"
NAME = f"{MODULE}.weight"
NVFP4 = Scheme.on("nvfp4")
SCHEMES = [
    *(Scheme.on(grid) for grid, info in GRID_INFO.items() if info.bits),
    Scheme.on("nvfp4", "nvfp4"),
    Scheme.on("mxfp4", "mxfp4"),
    Scheme.on("fp8_block", "fp8-group"),
    Scheme(bits=8, groupsize=None, type="fp", activations="fp8"),
    *(
        Scheme(bits=bits, groupsize=size, **kind)
        for bits, size in zip(INTEGER_BITS, (32, 256, 64, 128, 32, None), strict=True)
        for kind in ({}, {"symmetric": False}, {"type": "affine"})
    ),
]
FORMATS = {**codecs.CODECS, own.NAME: own, mlx.NAME: mlx}
HELD = {
    "compressed-tensors": {"int", "fp", "nvfp4", "mxfp4", "fp8_block"},
    "modelopt": {"int", "fp", "nvfp4", "mxfp4", "fp8_block"},
    "gptq": {"int"},
    "awq": {"int"},
    "mlx": {"int", "affine", "nvfp4", "mxfp4"},
    "qtool": set(GRID_INFO),
}
LABELS = {
    torch.float32: "F32",
    torch.float16: "F16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.uint32: "U32",
    torch.int8: "I8",
    torch.uint8: "U8",
}


def as_stored(tensors):
    def one(name, tensor):
        def fetch(rows):
            return tensor[rows] if tensor.dim() else tensor

        return Stored(Path("memory"), name, tuple(tensor.shape), LABELS[tensor.dtype], fetch)

    return {name: one(name, tensor) for name, tensor in tensors.items()}


def written(format, weight):
    """Return a folder's config and tensors. In float32, MLX's biases are exact for any zero point."""
    if format == "mlx":
        config = {"quantization": mlx.describe({MODULE: mlx.mode_of(weight.scheme, weight.shape[1])})}
        return config, mlx.encode(NAME, weight, torch.float32)
    codec = FORMATS[format]
    config = {"quantization_config": codec.describe({MODULE: weight.scheme}, [], "model.embed_tokens")}
    return json.loads(json.dumps(config)), codec.encode(NAME, weight)


def found_in(config, tensors):
    reader, described, source = codecs.identify(config, Path("memory"), packed=True)
    return reader.find(described, as_stored(tensors), source)[0][NAME]


@pytest.mark.parametrize("format", FORMATS)
@settings(max_examples=4, derandomize=True, deadline=None, database=None)
@given(rows=st.sampled_from([32, 160, 7, 130]), width=st.sampled_from([256, 512]), seed=st.integers(0, 999))
def test_each_grid_comes_back_exactly(format, rows, width, seed):
    constraints = FORMATS[format].CONSTRAINTS
    assert {each.type for each in SCHEMES if not constraints.obstacle(MODULE, each, (32, width))} == HELD[
        format
    ]
    for scheme in (each for each in SCHEMES if not constraints.obstacle(MODULE, each, (rows, width))):
        weight = random_weight(scheme, rows, width, seed=seed)
        if format == "mlx" and scheme.type == "nvfp4":
            weight = replace(weight, super_scales=torch.ones(rows, 1))
        config, tensors = written(format, weight)
        found = found_in(config, tensors)
        read = found.read()
        assert found.shape == weight.shape and len(found.tensors) == len(tensors), scheme
        assert read.codes.equal(weight.codes) and read.dequantize().equal(weight.dequantize()), scheme
        assert read.input_scale == weight.input_scale, scheme
        assert read.scheme == scheme or (format, read.scheme.type) == ("mlx", "affine")
        if found.read_rows:
            some = slice(rows // 2, rows - 1)
            assert found.read_rows(some).dequantize().equal(weight[some].dequantize()), scheme


@pytest.mark.parametrize("format", ["compressed-tensors", "modelopt", "mlx"])
@pytest.mark.parametrize("grid", ["nvfp4", "mxfp4"])
def test_a_tensor_that_is_missing_or_cut_short_is_refused(format, grid):
    weight = random_weight(Scheme.on(grid, None if format == "mlx" else grid), 4, 64)
    if grid == "nvfp4":
        weight = replace(weight, super_scales=torch.ones(4, 1))
    config, tensors = written(format, weight)
    for name, tensor in tensors.items():
        damaged = tensor[:, 1:] if tensor.dim() == 2 else torch.ones(2)
        with pytest.raises(InputError, match="do not fit"):
            found_in(config, tensors | {name: damaged})
        if name.endswith(("global_scale", "scale_2")):
            with pytest.raises(InputError, match="do not fit"):
                found_in(config, {key: each for key, each in tensors.items() if key != name})


@pytest.mark.parametrize("format", ["compressed-tensors", "modelopt"])
def test_scales_that_a_format_would_merge_are_refused(format):
    by_row = replace(random_weight(NVFP4, 2, 16), super_scales=torch.tensor([[1.0], [2.0]]))
    with pytest.raises(InputError, match="different global scales"):
        written(format, by_row)
    shifted = random_weight(Scheme.on("fp8_block", "fp8-group"), 256, 128, hostile=False)[64:192]
    with pytest.raises(InputError, match="several scales within a block"):
        written(format, shifted)


def test_fp4_in_activation_order_is_refused():
    config, tensors = written("compressed-tensors", random_weight(Scheme.on("mxfp4"), 4, 64))
    config["quantization_config"]["config_groups"]["group_0"]["weights"]["actorder"] = "group"
    with pytest.raises(InputError, match="MXFP4 in activation order"):
        found_in(config, tensors)


def test_mlx_takes_nvfp4_only_if_its_scales_can_absorb_the_global_one():
    weight = replace(random_weight(NVFP4, 4, 64), super_scales=torch.full((4, 1), 2.0**-20))
    with pytest.raises(InputError, match="no global scale"):
        written("mlx", weight)
    weight = replace(weight, super_scales=torch.full((4, 1), 0.25))
    assert found_in(*written("mlx", weight)).read().dequantize().equal(weight.dequantize())


def test_fused_linears_get_one_global_scale_or_are_refused():
    gate = random_weight(Scheme.on("nvfp4", "nvfp4"), 4, 64)
    up = replace(gate, super_scales=gate.super_scales * 4, input_scale=gate.input_scale * 3)
    weights = {"gate.weight": gate, "up.weight": up}
    share_fused_scales(weights, [("gate", "up")])
    shared = weights["gate.weight"]
    assert shared.super_scales.equal(up.super_scales) and shared.input_scale == up.input_scale
    assert shared.dequantize().equal(gate.dequantize())

    weights["up.weight"] = replace(up, super_scales=up.super_scales * 1.4)
    with pytest.raises(InputError, match="gate, up have different global scales"):
        share_fused_scales(weights, [("gate", "up")])


def test_modelopt_may_give_each_module_its_own_algorithm():
    weight = random_weight(NVFP4, 4, 64)
    _, tensors = written("modelopt", weight)
    by_module = {MODULE: {"quant_algo": "W4A16_NVFP4"}, "lm_head": {"quant_algo": "FP8"}}
    described = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": by_module}
    assert (
        found_in({"quantization_config": described}, tensors).read().dequantize().equal(weight.dequantize())
    )
