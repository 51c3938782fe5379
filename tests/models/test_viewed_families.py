"""The families that transformers' modules quantize, on qtool's own decoder. transformers is the judge."""

import functools
import json
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from qtool import api
from qtool.errors import InputError, UnavailableError
from qtool.kernels import Backend
from qtool.models.decoder import Decoder
from qtool.models.families import VIEWED_FAMILIES, read_config
from qtool.models.messages import decode_address, encode_address
from qtool.models.native import NativeModel, NoNativeViewError, native_view
from qtool.models.opening import open_address, open_for_running, open_pretrained
from qtool.runtime.runners.base import EagerRunner
from tests.helpers import families, quantized_sources, tiny, wrappers
from tests.helpers.distances import distance
from tests.helpers.quantizing import FEW

pytestmark = pytest.mark.slow

SECOND_PROMPT = tiny.IDS[::-1][:30]
INT4 = {"linear:int4": {"groupsize": 32}}
EVERY_NAME = {*families.NAMES, *families.OTHER_WRAPPERS}
_ALSO_IN_ANOTHER = {"qwen3_5", "qwen3_5_moe_text", "gemma4_text", "gemma4_text_k_eq_v", "ministral3", "lfm2"}


def usually(names, among):
    """Return all the names, of which only some are tested on every run."""
    return [pytest.param(name, marks=() if name in names else pytest.mark.thorough) for name in among]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Returns a family's folder, which no test may change."""
    return functools.cache(lambda name: families.write(tmp_path_factory.mktemp("source") / name, name))


def assert_matches(found, expected):
    assert_close(found, expected, atol=2e-3, rtol=0)


@torch.no_grad()
def check_runner(runner, judge):
    """Run a prompt and then single tokens, go back to two places, and start another prompt."""

    def expected(ids):
        return judge(input_ids=torch.tensor([ids]), use_cache=False).logits[0]

    first = expected(tiny.IDS)
    assert_matches(torch.cat(list(runner.every_logit(tiny.IDS[:50]))), first[:50])
    for position in range(50, 54):
        assert_matches(runner.advance([tiny.IDS[position]], position), first[position])
    for kept in (51, 20):
        assert_matches(runner.advance([7, 8], kept), expected([*tiny.IDS[:kept], 7, 8])[-1])
    assert_matches(torch.cat(list(runner.every_logit(SECOND_PROMPT))), expected(SECOND_PROMPT))


@pytest.mark.parametrize("name", usually(EVERY_NAME - _ALSO_IN_ANOTHER, sorted(EVERY_NAME)))
def test_a_float_model_has_transformers_logits(source, name):
    judge = families.load(source(name))
    for own_kernels in (False, True):
        check_runner(tiny.runner(source(name), own_kernels), judge)


@pytest.mark.parametrize("consumer", usually([None], [None, "transformers"]))
@pytest.mark.parametrize("name", usually(["gpt_oss", "qwen3_5_moe", "glm4"], families.NAMES))
def test_a_quantized_model_has_transformers_logits(tmp_path, source, name, consumer):
    """transformers cannot load every such folder, so it gets the floats that its own view of one means."""
    api.quantize(source(name), INT4, tmp_path / "out", consumer=consumer, verify=False)
    api.export(tmp_path / "out", output=tmp_path / "floats", format="hf", verify=False)
    judge = families.load(tmp_path / "floats")
    runner = tiny.runner(tmp_path / "out")
    check_runner(runner, judge)
    assert tiny.kl(families.logits(source(name)), torch.cat(list(runner.every_logit(tiny.IDS)))) > 1e-4


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["granitemoe", "glm4_moe", "qwen3_5_moe", "lfm2", "gemma4", "olmo3", "glm4"])
def test_a_calibrated_model_has_transformers_logits(tmp_path, source, name):
    """Its channel scales are folded into norms, routers and biases."""
    spec = {"linear:int4-gptq": FEW | {"groupsize": 32}, "embedding": {"bitwidth": 8}}
    api.quantize(source(name), spec, tmp_path / "out", verify=False)
    api.export(tmp_path / "out", output=tmp_path / "floats", format="hf", verify=False)
    assert_matches(tiny.logits(tmp_path / "out"), families.logits(tmp_path / "floats"))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("granitemoe", {"consumer": "vllm"}),
        ("mixtral", {"consumer": "sglang"}),
        ("gpt_oss", {"consumer": "vllm"}),
        ("mistral3_ministral3", {"consumer": "vllm"}),
        ("olmo3", {"consumer": "tgi"}),
        ("olmo3", {"format": "awq"}),
        ("glm4", {"format": "gptq"}),
        ("glm4", {"consumer": "tensorrt-llm"}),
    ],
)
def test_a_folder_for_a_server_runs(tmp_path, name, options):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}  # Servers' kernels take these.
    source = families.write(tmp_path / "m", name, torch.float16, **sizes)
    spec = {"linear:int4": {"groupsize": 128, "symmetric": options.get("format") != "awq"}}
    api.export(source, spec, tmp_path / "out", verify=False, **options)
    api.export(tmp_path / "out", output=tmp_path / "floats", format="hf", dtype="float32", verify=False)
    view = NativeModel(tmp_path / "out", torch.float32)
    assert view.schemes
    runner = EagerRunner(Decoder(view, Backend(torch.device("cpu"), torch.float32, False), len(tiny.IDS)))
    assert_matches(torch.cat(list(runner.every_logit(tiny.IDS))), families.logits(tmp_path / "floats"))


@pytest.mark.parametrize("name", usually(["granitemoe", "mixtral", "gemma4", "mistral3"], families.NAMES))
def test_a_model_that_transformers_saves_again_is_the_same(tmp_path, source, name):
    """It then has the config's newest spellings, and the tensors' names are those of its modules."""
    families.load(source(name)).save_pretrained(tmp_path, save_original_format=False)
    assert NativeModel(tmp_path).config == NativeModel(source(name)).config
    assert tiny.logits(tmp_path).equal(tiny.logits(source(name)))
    check_outer_names(open_pretrained(tmp_path))


@pytest.mark.parametrize("family", VIEWED_FAMILIES)
def test_an_absent_setting_has_transformers_default(family):
    from transformers import AutoConfig

    sizes = {"vocab_size": 512, "hidden_size": 2048, "intermediate_size": 4096, "num_attention_heads": 32}
    stated = sizes | {"model_type": family, "num_hidden_layers": 12}
    with_defaults = json.loads(AutoConfig.for_model(**stated).to_json_string())
    assert len(with_defaults) > 15
    assert read_config(stated) == read_config(with_defaults)


def check_outer_names(outer):
    view = native_view(outer)
    for module, linear in outer.outline.linears.items():
        parts = view.modules_of(module)
        assert sum(view.outline.linears[part].shape[0] for part in parts) == linear.shape[0], module
        assert torch.cat([view.matrix(part) for part in parts]).equal(outer.matrix(module)), module


@pytest.mark.parametrize("name", usually(["granitemoe", "qwen3_5_moe", "glm4"], families.NAMES))
def test_each_linear_of_a_plan_is_the_same_matrix_in_the_view(source, name):
    outer = open_pretrained(source(name))
    check_outer_names(outer)
    view = native_view(outer)
    assert view.takes_images == (name in families.WRAPPERS)
    assert view.parameters() == outer.parameters()
    assert open_address(decode_address(encode_address(view.address))).outline == view.outline


@pytest.mark.parametrize("name", usually(["qwen3_5"], ["qwen3_5", "gemma4", "mistral3_ministral3"]))
def test_the_text_part_of_a_wrapper_has_a_view_too(source, name):
    outer = open_pretrained(source(name), text_only=True)
    check_outer_names(outer)
    assert not native_view(outer).takes_images


def test_gpt_oss_runs_from_mxfp4(tmp_path):
    folder = quantized_sources.gpt_oss_in_mxfp4(tmp_path / "m")
    api.export(folder, output=tmp_path / "floats", format="hf", dtype="float32", verify=False)
    found = api.load(folder, dtype="float32").runner.every_logit(tiny.IDS)
    assert isinstance(open_for_running(folder), NativeModel)
    expected = families.logits(tmp_path / "floats")
    assert_matches(tiny.logits(folder), expected)
    assert distance(torch.cat(list(found)), expected) < 0.02  # The CPU kernels round each input to int8.


@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_5_moe"])
def test_experts_run_from_block_fp8_whether_apart_or_fused(tmp_path, name):
    folder = families.write(tmp_path / "m", name)
    values = quantized_sources.to_block_fp8(folder, (32, 32))
    floats = tiny.edit(families.write(tmp_path / "floats", name), lambda tensors: tensors.update(values))
    assert_matches(tiny.logits(folder), families.logits(floats))


def test_ministral_3_runs_from_fp8_with_a_scale_for_each_tensor(tmp_path):
    """Its activations are rounded too, so it is only near the weights that it means."""
    values = {}

    def quantize(tensors):
        for name in [name for name in tensors if name.startswith("language_model") and "_proj." in name]:
            scale = tensors[name].abs().max() / 448
            tensors[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = scale
            tensors[name.replace(".weight", ".activation_scale")] = torch.tensor(0.1)
            values[name] = tensors[name].float() * scale

    folder = tiny.edit(families.write(tmp_path / "m", "mistral3_ministral3"), quantize)
    settings = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    tiny.configure(folder, quantization_config=settings)
    floats = families.write(tmp_path / "floats", "mistral3_ministral3")
    expected = families.logits(tiny.edit(floats, lambda tensors: tensors.update(values)))
    assert 0 < tiny.kl(expected, tiny.logits(folder)) < 0.05


def test_gemma_4_may_hold_the_keys_of_blocks_that_borrow_theirs(tmp_path, source):
    def add(tensors):
        for leaf in ("k_proj", "v_proj", "k_norm"):
            name = f"model.layers.0.self_attn.{leaf}.weight"
            tensors[name.replace(".0.", ".3.")] = tensors[name].clone()

    folder = tiny.edit(families.write(tmp_path / "m", "gemma4_text"), add)
    assert tiny.logits(folder).equal(tiny.logits(source("gemma4_text")))


def test_gemma_3_names_its_tower_among_what_stays_float(tmp_path):
    model = NativeModel(wrappers.write(tmp_path / "m", "gemma3"))
    assert any("vision_tower" in module for module in model.outline.left_float)
    assert not model.decoder_only().outline.left_float


def test_a_model_for_one_file_passes_on_only_what_text_reaches(source):
    whole = open_pretrained(source("gemma4"))
    model = open_address(whole.decoder_only().address)
    assert any("vision_tower" in name for name in whole.outline.copied)
    assert not any("vision" in name for name in [*model.outline.copied, *model.outline.left_float])
    assert "model.language_model.embed_tokens_per_layer.weight" in model.outline.tensor_shapes


def test_a_states_decay_is_not_rounded_to_the_models_dtype(source):
    name = "model.layers.0.linear_attn.A_log"
    narrow = NativeModel(source("qwen3_5"), torch.bfloat16).checkpoint
    assert narrow["model.norm.weight"].dtype == torch.bfloat16
    assert narrow[name].equal(NativeModel(source("qwen3_5")).checkpoint[name])


def test_running_needs_no_transformers_and_quantizing_says_that_it_does(qtool, source, monkeypatch):
    folder = source("qwen3_5_moe")
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert qtool("generate", folder, "--prompt", "a", "--max-new-tokens", 2).code == 0
    with pytest.raises(UnavailableError, match=r"Quantizing.*qwen3_5_moe.*qtool\[transformers\]"):
        api.quantize(folder, INT4, Path("out"))


_GEMMA4_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
}


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("gemma4_text_k_eq_v", _GEMMA4_EXPERTS, "enable_moe_block"),
        ("gemma4_text_k_eq_v", {"per_layer_config": {"0": {"head_dim": 16}}}, "per_layer_config"),
        ("granitemoe", {"hidden_act": "gelu"}, "the hidden_act 'gelu'"),
        ("mistral3", {"model_type": "qwen2"}, "a mistral3 around a qwen2"),
    ],
)
def test_what_the_decoder_lacks_is_named_and_left_to_transformers(tmp_path, name, changes, cause):
    folder = families.write(tmp_path / "m", name, **changes)
    with pytest.raises(NoNativeViewError, match=cause):
        native_view(open_for_running(folder))
    assert_matches(torch.cat(list(api.load(folder).runner.every_logit(tiny.IDS))), families.logits(folder))


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("mixtral", {"num_experts_per_tok": 7}, "only 6 experts"),
        ("mixtral", {"layer_types": ["full_attention", "sliding_attention"]}, "only some layers"),
        ("glm4_moe", {"n_group": 5}, "n_group must divide"),
        ("qwen3_5_text", {"linear_num_key_heads": 3}, "linear_num_key_heads"),
        ("lfm2", {"layer_types": ["conv", "sliding_attention", "conv"]}, "full_attention or conv"),
        ("gemma4_text", {"num_kv_shared_layers": 3}, "num_kv_shared_layers"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "bidirectional"),
        ("olmo3", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, "for all layers"),
    ],
)
def test_a_config_that_means_no_model_of_the_decoders_is_refused(name, changes, cause):
    with pytest.raises(InputError, match=cause):
        read_config(families.config_of(name, **changes))


@pytest.mark.parametrize("opener", [open_for_running, open_pretrained])
def test_olmo_3s_yarn_is_not_left_to_transformers_to_ignore(tmp_path, opener):
    folder = families.write(tmp_path / "m", "olmo3")
    config = json.loads((folder / "config.json").read_text())
    yarn = config.pop("rope_scaling") | {"rope_theta": config.pop("rope_theta")}
    (folder / "config.json").write_text(json.dumps(config | {"rope_parameters": yarn}))
    with pytest.raises(InputError, match="which transformers would ignore"):
        opener(folder)

    mended = {"full_attention": yarn, "sliding_attention": {"rope_theta": yarn["rope_theta"]}}
    (folder / "config.json").write_text(json.dumps(config | {"rope_parameters": mended}))
    assert native_view(opener(folder)).config == read_config(families.config_of("olmo3"))


def test_fused_experts_must_have_the_configs_shape_and_no_second_copy(tmp_path):
    folder = families.write(tmp_path / "m", "granitemoe")
    with pytest.raises(InputError, match=r"input_linear\.weight .* is \[6, 128, 128\], not \[4, 128, 128\]"):
        NativeModel(tiny.configure(folder, num_local_experts=4))
    second = {"model.layers.0.block_sparse_moe.experts.0.up_proj.weight": torch.ones(64, 128)}
    tiny.edit(tiny.configure(folder, num_local_experts=6), lambda tensors: tensors.update(second))
    with pytest.raises(InputError, match="holds both"):
        NativeModel(folder)
