"""A recurrent mixer and its family, defined wholly here, go through all of qtool.

The judge is `plain_logits`, which shares no code with qtool, on weights that `safetensors` reads.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F
from torch.testing import assert_close

from qtool import api
from qtool.models import families
from qtool.models.branch import Branch, Norm
from qtool.models.cache import RecurrentState
from qtool.models.linears import InputGroup, LinearInfo, Role
from qtool.models.mixers import Mixer
from qtool.models.structure import stream_norm, transformer_block
from qtool.runtime.runners.base import EagerRunner
from tests.helpers import tiny
from tests.helpers.quantizing import FEW, GPTQ

WIDTH = 64
RESIDUAL_SCALE = 0.5


@dataclass(frozen=True)
class MovingAverage(Mixer):
    """h = d * h + (1 - d) * write(x) with d = sigmoid(decay + 2), and then out(tanh(read(h)))."""

    name: str
    block: int
    norm: Norm
    squashes_output: bool
    recurrent = True

    @cached_property
    def input_groups(self):
        def linears(name, shape):
            return (LinearInfo(f"{self.name}.{name}", shape, Role.OTHER, self.block),)

        return (
            self.norm.feeding("write", linears("write", (WIDTH, self.norm.width))),
            InputGroup("read", linears("read", (2 * WIDTH, WIDTH)), producer=f"{self.name}.write"),
            InputGroup("out", linears("out", (self.norm.width, 2 * WIDTH))),
        )

    @property
    def output_group(self):
        return None if self.squashes_output else self.input_groups[-1]

    def tensors(self):
        return {f"{self.name}.decay.bias": (WIDTH,)}

    def state(self, parameters, backend, capacity, slots):
        return RecurrentState(torch.zeros(slots, WIDTH, device=backend.device))

    def forward(self, x, step, *, state, parameters, linear, ops):
        write, read, out = self.input_groups
        decay = (parameters[f"{self.name}.decay.bias"] + 2).sigmoid()
        averages = []
        for span, rows in zip(step.spans, step.split(linear(write, x)), strict=True):
            [kept] = state[span.slot]
            average = kept.clone()
            for row in rows:
                average = decay * average + (1 - decay) * row
                averages.append(average)
            kept.copy_(average.detach())
        output = linear(out, linear(read, torch.stack(averages)).tanh())
        return output.tanh() if self.squashes_output else output


def toy_block(config, index):
    """Block 0 has only the moving average. Block 1 has an MLP before it."""
    norm = stream_norm(config, f"model.layers.{index}.average_norm")
    mixer = MovingAverage(f"model.layers.{index}.average", index, norm, squashes_output=index == 1)
    average = Branch(norm, mixer, residual_scale=RESIDUAL_SCALE)
    _, mlp = transformer_block(config, index)
    return [mlp, average] if index else [average]


def plain_logits(folder, ids):
    weights = {}
    for shard in folder.glob("*.safetensors"):
        weights |= load_file(shard)

    def project(name, x):
        return x @ weights[f"{name}.weight"].T

    def normalize(name, x):
        return F.rms_norm(x, x.shape[1:], weights[f"{name}.weight"], eps=1e-5)

    def average(block, x):
        # The recurrence is unrolled: token t sees token s with the weight (1 - d) * d^(t - s).
        decay = (weights[f"{block}.average.decay.bias"] + 2).sigmoid()
        age = (torch.arange(len(x))[:, None] - torch.arange(len(x)))[..., None]
        shares = torch.where(age >= 0, (1 - decay) * decay**age, 0)
        written = project(f"{block}.average.write", normalize(f"{block}.average_norm", x))
        read = project(f"{block}.average.read", (shares * written).sum(1))
        return project(f"{block}.average.out", read.tanh())

    x = weights["model.embed_tokens.weight"][ids]
    x = x + RESIDUAL_SCALE * average("model.layers.0", x)
    normed = normalize("model.layers.1.post_attention_layernorm", x)
    gate = F.silu(project("model.layers.1.mlp.gate_proj", normed))
    x = x + project("model.layers.1.mlp.down_proj", gate * project("model.layers.1.mlp.up_proj", normed))
    x = x + RESIDUAL_SCALE * average("model.layers.1", x).tanh()
    return project("lm_head", normalize("model.norm", x))


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(
            families.FAMILIES, "toy", lambda fields: replace(families.llama(fields), block=toy_block)
        )
        yield tiny.write(tmp_path_factory.mktemp("toy") / "float", "toy")


@pytest.fixture(scope="module")
def quantized(toy):
    return api.quantize(toy, GPTQ, toy.with_name("gptq"))


@pytest.fixture(scope="module")
def dequantized(toy, quantized):
    return api.export(quantized.path, output=toy.with_name("dequantized"), format="hf").path


@pytest.mark.slow
def test_gptq_solves_every_group_and_the_kl_check_measures_it(toy, quantized, dequantized):
    layers = quantized.manifest["layers"]
    assert len(layers) == 2 * 3 + 3
    assert {layer["method"] for layer in layers.values()} == {"gptq"}
    assert layers["model.layers.0.average.read"]["scaled"]
    assert not layers["model.layers.0.average.out"]["scaled"]

    rounded = api.quantize(toy, {"linear:int4": {}}, toy.with_name("rounded"))
    kl = quantized.manifest["verification"]["kl"]
    assert 0 < kl < rounded.manifest["verification"]["kl"]
    assert 0.5 * kl < tiny.kl(plain_logits(toy, tiny.IDS), plain_logits(dequantized, tiny.IDS)) < 3 * kl


@pytest.mark.slow
def test_auto_measures_its_groups(toy):
    written = api.quantize(toy, {"linear:auto": {"bits": 6, **FEW}}, toy.with_name("auto"))
    assert len({layer["scheme"] for layer in written.manifest["layers"].values()}) > 1


def test_the_saved_model_runs_with_a_notice_and_goes_back(quantized, dequantized):
    loaded = api.load(quantized.path)
    assert any("MovingAverage mixer" in warning for warning in loaded.warnings)
    expected = plain_logits(dequantized, tiny.IDS)
    runner = tiny.runner(quantized.path)
    for start, end in [(0, 20), (20, 21), (21, 22), (21, 30), (25, 26), (7, 40), (39, 40), (0, 1)]:
        assert_close(runner.advance_to_cpu(tiny.IDS[start:end], start), expected[end - 1], atol=1e-3, rtol=0)
        assert tiny.kl(expected[end - 1], loaded.runner.advance_to_cpu(tiny.IDS[start:end], start)) < 1e-3


def test_each_sample_of_a_prompt_starts_from_the_same_state(toy):
    loaded = api.load(toy)
    ids = loaded.tokenizer.encode("The keeper wrote")
    expected = []
    for _ in range(6):
        expected.append(int(plain_logits(toy, ids + expected)[-1, : tiny.TOKENS].argmax()))
    answer = api.generate(loaded, "The keeper wrote", max_new_tokens=6, num_samples=3, temperature=1, top_k=1)
    assert [sample.tokens for sample in answer.samples] == [expected] * 3


def test_truncating_falls_back_to_a_snapshot_and_spares_the_other_slots(toy):
    runner = EagerRunner(tiny.runner(toy).decoder, slots=2)
    cache = runner.cache
    runner.run(cache.step({0: tiny.IDS[:9], 1: tiny.IDS[30:35]}))
    for index in (9, 10, 11):
        runner.run(cache.step({0: [tiny.IDS[index]]}))
    assert cache.truncate(0, 12) == 12
    assert cache.truncate(0, 11) == 9
    logits = runner.run(cache.step({1: [tiny.IDS[35]], 0: [tiny.IDS[9]]}))
    assert_close(logits[0], plain_logits(toy, tiny.IDS[30:36])[-1], atol=1e-3, rtol=0)
    assert_close(logits[1], plain_logits(toy, tiny.IDS[:10])[-1], atol=1e-3, rtol=0)
    assert cache.truncate(0, 8) == 0


def test_a_step_that_was_interrupted_leaves_no_trace(toy):
    runner = tiny.runner(toy)
    runner.advance_to_cpu(tiny.IDS[:9], 0)
    runner.advance_to_cpu(tiny.IDS[9:10], 9)
    with runner.decoder.branches[1].register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        runner.advance_to_cpu(tiny.IDS[10:11], 10)
    assert_close(
        runner.advance_to_cpu(tiny.IDS[10:11], 10), plain_logits(toy, tiny.IDS[:11])[-1], atol=1e-3, rtol=0
    )


@pytest.mark.parametrize(
    "options", [["so"], ["pte"], ["gguf"], ["compressed-tensors", "--tensor-parallel", 2]]
)
def test_what_cannot_run_it_refuses_before_any_work(qtool, toy, monkeypatch, options):
    monkeypatch.setattr(MovingAverage, "forward", lambda *_, **__: pytest.fail("the model was run"))
    cause = "no GGUF of a toy model" if options == ["gguf"] else "MovingAverage mixer"
    qtool("export", toy, "--quant", GPTQ, "--format", *options).refused(2, cause)
