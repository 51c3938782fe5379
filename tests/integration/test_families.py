"""Each family, quantized and compiled, against transformers and past its sliding window."""

import pytest
import torch
from torch.testing import assert_close

from qtool.models.native import NativeModel
from qtool.runtime.loading import open_model
from qtool.runtime.runners.base import EagerRunner
from tests.helpers import gpu, tiny

FEW = {"calibration_limit": 8, "calibration_seq_length": 48}
NEWER = ["gemma2", "gemma3_text", "phi3", "granite", "smollm3"]
each_family = pytest.mark.parametrize("family", NEWER)


@each_family
@pytest.mark.slow
def test_gptq_beats_rounding_and_transformers_reads_the_result(qtool, tmp_path, family):
    model = tiny.family(tmp_path / "m", family)
    ids = NativeModel(model).tokenizer.encode(tiny.prose()[:400])[:64]
    spec = {"linear:int4-gptq": {"groupsize": 32, **FEW}}
    assert qtool("quantize", model, "--quant", spec, "-o", "gptq").code == 0
    assert qtool("quantize", model, "--quant", "int4", "-o", "rounded").code == 0
    gptq, rounded = (tmp_path / "work" / name for name in ("gptq", "rounded"))
    expected, original = tiny.transformers_logits(gptq, ids), tiny.logits(model, ids)
    assert_close(tiny.logits(gptq, ids), expected, atol=2e-3, rtol=0)
    assert tiny.kl(expected, tiny.logits(gptq, ids, own_kernels=True)) < 2e-3
    assert tiny.kl(original, expected) < tiny.kl(original, tiny.logits(rounded, ids))


@pytest.mark.slow
@each_family
def test_folded_scales_and_an_fp8_cache_keep_the_model(qtool, tmp_path, family):
    model = tiny.family(tmp_path / "m", family)
    spec = {"linear:int8-awq": {"groupsize": 8, **FEW}, "kv_cache": {"dtype": "fp8"}}
    layers = qtool("quantize", model, "--quant", spec, "-o", "out", "--json").json["manifest"]["layers"]
    assert all(layer["scaled"] for layer in layers.values())
    ours, theirs = tiny.logits(out := tmp_path / "work/out"), tiny.transformers_logits(out)
    assert tiny.kl(theirs, ours) < 0.2 * tiny.kl(tiny.logits(model), ours) < 0.004


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma2", "phi3"])
def test_a_budget_is_spent(qtool, tmp_path, family):
    model, spec = tiny.family(tmp_path / "m", family), {"linear:auto": {"bits": 6, "method": "rtn", **FEW}}
    assert qtool("quantize", model, "--quant", spec, "-o", "auto").code == 0
    assert qtool("quantize", model, "--quant", "int4", "-o", "rounded").code == 0
    auto, rounded = (
        tiny.kl(tiny.logits(model), tiny.logits(tmp_path / "work" / n)) for n in ("auto", "rounded")
    )
    assert auto < rounded


def test_a_stacked_tensor_needs_one_scheme(qtool, tmp_path):
    spec = {"linear:int4": {}, "overrides": [{"match": "*.k_proj", "use": None}]}
    qtool("quantize", tiny.family(tmp_path / "m", "phi3"), "--quant", spec).refused(
        2, "qkv_proj as one tensor"
    )


@pytest.mark.slow
def test_gemma_3_with_images_gives_its_text_model(tmp_path):
    from transformers import Gemma3Config, Gemma3ForConditionalGeneration

    text = tiny.transformers_model(folder := tiny.family(tmp_path / "text", "gemma3_text"))
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    whole = Gemma3ForConditionalGeneration(
        Gemma3Config(text_config=text.config.to_dict(), vision_config=vision)
    )
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(tmp_path / "whole")
    assert torch.equal(tiny.logits(tmp_path / "whole"), tiny.logits(folder))

    from peft import LoraConfig, get_peft_model

    ranks = {"language_model.layers.0.self_attn.q_proj": 2}
    settings = LoraConfig(target_modules=["q_proj"], rank_pattern=ranks, init_lora_weights=False)
    get_peft_model(whole, settings).save_pretrained(tmp_path / "lora")  # the image model's too
    merged = NativeModel(tmp_path / "whole", adapter=tmp_path / "lora")
    layer = whole.model.language_model.layers[0].self_attn.q_proj
    expected = layer.weight + layer.get_delta_weight("default")
    assert_close(merged.matrix("model.layers.0.self_attn.q_proj"), expected.detach())


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    [
        name if name in ("gemma3_text", "phi3") else pytest.param(name, marks=pytest.mark.thorough)
        for name in NEWER
    ],
)
def test_a_library_gives_transformers_logits(qtool, tmp_path, family):
    model = tiny.family(tmp_path / "m", family)
    checks = [] if family == "phi3" else ["--no-verify"]
    assert qtool("export", model, "-o", "m.so", "--max-seq-length", 64, *checks).code == 0
    runner = open_model(tmp_path / "work/m.so").load(64)
    alone = torch._C._aoti.AOTIModelContainerRunnerCpu(str(tmp_path / "work/m.so"), 1)
    judge = tiny.transformers_model(model).requires_grad_(False)
    # Phi's LongRoPE changes its factors after 16 tokens, and back.
    for start, end in [(0, 20), (20, 21), (21, 64), (5, 9), (9, 16), (16, 17)]:
        ids = tiny.IDS[start:end]
        expected = judge(torch.tensor([tiny.IDS[:end]])).logits[0, -1]
        assert_close(runner.advance_to_cpu(ids, start), expected, atol=2e-3, rtol=0)
        logits = alone.run([torch.tensor([ids]), torch.arange(start, end)])[0][0]
        assert_close(logits, expected, atol=2e-3, rtol=0)
    expected = judge(torch.tensor([tiny.IDS])).logits[0]
    assert_close(torch.cat(list(runner.every_logit(tiny.IDS))), expected, atol=2e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.gpu_offline
@pytest.mark.parametrize("family", ["gemma2", "granite"])
def test_the_gpu_kernels_give_transformers_logits(tmp_path, family):
    model = tiny.family(tmp_path / "m", family, num_attention_heads=2, num_key_value_heads=1)
    decoder, expected = gpu.decoder(model, 16), tiny.transformers_logits(model, tiny.IDS[:12])
    assert not decoder.backend.fallbacks
    runner = EagerRunner(decoder)
    for start, end in [(0, 11), (11, 12)]:
        assert_close(runner.advance_to_cpu(tiny.IDS[start:end], start), expected[end - 1], atol=2e-3, rtol=0)
