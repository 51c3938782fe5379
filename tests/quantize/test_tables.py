"""GPTQ on the embedding and the head."""

import pytest
import torch

from qtool import api
from qtool.models.native import NativeModel
from qtool.quantize.auto.float_pass import float_pass
from tests.helpers import architectures, tiny

pytestmark = pytest.mark.slow

TABLE = {"bitwidth": 4, "groupsize": 32}
SOLVED = TABLE | {"method": "gptq", "calibration_limit": 4, "calibration_seq_length": 128}


def tied_model(folder):
    """As in a real model, a few channels dominate the head's input, and no token is nearly certain."""
    model = tiny.write(folder, tie_word_embeddings=True)

    def change(tensors):
        tensors["model.norm.weight"].mul_(0.05)[::16] *= 25

    tiny.edit(model, change)
    return model


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.thorough)])
def test_a_tied_table_is_solved_for_the_head_and_stays_one(tmp_path, devices):
    model = tied_model(tmp_path / "m")
    rounded = api.quantize(model, {"embedding": TABLE}, tmp_path / "rounded", verify=False)
    solved = api.quantize(model, {"embedding": SOLVED}, tmp_path / "solved", verify=False, devices=devices)
    assert "lm_head.weight" not in NativeModel(solved.path).checkpoint

    # The embedding's share of the loss is left out, by giving each head the float model's inputs.
    original = NativeModel(model)
    [x] = float_pass(original, [tiny.IDS], device=torch.device("cpu"), scratch=None).head_inputs()
    heads = [NativeModel(each.path).matrix("lm_head").dequantize() for each in (rounded, solved)]
    before, after = (tiny.kl(tiny.transformers_logits(model), x @ head.T) for head in heads)
    assert after < 0.4 * before


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
def test_the_heads_inputs_give_transformers_logits(tmp_path, family):
    from qtool.models.opening import open_pretrained

    source = architectures.write(tmp_path / "m", family)
    model = open_pretrained(source)
    [x] = float_pass(model, [tiny.IDS], device=torch.device("cpu"), scratch=None).head_inputs()
    scaling = model.checkpoint.config.get("logits_scaling", 1)
    logits = x @ model.matrix("lm_head").T / scaling
    torch.testing.assert_close(logits, tiny.transformers_logits(source), atol=1e-3, rtol=1e-3)
