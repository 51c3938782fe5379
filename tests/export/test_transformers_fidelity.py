"""The KL check of the models that only transformers' modules run, with transformers as its judge."""

from collections import Counter

import pytest
import torch

from qtool import api
from qtool.checkpoint.reader import Checkpoint
from qtool.export.fidelity import held_out
from qtool.export.fidelity.measure import measure
from qtool.export.fidelity.rounding import rounding_for
from qtool.models.opening import open_pretrained
from qtool.system.progress import silent
from tests.helpers import architectures, tiny

pytestmark = pytest.mark.slow
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def uneven_passages(monkeypatch):
    """The passages need padding, and their logits come in several lots and parts."""
    passages = [tiny.IDS[:30], tiny.IDS[30:35], tiny.IDS[35:]]
    monkeypatch.setattr(held_out, "sequences", lambda model: passages)
    monkeypatch.setattr("qtool.export.fidelity.measured_pass.HEAD_PRODUCTS_AT_ONCE", 40 * 512)
    monkeypatch.setattr("qtool.export.fidelity.measured_pass._LOGITS_AT_ONCE", 25 * 512)
    return passages


@torch.no_grad()
def logits_of(model, passages):
    return torch.cat([model(torch.tensor([ids])).logits[0] for ids in passages])


@pytest.mark.parametrize(
    "family, changes",
    [
        ("granitemoe", {"logits_scaling": 0.25}),
        ("gemma4_text", {"final_logit_softcapping": 1.0}),
        pytest.param("qwen3_5_moe_text", {}, marks=pytest.mark.thorough),
    ],
)
def test_the_kl_is_the_one_that_transformers_finds(tmp_path, uneven_passages, family, changes):
    source = architectures.write(tmp_path / "m", family, **changes)
    spec = {"linear:int4": {"groupsize": 32}, "embedding": {"bitwidth": 8}}
    written = api.export(source, spec, tmp_path / "out", format="hf")
    expected = logits_of(tiny.transformers_model(source), uneven_passages)
    found = logits_of(tiny.transformers_model(written.path), uneven_passages)
    agreement = float((expected.argmax(-1) == found.argmax(-1)).float().mean())
    assert written.verification["tokens"] == len(expected)
    assert written.verification["kl"] == pytest.approx(tiny.kl(expected, found), rel=2e-3)
    assert written.verification["top1_agreement"] == pytest.approx(agreement, abs=1e-3)


def test_rounded_activations_count_and_each_matrix_is_read_once(tmp_path, uneven_passages, monkeypatch):
    source = architectures.write(tmp_path / "m", "olmo2")
    written = api.quantize(source, {"linear:fp8": {}}, tmp_path / "out")
    expected = logits_of(tiny.transformers_model(source), uneven_passages)
    found = logits_of(tiny.transformers_model(written.path), uneven_passages)
    assert written.verification["kl"] == pytest.approx(tiny.kl(expected, found), rel=0.1)
    assert written.verification["weights_kl"] < 0.8 * written.verification["kl"]

    model = open_pretrained(written.path)
    assert rounding_for("compressed-tensors", model)
    reads = Counter()
    read = Checkpoint.__getitem__
    monkeypatch.setattr(
        Checkpoint, "__getitem__", lambda self, name: reads.update([name]) or read(self, name)
    )
    steps = []
    measure(model, None, rounding=None, device=CPU, progress=lambda task, *step: steps.append(step))
    assert {reads[name] for name in model.checkpoint.schemes} == {1}
    assert steps == [(0, 2), (1, 2), (2, 2)]


def test_the_peak_inside_an_expert_is_found_and_is_not_the_paddings(tmp_path, uneven_passages):
    def enlarge(tensors):
        for name, tensor in tensors.items():
            if ".layers.1." in name and name.endswith(("gate_proj.weight", "up_proj.weight")):
                tensor.mul_(400)
            elif ".layers.1." in name and name.endswith("down_proj.weight"):
                tensor.div_(1000)

    source = tiny.edit(architectures.write(tmp_path / "m", "qwen3_moe"), enlarge)
    judge = tiny.transformers_model(source)
    peaks = []

    def watch(experts, arguments):
        hidden, chosen, _ = arguments
        gate, up = torch.einsum("tkoi,ti->tko", experts.gate_up_proj[chosen], hidden).chunk(2, -1)
        peaks.append(float((experts.act_fn(gate) * up).abs().max()))

    judge.model.layers[1].mlp.experts.register_forward_pre_hook(watch)
    logits_of(judge, uneven_passages)
    measured = measure(open_pretrained(source), None, rounding=None, device=CPU, progress=silent)
    assert measured.peak == pytest.approx(max(peaks), rel=1e-4)
    assert measured.peak_module.startswith("model.layers.1.mlp.experts.")
