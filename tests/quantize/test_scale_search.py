"""The search for scales as they are stored, alone and inside GPTQ."""

import pytest
import torch
from torch.testing import assert_close

from qtool.numerics.grids import grid_of
from qtool.numerics.weight import QuantizedWeight, rounded
from qtool.quantize.methods import gptq, hessian, rtn, scale_search
from qtool.quantize.methods.descent import Descent
from qtool.spec import Scheme
from qtool.spec.grids import K_QUANTS
from tests.helpers.matrices import awkward_matrix

AFFINE = Scheme(bits=3, groupsize=32, type="affine")
SEARCHED = [AFFINE, *(Scheme.on(grid) for grid in (*K_QUANTS, "iq4_nl", "iq4_xs"))]
WIDTH = 256


def gram_of(seed):
    generator = torch.Generator().manual_seed(seed)
    shared = torch.randn(600, 16, generator=generator) @ torch.randn(16, WIDTH, generator=generator)
    inputs = shared / 2 + torch.randn(600, WIDTH, generator=generator)
    inputs *= torch.rand(WIDTH, generator=generator) + 0.5
    return inputs.T @ inputs


def factored(gram, scheme):
    return hessian.factorize(gram, 0.01, True, gptq.swept_together(scheme))


def losses(weight, values, gram):
    error = (weight - values).double()
    return (error @ hessian.regularize(gram, 0.01).double() * error).sum(1)


@pytest.mark.parametrize("scheme", SEARCHED, ids=str)
def test_rounding_gains_from_the_search(scheme):
    weight = awkward_matrix(24, WIDTH)
    searched = (rtn.solve(weight, scheme, torch.float16).dequantize() - weight).square()
    spanned = (rounded(weight, scheme, torch.float16).dequantize() - weight).square()
    assert searched[6:].sum() < 0.92 * spanned[6:].sum()
    assert searched[:2].max() < 1e-12 and searched[2:6].sum() < 1.05 * spanned[2:6].sum()


def test_the_search_comes_near_trying_every_stored_scale_and_min(seed):
    grid = grid_of(Scheme.on("q2_k"), torch.float16)
    weight = torch.randn(8, WIDTH)
    importance = torch.rand(WIDTH) ** 2
    found = QuantizedWeight.nearest(grid, grid.groups(weight), scale_search.search(weight, importance, grid))
    loss = ((found.dequantize() - weight).square() * importance).sum()

    scales = torch.arange(1, 16).view(-1, 1, 1, 1) * found.super_scales.float()
    offsets = torch.arange(16).view(-1, 1, 1) * found.super_offsets.float()
    values = ((weight + offsets) / scales).round().clamp(0, 3) * scales - offsets
    by_group = ((values - weight).square() * importance).unflatten(-1, (-1, 16)).sum(-1)
    least = by_group.amin((0, 1)).sum()
    assert 0.9999 * least <= loss < 1.05 * least


@pytest.mark.parametrize("scheme", [AFFINE, *map(Scheme.on, ["q2_k", "q6_k", "iq4_xs"])], ids=str)
def test_each_step_of_descent_lowers_each_rows_loss_and_is_stored_exactly(scheme, monkeypatch):
    weight = awkward_matrix(32, WIDTH)
    gram = gram_of(0)
    history = []

    def values_of(descent):
        return (descent.target - descent.error())[0].T

    def watched(step):
        def run(descent, *arguments):
            before = losses(weight, values_of(descent), gram)
            step(descent, *arguments)
            history.append((before, values_of(descent)))

        return run

    for name in ("refit_scales", "refit_super_scales", "refit_levels"):
        monkeypatch.setattr(Descent, name, watched(getattr(Descent, name)))
    result = gptq.solve(weight, factored(gram, scheme), grid_of(scheme, torch.float16), blocksize=100)
    for before, values in history:
        assert (losses(weight, values, gram) <= before * 1.001 + 1e-9).all()
    gaining = history[:3] if scheme.grid_info.sub_scale_bits else history[:3:2]
    assert all(losses(weight, values, gram).sum() < before.sum() for before, values in gaining)
    assert_close(result.dequantize(), history[-1][1], atol=1e-6, rtol=0)


def test_a_search_in_the_sweep_beats_one_before_it(seed):
    scheme = Scheme.on("q2_k")
    weight = torch.randn(128, WIDTH)
    gram = gram_of(0)
    inside, before = (
        gptq.solve(weight, each, grid_of(scheme, torch.float16), blocksize=128).dequantize()
        for each in (factored(gram, scheme), hessian.factorize(gram, 0.01, True))
    )
    assert losses(weight, inside, gram).sum() < 0.99 * losses(weight, before, gram).sum()


@pytest.mark.parametrize("scheme", [Scheme.on("q4_k"), Scheme.on("nvfp4")], ids=str)
def test_neither_the_batch_nor_the_blocksize_changes_the_result(scheme, seed):
    weights = [torch.randn(16, WIDTH), torch.randn(16, WIDTH) / 50]
    hessians = [factored(gram_of(index), scheme) for index in range(2)]
    grid = grid_of(scheme, torch.float16)
    together = gptq.solve_batch(weights, hessians, grid, blocksize=128)
    for weight, own, result in zip(weights, hessians, together, strict=True):
        alone = gptq.solve(weight, own, grid, blocksize=40)
        # Sums in another order may break a tie the other way, which changes the rest of that row.
        assert (alone.dequantize() == result.dequantize()).all(1).sum() >= 13


def test_the_sweep_takes_whole_groups_with_the_largest_inputs_first():
    gram = torch.tensor([1.0, 2, 9, 1, 3, 4]).diag()
    assert hessian.factorize(gram, 0.01, True, 2).sweep_order.tolist() == [2, 3, 5, 4, 1, 0]
