"""Activations that are rounded in groups, judged by compressed-tensors' own functions."""

import pytest
import torch
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

from qtool.numerics.activations import round_activations

PRESETS = {"nvfp4": "NVFP4", "mxfp4": "MXFP4", "fp8-group": "FP8_BLOCK"}


def uneven_inputs():
    """Return bfloat16 values, which often tie, in channels and tokens of very different sizes."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(64, 256, generator=generator)
    x *= torch.randn(256, generator=generator).exp() * torch.randn(64, 1, generator=generator).exp()
    x[3, :128] = 0
    return x.bfloat16().float()


@pytest.mark.parametrize(
    ("kind", "input_scale"), [("nvfp4", 2.0**-4), ("nvfp4", 2.0**-9), ("mxfp4", None), ("fp8-group", None)]
)
def test_rounding_equals_that_of_compressed_tensors(kind, input_scale):
    x = uneven_inputs()
    arguments = preset_name_to_scheme(PRESETS[kind], ["Linear"]).input_activations
    divisor = None if input_scale is None else torch.tensor([1 / input_scale])
    with torch.compiler.set_stance("force_eager"):
        scales, zeros = compute_dynamic_scales_and_zp(x[None], arguments, module=None, global_scale=divisor)
        expected = fake_quantize(x[None], scales, zeros, arguments, global_scale=divisor)[0]

    found = round_activations(x, kind, None if divisor is None else 1 / divisor)

    assert torch.equal(found, expected)
    assert torch.equal(x, uneven_inputs())


def test_an_nvfp4_group_whose_scale_underflows_becomes_zeros():
    x = torch.full((1, 16), 1e-3)
    assert not round_activations(x, "nvfp4", torch.ones(1)).any()


def test_a_short_last_group_has_a_scale_of_its_own():
    x = uneven_inputs()[:, :192]
    found = round_activations(x, "fp8-group")
    assert torch.equal(found[:, :128], round_activations(x[:, :128], "fp8"))
    assert torch.equal(found[:, 128:], round_activations(x[:, 128:], "fp8"))
