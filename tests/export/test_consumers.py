"""--for, and what each format's consumers get without it."""

import json
import re
import shlex
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from qtool.formats.consumers import CONSUMERS, serve_command
from qtool.formats.manifest import describe_kl
from tests.helpers import consumer_tables, tiny

FEW = {"calibration_limit": 8, "calibration_seq_length": 64}
SIZES = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32}
OWN_HEAD = {"linear:int8": {}, "head": {"bitwidth": 8}}
V_APART = {"linear:int4": {}, "overrides": [{"match": "*.v_proj", "use": {"linear:int8": {}}}]}
BLOCK_APART = {"linear:int4": {}, "overrides": [{"match": "*.0.*", "use": {"linear:int8": {}}}]}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It has sizes that servers' kernels take."""
    return tiny.write(tmp_path_factory.mktemp("served") / "tiny", dtype=torch.bfloat16, **SIZES)


def planned(qtool, model, spec, *options):
    return qtool("export", model, "--quant", spec, *options, "--dry-run", "--json")


def config_of(folder):
    return json.loads(Path(folder, "config.json").read_text())


@pytest.mark.parametrize(
    "name, ending",
    [
        ("vllm", "-compressed-tensors"),
        ("SGLang", "-compressed-tensors"),
        ("tgi", "-compressed-tensors"),
        ("transformers", "-compressed-tensors"),
        ("tensorrt-llm", "-modelopt"),
        ("llama.cpp", ".gguf"),
        ("ollama", ".gguf"),
        pytest.param("executorch", ".pte", marks=pytest.mark.slow),
    ],
)
def test_a_consumer_picks_its_format(qtool, model, name, ending):
    plan = planned(qtool, model, "gptq", "--for", name).json
    assert plan["path"].endswith(ending) and plan["consumer"] == name.lower()


@pytest.mark.parametrize(
    "options, words",
    [
        (["--for", "vlm"], "Did you mean 'vllm'?"),
        (["--for", "mlx-lm", "--format", "gguf"], "mlx-lm does not load the gguf format"),
        (["--for", "tgi", "--format", "modelopt"], "TGI does not load the modelopt format"),
        (["--for", "llama.cpp", "-o", "model.so"], "It loads: gguf"),
    ],
)
def test_a_consumer_or_a_format_that_cannot_be_is_refused(qtool, model, options, words):
    planned(qtool, model, "int4", *options).refused(2, words)


@pytest.mark.slow
@pytest.mark.parametrize(
    "spec, options, words",
    [
        ("a8w4dq", ["--for", "vllm"], "asymmetric int8 activations"),
        ({"linear:w4a8-awq": {"groupsize": 32}}, ["--for", "vllm"], "in groups of 32"),
        ("w4a8-awq", ["--for", "vllm", "--dtype", "fp16"], "bfloat16"),
        ({"linear:hqq": {"symmetric": False}}, ["--for", "vllm", "--format", "gptq"], "zero points"),
        ("int3-gptq", ["--for", "vllm", "--format", "gptq"], "int3"),
        (V_APART, ["--for", "vllm"], "which it fuses"),
        ({"linear:gptq": {"groupsize": 128}}, ["--for", "vllm", "--tensor-parallel", 2], "64 columns"),
        ("fp8", ["--for", "vllm", "--tensor-parallel", 2], None),
        (BLOCK_APART, ["--for", "vllm"], None),
        ({"linear:fp8": {"activations": "dynamic"}}, ["--for", "sglang", "--format", "modelopt"], "dynamic"),
        ({"linear:hqq": {"symmetric": False}}, ["--for", "tgi"], "zero points"),
        ("int3", ["--for", "tgi"], "int3"),
        (BLOCK_APART, ["--for", "tgi"], "beside"),
        (OWN_HEAD, ["--for", "tgi"], "a quantized head"),
        ({"linear:auto": {"bits": 5}}, ["--for", "tgi"], "mix of schemes"),
        ({"linear:int4": {"groupsize": 32}}, ["--for", "tensorrt-llm"], "in groups of 32"),
        ("w8a8", ["--for", "tensorrt-llm"], "int8 activations"),
        ("fp8", ["--for", "ollama"], "FP8"),
        ("a8w4dq", ["--for", "transformers"], None),
    ],
)
def test_a_plan_is_held_to_the_table_and_a_refusal_offers_one_that_passes(qtool, model, spec, options, words):
    if words is None:
        assert not planned(qtool, model, spec, *options).json["warnings"]
        return
    result = qtool("export", model, "--quant", spec, *options)
    result.refused(2, words)
    assert "Quantizing" not in result.err and not list(Path().iterdir())
    offered = re.search(r"--quant '(.*?)'", result.err)[1]
    assert planned(qtool, model, offered, *options).code == 0


def test_a_matrix_that_marlin_refuses_is_not_planned_for_tgi(qtool, tmp_path):
    model = tiny.write(tmp_path / "m", hidden_size=192, head_dim=48, intermediate_size=256)
    planned(qtool, model, "gptq", "--for", "tgi").refused(2, "192 x 192", "linear:fp8")


@pytest.mark.slow
def test_a_quantized_checkpoint_is_held_to_the_table_too(qtool, model):
    assert qtool("quantize", model, "--quant", "a8w4dq", "-o", "own").code == 0
    qtool("export", "own", "--for", "vllm").refused(2, "vLLM cannot run", "Export the float model")


def test_without_a_named_consumer_an_output_goes_to_one_that_runs_it(qtool, model):
    plan = planned(qtool, model, "a8w4dq", "--format", "compressed-tensors").json
    assert plan["consumer"] == "transformers" and "vLLM cannot run" in plan["warnings"][0]


@pytest.mark.slow
@pytest.mark.parametrize("key", ["linear:int4-awq", "linear:hqq"])
def test_the_gptq_format_is_symmetric_by_default(qtool, model, key):
    spec = {key: FEW if "awq" in key else {}}
    result = qtool("export", model, "--quant", spec, "--format", "gptq", "-o", "out", "--json").json
    settings = config_of("out")["quantization_config"]
    assert settings["sym"] and settings["checkpoint_format"] == "gptq"
    assert result["consumer"] == "vllm" and not result["warnings"]
    zeros = load_file("out/model-00002-of-00004.safetensors")["model.layers.0.mlp.up_proj.qzeros"]
    assert zeros.eq(0x77777777).all()  # TGI adds one to each, which gives the middle of the range.


@pytest.mark.slow
@pytest.mark.parametrize(
    "spec, options, recipe",
    [
        ("awq", ["--for", "vllm"], "int4-awq-g128-asym"),
        ("awq", ["--for", "tgi"], "int4-awq-g128"),
        ("gptq", ["--for", "tensorrt-llm", "--tensor-parallel", 2], "int4-gptq-g64"),
        ("fp8", ["--for", "sglang", "--format", "modelopt"], "fp8-channel-act-fp8-static"),
    ],
)
def test_options_that_were_left_out_suit_the_consumer(qtool, model, spec, options, recipe):
    assert set(planned(qtool, model, spec, *options).json["plan"].values()) == {recipe}


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma2", "gemma3_text"])
def test_gemmas_head_stays_tied_or_is_refused(qtool, tmp_path, family):
    model = tiny.family(tmp_path / "m", family, **SIZES)
    with_head = {"linear:int4-gptq": FEW | {"node_type": "*"}}
    for spec in (OWN_HEAD, with_head, "mobile"):
        for format in ("compressed-tensors", "hf"):
            planned(qtool, model, spec, "--format", format).refused(2, "SGLang", "Keep them tied")
        planned(qtool, model, spec, "--for", "sglang").refused(2, "whose head is not its embedding")
        assert planned(qtool, model, spec, "--for", "transformers").code == 0
    qtool("quantize", model, "--quant", OWN_HEAD).refused(2, "Keep them tied")

    one_scheme = {"linear:int8": {}, "embedding": {}}
    assert qtool("export", model, "--quant", one_scheme, "--for", "sglang", "-o", "out").code == 0
    names = json.loads(Path("out/model.safetensors.index.json").read_text())["weight_map"]
    assert config_of("out")["tie_word_embeddings"] and not any("lm_head" in name for name in names)


@pytest.mark.slow
def test_q4_0_keeps_a_tied_model_tied(qtool, tmp_path):
    model = tiny.write(tmp_path / "m", tie_word_embeddings=True)
    plan = planned(qtool, model, "Q4_0", "--for", "llama.cpp").json["plan"]
    assert plan["model.embed_tokens"] == plan["lm_head"] == "int8-g32"


@pytest.mark.slow
def test_fused_linears_share_modelopts_tensor_wide_scales(qtool, model):
    spec = {"linear:w4a8-awq": FEW}
    assert qtool("export", model, "--quant", spec, "--format", "modelopt", "-o", "out").code == 0
    tensors = load_file("out/model-00002-of-00004.safetensors")
    for group in (["self_attn.q", "self_attn.k", "self_attn.v"], ["mlp.gate", "mlp.up"]):
        modules = [f"model.layers.0.{name}_proj" for name in group]
        [shared] = {float(tensors[f"{module}.weight_scale_2"]) for module in modules}
        assert len({float(tensors[f"{module}.input_scale"]) for module in modules}) == 1

        # The kernel divides each weight by that scale, and the result must be within FP8's range.
        peak = max(8 * float(tensors[f"{module}.weight_scale"].abs().max()) for module in modules)
        assert peak / shared == pytest.approx(448)


@pytest.mark.slow
def test_a_folder_for_two_ranks_is_a_plain_one_whose_groups_they_can_split(qtool, model):
    options = ["--format", "modelopt", "--tensor-parallel", 2, "-o", "out"]
    result = qtool("export", model, "--quant", "linear:int4", *options)
    assert result.code == 0, result.err
    assert result.err.rstrip().endswith("trtllm-serve ./out --tp_size 2")
    assert Path("out/model.safetensors.index.json").exists() and not list(Path("out").glob("rank*"))
    tensors = load_file("out/model-00002-of-00004.safetensors")
    assert tensors["model.layers.0.self_attn.o_proj.weight_scale"].shape == (128, 2)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_quantize_folder_loads_in_transformers_or_does_not_look_as_if_it_would(qtool, tmp_path):
    model = tiny.family(tmp_path / "m", "qwen2")
    assert qtool("quantize", model, "--quant", "int8", "-o", "plain").code == 0
    assert_close(tiny.transformers_logits("plain"), tiny.logits(Path("plain")), atol=2e-3, rtol=0)

    result = qtool("quantize", model, "--quant", "q8_0", "-o", "own", "--json").json
    assert result["consumer"] is None and "library_name: qtool" in Path("own/README.md").read_text()
    assert config_of("own")["quantization_config"]["quant_method"] == "qtool"
    with pytest.raises(OSError, match="no file named"):
        tiny.transformers_model("own")
    assert qtool("export", "own", "--for", "transformers", "-o", "out").code == 0
    assert_close(tiny.transformers_logits("out"), tiny.logits(Path("own")), atol=2e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("command", [["quantize"], ["export", "--format", "gptq"]])
def test_the_model_card_gives_the_kl_and_no_private_name(qtool, model, text, command):
    private = text.rename(text.with_name("acme-support-tickets.txt"))
    options = ["--quant", {"linear:gptq": FEW}, "--calibration", private, "-o", "out", "--json"]
    kl = qtool(*command, model, *options).json["verification"]["kl"]
    card = Path("out/README.md").read_text()
    assert f"{kl:.3g}" in card and describe_kl(kl) in card
    assert "acme" not in card and str(model.parent) not in card


@pytest.mark.parametrize("name", sorted(CONSUMERS.keys() - {"ollama"}))
def test_a_command_takes_any_path_as_one_argument(name):
    assert "./-my model's $HOME" in shlex.split(serve_command(CONSUMERS[name], Path("-my model's $HOME")))


def test_ollamas_command_writes_a_modelfile_that_names_the_file(shell):
    (shell.folder / "my models").mkdir()
    command = serve_command(CONSUMERS["ollama"], Path("my models/It's Q4.gguf"))
    result = shell(f"ollama() {{ printf '%s|' \"$@\"; }}; {command}")
    assert result.out == "create|it-s-q4|-f|./my models/It's Q4.gguf.Modelfile|run|it-s-q4|"
    assert (shell.folder / "my models/It's Q4.gguf.Modelfile").read_text() == 'FROM "./It\'s Q4.gguf"\n'


def test_the_docs_tables_are_current():
    page = consumer_tables.PAGE.read_text()
    assert page == consumer_tables.current_page(), "Run: python -m tests.helpers.consumer_tables"


def test_a_folder_of_floats_claims_no_quantization(qtool, model):
    result = qtool("export", model, "--format", "compressed-tensors", "-o", "out", "--json")
    assert result.json["warnings"] == []
    assert "quantization_config" not in config_of("out")
