"""All of a decoder's branches in one call, against the same kernels called one at a time."""

from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch

from qtool.kernels import Backend
from qtool.models.fused_cpu_decoder import FusedCpuDecoder
from qtool.models.layers import BranchList, PackedBranch
from qtool.models.native import NativeModel
from qtool.models.rope import RopeTables
from qtool.models.step import ALL_ROWS, LAST_ROW, Span, Step
from qtool.models.structure import all_branches
from tests.helpers import tiny
from tests.helpers.kernel_cases import CPU, make_weight, threads

pytestmark = pytest.mark.usefixtures("seed")

LENGTH = 400  # This is more than two of the op's own chunks.
WIDTH = 96


@dataclass
class Case:
    family: str
    changes: dict
    forms: dict  # A linear has the form of the last key that is part of its name.
    fp8_cache: bool = False


CASES = {
    "int4": Case("llama", {"attention_bias": True, "mlp_bias": True}, {"": "int4"}),
    # This feed-forward is not whole panels wide, so its SwiGLU is not fused with its product.
    "float": Case("qwen3", {"intermediate_size": 72}, {}),
    "mixed": Case(
        "mistral",
        {"sliding_window": 9},
        {"": "int8-asym", "k_proj": "fp8", "up_proj": "int3"},
        fp8_cache=True,
    ),
}


def both_forms(model, weights):
    """Return the same branches fused, and as a list."""
    backend = Backend(CPU, torch.float16)
    ropes = RopeTables(model.config, LENGTH, CPU)
    branches = [PackedBranch(branch, weights, backend, ropes) for branch in all_branches(model.config)]
    return FusedCpuDecoder(branches, ropes), BranchList(branches)


def both_forms_of_case(folder, name):
    case = CASES[name]
    model = NativeModel(tiny.write(folder / "model", case.family, **case.changes))
    weights = dict(model.checkpoint)
    for key, weight in weights.items():
        if "proj.weight" in key and case.forms:
            form = [form for part, form in case.forms.items() if part in key][-1]
            weights[key] = make_weight(form, *weight.shape, groupsize=32)
    if case.fp8_cache:
        weights["model.layers.0.self_attn.k_scale"] = torch.tensor([0.1])
        weights["model.layers.0.self_attn.v_scale"] = torch.tensor([0.1])
    return both_forms(model, weights)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return both_forms_of_case(tmp_path_factory.mktemp("mixed"), "mixed")


def span(slot, start, end, long_rope=False):
    return Span(slot, start, ids=[0] * (end - start), long_rope=long_rope)


def run_alone(branches, x, long_rope=False):
    step = Step.of([span(0, 0, len(x), long_rope)], CPU, ALL_ROWS)
    return branches(x, step, branches.new_states(LENGTH, slots=1))


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_one_call_gives_the_bits_of_many(path, tmp_path, name):
    fused, unfused = both_forms_of_case(tmp_path, name)
    x = torch.randn(LENGTH, WIDTH)
    expected = run_alone(unfused, x)
    assert expected.isfinite().all()
    assert torch.equal(run_alone(fused, x), expected)
    states = fused.new_states(LENGTH, slots=1)
    with threads(3):
        for start, end in [(0, 1), (1, 391), (391, 392), (392, 399), (399, 400)]:
            step = Step.of([span(0, start, end)], CPU, LAST_ROW)
            assert torch.equal(fused(x[start:end], step, states), expected[end - 1 : end])


def test_a_token_does_not_depend_on_the_sequences_beside_it(path, mixed):
    fused, unfused = mixed
    inputs = [torch.randn(length, WIDTH) for length in (250, 9, 161)]
    expected = [run_alone(unfused, x) for x in inputs]
    states = fused.new_states(LENGTH, slots=3)
    # The first step's chunks end inside its sequences, and one of them has no row that is wanted.
    for parts, wanted in [
        ([(2, 0, 150), (1, 0, 7), (0, 0, 240)], [0, 5, 6, 131, 300, 396]),
        ([(0, 240, 241), (1, 7, 8), (2, 150, 151)], [0, 1, 2]),
        ([(2, 151, 160), (0, 241, 249)], []),
        ([(1, 8, 9), (0, 249, 250), (2, 160, 161)], [1, 2]),
    ]:
        step = Step.of([span(*part) for part in parts], CPU, wanted)
        x = torch.cat([inputs[slot][start:end] for slot, start, end in parts])
        all_rows = torch.cat([expected[slot][start:end] for slot, start, end in parts])
        assert torch.equal(fused(x, step, states), all_rows[wanted])


def test_each_sequence_has_its_own_long_rope_factors(tmp_path):
    model = NativeModel(tiny.family(tmp_path / "model", "phi3"))
    fused, unfused = both_forms(model, model.checkpoint)
    x = torch.randn(5, model.config.hidden)
    long, short = (run_alone(unfused, x, long_rope) for long_rope in (True, False))
    assert not torch.equal(long, short)
    step = Step.of([span(0, 0, 5, long_rope=True), span(1, 0, 5)], CPU, ALL_ROWS)
    together = fused(torch.cat([x, x]), step, fused.new_states(LENGTH, slots=2))
    assert torch.equal(together, torch.cat([long, short]))


@pytest.mark.parametrize(
    ("field", "values", "message"),
    [
        ("slots", [0, 2], "no such slot"),
        ("slots", [-1, 1], "no such slot"),
        ("slots", [0], "needs one slot"),
        ("sequence_starts", [0, 2, 4], "must cover"),
        ("sequence_starts", [0, 6, 5], "must ascend"),
        ("positions", [0, 1, 0, 1, 3], "consecutive"),
        ("positions", [0, 1, 398, 399, 400], "outside"),
        ("logit_rows", [3, 3], "must ascend"),
        ("logit_rows", [5], "within the step"),
    ],
)
def test_a_wrong_step_is_refused_before_anything_is_written(mixed, field, values, message):
    fused, _ = mixed
    states = fused.new_states(LENGTH, slots=2)
    step = replace(Step.of([span(0, 0, 2), span(1, 0, 3)], CPU), **{field: torch.tensor(values)})
    with pytest.raises(ValueError, match=message):
        fused(torch.randn(5, WIDTH), step, states)
    assert not states[0].any()


def test_a_damaged_table_is_refused_before_anything_is_written(mixed, monkeypatch):
    fused, _ = mixed
    states = fused.new_states(LENGTH, slots=1)
    unknown_mixer = fused.table.clone()
    unknown_mixer[1] = 7
    for table, weights in [
        (fused.table[:-1], fused.weights),
        (fused.table, fused.weights[:-64]),
        (fused.table + 1, fused.weights),
        (unknown_mixer, fused.weights),
    ]:
        monkeypatch.setattr(fused, "table", table)
        monkeypatch.setattr(fused, "weights", weights)
        with pytest.raises(ValueError, match="qtool"):
            fused(torch.randn(3, WIDTH), Step.of([span(0, 0, 3)], CPU), states)
    assert not states[0].any()


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_a_cache_is_unmapped_with_its_owner(mixed):
    def is_mapped(address):
        for line in Path("/proc/self/maps").read_text().splitlines():
            start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
            if start <= address < end:
                return True
        return False

    fused, _ = mixed
    # The middle of so large a mapping is far from any small one that may take its place.
    states = fused.new_states(LENGTH, slots=1000)
    fused(torch.randn(3, WIDTH), Step.of([span(500, 0, 3)], CPU), states)
    address = states[0][500].data_ptr()
    assert is_mapped(address)
    del states
    assert not is_mapped(address)
