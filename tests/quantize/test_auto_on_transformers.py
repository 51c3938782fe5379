"""linear:auto on the models that only transformers' modules run."""

import json
from pathlib import Path

import pytest
import torch

from qtool.models.native import NativeModel
from qtool.models.opening import open_pretrained
from qtool.quantize.auto import sensitivity
from qtool.quantize.auto.gradients import gradient_at_logits
from qtool.quantize.methods import rtn
from qtool.spec import Scheme
from qtool.system.progress import silent
from tests.helpers import architectures, tiny
from tests.helpers.sensitivity import predicted_kl

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
SEQUENCES = torch.randint(3, tiny.TOKENS, (6, 48), generator=torch.Generator().manual_seed(2)).tolist()
INT4 = Scheme(bits=4, groupsize=32)


def units_of(model):
    outline = model.outline
    return [tuple(group.rows_by_module) for group in (outline.embedding, *outline.groups, outline.head)]


def test_a_llama_has_the_same_losses_on_both_kinds_of_modules(tmp_path):
    from qtool.models.transformers.model import TransformersModel

    folder = architectures.write(tmp_path / "m", "llama")
    native = NativeModel(folder)
    expected, found = (
        predicted_kl(model, units_of(native), INT4, SEQUENCES, "gptq")
        for model in (native, TransformersModel(folder))
    )
    assert found == pytest.approx(expected, rel=0.1)


# Gemma 4's later blocks read the keys and values of earlier ones, where their gradients meet.
@pytest.mark.parametrize("family", ["gemma4_text", pytest.param("qwen3_5_text", marks=pytest.mark.thorough)])
def test_the_gradients_are_those_of_one_backward_pass_in_transformers(tmp_path, family):
    from qtool.quantize.auto.transformers_gradients import TransformersGradients

    source = architectures.write(tmp_path / "m", family)
    whole = tiny.transformers_model(source)
    outputs = {}
    for name, module in whole.named_modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(lambda _, x, output, name=name: outputs.update({name: output}))
    logits = whole(torch.tensor(SEQUENCES[:1]), use_cache=False).logits[0]
    at_logits = gradient_at_logits(logits.detach(), torch.Generator().manual_seed(0))

    model = open_pretrained(source)
    found = list(TransformersGradients(model, SEQUENCES[:1], device=CPU, scratch=None).groups(silent, 0))
    assert len(found) == len(model.outline.groups)
    for each in found:
        for module, gradient in each.group.split(each.gradients[0]).items():
            [expected] = torch.autograd.grad(logits, outputs[module], at_logits, retain_graph=True)
            assert (gradient - expected[0]).norm() < 1e-3 * expected.norm(), module


def test_the_prediction_for_experts_is_the_divergence_that_transformers_finds(tmp_path):
    source, changed = (architectures.write(tmp_path / name, "qwen3_moe") for name in "ab")
    model = open_pretrained(source)
    unit = tuple(module for module in model.outline.linears if ".1.mlp.experts." in module)
    rounded = {f"{module}.weight": rtn.solve(model.matrix(module), INT4).dequantize() for module in unit}
    tiny.edit(changed, lambda tensors: tensors.update(rounded))
    with torch.no_grad():
        logits = [tiny.transformers_model(each)(torch.tensor(SEQUENCES)).logits for each in (source, changed)]

    losses = predicted_kl(model, [unit], INT4, SEQUENCES)
    assert losses[unit] == pytest.approx(tiny.kl(*(each.flatten(0, 1) for each in logits)), rel=0.3)


@pytest.mark.parametrize(("consumer", "units"), [((), 1), (("--for", "vllm"), 2)])
def test_experts_get_one_scheme_and_the_recorded_spec_repeats_the_choice(
    qtool, tmp_path, monkeypatch, consumer, units
):
    """transformers reads all of a model's experts by one scheme, and vLLM each block's."""
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128, "num_experts": 3}
    source = architectures.write(tmp_path / "m", "qwen3_5_moe_text", **sizes)
    measure = sensitivity.measure
    seen = []

    def watched(model, units, *rest, **keywords):
        seen.extend(units)
        return measure(model, units, *rest, **keywords)

    monkeypatch.setattr(sensitivity, "measure", watched)
    spec = {
        "linear:auto": {"bits": 5.5, "method": "rtn", "calibration_limit": 4, "calibration_seq_length": 48}
    }
    command = ("quantize", source, *consumer, "--no-verify", "--json", "--quant")
    recorded = qtool(*command, spec, "-o", "a").json["manifest"]["spec"]
    assert sum(".experts." in unit[0] for unit in seen) == units

    schemes = open_pretrained(Path("a")).schemes
    assert len(set(schemes.values())) > 1
    assert all(len({schemes[module] for module in unit}) == 1 for unit in seen)
    assert "experts.0" not in json.dumps(recorded)
    assert qtool(*command, recorded, "-o", "b").code == 0
    assert open_pretrained(Path("b")).schemes == schemes
