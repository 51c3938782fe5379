"""The main job on a real model: download, GPTQ, export, generate."""

import os
import subprocess
import sys
from pathlib import Path

import layouts
import pytest
import tiny
import torch
from test_manual import PAGES, commands
from test_pte import stock_runner
from torch.testing import assert_close

from qtool import hub
from qtool.models.pretrained import Pretrained
from qtool.spec import presets

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def source():
    return hub.resolve(MODEL).path


@pytest.fixture(scope="module")
def exported(source, tmp_path_factory):
    """The README's commands, as typed."""
    folder = tmp_path_factory.mktemp("real")
    script = "\n".join(["set -e", *commands(PAGES["README.md"])]) + " > answer"
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = {
        name: value for name, value in os.environ.items() if name not in ("QTOOL_MODEL", "OMP_WAIT_POLICY")
    }
    environment |= {"PATH": path, "QTOOL_CACHE": str(folder / "cache")}
    subprocess.run(["sh", "-c", script], cwd=folder, env=environment, check=True)
    return folder / "SmolLM2-135M-Instruct-int4-gptq-g32.so"


def test_the_answer_names_paris(exported):
    assert "Paris" in exported.with_name("answer").read_text()


def test_gptq_is_closer_than_rounding_on_unlike_text(qtool, source, exported):
    if not os.environ.get("QTOOL_TEST_DATA"):
        pytest.skip("QTOOL_TEST_DATA is not set")
    text = Path(os.environ["QTOOL_TEST_DATA"]) / "wiki.test.raw"
    options = ["--reference", source, "--text", text, "--limit", 6, "--seq-length", 256, "--json"]
    gptq = qtool("eval", exported, *options).json["kl"]
    rounded = qtool("eval", source, "--quant", "int4", *options).json["kl"]
    assert gptq < 0.4 * rounded


def test_float_and_quantized_logits_equal_those_of_transformers(qtool, source):
    assert qtool("quantize", source, "--quant", "int4", "-o", "out").code == 0
    ids = Pretrained(source).tokenizer.encode(tiny.prose()[:600])
    for folder, added_by_kernels in ((source, 1e-5), (Path("out"), 0.01)):
        expected = tiny.transformers_logits(folder, ids)
        assert_close(tiny.logits(folder, ids), expected, atol=2e-3, rtol=0)
        fused = tiny.logits(folder, ids, fused=True)
        assert tiny.kl(expected, fused) < added_by_kernels and not torch.equal(fused, expected)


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
