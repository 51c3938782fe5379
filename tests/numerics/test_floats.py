"""The faster operations on floats, against torch's obvious ones."""

from unittest.mock import Mock

import pytest
import torch
from torch.testing import assert_close

from qtool.numerics import floats
from qtool.numerics.floats import column_peaks, linear

pytestmark = pytest.mark.usefixtures("seed")


@pytest.mark.parametrize("shape", [(3, 512), (600, 512), (2, 300, 512)])
@pytest.mark.parametrize("is_strided", [False, True])
def test_linear_is_a_float32_product(shape, is_strided):
    x = torch.randn(*shape[:-1], 1024)[..., ::2] if is_strided else torch.randn(shape)
    weight = torch.randn(512, 300).T if is_strided else torch.randn(300, 512)
    assert_close(linear(x, weight), (x.double() @ weight.double().T).float(), atol=2e-4, rtol=0)


@pytest.mark.parametrize("changed", [Mock(side_effect=RuntimeError), lambda x, weight: x @ weight])
def test_a_torch_whose_private_op_has_changed_still_multiplies(monkeypatch, request, changed):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    monkeypatch.setattr(floats, "_onednn_linear", changed)
    floats._has_wide_onednn.cache_clear()
    request.addfinalizer(floats._has_wide_onednn.cache_clear)
    x, weight = torch.randn(2, 512, 512)
    assert linear(x, weight).equal(torch.nn.functional.linear(x, weight))


def test_a_large_product_still_has_a_gradient():
    x = torch.randn(600, 512, requires_grad=True)
    weight = torch.randn(300, 512)
    linear(x, weight).sum().backward()
    assert_close(x.grad, weight.sum(0).expand_as(x), atol=2e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_column_peaks_are_exact_and_show_an_overflow(dtype):
    x = torch.randn(40, 70).to(dtype)[:, 3:]
    x[:, 0] = -0.0
    x[5, 1] = -torch.inf
    x[6, 2] = torch.nan
    x[7, 3] = -torch.nan
    assert_close(column_peaks(x), x.float().abs().amax(0), atol=0, rtol=0, equal_nan=True)
