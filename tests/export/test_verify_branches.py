"""The check of single branches, which must see a fault that a few calls of the whole model would miss."""

import shutil

import pytest
import torch

from qtool import api
from qtool.errors import CheckError
from qtool.export.verify import branches
from qtool.export.verify.branches import check_branches
from qtool.models.native import NativeModel
from tests.helpers import families, going_back, tiny


def decoder_of(folder):
    return tiny.runner(folder, own_kernels=True, capacity=going_back.CAPACITY).decoder


@pytest.mark.thorough
@pytest.mark.parametrize("quant", ["int4", "fp8"])
@pytest.mark.parametrize("name", families.TEXT_MODELS)
def test_the_kernels_rounding_raises_no_alarm(tmp_path, name, quant):
    source = families.write(tmp_path / "tiny", name, torch.bfloat16)
    folder = api.quantize(source, quant, tmp_path / "quantized", max_kl=None).path
    check_branches(NativeModel(folder), decoder_of(folder))


@pytest.mark.slow
def test_one_broken_expert_of_many_is_named(tmp_path):
    folder = families.write(tmp_path / "tiny", "qwen3_moe", num_experts=64, num_experts_per_tok=6)
    model = NativeModel(folder)
    check_branches(model, decoder_of(folder))
    name = "model.layers.1.mlp.experts.37.up_proj.weight"
    broken = tiny.edit(shutil.copytree(folder, tmp_path / "broken"), lambda tensors: tensors[name].zero_())
    with pytest.raises(CheckError, match=r"model\.layers\.1\.mlp, on the tokens of expert 37,"):
        check_branches(model, decoder_of(broken))


def test_an_expert_passes_though_most_of_its_tokens_were_tipped_by_ties():
    gates = torch.eye(4).repeat(6, 1)
    trial = branches._trial_of_experts("mlp", torch.zeros(len(gates), 8), gates)
    by_row = torch.ones(len(trial.x))
    by_row[[0, 1, 2, -1]] = 0.01
    suspects = [name for name, distance in trial.summarize(by_row).items() if distance > branches.LIMIT]
    assert suspects == ["mlp, on the tokens of expert 3,"]


def test_a_window_of_another_length_is_named(tmp_path):
    folder = going_back.write(tmp_path / "tiny", "olmo3")
    model = NativeModel(folder)
    check_branches(model, decoder_of(folder))
    wider = tiny.configure(shutil.copytree(folder, tmp_path / "wider"), sliding_window=12)
    with pytest.raises(CheckError, match=r"the window of model\.layers\.0"):
        check_branches(model, decoder_of(wider))


@pytest.mark.parametrize("name", ["qwen3_5_text", "lfm2"])
def test_a_state_that_is_lost_between_calls_is_named(tmp_path, monkeypatch, name):
    folder = families.write(tmp_path / "tiny", name)
    model = NativeModel(folder)
    decoder = decoder_of(folder)
    check_branches(model, decoder)
    forward = type(decoder.branches).forward

    def forgetting(self, x, step, states):
        states[0].zero_()
        return forward(self, x, step, states)

    monkeypatch.setattr(type(decoder.branches), "forward", forgetting)
    with pytest.raises(CheckError, match=r"the state of model\.layers\.0"):
        check_branches(model, decoder)
