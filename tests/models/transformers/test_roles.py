"""What stays float is found by what the model's code does, with no table of families."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from qtool import api
from qtool.errors import InputError
from qtool.models.opening import open_pretrained
from tests.helpers import architectures

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

from qtool.models.transformers import roles  # noqa: E402
from tests.helpers import census  # noqa: E402

# This model has each expert as a module, as DeepSeek's own code has.
OWN_CODE = """
import torch
from torch import nn
from transformers import Olmo2Config, Olmo2ForCausalLM
from transformers.models.olmo2.modeling_olmo2 import Olmo2MLP


class ListedConfig(Olmo2Config):
    model_type = "listed"


class Router(nn.Linear):
    pass


class Mixture(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.gate = Router(config.hidden_size, 7, bias=False)
        self.experts = nn.ModuleList(Olmo2MLP(config) for _ in range(7))

    def forward(self, x):
        chosen = self.gate(x).argmax(-1)
        output = torch.zeros_like(x)
        for index in chosen.unique().tolist():
            output[chosen == index] = self.experts[index](x[chosen == index])
        return output


class ListedForCausalLM(Olmo2ForCausalLM):
    config_class = ListedConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.layers[1].mlp = Mixture(config)
        self.post_init()
"""


@pytest.mark.parametrize(
    ("model_type", "expected"),
    [
        (
            "qwen3_5_moe",
            {
                "layers.0.linear_attn.conv1d": roles.CONVOLUTION,
                "layers.0.linear_attn.in_proj_a": roles.GATE,
                "layers.0.linear_attn.in_proj_b": roles.GATE,
                "layers.0.mlp.gate": roles.ROUTER,
                "layers.0.mlp.shared_expert_gate": roles.GATE,
                "visual.blocks.0.attn.qkv": roles.NOT_FOR_TEXT,
            },
        ),
        ("deepseek_v32", {"layers.0.self_attn.indexer.wk": roles.INDEXER}),
        # This router has more rows than the block has experts.
        ("longcat_flash", {"layers.0.mlp.router.classifier": roles.ROUTER}),
        ("mamba", {"layers.0.mixer.A_log": roles.STATE}),
    ],
)
def test_each_role_is_found(model_type, expected, tmp_path):
    left_float = open_pretrained(census.write(tmp_path, model_type)).outline.left_float
    for ending, role in expected.items():
        assert [found for module, found in left_float.items() if module.endswith(ending)] == [role]


def test_an_extra_numbered_layer_is_passed_on_with_each_of_its_experts(tmp_path):
    folder = architectures.write(tmp_path / "float", "qwen3_moe", num_hidden_layers=3)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 2}))
    extra = {
        name: each for name, each in load_file(folder / "model.safetensors").items() if "layers.2." in name
    }

    left_float = open_pretrained(folder).outline.left_float
    matrices = {name.removesuffix(".weight") for name, tensor in extra.items() if tensor.dim() == 2}
    assert {module for module, role in left_float.items() if role == roles.NOT_LOADED} == matrices
    written = census.tensors_of(api.quantize(folder, census.ROUNDING, tmp_path / "out", verify=False).path)
    assert all(torch.equal(written[name], tensor) for name, tensor in extra.items())


def test_a_model_that_cannot_be_quantized_still_opens_and_runs(tmp_path):
    original = census.Original(census.write(tmp_path, "gpt2"))
    torch.testing.assert_close(census.qtool_logits(original.folder), original.logits)


def test_opening_leaves_what_transformers_shares_among_models_as_it_was(tmp_path):
    folder = census.write(tmp_path, "xlm")  # Its blocks hold the one instance of an activation.
    expected = census.Original(folder).logits
    open_pretrained(folder)
    assert torch.equal(census.Original(folder).logits, expected)


def test_a_cap_on_attention_is_kept(tmp_path):
    config = transformers.AutoConfig.for_model(
        "vaultgemma", **architectures.SIZES, attn_logit_softcapping=0.01
    )
    architectures.randomize(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(tmp_path)
    expected = census.Original(tmp_path).logits
    torch.testing.assert_close(census.qtool_logits(tmp_path), expected, atol=1e-4, rtol=1e-4)


def test_experts_that_are_modules_are_all_rounded_and_never_calibrated(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = architectures.write(tmp_path / "float", "olmo2")
    tensors = load_file(folder / "model.safetensors")
    for linear in ("gate_proj", "up_proj", "down_proj"):
        weight = tensors.pop(f"model.layers.1.mlp.{linear}.weight")
        tensors |= {f"model.layers.1.mlp.experts.{n}.{linear}.weight": weight.roll(n, 0) for n in range(7)}
    tensors["model.layers.1.mlp.gate.weight"] = torch.randn(7, 64)
    tensors["model.layers.1.mlp.experts.6.up_proj.weight"] *= 8
    save_file(tensors, folder / "model.safetensors")
    (folder / "listed.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "listed.ListedConfig", "AutoModelForCausalLM": "listed.ListedForCausalLM"}
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "listed", "architectures": ["ListedForCausalLM"], "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))

    written = api.quantize(folder, census.ROUNDING, tmp_path / "out", verify=False, trust_remote_code=True)
    # The probe's five tokens cannot reach all seven experts.
    assert len([module for module in written.manifest["layers"] if ".experts." in module]) == 7 * 3
    assert "model.layers.1.mlp.gate" not in written.manifest["layers"]
    with pytest.raises(InputError, match=r"each expert in model\.layers\.1\.mlp\.experts as a module"):
        api.quantize(folder, census.GPTQ, tmp_path / "other", dry_run=True, trust_remote_code=True)

    nvfp4 = {"linear:nvfp4": {"method": "rtn", "activations": "float"}}
    written = api.quantize(folder, nvfp4, tmp_path / "nvfp4", verify=False, trust_remote_code=True)
    stored = census.tensors_of(written.path)
    gate, up = (f"model.layers.1.mlp.experts.6.{part}_proj.weight_global_scale" for part in ("gate", "up"))
    assert stored[gate] == stored[up]


def test_a_folder_for_servers_keeps_the_parts_that_transformers_cannot_join(tmp_path):
    folder = census.write(tmp_path / "float", "olmo_hybrid")
    written = api.quantize(folder, census.ROUNDING, tmp_path / "out", verify=False)
    assert "model.layers.0.linear_attn.q_conv1d.weight" in census.tensors_of(written.path)
    assert any("conv1d.weight is stored in parts" in warning for warning in written.warnings)
    with pytest.raises(RuntimeError, match="conversion of the weights"):
        census.load(written.path)

    converted = api.export(written.path, output=tmp_path / "joined", consumer="transformers", verify=False)
    assert not any("in parts" in warning for warning in converted.warnings)
    found = census.logits_of(census.load(converted.path))
    torch.testing.assert_close(found, census.qtool_logits(written.path), atol=1e-3, rtol=1e-3)
