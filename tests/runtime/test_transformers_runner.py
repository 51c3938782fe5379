"""The runner on transformers' modules, judged by the model that transformers itself loads."""

import json

import pytest
import torch
import transformers

from qtool import api
from qtool.models.opening import open_pretrained
from qtool.models.transformers.caching import CacheAbilities
from qtool.runtime.loading import open_model
from tests.helpers import architectures, tiny

pytestmark = pytest.mark.slow

IDS = tiny.IDS[:40]
INT8 = {"linear:int8": {"groupsize": 32}, "embedding": {"bitwidth": 8}}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "factor": 16.0,
    "original_max_position_embeddings": 16,
    "short_factor": [1.0] * 8,
    "long_factor": [4.0] * 8,
}


@pytest.fixture(autouse=True)
def on_transformers(monkeypatch):
    """qtool's own decoder would run some of these families. Here they stand for their relatives."""
    monkeypatch.setattr("qtool.runtime.loading.open_for_running", open_pretrained)


def write(folder, config, auto_class=transformers.AutoModelForCausalLM):
    model = architectures.randomize(auto_class.from_config(config)).eval()
    model.save_pretrained(folder)
    architectures.add_tokenizer(folder)
    return model


def mamba(folder):
    sizes = {"vocab_size": 512, "hidden_size": 64, "num_hidden_layers": 2, "eos_token_id": tiny.END}
    return write(folder, transformers.MambaConfig(**sizes))


def with_a_tower(folder):
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Idefics3Config(
        text_config=architectures.SIZES | {"model_type": "llama"},
        vision_config=tower | {"image_size": 32, "patch_size": 8},
        image_token_id=511,
        pad_token_id=None,
    )
    return write(folder, config, transformers.AutoModelForImageTextToText)


def of_family(family, **changes):
    return lambda folder: tiny.transformers_model(architectures.write(folder, family, **changes))


MODELS = {
    "window and fused experts": of_family("gpt_oss"),
    "gated deltanet": of_family("qwen3_5_text"),
    "mamba": mamba,
    "shared keys": of_family("gemma4_text", final_logit_softcapping=1.0),
    "tower": with_a_tower,
}


@torch.no_grad()
def logits_of(judge, ids):
    return judge(input_ids=torch.tensor([ids]), use_cache=False).logits[0]


def assert_close(found, expected, tolerance=2e-4):
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance * float(expected.abs().max()))


def every_logit(runner, ids, start=0):
    return torch.cat(list(runner.every_logit(ids[start:], start)))


def count_tokens(runner):
    """Return a list that gets the number of tokens in each run of the model."""
    counts = []
    embedding = runner._sequence.skeleton.model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda module, arguments: counts.append(arguments[0].numel()))
    return counts


@pytest.mark.parametrize(
    "kind",
    [
        "window and fused experts",
        "gated deltanet",
        "mamba",
        pytest.param("shared keys", marks=pytest.mark.thorough),
        pytest.param("tower", marks=pytest.mark.thorough),
    ],
)
def test_going_on_and_going_back_give_transformers_logits_and_text(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("qtool.runtime.runners.transformers.LOGITS_CHUNK", 16)
    judge = MODELS[kind](tmp_path)
    loaded = api.load(tmp_path)
    runner = loaded.runner
    expected = logits_of(judge, IDS)
    assert_close(every_logit(runner, IDS), expected)
    # The first of these goes back from beyond the window, and the last from within it.
    for start, length in [(30, 36), (0, 7), (3, 20)]:
        changed = IDS[:start] + tiny.IDS[-(length - start) :] if start else IDS[:length]
        assert_close(every_logit(runner, changed, start), logits_of(judge, changed)[start:])

    prompt = loaded.tokenizer.encode("Once upon a time")
    greedy = judge.generate(
        torch.tensor([prompt]), max_new_tokens=12, do_sample=False, suppress_tokens=list(range(500, 512))
    )
    counts = count_tokens(runner)
    first, second = (api.generate(loaded, "Once upon a time", max_new_tokens=12).samples[0] for _ in range(2))
    assert first.tokens == second.tokens == greedy[0, len(prompt) :].tolist()
    assert counts[1:12] == [1] * 11


def test_a_cache_is_cropped_where_it_can_be_and_an_interrupted_one_is_dropped(tmp_path):
    judge = of_family("olmo2")(tmp_path)
    runner = open_model(tmp_path).load(64)
    expected = logits_of(judge, IDS)
    counts = count_tokens(runner)
    runner.advance(IDS, 0)
    assert_close(every_logit(runner, IDS, 30), expected[30:])
    assert counts == [40, 10]

    def interrupt(module, arguments):
        raise KeyboardInterrupt

    hook = runner._sequence.skeleton.model.model.layers[1].register_forward_pre_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        runner.advance(IDS[20:25], 20)
    hook.remove()
    assert_close(every_logit(runner, IDS, 20), expected[20:])


def test_a_model_whose_cache_is_wrong_runs_without_one_and_says_so(tmp_path, monkeypatch):
    judge = of_family("olmo2")(tmp_path)
    update = transformers.cache_utils.DynamicLayer.update

    def forgetful(self, *arguments, **keywords):
        if self.is_initialized:
            self.values = self.values * 0.9
        return update(self, *arguments, **keywords)

    monkeypatch.setattr(transformers.cache_utils.DynamicLayer, "update", forgetful)
    loaded = api.load(tmp_path)
    assert loaded.runner._sequence.abilities == CacheAbilities()
    assert any("no working cache" in warning for warning in loaded.warnings)
    loaded.runner.advance(IDS[:-1], 0)
    assert_close(loaded.runner.advance(IDS[-1:], len(IDS) - 1), logits_of(judge, IDS)[-1])


def test_long_rope_follows_the_whole_sequences_length(tmp_path, monkeypatch):
    monkeypatch.setattr("qtool.runtime.runners.transformers.LOGITS_CHUNK", 8)
    judge = of_family("olmo2", rope_parameters=LONG_ROPE)(tmp_path)
    runner = open_model(tmp_path).load(64)
    assert_close(every_logit(runner, IDS), logits_of(judge, IDS))
    assert_close(runner.advance(IDS[15:16], 15), logits_of(judge, IDS[:16])[-1])
    assert_close(runner.advance(IDS[16:17], 16), logits_of(judge, IDS[:17])[-1])


def test_quantized_experts_stay_packed_and_outlive_their_folder(tmp_path):
    source = architectures.write(tmp_path / "m", "granitemoe", tie_word_embeddings=True)
    dequantized = api.export(source, INT8, tmp_path / "out", format="hf", verify=False).path
    loaded = api.load(source, quant=INT8)
    assert_close(every_logit(loaded.runner, IDS), tiny.transformers_logits(dequantized, IDS), tolerance=1e-3)
    held = loaded.runner._sequence.weights._matrices
    assert {matrix.packed.bits for name, matrix in held.items() if "router" not in name} == {8}
    assert held["lm_head.weight"] is held["model.embed_tokens.weight"]


def test_activations_are_rounded_as_the_scheme_says(tmp_path):
    source = architectures.write(tmp_path / "m", "olmo2")
    folder = api.quantize(source, {"linear:fp8": {}}, tmp_path / "out", verify=False).path
    dequantized = api.export(folder, None, tmp_path / "floats", format="hf", verify=False).path
    expected = tiny.transformers_logits(folder, IDS)
    found = every_logit(open_model(folder).load(64), IDS)
    assert tiny.kl(expected, found) < 0.3 * tiny.kl(expected, tiny.transformers_logits(dequantized, IDS))


def test_the_commands_run_it_and_record_the_slower_path(qtool, tmp_path):
    source = architectures.write(tmp_path / "m", "olmo2")
    folder = api.quantize(source, {"linear:int8": {}}, tmp_path / "out", verify=False).path
    text = tmp_path / "text.txt"
    text.write_text(tiny.prose()[:100])
    ids = api.load(source).tokenizer.encode(text.read_text())
    original, quantized = (tiny.transformers_logits(each, ids[:-1]) for each in (source, folder))

    result = qtool("eval", folder, "--text", text, "--reference", source, "--json")
    scores = json.loads(result.out)
    loss = torch.nn.functional.cross_entropy(quantized, torch.tensor(ids[1:]))
    assert scores["perplexity"] == pytest.approx(float(loss.exp()), rel=1e-3)
    assert scores["kl"] == pytest.approx(tiny.kl(original, quantized), rel=0.05)
    assert scores["kernels"][0] == "transformers"
    assert "slower" in result.err

    timed = qtool("bench", folder, "--prompt-tokens", 4, "--new-tokens", 2, "--repeats", 1, "--json")
    assert json.loads(timed.out)["kernels"][0] == "transformers"
    assert json.loads(qtool("inspect", folder, "--json").out)["family"] == "olmo2"
