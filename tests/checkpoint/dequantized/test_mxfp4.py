"""gpt-oss's experts in MXFP4, judged against transformers' own dequantization."""

import pytest
import torch

from qtool.checkpoint.reader import Checkpoint
from qtool.errors import InputError
from tests.helpers import tiny
from tests.helpers.quantized_sources import config_of, gpt_oss_in_mxfp4, tensors_in

DOWN = "model.layers.1.mlp.experts.down_proj"


@pytest.fixture
def source(tmp_path):
    return gpt_oss_in_mxfp4(tmp_path / "source")


@pytest.mark.slow
def test_it_becomes_the_float_model_that_transformers_makes_of_it(qtool, source):
    from transformers import AutoModelForCausalLM, Mxfp4Config

    theirs = AutoModelForCausalLM.from_pretrained(source, quantization_config=Mxfp4Config(dequantize=True))
    expected = theirs.state_dict()
    assert qtool("export", source, "--format", "hf", "-o", "out").code == 0
    written = tensors_in("out")
    assert written.keys() == expected.keys()
    for name, values in expected.items():
        assert written[name].equal(values), name
    assert "quantization_config" not in config_of("out")


@pytest.mark.slow
def test_it_keeps_its_codes_unless_it_is_quantized_again(source):
    kept = Checkpoint(source, keep_names=True)
    floats = Checkpoint(source, torch.float32, keep_names=True, dequantize=True)
    experts = DOWN.rpartition(".")[0]
    gate_up = floats[f"{experts}.gate_up_proj"][4].T
    for linear, expected in {"gate": gate_up[0::2], "up": gate_up[1::2], "down": floats[DOWN][4].T}.items():
        weight = kept[f"{experts}.4.{linear}_proj.weight"]
        assert str(weight.scheme) == "mxfp4" and weight.dequantize().equal(expected)
    tiny.edit(source, lambda tensors: tensors[f"{DOWN}_scales"].fill_(255))
    with pytest.raises(InputError, match="NaN"):
        Checkpoint(source, keep_names=True)[f"{experts}.0.down_proj.weight"]


@pytest.mark.parametrize(
    "damage, cause",
    [
        (lambda tensors: tensors.pop(f"{DOWN}_scales"), f"lacks {DOWN}_scales"),
        (lambda tensors: tensors.update({f"{DOWN}_scales": torch.ones(6, 64, 3)}), r"not U8 \[6, 64, 3\]"),
        (lambda tensors: tensors[f"{DOWN}_scales"].fill_(255), "a scale that is NaN"),
    ],
)
def test_what_cannot_be_read_exactly_is_refused(source, damage, cause):
    with pytest.raises(InputError, match=cause):
        Checkpoint(tiny.edit(source, damage), keep_names=True, dequantize=True)[DOWN]
