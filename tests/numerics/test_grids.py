"""What methods rely on in every grid."""

import pytest
import torch

from qtool.numerics.grids import GRIDS, grid_of
from qtool.numerics.grids.interface import divided_scales
from qtool.numerics.weight import rounded, stack
from qtool.quantize.methods import gptq, hessian
from qtool.spec import Scheme
from qtool.spec.grids import GRID_INFO
from tests.helpers.matrices import EVERY_GRID, awkward_matrix, random_weight

SCHEMES = EVERY_GRID


def test_each_grid_has_both_its_lines_and_a_case_here():
    assert GRIDS.keys() == GRID_INFO.keys() == {scheme.type for scheme in SCHEMES}


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_round_gives_the_level_that_a_full_search_finds(scheme, seed):
    grid = grid_of(scheme, torch.float32)
    levels = grid.levels(torch.arange(2**scheme.bits, dtype=torch.uint8))
    levels = levels[levels.isfinite()]
    positions = torch.randn(500) * levels.max() * torch.rand(500) ** 4
    expected = levels[(positions[:, None] - levels).abs().argmin(1)]
    assert torch.equal(grid.round(positions), expected)
    assert torch.equal(grid.levels(grid.codes(expected)), expected)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_gptq_beats_rounding_on_every_grid(scheme, seed):
    inputs = torch.randn(600, 64) @ torch.randn(64, 256)
    weight = torch.randn(24, 256)
    factored = hessian.factorize(inputs.T @ inputs, 0.01, True, gptq.swept_together(scheme))
    solved = gptq.solve(weight, factored, grid_of(scheme, torch.float16), blocksize=50)

    def output_error(result):
        return (inputs @ (weight - result.dequantize()).T).norm()

    assert output_error(solved) < 0.9 * output_error(rounded(weight, scheme, torch.float16))


@pytest.mark.parametrize("bits", [2, 3, 4])
def test_signed_scales_give_gptq_less_error_in_the_same_scheme(bits, seed):
    scheme = Scheme(bits=bits, groupsize=32)
    inputs = torch.randn(400, 128)
    weight = torch.randn(128, 128)
    weight[0] = 0
    factored = hessian.factorize(inputs.T @ inputs, 0.01, actorder=True)
    positive, signed = (
        gptq.solve(weight, factored, grid_of(scheme, torch.float16, signed_scales=is_signed), blocksize=32)
        for is_signed in (False, True)
    )
    errors = [(inputs @ (weight - each.dequantize()).T).square().sum() for each in (positive, signed)]
    assert errors[1] < 0.95 * errors[0]
    assert signed.scheme == scheme and positive.scales.min() > 0
    assert 0.4 < (signed.scales < 0).float().mean() < 0.6
    assert not signed.dequantize()[0].any()


def test_divided_scales_keep_their_sign_and_never_reach_zero():
    scales = torch.tensor([[4, -4], [2.0**-24, -(2.0**-24)]], dtype=torch.float16)
    divided = divided_scales(scales, torch.tensor([8.0, 8.0]))
    assert divided.tolist() == [[0.5, -0.5], [2.0**-24, -(2.0**-24)]]


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_rows_are_taken_and_stacked_on_every_grid(scheme):
    weight = random_weight(scheme, 9, 512)
    values = weight.dequantize()
    assert torch.equal(stack([weight[4:], weight[:4]]).dequantize(), values.roll(-4, 0))
    assert torch.equal(weight[torch.tensor([7, 2])].dequantize(), values[[7, 2]])


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_awkward_rows_are_rounded_closely_and_stored_in_the_grids_own_types(scheme):
    matrix = awkward_matrix(9, 512)
    weight = rounded(matrix, scheme, torch.float16)
    assert (weight.dequantize() - matrix).norm() < 3 * 2.0 ** -min(scheme.bits, 6) * matrix.norm()
    assert weight.dequantize()[:2].abs().max() < 1e-6
    expected = random_weight(scheme, 9, 512)
    for name, tensor in weight.tensors().items():
        assert (tensor.shape, tensor.dtype) == (getattr(expected, name).shape, getattr(expected, name).dtype)


@pytest.mark.parametrize("grid", ["q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_xs"])
def test_dividing_rows_keeps_the_integers_and_moves_the_super_scales(grid):
    weight = random_weight(Scheme.on(grid), 3, 512)
    divisors = torch.tensor([0.5, 0.25, 0.125])
    divided = weight.divide_rows(divisors)
    assert torch.equal(divided.scales, weight.scales)
    assert torch.equal(divided.dequantize(), weight.dequantize() / divisors[:, None])


def test_a_subnormal_super_scale_clips_nothing():
    matrix = torch.linspace(-1, 0, 256)[None] * (32 * 128 * 2.4 * 2.0**-24)
    values = rounded(matrix, Scheme.on("q6_k"), torch.float16).dequantize()
    assert (values - matrix).abs().max() < matrix.abs().max() / 32
