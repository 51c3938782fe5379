"""The scales that rows share: NVFP4's global scale and input scale, and the blocks of block FP8."""

import pytest
import torch

from qtool.distributed.process_group import ProcessGroup
from qtool.kernels import reference
from qtool.models.linears import InputGroup, LinearInfo, Role
from qtool.numerics.activations import round_activations
from qtool.numerics.weight import stack
from qtool.quantize.calibration.input_statistics import InputStatistics
from qtool.quantize.methods.interface import Recipe
from qtool.quantize.solver import Solver
from qtool.quantize.sources.partial_forward import FloatProduct
from qtool.quantize.sources.transformers.passes import BlockWeights
from qtool.spec import Scheme

WIDTH = 128
ROWS = {"q": 300, "k": 72, "v": 140}
SIZES = {"q": 1.0, "k": 30.0, "v": 0.1}
LINEARS = tuple(LinearInfo(name, (rows, WIDTH), Role.OTHER) for name, rows in ROWS.items())


def solve(recipes, *, stacked_as=""):
    """Return the float weights, the solved ones and the inputs. A chunk has about 100 rows."""
    generator = torch.Generator().manual_seed(0)
    group = InputGroup("in_proj", LINEARS, stacked_as=stacked_as)
    floats = {
        name: torch.randn(rows, WIDTH, generator=generator)
        * torch.logspace(0, 1, rows)[:, None]
        * SIZES[name]
        for name, rows in ROWS.items()
    }
    x = torch.randn(512, WIDTH, generator=generator)
    statistics = InputStatistics(torch.empty(0, WIDTH), needs_gram=True)
    statistics.add(x, x.clone())
    weights = {f"{name}.weight": weight for name, weight in floats.items()}
    solver = Solver(
        recipes=recipes,
        dtype=torch.float32,
        strict=True,
        scale_dtype=torch.bfloat16,
        read=None,
        chunk_size=100 * WIDTH,
        process_group=ProcessGroup(),
    )
    solver.solve(group, weights, statistics.finish(ProcessGroup()))
    return floats, {name: weights[f"{name}.weight"] for name in ROWS}, x


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


def test_an_input_group_has_one_global_scale_across_chunks_and_recipes():
    w4a4 = Scheme.on("nvfp4", "nvfp4")
    recipes = {"q": Recipe(w4a4, "gptq"), "k": Recipe(Scheme.on("nvfp4")), "v": Recipe(w4a4)}
    floats, solved, _ = solve(recipes)

    (global_scale,) = torch.cat([weight.super_scales for weight in solved.values()]).unique()
    assert global_scale.frexp().mantissa == 0.5
    assert torch.equal(solved["q"].input_scale, solved["v"].input_scale)
    assert solved["k"].input_scale is None
    for name, weight in solved.items():
        assert error(weight.dequantize(), floats[name]) < 0.1, name


@pytest.mark.parametrize("method", ["rtn", "gptq"])
def test_the_global_scale_is_one_where_the_output_stores_none(method):
    floats, solved, _ = solve(dict.fromkeys(ROWS, Recipe(Scheme.on("nvfp4"), method, global_scale=False)))
    for name, weight in solved.items():
        assert (weight.super_scales == 1).all()
        assert error(weight.dequantize(), floats[name]) < 0.1, name


def test_the_quantized_stream_rounds_only_the_inputs_of_fp4_products():
    schemes = [Scheme.on("nvfp4", "nvfp4"), Scheme.on("nvfp4"), Scheme.on("mxfp4", "mxfp4")]
    _, solved, x = solve(dict(zip(ROWS, map(Recipe, schemes), strict=True)))
    weights = {f"{name}.weight": weight for name, weight in solved.items()}
    expected = [reference.matmul(x, reference.pack(weight), None, None) for weight in solved.values()]

    native = FloatProduct(InputGroup("in_proj", LINEARS), weights, torch.float32)
    on_transformers = BlockWeights(weights, stored=None, operand_dtype=torch.float32)

    assert error(native(x), torch.cat(expected, 1)) < 1e-5
    for name, product in zip(weights, expected, strict=True):
        assert error(on_transformers.linear(name, x), product) < 1e-5


def test_the_nvfp4_input_scale_leaves_room_for_larger_inputs():
    _, solved, x = solve(dict.fromkeys(ROWS, Recipe(Scheme.on("nvfp4", "nvfp4"))))
    input_scale = solved["q"].input_scale
    assert input_scale.frexp().mantissa == 0.5
    usual = round_activations(x, "nvfp4", input_scale)
    assert torch.equal(round_activations(2 * x, "nvfp4", input_scale), 2 * usual)
    assert error(round_activations(x / 1000, "nvfp4", input_scale), x / 1000) < 0.1


@pytest.mark.parametrize("stacked_as", ["", "qkv"])
@pytest.mark.parametrize("method", ["rtn", "gptq"])
def test_blocks_of_fp8_are_counted_from_each_stored_tensor(method, stacked_as):
    recipe = Recipe(Scheme.on("fp8_block", "fp8-group"), method)
    floats, solved, _ = solve(dict.fromkeys(ROWS, recipe), stacked_as=stacked_as)
    if stacked_as:
        floats = {stacked_as: torch.cat(list(floats.values()))}
        solved = {stacked_as: stack(list(solved.values()))}

    for name, weight in solved.items():
        assert error(weight.dequantize(), floats[name]) < 0.03
        for scales, block in zip(weight.scales.split(128), floats[name].split(128), strict=True):
            (scale,) = scales.unique()
            assert scale.frexp().mantissa == 0.5
            assert 224 < block.abs().max() / scale <= 448
