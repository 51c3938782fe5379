"""Weights, inputs and assertions that the tests of every kernel share."""

from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn import functional as F

from qtool.numerics.grids.fp8 import FP8
from qtool.numerics.weight import QuantizedWeight, Weight, dense, scheme_of
from qtool.spec import Scheme
from qtool.spec.grids import AFFINE, FLOAT8, FP8_BLOCK, INTEGER
from tests.helpers.matrices import awkward_matrix, quantize

CPU = torch.device("cpu")
EPS = 1e-5
ACTIVATIONS = ["int8", "int8-asym", "fp8", "fp8-static"]


@contextmanager
def threads(count: int):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def make_weight(form: str, rows: int, columns: int, groupsize: int | None, dtype=torch.float16) -> Weight:
    w = awkward_matrix(rows, columns)
    if form == "float":
        return w.to(dtype)
    if form == "fp8":
        return quantize(w, Scheme(bits=8, groupsize=None, type="fp"), dtype)
    weight = quantize(w, Scheme(bits=int(form[3]), groupsize=groupsize, symmetric="asym" not in form), dtype)
    if weight.zeros is None:  # GPTQ may give such a weight negative scales.
        weight.scales[::3, ::2].neg_()
    return weight


def block_steps(x: Tensor, scheme: Scheme) -> Tensor:
    """Return the step to which the CPU kernels round each activation, as docs/kernels.md gives it."""
    group = scheme.group(x.shape[1])
    is_widened = scheme.type in (INTEGER, AFFINE) and (scheme.bits in (4, 7, 8) or group % 16 != 0)
    block_columns = 32 if group % 32 == 0 else 8 if is_widened else 16
    blocks = x.abs().unflatten(1, (-1, group)).split(block_columns, -1)
    largest = torch.cat([block.amax(-1, keepdim=True).expand_as(block) for block in blocks], -1)
    return largest.flatten(1) / (32767 if is_widened and scheme.bits > 4 else 127)


def exact_input(tokens: int, w: Weight) -> Tensor:
    """Return inputs that rounding leaves as they are, so that a product must match to float32's precision."""
    x = torch.randn(tokens, w.shape[1])
    scheme = scheme_of(w)
    if scheme is None or scheme.type in (FLOAT8, FP8_BLOCK):
        return x
    steps = block_steps(x, scheme)
    return (x / steps).round() * steps


def assert_product(y: Tensor, x: Tensor, w: Weight, *added: Tensor | None, precision=3e-6, slack=0) -> None:
    """Each element is held to the size of its own terms, so that a tiny row counts as much as the rest."""
    terms = [term.double() for term in added if term is not None]
    x, matrix = x.double(), dense(w).double()
    size = F.linear(x.abs(), matrix.abs()) + sum(term.abs() for term in terms)
    if isinstance(w, QuantizedWeight) and w.zeros is not None:  # a zero point is taken off after the product
        size += x.abs().sum(1, keepdim=True) * w.scales.amax(1).double() * 2**w.scheme.bits / 8
    if isinstance(w, QuantizedWeight) and (offsets := w.params().offsets) is not None:  # and so is an offset
        largest = offsets.abs() + w.params().scales.abs() * 2**w.scheme.bits
        size += x.abs().sum(1, keepdim=True) * largest.flatten(1).amax(1).double() / 8
    assert y.shape == size.shape
    underflow = torch.finfo(y.dtype).tiny * torch.finfo(y.dtype).eps
    assert ((y - F.linear(x, matrix) - sum(terms)).abs() <= precision * size + underflow + slack).all()


def assert_close(actual: Tensor, expected: Tensor, tolerance: float = 2e-5) -> None:
    torch.testing.assert_close(actual.double(), expected.double(), atol=tolerance, rtol=tolerance)


def fp8_ties() -> Tensor:
    """Every finite E4M3 value, and each midpoint with its two neighbours."""
    values = torch.arange(127).to(torch.uint8).view(FP8).float()
    middles = (values[1:] + values[:-1]) / 2
    sizes = torch.cat([values, middles, middles.nextafter(values[1:]), middles.nextafter(values[:-1])])
    return torch.cat([sizes, -sizes])
