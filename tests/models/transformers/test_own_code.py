"""A checkpoint's own code may do what transformers' classes do not."""

import json
import runpy
import shlex

import pytest
import torch
from safetensors.torch import load_file, save_file

from qtool import api
from qtool.models.opening import open_pretrained
from tests.helpers import architectures, tiny

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

from qtool.models.transformers.stored_weights import StoredWeights  # noqa: E402

# The rotary frequencies are computed only as the module is built, as in most published code. A picture's
# tokens have an MLP of their own, as in CogVLM.
OWN_CODE = """
import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP


class TwoWayConfig(LlamaConfig):
    model_type = "two_way"


class Rotary(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.register_buffer("inv_freq", 100.0 ** -(torch.arange(0, size, 2) / size), persistent=False)

    def forward(self, x, position_ids):
        angles = (position_ids[..., None] * self.inv_freq).repeat(1, 1, 2)
        return angles.cos(), angles.sin()


class TwoWayMLP(nn.Module):
    sees_picture = False

    def __init__(self, config):
        super().__init__()
        self.text = LlamaMLP(config)
        self.picture = nn.Linear(config.hidden_size, config.hidden_size, bias=False)

    def forward(self, x):
        return self.picture(x) if self.sees_picture else self.text(x)


class TwoWayForCausalLM(LlamaForCausalLM):
    config_class = TwoWayConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.rotary_emb = Rotary(config.head_dim)
        self.model.layers[1].mlp = TwoWayMLP(config)
        self.post_init()
"""
IDS = torch.tensor([tiny.IDS[:32]])
CPU = torch.device("cpu")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = tmp_path / "float"
    folder.mkdir()
    (folder / "two_way.py").write_text(OWN_CODE)
    return architectures.add_tokenizer(folder)


@pytest.fixture
def model(folder):
    """The model as its authors would build it. Its weights and config are saved in the folder."""
    classes = runpy.run_path(str(folder / "two_way.py"), run_name=__name__)
    config = classes["TwoWayConfig"](**architectures.SIZES)
    model = architectures.randomize(classes["TwoWayForCausalLM"](config)).eval().requires_grad_(False)
    save_file(model.state_dict(), folder / "model.safetensors")
    auto_map = {"AutoConfig": "two_way.TwoWayConfig", "AutoModelForCausalLM": "two_way.TwoWayForCausalLM"}
    values = config.to_dict() | {"architectures": ["TwoWayForCausalLM"], "auto_map": auto_map}
    (folder / "config.json").write_text(json.dumps(values))
    return model


def test_a_buffer_that_only_the_constructor_computes_has_its_values(folder, model):
    opened = open_pretrained(folder, trust_remote_code=True)
    found = opened.skeleton(CPU).run(IDS, StoredWeights(opened, CPU))
    torch.testing.assert_close(found, model(IDS).logits, atol=1e-4, rtol=1e-4)


def test_channel_scales_do_not_change_what_a_picture_gets(folder, model, tmp_path):
    spec = {"linear:int8-gptq": {"groupsize": 32, "calibration_limit": 4, "calibration_seq_length": 128}}
    options = {"verify": False, "trust_remote_code": True}
    quantized = api.quantize(folder, spec, tmp_path / "quantized", **options)
    assert quantized.manifest["layers"]["model.layers.0.mlp.up_proj"]["scaled"]
    opened = open_pretrained(quantized.path, trust_remote_code=True)
    weights = StoredWeights(opened, CPU)

    model.model.layers[1].mlp.sees_picture = True
    expected = model(IDS).logits
    model.load_state_dict({name: weights.tensor(name) for name in load_file(folder / "model.safetensors")})
    assert (model(IDS).logits - expected).norm() < 0.03 * expected.norm()


def test_the_summarys_commands_allow_the_code_that_the_output_needs(qtool, folder, model):
    arguments = ["--quant", "int8", "--trust-remote-code", "--no-verify", "--json"]
    summary = qtool("quantize", folder, "-o", "out", *arguments).json["summary"]
    assert summary["serve_command"].endswith(" --trust-remote-code")
    assert qtool(*shlex.split(summary["next_command"])[1:], "--max-new-tokens", 1).code == 0

    plain = architectures.write(folder.with_name("plain"), "olmo2")
    assert "trust" not in str(qtool("quantize", plain, "-o", "other", *arguments).json["summary"])
