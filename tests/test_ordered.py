"""Checkpoints whose groups are in activation order. They are packed here in plain torch, as uploads are."""

import json
import shutil
from pathlib import Path

import gpu
import pytest
import tiny
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from qtool.models.chain import Fused
from qtool.models.pretrained import Pretrained
from qtool.runtime.loading import open_model
from qtool.runtime.runner import EagerRunner

SIZE = 32


def words(codes, bits):
    """Along each row, and with no code across a word's end."""
    count = 32 // bits
    runs = torch.nn.functional.pad(codes.long(), (0, -codes.shape[1] % count)).unflatten(1, (-1, count))
    return (runs << bits * torch.arange(count)).sum(-1).int()


def upload(model, folder, format="gptq", bits=4):
    """Rounds `model` in place, to the floats that the new `folder` holds as codes."""
    shutil.copytree(model, folder)
    floats, middle = {}, 1 << bits - 1

    def pack(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            W, module = tensors.pop(name), name.removesuffix(".weight")
            seed = torch.Generator().manual_seed(W.shape[1] + ("v_proj" in name))  # q and k share an order
            g_idx = torch.randperm(W.shape[1], generator=seed).int() // SIZE
            peaks = torch.stack([W[:, g_idx == g].abs().amax(1) for g in range(W.shape[1] // SIZE)], 1)
            scales = (peaks / (middle - 1) + 1e-4).bfloat16().float()
            codes = (W / scales[:, g_idx]).round() + middle
            floats[name] = (codes - middle) * scales[:, g_idx]
            if format == "gptq":
                zeros = words(torch.full(scales.T.shape, middle - 1), bits)
                parts = {"qweight": words(codes, bits).T, "qzeros": zeros, "scales": scales.T, "g_idx": g_idx}
            else:
                parts = {"packed": words(codes, bits), "scale": scales, "g_idx": g_idx}
                parts = {f"weight_{k}": t for k, t in (parts | {"shape": torch.tensor(W.shape)}).items()}
            tensors |= {f"{module}.{part}": tensor.contiguous() for part, tensor in parts.items()}

    tiny.edit(folder, pack)
    tiny.edit(model, lambda tensors: tensors.update(floats))
    weights = {"num_bits": bits, "strategy": "group", "group_size": SIZE, "actorder": "group"}
    settings = {
        "gptq": {"bits": bits, "group_size": SIZE, "sym": True, "desc_act": True},
        "compressed-tensors": {
            "format": "pack-quantized",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
            "ignore": ["lm_head"],
        },
    }
    return tiny.configure(folder, quantization_config={"quant_method": format, **settings[format]})


@pytest.mark.parametrize(
    "format, bits", [("gptq", 4), ("gptq", 8), ("compressed-tensors", 4), ("compressed-tensors", 3)]
)
def test_they_run_on_the_fused_kernels(model, tmp_path, format, bits):
    folder = upload(model, tmp_path / "upload", format, bits)
    expected, runner = tiny.transformers_logits(model), open_model(folder).load(64)
    assert_close(tiny.logits(folder), expected, atol=2e-3, rtol=0)
    assert isinstance(runner.decoder.branches, Fused) and "reference" not in runner.kernels
    assert tiny.kl(expected, torch.cat(list(runner.every_logit(tiny.IDS)))) < 1e-3


def test_gptq_keeps_them_and_other_formats_refuse_them(qtool, model, tmp_path):
    folder = upload(model, tmp_path / "upload")
    assert qtool("export", folder, "--format", "gptq", "-o", "out").code == 0
    before, after = load_file(folder / "model.safetensors"), load_file("out/model-00002-of-00004.safetensors")
    assert all(t.equal(before[name]) for name, t in after.items() if not t.is_floating_point())
    assert json.loads(Path("out/quantize_config.json").read_text())["desc_act"]
    assert all(scheme.ordered for scheme in Pretrained(Path("out")).schemes.values())
    for format in ("awq", "gguf", "modelopt", "compressed-tensors"):
        qtool("export", folder, "--format", format).refused(2, "activation order")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.so", "a.pte"])
def test_they_are_compiled(qtool, tmp_path, name):
    folder = upload(model := tiny.write(tmp_path / "m", num_hidden_layers=1), tmp_path / "upload")
    assert qtool("export", folder, "-o", name, "--max-seq-length", 64).code == 0
    runner, expected = open_model(Path(name)).load(64), tiny.transformers_logits(model)
    for start, end in [(0, 20), (20, 21), (21, 64)]:
        assert tiny.kl(expected[end - 1], runner.feed(tiny.IDS[start:end], start)) < 1e-3


@pytest.mark.slow
@pytest.mark.gpu_offline
def test_they_run_on_the_gpu_kernels(tmp_path):
    folder = upload(model := tiny.write(tmp_path / "m", num_hidden_layers=1), tmp_path / "upload")
    decoder, expected = gpu.decoder(folder, 16), tiny.transformers_logits(model, tiny.IDS[:6])
    assert not decoder.backend.fallbacks and decoder.backend.used["triton"] == 5
    for start, end in [(0, 5), (5, 6)]:
        found = EagerRunner(decoder).feed(tiny.IDS[start:end], start)
        assert_close(found, expected[end - 1], atol=2e-3, rtol=0)
