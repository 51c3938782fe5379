"""Each family with a window, experts or recurrent blocks, as a .so that is really compiled."""

import pytest
import torch
from torch.testing import assert_close

from qtool import api
from qtool.export.aoti import c_interface
from qtool.formats import artifact
from tests.helpers import families, going_back
from tests.helpers.c_library import Library

pytestmark = pytest.mark.slow

# Between them, these have experts, DeltaNet, a ring, shared keys and per-layer embeddings.
USUAL = ("qwen3_5_moe",)
RECURRENT = ("qwen3_5", "lfm2")
NAMES = [
    pytest.param(name, marks=[] if name in USUAL else [pytest.mark.thorough])
    for name in (*families.NAMES, "gemma3_text")
]


@pytest.mark.parametrize("name", NAMES)
def test_it_equals_transformers_past_its_window_after_going_back_and_on_a_second_prompt(tmp_path, name):
    folder = going_back.write(tmp_path / "tiny", name)
    written = api.export(folder, output=tmp_path / "tiny.so")
    assert written.verification["distance_same_kernels"] == 0
    assert artifact.read(written.path).facts.recurrent == name.startswith(RECURRENT)

    model = torch._C._aoti.AOTIModelContainerRunnerCpu(str(written.path), 1)
    assert not c_interface.needs_libtorch(written.path)
    with Library(written.path).model(threads=2) as in_c:

        def through_both(*inputs):
            logits = in_c.forward(*inputs)
            assert_close(logits, model.run(list(inputs))[0], atol=1e-5, rtol=0)
            return logits

        going_back.check(through_both, folder)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "format"), [("qwen3_5_moe", "so"), ("gpt_oss", "pt2"), ("gemma4", "so"), ("lfm2", "pt2")]
)
def test_a_quantized_artifact_gives_the_samples_of_its_folder(tmp_path, name, format):
    source = families.write(tmp_path / "tiny", name, torch.bfloat16)
    spec = {"linear:int4": {"groupsize": 32}, "embedding": {"bitwidth": 8, "groupsize": 32}}
    folder = api.quantize(source, spec, tmp_path / "quantized", max_kl=None).path
    path = api.export(folder, output=tmp_path / f"tiny.{format}").path

    prompt = "The keeper of the lighthouse wrote down the weather each morning"
    options = {"max_new_tokens": 12, "num_samples": 3, "temperature": 1, "top_k": 1}
    answers = [api.generate(model, prompt, **options) for model in (folder, path)]
    assert len({tuple(sample.tokens) for answer in answers for sample in answer.samples}) == 1
