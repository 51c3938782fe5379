"""What tuning learns on each grid, and the forward through which it learns."""

import pytest
import torch

from qtool.models.opening import open_pretrained
from qtool.numerics.weight import rounded
from qtool.quantize.calibration import selection
from qtool.quantize.calibration.selection import CalibrationSet
from qtool.quantize.tune.forward import forward_of
from qtool.quantize.tune.parameters import TunedMatrix, TunedNorm
from qtool.quantize.tune.text import TuningText
from qtool.quantize.tune.weights import StreamedWeights
from qtool.spec.grids import FP8_BLOCK, MXFP4
from tests.helpers import tiny
from tests.helpers.matrices import EVERY_GRID, awkward_matrix

CPU = torch.device("cpu")


def parameters_of(matrix):
    return [*matrix.group_parameters(), matrix.row_gains]


@pytest.mark.parametrize("scheme", EVERY_GRID, ids=str)
def test_parameters_of_zero_leave_a_weight_as_it_was(scheme):
    weight = rounded(awkward_matrix(8, 256), scheme, torch.float16)
    matrix = TunedMatrix(weight)
    matrix.forget()
    assert torch.equal(matrix.current.dequantize(), weight.dequantize())


@pytest.mark.parametrize("scheme", EVERY_GRID, ids=str)
def test_the_gradient_is_that_of_the_documented_formula(scheme):
    generator = torch.Generator().manual_seed(0)
    weight = rounded(torch.randn(8, 256, generator=generator), scheme, torch.float16)
    at_values = torch.randn(8, 256, generator=generator)
    matrix = TunedMatrix(weight)
    for rows in (slice(0, 3), torch.tensor([7, 3, 5, 4, 6])):
        matrix.add_gradient(rows, weight.dequantize()[rows], at_values[rows])

    params = weight.params()
    leaves = [torch.zeros_like(each, requires_grad=True) for each in parameters_of(matrix)]
    group_gains, *shifts, row_gains = leaves
    middle = params.scales * (2**scheme.bits - 1) / 2 - params.offsets if shifts else 0
    values = middle + (weight.grid.groups(weight.dequantize()) - middle) * group_gains.exp()
    values = (values + params.scales.abs() * sum(shifts)).flatten(1) * row_gains.exp()[:, None]
    for parameter, expected in zip(
        parameters_of(matrix), torch.autograd.grad(values, leaves, at_values), strict=True
    ):
        torch.testing.assert_close(parameter.grad, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("scheme", EVERY_GRID, ids=str)
def test_each_parameter_moves_the_stored_weight_as_its_gradient_says(scheme):
    generator = torch.Generator().manual_seed(0)
    weight = rounded(torch.randn(32, 256, generator=generator), scheme, torch.float16)
    at_values = torch.randn(32, 256, generator=generator)
    for index in range(len(parameters_of(TunedMatrix(weight)))):
        matrix = TunedMatrix(weight)
        matrix.add_gradient(slice(None), weight.dequantize(), at_values)
        parameter = parameters_of(matrix)[index]
        parameter.copy_(-0.2 * parameter.grad.sign())
        matrix.forget()

        tuned = matrix.current
        assert torch.equal(tuned.codes, weight.codes)
        assert all(tensor.dtype == weight.tensors()[name].dtype for name, tensor in tuned.tensors().items())
        found = float(((tuned.dequantize() - weight.dequantize()) * at_values).sum())
        predicted = float((parameter * parameter.grad).sum())
        if scheme.type in (MXFP4, FP8_BLOCK):  # Their scales cannot move by a little.
            assert found == 0
        else:
            assert 0.5 < found / predicted < 1.3


def test_a_norm_gains_on_what_it_multiplies_by_and_stays_storable():
    norm = TunedNorm(torch.tensor([0.0, 1.0], dtype=torch.bfloat16), offset=1.0)
    norm.gains.data.fill_(0.1)
    assert norm.current.tolist() == pytest.approx([0.105, 1.21], abs=0.005)
    assert torch.equal(norm.values(), norm.current.float())


@pytest.mark.parametrize("spare", [0, 10, 50])
def test_spare_tokens_come_first_and_none_is_both_learnt_from_and_held_back(spare):
    sequences = [[index] * 40 for index in range(100)]
    text = TuningText.of(CalibrationSet(sequences[:50], files=[], seed=0, spare=sequences[50 : 50 + spare]))
    assert sorted(text.learnt + text.held_back) == sequences[: 50 - spare] + sequences[50 : 50 + spare]
    assert text.held_back == (sequences[50:53] if spare else sequences[:3])


def test_asking_for_spare_tokens_changes_no_calibration_token(tmp_path):
    tokenizer = open_pretrained(tiny.write(tmp_path / "m")).tokenizer
    plain, with_spare = (
        selection.choose([], tokenizer, budget_sequences=4, length=64, seed=0, spare_sequences=spare)
        for spare in (0, 4)
    )
    assert with_spare.sequences == plain.sequences and not plain.spare
    assert sum(map(len, with_spare.spare)) == 4 * 64
    assert not any(sequence in plain.sequences for sequence in with_spare.spare)


@pytest.mark.slow
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_teacher_gives_the_logits_of_transformers(tmp_path, family):
    model = open_pretrained(tiny.family(tmp_path / "m", family))
    forward = forward_of(model, longest=len(tiny.IDS), device=CPU)
    logits = forward(StreamedWeights(model, device=CPU, operand_dtype=torch.float32), tiny.IDS)
    torch.testing.assert_close(logits, tiny.transformers_logits(tmp_path / "m"), atol=1e-3, rtol=1e-3)
