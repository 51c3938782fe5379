"""A calibration that can say nothing about the model is refused before any work."""

from pathlib import Path

import pytest

from tests.helpers import tiny

SPECS = [
    {"kv_cache": {}},
    {"linear:int8-sq": {}},
    {"linear:fp8": {"activations": "static"}},
    {"linear:int4-gptq": {}, "kv_cache": {}},
    {"linear:int4-awq": {}},
    {"linear:auto": {"bits": 5}},
]


@pytest.mark.slow
@pytest.mark.parametrize("spec", SPECS, ids=str)
@pytest.mark.parametrize("text", ["a", "a " * 2000, "Hello world."], ids=["one", "repeated", "a few"])
def test_too_few_tokens_are_refused(qtool, model, tmp_path, spec, text):
    (tmp_path / "few.txt").write_text(text)
    result = qtool("quantize", model, "--quant", spec, "--calibration", tmp_path / "few.txt")
    result.refused(2, "too few")
    assert "Quantizing" not in result.err
    assert list(Path().iterdir()) == []


@pytest.mark.slow
@pytest.mark.parametrize("key", ["linear:int8-sq", "linear:int4-gptq"])
@pytest.mark.parametrize(("limit", "length"), [(1, 1), (1, 7), (200, 1)])
def test_a_spec_that_allows_too_few_tokens_is_refused(qtool, model, key, limit, length):
    spec = {key: {"calibration_limit": limit, "calibration_seq_length": length}}
    qtool("quantize", model, "--quant", spec).refused(2, "too few", "calibration_limit")


@pytest.mark.parametrize("spec", [{"kv_cache": {}}, {"linear:int4-gptq": {}}], ids=str)
def test_a_short_paragraph_gets_a_warning(qtool, model, tmp_path, spec):
    (tmp_path / "short.txt").write_text(tiny.prose()[:200], encoding="utf-8")
    options = ("--calibration", tmp_path / "short.txt", "--dry-run", "--json")
    warnings = qtool("quantize", model, "--quant", spec, *options).json["warnings"]
    assert any("too few" in warning for warning in warnings)
