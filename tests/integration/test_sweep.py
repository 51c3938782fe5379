"""A sample of the sweep's cases, the manual's table of them, and proof that a wrong model fails."""

import pytest

from qtool import api
from qtool.formats.names import COMPILED, FORMATS
from qtool.spec.keys import KEYS
from tests.helpers import sweep, tiny

WORKS = sweep.documented()
GOOD = [case for case in sweep.cases() if (case.scheme, case.format) in WORKS]
REFUSED = [case for case in sweep.cases() if (case.scheme, case.format) not in WORKS]
UNCOMPILED = [case for case in GOOD if case.format not in COMPILED]
WIDE = sweep.covering([case for case in UNCOMPILED if case.scheme in sweep.WIDE_SCHEMES], 1)
SAMPLE = [
    *sweep.covering([case for case in UNCOMPILED if case.scheme not in sweep.WIDE_SCHEMES], 1),
    *(pytest.param(case, marks=pytest.mark.thorough) for case in WIDE),
    *sweep.covering(REFUSED, 1),
    pytest.param(sweep.Case("`w4a8-awq`", "float16", "so", "gemma3_text"), marks=pytest.mark.thorough),
    sweep.Case("`auto`", "bfloat16", "pte", "phi3"),
]


@pytest.mark.parametrize("case", SAMPLE, ids="/".join)
@pytest.mark.slow
def test_a_case_works_or_is_refused_early_as_the_manual_says(case):
    assert sweep.run(case) == ((case.scheme, case.format) in WORKS)


@pytest.mark.slow
def test_the_manuals_table_is_current():
    assert sweep.documented_table() == sweep.table(), "Run: python -m tests.helpers.sweep table"


@pytest.mark.slow
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_fits_every_format(family):
    for format in FORMATS:
        assert sweep.refusal(sweep.Case("`int4`", "bfloat16", format, family)) is None


def test_every_method_and_kind_of_number_is_swept():
    swept = [KEYS[key] for spec in sweep.SCHEMES.values() for key in spec or () if key in KEYS]
    for part in ("method", "bits", "activations", "grid"):
        assert {getattr(key, part) for key in swept} == {getattr(key, part) for key in KEYS.values()}


@pytest.mark.slow
@pytest.mark.parametrize("bits", [3, 4, 8])
def test_a_quantizer_that_wastes_bits_fails(tmp_path, bits):
    """The weights have fewer bits than the manifest says."""
    fewer = {3: 2, 4: 3, 8: 4}[bits]
    case = sweep.Case(f"`int{bits}`", "float32", "compressed-tensors", "llama")
    spec = {f"linear:int{fewer}": {"groupsize": 64}}
    written = api.quantize(sweep.source("llama"), spec, tmp_path / "out", verify=False)
    logits = sweep.logits_of(written.path)
    sweep.check_against_plain_rounding(logits, case, written.manifest, sweep.KERNEL_NOISE)

    claimed = {"layers": {name: {"scheme": f"int{bits}-g64"} for name in written.manifest["layers"]}}
    with pytest.raises(AssertionError, match="It loses"):
        sweep.check_against_plain_rounding(logits, case, claimed, sweep.KERNEL_NOISE)


def test_a_wrong_forward_fails_even_at_two_bits(tmp_path):
    """The model runs with the wrong base for RoPE, and is given the loosest limit of any case."""
    case = sweep.Case("`int2`", "float32", "compressed-tensors", "llama")
    written = api.quantize(sweep.source("llama"), sweep.SCHEMES[case.scheme], tmp_path / "out", verify=False)
    floats = sweep.float_copy(case, written, tmp_path)
    sweep.check_against_its_weights(sweep.logits_of(written.path), floats, sweep.KERNEL_NOISE)

    tiny.configure(written.path, rope_theta=1e6, rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    with pytest.raises(AssertionError, match="from those of the same weights"):
        sweep.check_against_its_weights(sweep.logits_of(written.path), floats, sweep.CACHE_NOISE)
