"""A 16-bit model's keys and values on a CPU, where they leave fp16's range."""

import pytest
import torch
from torch.testing import assert_close

from qtool.kernels import Backend
from qtool.models.decoder import Decoder
from qtool.models.native import NativeModel
from tests.helpers import tiny

ATTENTION = "model.layers.1.self_attn"


def cache_dtypes(folder):
    model = NativeModel(folder)
    decoder = Decoder(model, Backend(torch.device("cpu"), model.checkpoint.dtype), 8)
    return [state[0].dtype for state in decoder.new_cache().states if state is not None]


@pytest.mark.slow
@pytest.mark.parametrize("factor", [2.0**18, 2.0**-24])
@pytest.mark.parametrize(
    ("family", "grown", "shrunk"),
    [("mistral", "k_proj", "q_proj"), ("mistral", "v_proj", "o_proj"), ("qwen3", "k_norm", "q_norm")],
)
def test_only_the_layer_that_needs_it_gets_a_float32_cache(tmp_path, family, grown, shrunk, factor):
    def rescale(tensors):
        tensors[f"{ATTENTION}.{grown}.weight"] *= factor
        tensors[f"{ATTENTION}.{shrunk}.weight"] /= factor

    model = tiny.edit(tiny.family(tmp_path / "m", family, torch.bfloat16), rescale)
    assert_close(tiny.logits(model, own_kernels=True), tiny.transformers_logits(model), atol=0.02, rtol=0)
    assert cache_dtypes(model) == [torch.float16, torch.float32]


def test_a_bias_alone_can_need_it(tmp_path):
    model = tiny.family(tmp_path / "m", "qwen2", torch.bfloat16)
    tiny.edit(model, lambda tensors: tensors[f"{ATTENTION}.v_proj.bias"][3].fill_(1e5))
    assert_close(tiny.logits(model, own_kernels=True), tiny.transformers_logits(model), atol=0.02, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_an_ordinary_model_keeps_its_fp16_cache(tmp_path, family):
    assert set(cache_dtypes(tiny.family(tmp_path / "m", family, torch.bfloat16))) == {torch.float16}
