"""Models that transformers' modules quantize and qtool's own decoder runs, through the command line."""

import functools
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from qtool import api
from qtool.export.fidelity import held_out
from qtool.export.fidelity.measure import measure
from qtool.models.native import native_view
from qtool.models.opening import open_pretrained
from qtool.quantize.resume import Journal
from qtool.system.progress import silent
from tests.helpers import architectures, families, tiny

pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

thorough = pytest.mark.thorough
FEW = {"calibration_limit": 4, "calibration_seq_length": 64}
INT4 = {"linear:int4": {"groupsize": 32}}
GPTQ = {"linear:int4-gptq": FEW | {"groupsize": 32}}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Return a function that gives a family's tiny checkpoint, which is written only once."""
    root = tmp_path_factory.mktemp("families")

    @functools.cache
    def written(name):
        # llama.cpp runs Gated DeltaNet only if its keys are as wide as its values.
        changes = {"linear_key_head_dim": 32} if name.startswith("qwen3_5") else {}
        return families.write(root / name, name, **changes)

    return written


@pytest.fixture(autouse=True)
def short_held_out_text(monkeypatch):
    """Two passages of different lengths, each longer than a window."""
    whole = held_out.sequences
    monkeypatch.setattr(held_out, "sequences", lambda model: [whole(model)[0][:30], whole(model)[1][:21]])


def in_ci(names, *sample):
    return [name if name in sample else pytest.param(name, marks=thorough) for name in names]


def with_override(spec, match, use):
    return spec | {"overrides": [{"match": match, "use": use}]}


@pytest.mark.parametrize("name", in_ci(families.NAMES, "gpt_oss", "qwen3_5_moe", "gemma4"))
def test_the_measured_pass_of_a_view_gives_transformers_logits(source, name):
    model = open_pretrained(source(name))
    view = native_view(model)
    measured = measure(view, model, rounding=None, device=torch.device("cpu"), progress=silent)
    assert measured.kl < 1e-5 and measured.top1_agreement == 1
    assert all(map(view.modules_of, model.outline.linears))


def test_a_decoder_that_strays_from_transformers_fails_the_export(qtool, source, monkeypatch):
    arguments = ["export", source("mixtral"), "--quant", "int8", "--max-kl", 0.01, "-o"]
    monkeypatch.setattr("qtool.kernels.reference.combine", lambda y, routes, **_: y[::2])
    qtool(*arguments, "m.gguf").refused(4, "over --max-kl")
    assert qtool(*arguments, "folder", "--format", "hf").code == 0


@pytest.mark.parametrize(
    ("name", "spec"),
    [
        ("qwen3_5_moe", INT4),
        pytest.param("granitemoe", GPTQ, marks=thorough),
        pytest.param("gpt_oss", {"linear:a8w4dq": {"groupsize": 32}}, marks=thorough),
        pytest.param("glm4", "mobile", marks=thorough),
        pytest.param("gemma4", "int8", marks=thorough),
    ],
)
def test_a_model_that_is_quantized_to_run_has_the_kl_of_its_folder(source, tmp_path, name, spec):
    loaded = api.load(source(name), quant=spec)
    folder = api.quantize(source(name), spec, tmp_path / "folder")
    assert "transformers" not in loaded.runner.kernels
    assert loaded.manifest["verification"] == pytest.approx(folder.verification, rel=0.05)
    assert not [kind for kind in loaded.manifest.get("left_float", {}) if "tower" in kind]
    found = torch.cat(list(loaded.runner.every_logit(tiny.IDS)))
    assert tiny.kl(tiny.logits(folder.path), found) < 0.2 * folder.verification["kl"] + 1e-3


@thorough
@pytest.mark.parametrize(("name", "suffix"), [("qwen3_5_moe", "so"), ("gemma4", "pt2")])
def test_a_wrapper_becomes_an_artifact_of_its_text_model_and_resumes(
    qtool, source, monkeypatch, name, suffix
):
    arguments = ["export", source(name), "--quant", GPTQ, "-o", f"m.{suffix}", "--json"]
    planned = qtool(*arguments, "--dry-run").json

    def interrupt(journal, ranks, done, *rest, record=Journal.record):
        record(journal, ranks, done, *rest)
        if done == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "record", interrupt)
        assert qtool(*arguments).code == 130
    result = qtool(*arguments)
    assert "after 1 of" in result.err
    written = result.json
    assert written["size_bytes"] == pytest.approx(planned["estimated_bytes"], rel=0.25)
    assert written["manifest"]["artifact"]["family"] == f"{name}_text"
    assert any("takes text and no images" in warning for warning in written["warnings"])
    assert not [kind for kind in written["manifest"]["left_float"] if "tower" in kind]

    folder = api.quantize(source(name), GPTQ, "folder", verify=False).path
    found = torch.cat(list(api.load(Path(f"m.{suffix}")).runner.every_logit(tiny.IDS)))
    assert tiny.kl(tiny.logits(folder), found) < 0.02


@pytest.mark.parametrize("spec", [[], ["--quant", "int8"]])
def test_a_file_warns_of_the_tower_unless_only_text_is_asked_for(qtool, source, spec):
    arguments = ["export", source("mistral3"), *spec, "--dry-run", "--json"]
    assert "takes text and no images" in str(qtool(*arguments).json["warnings"])
    assert not qtool(*arguments, "--text-only").json["warnings"]


@thorough
@pytest.mark.parametrize("format", ["so", "gguf"])
@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_5_moe", "glm4", "gemma4"])
def test_every_preset_is_planned_or_refused_with_a_spec_that_fits(qtool, source, monkeypatch, name, format):
    arguments = ["export", source(name), "--format", format, "--device", "cpu", "--dry-run", "--quant"]
    for preset in ("desktop", "mobile", "cuda", "int4", "int8", "fp8", "gptq", "q4_0"):
        result = qtool(*arguments, preset)
        if result.code:
            assert (format, preset) in [("gguf", "fp8"), ("gguf", "mobile")], result.err
            assert qtool(*arguments, result.err.split("--quant '")[1].split("'")[0]).code == 0


def test_a_plan_for_a_wrapper_is_held_to_the_stacking_of_experts(qtool, source):
    def plan(match):
        spec = with_override(INT4, match, {"linear:int8": {}})
        return qtool("export", source("qwen3_5_moe"), "--quant", spec, "--dry-run", "--json")

    first = "model.language_model.layers.0.mlp.experts.0.gate_proj"
    plan("*.experts.3.*").refused(2, "different schemes among", first)
    planned = plan("*.experts.*.down_proj").json
    assert planned["plan"]["model.language_model.layers.0.mlp.experts.*.down_proj"] == "int8-channel"
    assert "router" in planned["left_float"]


def test_a_formats_limits_reach_linears_that_are_stored_stacked(qtool, source):
    spec = with_override(INT4, "*.gate_up_proj", {"linear:int4": {"symmetric": False}})
    result = qtool("export", source("glm4"), "--quant", spec, "-o", "m.pte")
    result.refused(2, "zero points", "model.layers.0.mlp.gate_up_proj")


@thorough
@pytest.mark.parametrize("name", ["qwen3_5_moe", "glm4"])
def test_linear_auto_meets_the_size_of_the_file(qtool, source, name):
    def export(spec, *options):
        return qtool("export", source(name), "--quant", spec, "-o", "m.gguf", "--json", *options).json

    narrow, wide = (export({f"linear:int{bits}": {"groupsize": 32}}, "--dry-run") for bits in (4, 8))
    size = (narrow["estimated_bytes"] + 3 * wide["estimated_bytes"]) // 4
    written = export({"linear:auto": FEW | {"size": f"{size // 1024}KiB"}})
    assert narrow["estimated_bytes"] < written["size_bytes"] <= size
    assert len({layer["scheme"] for layer in written["manifest"]["layers"].values()}) > 1


@pytest.mark.parametrize(
    ("name", "arguments", "words"),
    [
        ("mixtral", ["export", "--quant", INT4 | {"kv_cache": {}}], "Leave 'kv_cache' out"),
        (
            "glm4",
            ["export", "--quant", INT4, "--tensor-parallel", 2],
            "give the number of ranks to the server",
        ),
        ("lfm2", ["generate", "--prompt", "a", "--tensor-parallel", 2], "a short convolution"),
        ("olmo3", ["bench", "--quant", GPTQ, "--tensor-parallel", 2], "Leave out --tensor-parallel"),
        (
            "mixtral",
            ["export", "--quant", GPTQ, "-o", "m.pte"],
            "routed experts, which this model has. Write a .so",
        ),
        ("qwen3_5_text", ["export", "--quant", GPTQ, "-o", "m.pte"], ".pte does not support Gated DeltaNet"),
    ],
)
def test_what_cannot_work_is_refused_before_any_work(qtool, source, monkeypatch, name, arguments, words):
    monkeypatch.delattr("qtool.api.pipeline.run_job")
    command, *options = arguments
    qtool(command, source(name), *options).refused(2, words)


def test_a_config_that_the_decoder_lacks_runs_on_transformers_and_is_no_file(qtool, tmp_path):
    experts = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
    folder = architectures.write(tmp_path / "m", "gemma4_text", **experts)
    result = qtool("generate", folder, "--prompt", "The", "--max-new-tokens", 2, "--json")
    assert result.json["kernels"][0] == "transformers" and "slower" in result.err
    for spec in ([], ["--quant", "int8"]):
        qtool("export", folder, *spec).refused(2, "enable_moe_block", "Write a folder")


WITHOUT_TRANSFORMERS = """
import json, sys
from qtool.cli import main
for command in json.loads(sys.argv[1]):
    assert main(command) == 0, command
assert "transformers" not in sys.modules
"""


def test_running_and_converting_do_not_import_transformers(source, tmp_path, text):
    original = str(source("qwen3_5_moe"))
    folder = str(api.quantize(original, INT4, tmp_path / "folder", verify=False).path)
    commands = [
        ["generate", folder, "--prompt", "The", "--max-new-tokens", "2"],
        ["chat", folder, "--max-new-tokens", "2"],
        ["eval", folder, "--reference", original, "--text", str(text), "--limit", "1"],
        ["bench", folder, "--prompt-tokens", "4", "--new-tokens", "2", "--repeats", "1"],
        ["inspect", folder],
        ["export", folder, "-o", str(tmp_path / "m.gguf")],
    ]
    command = [sys.executable, "-c", WITHOUT_TRANSFORMERS, json.dumps(commands)]
    done = subprocess.run(command, input="Hi\n", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
