"""Which code runs a checkpoint: qtool's decoder, transformers' modules, or the checkpoint's own."""

import json
import sys
from pathlib import Path

import pytest
import torch
import transformers

from qtool import api
from qtool.errors import InputError, UnavailableError
from tests.helpers import architectures, tiny

pytestmark = pytest.mark.slow

INT8 = {"linear:int8": {}}
TRUST = "--trust-remote-code"
OWN_CODE = """
import os

from transformers import LlamaConfig, LlamaForCausalLM

open(f"{marks}/{{os.getpid()}}", "w").close()


class DampedConfig(LlamaConfig):
    model_type = "damped"


class DampedForCausalLM(LlamaForCausalLM):
    config_class = {config_class}

    def __init__(self, config):
        super().__init__(config)
        for layer in self.model.layers:
            layer.mlp.register_forward_hook(lambda module, arguments, output: output / 4)
"""


@pytest.fixture
def marks(tmp_path, monkeypatch):
    """Each process that runs a checkpoint's own code leaves a file in this folder."""
    modules = str(tmp_path / "modules")
    monkeypatch.setenv("HF_MODULES_CACHE", modules)
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", modules)
    monkeypatch.syspath_prepend(modules)
    (tmp_path / "marks").mkdir()
    yield tmp_path / "marks"
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]


def add_code(folder, marks, family="damped"):
    classes = {"AutoModelForCausalLM": "damped.DampedForCausalLM"}
    if family == "damped":
        classes["AutoConfig"] = "damped.DampedConfig"
    config_class = "DampedConfig" if family == "damped" else "LlamaConfig"
    (folder / "damped.py").write_text(OWN_CODE.format(marks=marks, config_class=config_class))
    return tiny.configure(folder, model_type=family, auto_map=classes)


def logits(model, **options):
    return torch.cat(list(api.load(model, **options).runner.every_logit(tiny.IDS)))


@torch.no_grad()
def damped_logits(folder):
    judge = tiny.transformers_model(folder)
    for layer in judge.model.layers:
        layer.mlp.down_proj.weight /= 4
    return judge(torch.tensor([tiny.IDS])).logits[0]


@pytest.mark.parametrize("family", ["damped", "llama"])
def test_a_checkpoints_own_code_runs_only_with_the_flag(qtool, tmp_path, text, marks, family):
    source = architectures.write(tmp_path / "m", "llama")
    expected = damped_logits(source)
    add_code(source, marks, family)
    for command in (
        ["inspect"],
        ["bench"],
        ["chat"],
        ["generate", "--prompt", "a"],
        ["eval", "--text", text],
        ["quantize", "--quant", INT8],
        ["export", "--format", "hf"],
    ):
        qtool(command[0], source, *command[1:]).refused(2, TRUST)
    assert not list(marks.iterdir())

    torch.testing.assert_close(logits(source, trust_remote_code=True), expected, rtol=0, atol=1e-4)
    assert list(marks.iterdir())
    with pytest.raises(InputError, match="trust_remote_code"):  # Trust does not outlast its call.
        api.load(source)


def test_the_code_goes_from_the_hub_to_an_output(qtool, stand_in, tmp_path, text, marks):
    source = add_code(architectures.write(tmp_path / "m", "llama"), marks)
    for repo in ("acme/damped", "acme/only-fetched"):
        stand_in.publish(repo, {file.name: file.read_bytes() for file in source.iterdir()})
    assert Path(qtool("download", "acme/only-fetched").out.strip(), "damped.py").is_file()
    qtool("quantize", "acme/damped", "--quant", INT8).refused(2, TRUST)
    assert not list(marks.iterdir())

    assert qtool("quantize", "acme/damped", "--quant", INT8, "-o", "out", "--no-verify", TRUST).code == 0
    assert Path("out/damped.py").read_text() == (source / "damped.py").read_text()
    result = qtool("eval", "out", "--text", text, "--limit", 1, "--reference", source, TRUST, "--json")
    assert 0 < json.loads(result.out)["kl"] < 1e-3


@pytest.mark.thorough
def test_the_flag_reaches_the_worker_processes(tmp_path, text, marks):
    source = add_code(architectures.write(tmp_path / "m", "llama"), marks)
    spec = {"linear:int8-gptq": {"calibration_limit": 2, "calibration_seq_length": 128}}
    api.quantize(source, spec, tmp_path / "out", devices=2, verify=False, trust_remote_code=True)
    assert len(list(marks.iterdir())) >= 2


def test_a_type_that_transformers_has_needs_none_of_the_code_that_its_config_names(tmp_path, marks):
    source = architectures.write(tmp_path / "m", "olmo2")
    expected = tiny.transformers_logits(source)
    tiny.configure(add_code(source, marks, "olmo2"), attn_implementation="flash_attention_2")
    torch.testing.assert_close(logits(source), expected, rtol=0, atol=1e-4)
    assert not list(marks.iterdir())


@pytest.mark.parametrize(
    "changes",
    [
        {"hidden_act": "relu"},
        {"rope_parameters": {"rope_type": "proportional", "rope_theta": 1e4, "factor": 2.0}},
    ],
)
def test_a_setting_that_the_decoder_lacks_is_left_to_transformers(tmp_path, changes):
    source = architectures.write(tmp_path / "m", "llama", **changes)
    torch.testing.assert_close(logits(source), tiny.transformers_logits(source), rtol=0, atol=1e-4)


def test_a_setting_that_transformers_lacks_too_is_refused(qtool, model):
    qtool("inspect", tiny.configure(model, hidden_act="made_up")).refused(2, "made_up")


@pytest.mark.parametrize("changes", [{"model_type": "olmo2"}, {"hidden_act": "relu"}])
def test_without_the_extra_the_refusal_has_the_install_command(model, monkeypatch, changes):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UnavailableError, match=r"(olmo2|relu).*pip install 'qtool\[transformers\]'"):
        api.load(tiny.configure(model, **changes))


def test_what_needs_qtools_own_decoder_is_refused_by_name(qtool, tmp_path):
    source = architectures.write(tmp_path / "m", "olmo2")
    for suffix in ("so", "pt2", "pte", "gguf"):
        result = qtool("export", source, "--quant", INT8, "-o", f"m.{suffix}")
        result.refused(2, suffix, "olmo2", "--format compressed-tensors")
    result = qtool("generate", source, "--prompt", "a", "--tensor-parallel", 2)
    result.refused(2, "olmo2", "--tensor-parallel")
    result = qtool("export", architectures.write(tmp_path / "relu", "llama", hidden_act="relu"), "-o", "m.so")
    result.refused(2, "the hidden_act 'relu'")
    assert not list(Path().iterdir())
