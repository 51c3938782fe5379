"""The C++ kernels on every path that this CPU runs, and the reference, against torch in float64."""

import itertools
import os
import random
from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F

from qtool.kernels import reference
from qtool.kernels.cpu import cpu_kernel, native
from qtool.numerics.activations import round_activations
from qtool.numerics.grids.fp8 import FP8
from qtool.numerics.packing import unpack_bits
from qtool.numerics.weight import QuantizedWeight, dense
from qtool.spec import Scheme
from tests.helpers.kernel_cases import (
    ACTIVATIONS,
    EPS,
    assert_close,
    assert_product,
    block_steps,
    exact_input,
    fp8_ties,
    make_weight,
    threads,
)
from tests.helpers.matrices import DTYPES

GROUPS = [(8, 160), (12, 96), (24, 96), (32, 352), (64, 192), (None, 96), (None, 160), (None, 37)]
FORMS = ["int4", "int4-asym", "int8", "int8-asym", "float", "int2", "int3-asym", "fp8"]

pytestmark = pytest.mark.usefixtures("seed")


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("groupsize, columns", GROUPS)
def test_matmul(kernel, form, groupsize, columns):
    for dtype, rows in zip(DTYPES, (7, 83, 64), strict=True):
        w = make_weight(form, rows, columns, groupsize, dtype)
        packed = kernel.pack(w)
        for tokens in (1, 2, 17, 129):
            x = exact_input(tokens, w)
            assert_product(kernel.matmul(x, packed, None, None), x, w)


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_seeded_shapes_around_the_tiles(path, form):
    draw = random.Random(form)
    for _ in range(8):
        group = draw.choice([8, 20, 32, 64, 128])
        rows = 16 * draw.choice([1, 2, 4, 5, 8, 9, 17]) + draw.choice([-1, 0, 1])
        w = make_weight(form, rows, group * draw.randint(1, 3), group, draw.choice(DTYPES))
        x = exact_input(draw.choice([1, 1, 3, 4, 5, 6, 7, 12, 13]), w)
        with threads(draw.randint(1, 3)):
            assert_product(cpu_kernel.matmul(x, cpu_kernel.pack(w), None, None), x, w)


@pytest.mark.parametrize("form", FORMS)
def test_bias_residual_and_strided_input(kernel, form):
    w = make_weight(form, 37, 96, 32)
    x = exact_input(17, w).T.contiguous().T
    for bias, residual in itertools.product([None, 100 * torch.randn(37)], [None, torch.randn(37, 17).T]):
        assert_product(kernel.matmul(x, kernel.pack(w), bias, residual), x, w, bias, residual)


@pytest.mark.slow
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("columns", [4, 8, 13, 32])
def test_codes_are_packed_from_any_view(kernel, bits, columns):
    words = torch.randint(-(2**31), 2**31, (5, 10), dtype=torch.int32)
    codes = unpack_bits(words, bits, columns)
    scales = torch.randn(5, 2)[:, :1]
    for view in (codes, codes.T.contiguous().T, codes[3:4]):
        w = QuantizedWeight(view, scales[: len(view)], None, Scheme(bits=bits, groupsize=None))
        x = exact_input(2, w)
        assert_product(kernel.matmul(x, kernel.pack(w), None, None), x, w)


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS[:4])
@pytest.mark.parametrize("groupsize", [24, 32, None])
def test_rounding_moves_an_activation_by_half_a_step_of_its_block(path, form, groupsize):
    w = make_weight(form, 33, 96, groupsize)
    x = torch.randn(17, 96)
    x[:, 40] *= 1e5
    x[3] *= 1e-12
    slack = F.linear(0.5 * block_steps(x, w.scheme), dense(w).abs())
    assert_product(cpu_kernel.matmul(x, cpu_kernel.pack(w), None, None), x, w, slack=slack)


@pytest.mark.parametrize("bits", [4, 8])
def test_the_largest_sums_do_not_overflow(path, bits):
    codes = torch.tensor([[0], [2**bits - 1]], dtype=torch.uint8).repeat(1, 4096)
    w = QuantizedWeight(codes, torch.ones(2, 1), None, Scheme(bits=bits, groupsize=None))
    x = torch.tensor([[1.0], [-1.0]]).repeat(1, 4096)
    assert_product(cpu_kernel.matmul(x, cpu_kernel.pack(w), None, None), x, w)


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("groupsize", [12, 32])
def test_nan_and_inf_spread_through_their_own_token_only(kernel, form, groupsize):
    packed = kernel.pack(make_weight(form, 19, 96, groupsize))
    x = torch.randn(7, 96)
    x[0] = 0
    x[1, 50] = torch.nan
    x[3, 95] = -torch.nan
    x[5, 0] = torch.inf
    y = kernel.matmul(x, packed, None, None)
    assert not y[0].any() and y[::2].isfinite().all()
    assert y[[1, 3]].isnan().all() and not y[5].isfinite().any()


@pytest.mark.parametrize("form", FORMS)
def test_a_result_depends_on_neither_threads_nor_other_tokens(path, form):
    w = make_weight(form, 83, 4096, 32)  # It is wide enough for several bands of tokens.
    packed = cpu_kernel.pack(w)
    x = exact_input(129, w)
    results = []
    for count in (1, 3):
        with threads(count):
            results.append(cpu_kernel.matmul(x, packed, None, None))
            assert torch.equal(cpu_kernel.matmul(x[77:78], packed, None, None), results[0][77:78])
    assert torch.equal(*results)
    assert_product(results[0], x, w)


@pytest.mark.parametrize("bias, residual", [(True, False), (False, True), (True, True)])
def test_an_fp8_result_does_not_depend_on_its_tile(path, bias, residual):
    packed = cpu_kernel.pack(rounding(make_weight("fp8", 83, 96, None), "fp8"))
    x = torch.randn(11, 96)
    bias = torch.randn(83) if bias else None
    one_residual = torch.randn(1, 83) if residual else None
    whole = cpu_kernel.matmul(x, packed, bias, one_residual.expand(11, -1) if residual else None)
    one_by_one = [cpu_kernel.matmul(row[None], packed, bias, one_residual) for row in x]
    assert torch.equal(whole, torch.cat(one_by_one))


@pytest.mark.thorough
@pytest.mark.parametrize("form", ["int4", "float"])
def test_an_output_of_over_2_to_the_31_elements(form):
    if os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 15e9:
        pytest.skip("the output takes 8.6 GB")
    assert native.load_or_reason() is None
    w = make_weight(form, 2**16 + 1, 32, 32)
    x = exact_input(2**15 + 9, w)
    y = cpu_kernel.matmul(x, cpu_kernel.pack(w), None, None)
    sample = [0, 2**14, 2**15 - 1, 2**15, -1]
    assert_product(y[sample], x[sample], w)


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_rows_are_exact(kernel, form):
    ids = torch.tensor([[36, 0, 16, 1, 15, 5, 5, 27]]).repeat_interleave(2, 1)[:, ::2]
    for (groupsize, columns), dtype in itertools.product(GROUPS, DTYPES):
        w = make_weight(form, 37, columns, groupsize, dtype)
        assert torch.equal(kernel.read_rows(ids, kernel.pack(w), torch.float32), dense(w)[ids[0]])


def test_every_fp16_value_is_widened_exactly(path):
    w = torch.arange(-(2**15), 2**15).short().view(torch.float16).view(32, -1)
    read = cpu_kernel.read_rows(torch.arange(32)[None], cpu_kernel.pack(w), torch.float32)
    torch.testing.assert_close(read, w.float(), atol=0, rtol=0, equal_nan=True)


def test_every_fp8_value_is_widened_exactly(path):
    codes = torch.arange(256).to(torch.uint8).view(32, -1)
    w = QuantizedWeight(codes, torch.ones(32, 1), None, Scheme(bits=8, groupsize=None, type="fp"))
    read = cpu_kernel.read_rows(torch.arange(32)[None], cpu_kernel.pack(w), torch.float32)
    torch.testing.assert_close(read, codes.view(FP8).float(), atol=0, rtol=0, equal_nan=True)


def rounding(w: QuantizedWeight, activations, scale: float = 0.01) -> QuantizedWeight:
    input_scale = torch.tensor([scale]) if activations == "fp8-static" else None
    return replace(
        w, scheme=w.scheme.model_copy(update={"activations": activations}), input_scale=input_scale
    )


@pytest.mark.parametrize("activations", ACTIVATIONS)
def test_activations_are_rounded_exactly_as_defined(kernel, activations):
    x = torch.randn(9, 1010) * torch.logspace(-9, 9, 9)[:, None]
    x[0] = 0
    x[1] = fp8_ties()
    x[2] = x[2].abs() + 1
    x[3] = -x[3].abs() - 1
    x[7, 1009] = torch.nan
    x[8, 5] = torch.inf
    codes = torch.eye(1010).to(FP8).view(torch.uint8)
    scheme = Scheme(bits=8, groupsize=None, type="fp")
    w = rounding(QuantizedWeight(codes, torch.ones(1010, 1), None, scheme), activations, 1.0)
    y = kernel.matmul(x, kernel.pack(w), None, None)
    assert torch.equal(y[:7], round_activations(x[:7], activations, w.input_scale))
    assert y[7].isnan().all() and (y[8].isfinite() if w.scheme.static else y[8].isnan()).all()


@pytest.mark.slow
@pytest.mark.parametrize("activations", ACTIVATIONS)
@pytest.mark.parametrize("form, groupsize", [("int4", 32), ("int4-asym", 12), ("int8", None)])
def test_a_second_rounding_adds_little_or_nothing(path, activations, form, groupsize):
    w = rounding(make_weight(form, 83, 1536, groupsize), activations)
    x = torch.randn(17, 1536).clamp(-4, 4)
    y = cpu_kernel.matmul(x, cpu_kernel.pack(w), None, None)
    rounded = round_activations(x, activations, w.input_scale)
    if activations == "int8" or (activations, form) == ("int8-asym", "int8"):
        assert_product(y, rounded, w)
    added = y - F.linear(rounded, dense(w))
    own = F.linear(rounded - x, dense(w))
    assert added.square().sum() < 0.1 * own.square().sum()


def test_wrong_arguments_are_refused(path):
    packed = cpu_kernel.pack(make_weight("int4", 19, 96, 32))
    x = torch.randn(2, 96)
    for ids in ([19], [-1], [0, 2**32], []):
        with pytest.raises(ValueError, match="token"):
            cpu_kernel.read_rows(torch.tensor([ids], dtype=torch.int64), packed, torch.float32)
    wrong = [(bad, None, None) for bad in (x.half(), x[:0], x[None], x[:, :48], x[:, :95])]
    for given, bias, residual in [*wrong, (x, torch.ones(18), None), (x, None, torch.ones(1, 19))]:
        with pytest.raises(ValueError, match="qtool"):
            cpu_kernel.matmul(given, packed, bias, residual)


@pytest.mark.parametrize("shape", [(1, 1), (2, 7), (17, 96), (129, 353)], ids=str)
def test_norm_and_swiglu(kernel, shape):
    tokens, width = shape
    x = torch.randn(shape) * torch.logspace(-6, 6, tokens)[:, None]
    gains = torch.randn(width)
    assert_close(kernel.rms_norm(x, gains, EPS), F.rms_norm(x.double(), (width,), gains.double(), EPS), 2e-6)
    up = torch.randn(shape)
    assert_close(kernel.gated_activation(torch.cat([x, up], 1), "swiglu"), F.silu(x.double()) * up, 2e-6)


def test_norm_and_swiglu_keep_zero_and_nan(kernel):
    x = torch.zeros(2, 40)
    x[1, 3] = torch.nan
    normed = kernel.rms_norm(x, torch.ones(40), EPS)
    gated = kernel.gated_activation(x, "swiglu")
    assert not normed[0].any() and normed[1].isnan().all()
    assert gated.nonzero().tolist() == [[1, 3]] and gated[1, 3].isnan()


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_the_reference_in_a_gpus_dtypes(dtype):
    eps = torch.finfo(dtype).eps
    x, bias, residual = (torch.randn(shape).to(dtype) for shape in [(17, 96), 37, (17, 37)])
    for form in FORMS:
        w = make_weight(form, 37, 96, 32, dtype)
        y = reference.matmul(x, reference.pack(w), bias, residual)
        assert y.dtype == reference.read_rows(torch.tensor([[3]]), reference.pack(w), dtype).dtype == dtype
        assert_product(y, x, w, bias, residual, precision=2 * eps)
    normed = reference.rms_norm(x * 1000, x[0], EPS)  # The squares overflow fp16.
    gated = reference.gated_activation(x, "swiglu")
    assert normed.dtype == gated.dtype == dtype
    assert_close(normed, F.rms_norm(x.double(), (96,), x[0].double()), 2 * eps)
    assert_close(gated, F.silu(x[:, :48].double()) * x[:, 48:], 2 * eps)
