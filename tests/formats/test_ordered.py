"""Checkpoints whose groups are in activation order. They are packed here in plain torch, as uploads are."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from qtool.models.fused_cpu_decoder import FusedCpuDecoder
from qtool.models.native import NativeModel
from qtool.runtime.loading import open_model
from qtool.runtime.runners.base import EagerRunner
from tests.helpers import gpu, tiny
from tests.helpers.ordered_uploads import upload


@pytest.mark.slow
@pytest.mark.parametrize(
    "format, bits", [("gptq", 4), ("gptq", 8), ("compressed-tensors", 4), ("compressed-tensors", 3)]
)
def test_they_run_on_the_fused_kernels(model, tmp_path, format, bits):
    folder = upload(model, tmp_path / "upload", format, bits)
    expected, runner = tiny.transformers_logits(model), open_model(folder).load(64)
    assert_close(tiny.logits(folder), expected, atol=2e-3, rtol=0)
    assert isinstance(runner.decoder.branches, FusedCpuDecoder) and "reference" not in runner.kernels
    assert tiny.kl(expected, torch.cat(list(runner.every_logit(tiny.IDS)))) < 1e-3


@pytest.mark.slow
def test_gptq_keeps_them_and_other_formats_refuse_them(qtool, model, tmp_path):
    folder = upload(model, tmp_path / "upload")
    assert qtool("export", folder, "--format", "gptq", "-o", "out").code == 0
    before, after = load_file(folder / "model.safetensors"), load_file("out/model-00002-of-00004.safetensors")
    assert all(t.equal(before[name]) for name, t in after.items() if not t.is_floating_point())
    assert json.loads(Path("out/quantize_config.json").read_text())["desc_act"]
    assert all(scheme.ordered for scheme in NativeModel(Path("out")).schemes.values())
    for format in ("awq", "gguf", "modelopt", "compressed-tensors"):
        qtool("export", folder, "--format", format).refused(2, "activation order")


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["a.so", "a.pte"])
def test_they_are_compiled(qtool, tmp_path, name):
    folder = upload(model := tiny.write(tmp_path / "m", num_hidden_layers=1), tmp_path / "upload")
    assert qtool("export", folder, "-o", name, "--max-seq-length", 64).code == 0
    runner, expected = open_model(Path(name)).load(64), tiny.transformers_logits(model)
    for start, end in [(0, 20), (20, 21), (21, 64)]:
        assert tiny.kl(expected[end - 1], runner.advance_to_cpu(tiny.IDS[start:end], start)) < 1e-3


@pytest.mark.thorough
@pytest.mark.gpu_offline
def test_they_run_on_the_gpu_kernels(tmp_path):
    folder = upload(model := tiny.write(tmp_path / "m", num_hidden_layers=1), tmp_path / "upload")
    decoder, expected = gpu.decoder(folder, 16), tiny.transformers_logits(model, tiny.IDS[:6])
    assert not decoder.backend.fallbacks and decoder.backend.used["triton"] == 5
    runner = EagerRunner(decoder)
    for start, end in [(0, 5), (5, 6)]:
        found = runner.advance_to_cpu(tiny.IDS[start:end], start)
        assert_close(found, expected[end - 1], atol=2e-3, rtol=0)
