"""QuantizedWeight, its rounding grids and its bit packing."""

import pytest
import torch

from qtool.numerics.activations import round_activations
from qtool.numerics.grids import grid_of
from qtool.numerics.packing import pack_bits, unpack_bits
from qtool.numerics.weight import QuantizedWeight, dense, row_chunks, stack
from qtool.quantize.methods import hqq, rtn
from qtool.spec import Scheme
from tests.helpers.matrices import DTYPES, awkward_matrix, quantize

SCHEMES = [
    Scheme(bits=bits, groupsize=groupsize, symmetric=symmetric)
    for bits in (2, 3, 4, 8)
    for groupsize in (12, 32, None)
    for symmetric in (True, False)
]


def test_dequantize_means_codes_minus_zeros_times_scales():
    codes, scales = torch.tensor([[0, 15, 8, 9]], dtype=torch.uint8), torch.tensor([[0.5, 2]]).half()
    symmetric = QuantizedWeight(codes, scales, None, Scheme(bits=4, groupsize=2))
    assert symmetric.dequantize().tolist() == [[-4, 3.5, 0, 2]]
    zeros = torch.tensor([[15, 0]], dtype=torch.uint8)
    asymmetric = QuantizedWeight(codes, scales, zeros, Scheme(bits=4, groupsize=2, symmetric=False))
    assert asymmetric.dequantize().tolist() == [[-7.5, 0, 16, 18]]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_rounding_is_within_half_a_step(scheme, dtype):
    w = awkward_matrix(9, 96)
    q = quantize(w, scheme, dtype)
    assert q.scales.dtype == dtype and q.scales.isfinite().all() and (q.scales > 0).all()
    assert (q.zeros is None) == scheme.symmetric and int(q.codes.max()) < 2**scheme.bits
    assert not q.dequantize()[0].any()
    # A scale that was rounded down to its stored type clips the ends of the range a little more.
    steps = 0.5001 + 2**scheme.bits * torch.finfo(dtype).eps / 2
    error = (q.dequantize() - w).abs().unflatten(1, (q.scales.shape[1], -1))
    assert (error <= steps * q.scales.float().unsqueeze(-1)).all()


@pytest.mark.parametrize("symmetric", [True, False])
def test_shrinking_narrows_the_grid(symmetric):
    scheme, groups = Scheme(bits=4, groupsize=32, symmetric=symmetric), torch.linspace(-1, 2, 32)
    full, half = (grid_of(scheme, torch.float32).span(groups, shrink) for shrink in (1, 0.5))
    assert half.scales == full.scales / 2 and half.zeros == full.zeros


@pytest.mark.parametrize("scheme", SCHEMES[:2], ids=str)
def test_rows_can_be_taken_and_stacked(scheme):
    q = quantize(awkward_matrix(9, 96), scheme)
    assert torch.equal(dense(stack([q[:4], q[4:]])), q.dequantize())
    assert torch.equal(q[torch.tensor([7, 2])].dequantize(), q.dequantize()[[7, 2]])
    assert torch.equal(dense(stack([dense(q[:4]), dense(q[4:])])), q.dequantize())


@pytest.mark.parametrize("elements", [1, 30, 1000])
def test_row_chunks_cover_each_row_once(elements):
    assert [row for chunk in row_chunks((7, 10), elements) for row in range(7)[chunk]] == list(range(7))


def test_bits_are_packed_lowest_first():
    codes = torch.arange(1, 9, dtype=torch.uint8)[None]
    assert pack_bits(codes, 4).tolist() == [[0x87654321 - 2**32]]
    assert pack_bits(codes, 8).tolist() == [[0x04030201, 0x08070605]]


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("shape", [(1, 1), (1, 8), (5, 4), (5, 8), (3, 13), (4, 96)], ids=str)
def test_packing_round_trips_at_any_width_and_stride(bits, shape):
    codes = torch.randint(2**bits, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    for given in (codes, codes.T.contiguous().T):
        packed = pack_bits(given, bits)
        assert packed.shape == (shape[0], -(-shape[1] * bits // 32))
        assert torch.equal(unpack_bits(packed, bits, shape[1]), codes)
        assert torch.equal(unpack_bits(packed.T.contiguous().T, bits, shape[1]), codes)


def test_fp8_codes_are_e4m3_bit_patterns():
    q = quantize(torch.tensor([[896.0, -2, 0, 2.3]]), Scheme(bits=8, groupsize=None, type="fp"))
    assert q.codes.tolist() == [[0x7E, 0xB8, 0, 0x39]] and q.dequantize().tolist() == [[896, -2, 0, 2.25]]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_fp8_keeps_awkward_rows_finite(dtype):
    w = awkward_matrix(9, 96)
    q = quantize(w, Scheme(bits=8, groupsize=None, type="fp"), dtype)
    assert (q.scales > 0).all() and not q.dequantize()[0].any()
    assert ((q.dequantize() - w).abs() <= w.abs() / 16 + q.scales.float() / 512).all()


@pytest.mark.parametrize(
    "activations, x, expected",
    [
        ("int8", [-254, 2.9, 3.1], [-254, 2, 4]),
        ("int8-asym", [-10.5, 499.5, 2.9], [-10, 500, 2]),
        ("fp8", [-896, 2.3, 0.001], [-896, 2.25, 0]),
        ("fp8-static", [-5000, 2.3, 0.01], [-896, 2.25, 3 / 256]),
    ],
)
def test_activations_are_rounded_token_by_token(activations, x, expected):
    rounded = round_activations(torch.tensor([x, [0, 0, 0]]), activations, torch.tensor([2.0]))
    assert rounded.tolist() == [expected, [0, 0, 0]]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("bits", [2, 3, 4])
@pytest.mark.parametrize("symmetric", [True, False])
def test_hqq_beats_rounding_and_loses_in_no_group(bits, symmetric, dtype):
    w, scheme = awkward_matrix(40, 96).to(dtype), Scheme(bits=bits, groupsize=32, symmetric=symmetric)
    solved = [method.solve(w, scheme) for method in (hqq, rtn)]
    ours, rounded = ((dense(q) - w).square().view(-1, 32).sum(-1) for q in solved)
    assert solved[0].scales.dtype == dtype and (solved[0].scales > 0).all()
    assert (ours <= rounded).all() and ours.sum() < 0.92 * rounded.sum()
