"""How much text calibrates a model. Too little to say anything is refused before any work."""

import json
from pathlib import Path

import pytest

from qtool.hub import resolve
from qtool.models.opening import open_pretrained
from qtool.quantize.calibration import compact, selection
from qtool.quantize.job import JobOptions, plan_job
from qtool.spec import load_spec
from tests.helpers import families, tiny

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


def planned(model, spec, **options):
    spec = load_spec(json.dumps(spec))
    return plan_job(open_pretrained(model), resolve(str(model)), spec, options=JobOptions(**options))


@pytest.fixture
def small_corpus(tmp_path, monkeypatch):
    """Stands for the shipped one, which takes longer to encode."""
    (tmp_path / "corpus").mkdir()
    rows = [json.dumps({"text": tiny.prose()[start : start + 2000]}) for start in range(0, 4000, 1000)]
    (tmp_path / "corpus/prose.jsonl").write_text("\n".join(rows), encoding="utf-8")
    monkeypatch.setattr(selection, "CORPUS", tmp_path / "corpus")
    return tmp_path / "corpus/prose.jsonl"


def test_only_gptq_on_its_default_text_takes_the_compact_set(tmp_path, small_corpus):
    model = tiny.write(tmp_path / "m", max_position_embeddings=1024)
    job = planned(model, {"linear:int4-gptq": {}, "embedding": {}})
    assert max(map(len, job.calibration.sequences)) == 256 and job.usual_memory_settings.batch_size == 4
    others = [
        planned(model, {"linear:int4-gptq": {}}, calibration_files=[small_corpus]),
        planned(model, {"linear:int4-gptq": {"calibration_limit": 30}}),
        planned(model, {"linear:int4-gptq": {"tune": True}}),
        planned(model, {"linear:int3-gptq": {}}),
        planned(model, {"linear:int4-gptq": {}, "kv_cache": {}}),
        planned(model, {"linear:int4-awq": {}}),
    ]
    assert all(max(map(len, job.calibration.sequences)) == 512 for job in others)


def test_wide_layers_and_experts_keep_the_usual_set(tmp_path, small_corpus):
    wide = tiny.write(tmp_path / "wide", intermediate_size=3328, num_hidden_layers=1)
    experts = families.write(tmp_path / "experts", "mixtral")
    assert not any(planned(each, {"linear:int4-gptq": {}}).calibration.is_compact for each in (wide, experts))


def test_the_compact_set_takes_what_it_has_not_seen():
    fresh, other = list(range(100)), list(range(200, 260))
    queue = [[7] * 100, fresh[:90], fresh, [300, 301], other]
    take = compact.NovelFirst()
    assert [take(queue), take(queue)] == [fresh, other] and len(queue) == 3
