"""The quality benchmark's evaluator, on a model with experts and scaled logits."""

import importlib

import pytest
import torch

from tests.helpers import architectures, tiny
from tests.helpers.paths import ROOT
from tests.helpers.quantizing import quantize
from tests.helpers.stored_logits import stored_logits

pytestmark = pytest.mark.slow


@pytest.fixture
def evaluator(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks/quality")
    return importlib.import_module("evaluator")


def test_split_experts_get_the_kl_of_qtools_own_reading(qtool, evaluator, tmp_path):
    model = architectures.write(tmp_path / "granite", "granitemoe", logits_scaling=3.0)
    folder = tmp_path / "int4"
    quantize(
        qtool, model, {"linear:int4": {"groupsize": 32, "symmetric": False}}, "--no-verify", output=folder
    )
    window = list(range(40, 80))
    result = evaluator.score(str(folder), str(model), {"text": [window]}, tmp_path)
    with torch.no_grad():
        logits = [stored_logits(each, torch.tensor([window[:-1]]))[0] for each in (model, folder)]
    assert result["scores"]["text"]["kl"] == pytest.approx(tiny.kl(*logits), rel=0.01)
    assert result["off_grid"] == []

    floats = evaluator.off_grid(evaluator.load(str(model), quantized=False))
    assert sum(".experts." in name for name in floats) == 2 * 6 * 2
