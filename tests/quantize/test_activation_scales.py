"""The search for channel scales where inputs are rounded to FP4."""

from functools import partial

import pytest
import torch

from qtool.distributed.process_group import ProcessGroup
from qtool.models.linears import InputGroup, LinearInfo, Role
from qtool.numerics.activations import round_activations, static_scale
from qtool.numerics.weight import rounded
from qtool.quantize.calibration.input_statistics import InputStatistics
from qtool.quantize.calibration.token_sample import TokenSample
from qtool.quantize.methods import activation_scales, scaling
from qtool.quantize.methods.interface import Recipe, Rows
from qtool.spec import Scheme

WIDTH = 256


def normed_inputs(seed):
    """Like a norm's outputs, these have a few channels that are large and nearly constant."""
    x = torch.randn(512, WIDTH, generator=torch.Generator().manual_seed(seed))
    x[:, 7::32] = x[:, 7::32] / 4 + torch.linspace(30, 90, WIDTH // 32)
    return x


@pytest.mark.parametrize("kind", ["nvfp4", "mxfp4"])
def test_the_search_beats_the_formula_on_other_inputs(kind):
    weight = torch.randn(128, WIDTH, generator=torch.Generator().manual_seed(0))
    scheme = Scheme.on(kind, kind)
    x = normed_inputs(seed=1)
    statistics = InputStatistics(weight[:0], needs_gram=True, keeps_sample=True)
    statistics.add(x, x)
    inputs = statistics.finish(ProcessGroup())
    group = InputGroup("in_proj", (LinearInfo("up", weight.shape, Role.UP),))
    rows = Rows(weight, torch.float32, Recipe(scheme, "gptq"))
    make_foldable = partial(scaling.make_foldable, group=group, inputs=inputs)

    def error(scales):
        held_out = normed_inputs(seed=2)
        z = round_activations(held_out / scales, kind, static_scale(kind, inputs.peak / scales))
        product = z @ rounded(weight * scales, scheme, torch.float32).dequantize().T
        return (product - held_out @ weight.T).square().mean()

    by_formula = make_foldable(scaling.Magnitudes(weight, inputs.gram).scales(0.5, 0.5))
    searched = activation_scales.choose(rows, inputs, make_foldable)

    assert error(by_formula) < error(torch.ones(WIDTH))
    assert error(searched) < 0.95 * error(by_formula)
    assert (inputs.peak / searched).max() <= inputs.peak.max()


@pytest.mark.parametrize("batch", [7, 1000, 20000])
def test_a_sample_is_evenly_spaced_whatever_the_batches(batch):
    tokens = torch.arange(10000.0)[:, None]
    sample = TokenSample(width=1)
    for part in tokens.split(batch):
        sample.add(part)
    assert torch.equal(sample.rows, tokens[3::4])
