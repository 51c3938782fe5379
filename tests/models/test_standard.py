"""A block that differs from the usual one runs as it is described, or is refused."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from qtool.errors import InputError
from qtool.export.gguf import architecture
from qtool.kernels import selftest
from qtool.models import families
from qtool.models.cache import RecurrentState
from qtool.models.decoder import backend_for
from qtool.models.mixers import GatedMlp
from qtool.models.native import NativeModel
from qtool.models.standard import Target, first_unsupported
from qtool.models.structure import transformer_block
from tests.helpers import tiny

IDS = tiny.IDS[:8]


class DoubledMlp(GatedMlp):
    output_group = None

    def forward(self, *arguments, **options):
        return 2 * super().forward(*arguments, **options)


def doubled_mlp(attention, mlp):
    return [attention, replace(mlp, mixer=DoubledMlp(**vars(mlp.mixer)))]


def mlp_norm_eps(attention, mlp):
    return [attention, replace(mlp, norm=replace(mlp.norm, eps=1.0))]


def head_norm_eps(attention, mlp):
    mixer = attention.mixer
    mixer = replace(mixer, q_norm=replace(mixer.q_norm, eps=1.0), k_norm=replace(mixer.k_norm, eps=1.0))
    return [replace(attention, mixer=mixer), mlp]


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("qwen") / "model", "qwen3", num_hidden_layers=1)


def change_blocks(monkeypatch, change):
    usual = families.FAMILIES["qwen3"]

    def block(config, index):
        return change(*transformer_block(config, index))

    monkeypatch.setitem(families.FAMILIES, "qwen3", lambda fields: replace(usual(fields), block=block))


@pytest.mark.parametrize("change", [doubled_mlp, mlp_norm_eps, head_norm_eps])
def test_a_subclass_or_another_eps_runs_as_described(qwen, monkeypatch, change):
    judge = tiny.transformers_model(qwen).requires_grad_(False)
    [layer] = judge.model.layers
    if change is doubled_mlp:
        layer.mlp.down_proj.weight *= 2
    elif change is mlp_norm_eps:
        layer.post_attention_layernorm.variance_epsilon = 1.0
    else:
        layer.self_attn.q_norm.variance_epsilon = 1.0
        layer.self_attn.k_norm.variance_epsilon = 1.0
    change_blocks(monkeypatch, change)
    expected = judge(torch.tensor([IDS])).logits[0]
    assert_close(tiny.logits(qwen, IDS, own_kernels=True), expected, atol=2e-3, rtol=0)
    obstacles = {first_unsupported(NativeModel(qwen).config, target) for target in Target}
    assert obstacles == {"the DoubledMlp mixer" if change is doubled_mlp else None}


def test_a_mixer_that_changes_its_last_product_cannot_have_the_stream_added_to_it(qwen, monkeypatch):
    change_blocks(monkeypatch, doubled_mlp)
    monkeypatch.delattr(DoubledMlp, "output_group")
    with pytest.raises(TypeError, match="`output_group` must be None"):
        tiny.logits(qwen, IDS)


@pytest.mark.parametrize("change", [lambda attention, mlp: [mlp, attention], mlp_norm_eps, head_norm_eps])
def test_a_gguf_refuses_blocks_that_its_metadata_would_not_describe(qwen, monkeypatch, change):
    change_blocks(monkeypatch, change)
    with pytest.raises(InputError, match="blocks of its own"):
        architecture.check(NativeModel(qwen).config, tied=False)


def test_head_norms_that_the_ops_cannot_apply_are_refused(qwen):
    attention, _ = transformer_block(NativeModel(qwen).config, 0)
    for k_norm in (None, replace(attention.mixer.k_norm, eps=1.0)):
        with pytest.raises(ValueError, match="with one eps"):
            replace(attention.mixer, k_norm=k_norm)


@pytest.mark.parametrize(("recurrent", "state"), [(True, torch.zeros(1)), (False, RecurrentState())])
def test_a_state_must_agree_with_whether_its_mixer_is_recurrent(qwen, monkeypatch, recurrent, state):
    monkeypatch.setattr(GatedMlp, "recurrent", recurrent)
    monkeypatch.setattr(GatedMlp, "state", lambda *_, **__: state)
    with pytest.raises(TypeError, match="GatedMlp must be a RecurrentState"):
        tiny.runner(qwen)


def test_attention_of_a_lone_sequence_is_self_tested_only_where_it_can_run(qwen, tmp_path, monkeypatch):
    forms = []
    monkeypatch.setattr(selftest, "check_ops", lambda ops, dtype, device, form: forms.append(form))
    long_rope = tiny.family(tmp_path / "phi", "phi3")
    for folder, self_contained in [(qwen, False), (qwen, True), (long_rope, False)]:
        backend_for(NativeModel(folder), torch.device("cpu"), self_contained=self_contained)
    assert [form.lone_sequences for form in forms] == [False, True, True]
