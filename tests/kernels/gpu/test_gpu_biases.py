"""16-bit decoders whose keys are very large, on the GPU's kernels, against transformers in float32."""

import pytest
import torch

from qtool.kernels import selftest
from qtool.kernels.gpu import ops
from qtool.runtime.runners.base import EagerRunner
from tests.helpers import gpu, tiny

pytestmark = pytest.mark.gpu_offline
IDS = tiny.IDS[:12]
ATTENTION = "model.layers.0.self_attn"


def large_biases(tensors):
    """As in Qwen2, they lie on the pairs that turn slowest."""
    tensors[f"{ATTENTION}.k_proj.bias"][7::8] = torch.tensor([400.0, -250.0, 300.0, 180.0])


def keys_past_fp16(tensors):
    """The scores stay as they were."""
    for part in ("weight", "bias"):
        tensors[f"{ATTENTION}.k_proj.{part}"] *= 2**17
        tensors[f"{ATTENTION}.q_proj.{part}"] /= 2**17


@pytest.mark.parametrize("fused", [True, False], ids=["triton", "plain torch"])
@pytest.mark.parametrize(
    "dtype, change, limit",
    [
        (torch.bfloat16, large_biases, 0.02),
        (torch.float16, large_biases, 0.003),
        (torch.bfloat16, keys_past_fp16, 0.02),
    ],
)
def test_logits_are_as_close_as_the_dtype_allows(tmp_path, monkeypatch, dtype, change, limit, fused):
    monkeypatch.setattr(selftest, "check_ops", lambda *arguments: None)  # It is slow here, and tested below.
    folder = tiny.edit(tiny.write(tmp_path / "tiny", "qwen2", dtype, num_hidden_layers=1), change)
    expected = tiny.transformers_logits(folder, IDS)
    runner = EagerRunner(gpu.decoder(folder, len(IDS), own_kernels=fused))
    assert runner.decoder.backend.activation_dtype == dtype
    assert (runner.decoder.backend.ops is ops) == fused
    assert gpu.distance(torch.cat(list(runner.every_logit(IDS))), expected) < limit
    assert gpu.distance(runner.advance_to_cpu(IDS[-1:], len(IDS) - 1), expected[-1]) < limit


@pytest.mark.slow
def test_the_check_on_first_use_passes_attention_with_biases():
    form = selftest.AttentionForm(heads_per_kv_head=1, dim=16, bias=True)
    assert selftest.check_ops(ops, torch.bfloat16, gpu.DEVICE, form) is None
