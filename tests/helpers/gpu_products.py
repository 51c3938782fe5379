"""The assertion for a product on a GPU kernel."""

import torch

from tests.helpers.kernel_cases import assert_product


def assert_rounded_product(y, x, w, *added):
    """A weight is rounded to x's dtype, and so is the result."""
    info = torch.finfo(y.dtype)
    slack = x.double().abs().sum(1, keepdim=True) * info.tiny * info.eps
    assert_product(y, x, w, *added, precision=max(3e-6, info.eps), slack=slack)
