"""Checks on a real model. The README's commands run on it in test_fresh_install.py."""

from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from qtool import hub
from qtool.models.native import NativeModel
from qtool.spec import presets
from tests.helpers import layouts, real_model, tiny
from tests.helpers.stock_runner import stock_runner

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def source():
    real_model.fetch()
    return hub.resolve(real_model.NAME).path


@pytest.mark.thorough
@pytest.mark.parametrize("key", ["linear:int2", "linear:int3"])
def test_rounding_to_two_or_three_bits_is_measured_and_refused(qtool, source, key):
    result = qtool("export", source, "--quant", {key: {"groupsize": 32}}, "-o", "out.so")
    result.refused(4, "a ruined model", "linear:int4-gptq")
    assert not Path("out.so").exists()


def test_float_and_quantized_logits_equal_those_of_transformers(qtool, source):
    assert qtool("quantize", source, "--quant", "int4", "-o", "out", "--no-verify").code == 0
    ids = NativeModel(source).tokenizer.encode(tiny.prose()[:600])
    for folder, added_by_kernels in ((source, 1e-5), (Path("out"), 0.01)):
        expected = tiny.transformers_logits(folder, ids)
        assert_close(tiny.logits(folder, ids), expected, atol=2e-3, rtol=0)
        fused = tiny.logits(folder, ids, own_kernels=True)
        assert tiny.kl(expected, fused) < added_by_kernels and not torch.equal(fused, expected)


@pytest.mark.thorough
@pytest.mark.parametrize("save", [lambda source, folder: layouts.meta(source, folder, 3), layouts.torchtune])
def test_metas_and_torchtunes_layouts_give_the_originals_logits(source, tmp_path, save):
    assert tiny.logits(save(source, tmp_path / "saved"), tiny.IDS[:9]).equal(
        tiny.logits(source, tiny.IDS[:9])
    )


@pytest.mark.thorough
def test_the_mobile_file_is_small_and_answers_in_executorchs_runner(qtool, source, tmp_path):
    spec = presets()["mobile"]
    spec["linear:int4-gptq"] |= {"calibration_limit": 6}  # which changes no size
    result = qtool("export", source, "--quant", spec, "-o", "mobile.pte", "--no-verify", "--json").json
    prompt = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
    assert result["size_bytes"] < 115e6 and "Paris" in stock_runner(result["path"], prompt, 20, tmp_path)
