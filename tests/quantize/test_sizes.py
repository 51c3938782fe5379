"""--size, and llama.cpp's names: the closest model within a number of bytes."""

import json
import re
from pathlib import Path

import pytest
import torch

from qtool import api
from qtool.api import size_limit
from qtool.api.export_request import ExportRequest
from qtool.api.lazy_model import LazyModel
from qtool.api.planning import plan_export
from qtool.export.exporters import exporter_for
from qtool.export.gguf import llama_cpp_sizes
from qtool.export.sizing import output_sizing
from qtool.models.config import EMBEDDING, HEAD
from qtool.models.native import native_view
from qtool.models.opening import open_for_running, open_pretrained
from qtool.quantize.auto import sensitivity
from qtool.quantize.loop import BlockLoop
from qtool.spec import Scheme, load_spec
from qtool.spec.options import parse_size
from qtool.system.output import size_on_disk
from tests.helpers import architectures, tiny

pytestmark = pytest.mark.slow
thorough = pytest.mark.thorough

WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 32, "num_hidden_layers": 1}
OTHER_FORMATS = ("compressed-tensors", "so", "pte", "mlx", "gptq", "awq", "modelopt")
QUICKLY = {"calibration_limit": 4, "calibration_seq_length": 128}
AUTO = {"linear:auto": QUICKLY}


def wide(tmp_path, **changes):
    return tiny.write(tmp_path / "m", dtype=torch.bfloat16, **WIDE | changes)


def named(name):
    return {"linear:auto": {"size": name, **QUICKLY}}


def size_range(qtool, *command):
    refusal = qtool(*command, "--size", "1kB")
    refusal.refused(2, "too small")
    return [parse_size(text) for text in re.search(r"from (\S+) to (\S+B)\.", refusal.err).groups()]


def llama_cpp_bytes(model, name):
    view = native_view(open_pretrained(model))
    return llama_cpp_sizes.file_bytes(view, name, tied=view.outline.tied)


@pytest.mark.parametrize(
    "format",
    [
        "gguf",
        *(pytest.param(each, marks=thorough) for each in OTHER_FORMATS),
    ],
)
def test_the_real_output_fits_and_the_dry_run_foretells_it(qtool, tmp_path, format):
    command = ("export", wide(tmp_path), "--format", format, "--quant", AUTO, "--max-kl", "none", "-o", "out")
    least, most = size_range(qtool, *command)
    size = round(least + 0.4 * (most - least))
    foretold = qtool(*command, "--size", size, "--dry-run", "--json").json["estimated_bytes"]
    real = size_on_disk(Path(qtool(*command, "--size", size, "--json").json["path"]))
    margin = 1_000_000 if format == "so" else 0  # Its code's size depends on the compiler.
    assert real <= size and foretold <= size
    assert abs(real - foretold) < 0.06 * real + margin
    if format in ("gguf", "mlx", "compressed-tensors"):
        assert real > 0.93 * size


@thorough
def test_a_size_beats_the_plain_spec_of_as_many_bytes(tmp_path):
    model = wide(tmp_path, vocab_size=2048)
    spec = {"linear:int4-gptq": {"groupsize": 32, **QUICKLY}, "embedding": {"bitwidth": 8, "groupsize": 32}}
    plain = api.export(model, spec, tmp_path / "plain.gguf", max_kl=None)
    chosen = api.export(model, AUTO, tmp_path / "chosen.gguf", size=plain.size_bytes, max_kl=None)
    assert chosen.verification["kl"] < 0.6 * plain.verification["kl"]
    assert [chosen.manifest["layers"][module]["method"] for module in (EMBEDDING, HEAD)] == ["gptq", "gptq"]


def test_a_size_above_the_largest_choice_gives_that_unmeasured(qtool, tmp_path, monkeypatch):
    monkeypatch.setattr(sensitivity, "measure", None)
    assert qtool("export", wide(tmp_path), "--quant", AUTO, "--size", "5g", "-o", "m.gguf").code == 0
    assert set(map(str, open_for_running(Path("m.gguf")).schemes.values())) == {"int8-g32"}


def test_quantize_writes_for_servers_unless_the_size_is_too_small_for_that(qtool, tmp_path):
    model = wide(tmp_path, vocab_size=2048)
    served_least, _ = size_range(qtool, "quantize", model, "--for", "vllm")
    for size, consumer in ((served_least, "vllm"), (served_least - 20_000, None)):
        planned = qtool("quantize", model, "--size", size, "--dry-run", "--json").json
        assert (planned["consumer"], EMBEDDING in planned["plan"]) == (consumer, consumer is None)
        assert HEAD in planned["plan"] and planned["estimated_bytes"] <= size


def test_beside_a_size_a_spec_keeps_what_it_says(qtool, model):
    def run(quant, size):
        return qtool("export", model, "--quant", quant, "--size", size, "-o", "m.gguf", "--dry-run", "--json")

    plan = run({"embedding": None, "overrides": [{"match": "*.v_proj", "use": None}]}, "1GB").json["plan"]
    assert set(plan.values()) == {"auto"}
    assert not any(module.endswith(("v_proj", EMBEDDING, HEAD)) for module in plan)
    assert set(run("int4", "1GB").json["plan"].values()) == {"int4-g32"}
    run("int4", "100kB").refused(2, "over --size 100kB")


@pytest.mark.parametrize("size", ["big", "0", "-5MB", "5 parsecs", "1e9", ""])
def test_a_bad_size_is_refused_before_the_model_is_sought(qtool, size):
    qtool("export", "./absent", f"--size={size}").refused(2, "--size")


def test_an_output_over_its_size_is_not_delivered(qtool, model, monkeypatch):
    monkeypatch.setattr(size_limit, "size_on_disk", lambda path: size_on_disk(path) + 10**6)
    qtool("quantize", model, "--quant", "int8", "--size", "1MB", "-o", "out").refused(4, "over its limit")
    assert not Path("out").exists()


def plan_of(model, quant=None, **options):
    request = ExportRequest.of(model, quant, None, given=options, dry_run=True)
    return plan_export(request, LazyModel(request.model_request, dry_run=True))


def test_a_name_beside_a_smaller_size_is_refused_although_its_even_choice_fits(qtool, model):
    command = ("export", model, "--quant", named("q5_k_m"), "--dry-run", "--json")
    estimated = qtool(*command).json["estimated_bytes"]
    qtool(*command, "--size", estimated).refused(2, "over --size")


def test_floats_cannot_be_chosen_for_a_size(qtool, model):
    qtool("export", model, "--size", "1GB", "--format", "hf").refused(2, "only floats")


def test_a_head_that_differs_from_its_tied_embedding_is_in_the_budget(tmp_path):
    model = wide(tmp_path)
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    budget = plan_of(model, named("q4_k_m")).job.budget
    assert {(EMBEDDING,), (HEAD,)} <= budget.costs.keys()


def test_a_choice_is_not_resumed_where_the_size_leaves_another_budget(model):
    plans = [plan_of(model, AUTO, size="6MB", format="so", max_seq_length=length) for length in (64, 256)]
    assert plans[0].job.digest() != plans[1].job.digest()


@pytest.mark.parametrize(("consumer", "grid"), [("mlx", "nvfp4"), ("vllm", "mxfp4")])
def test_a_size_passes_over_a_grid_that_the_consumer_runs_worse(tmp_path, consumer, grid):
    costs = plan_of(wide(tmp_path), AUTO, size="1GB", consumer=consumer).job.budget.costs
    assert grid not in {scheme.type for own in costs.values() for scheme in own}


def test_the_largest_choice_of_a_pte_has_eight_bits(model):
    schemes = plan_of(model, AUTO, size="1GB", format="pte").contents.schemes
    assert {scheme.bits for scheme in schemes.values()} == {8}


def test_the_rows_that_pad_a_matrix_for_a_gpu_count_toward_its_scheme(model):
    view = native_view(open_pretrained(model))
    exporter = exporter_for("so").for_device(torch.device("cuda"))
    sizing = output_sizing(view, exporter, length=64)
    module = "model.layers.0.mlp.up_proj"  # It has 160 rows, which become 256.
    small, large = (Scheme(bits=bits, groupsize=32) for bits in (4, 8))
    in_output = sizing.output_bytes({module: large}, False) - sizing.output_bytes({module: small}, False)
    assert sizing.weight_bytes(module, large) - sizing.weight_bytes(module, small) == in_output


def test_a_spec_that_is_too_small_to_rebalance_is_used_as_it_is(model):
    spec = {"linear:int3-gptq": {"groupsize": 32, **QUICKLY}, "rebalance": True}
    assert set(map(str, plan_of(model, spec, format="so").contents.schemes.values())) == {"int3-g32"}


def test_a_name_gives_the_same_weights_after_a_resume_in_a_folder_and_by_its_recorded_spec(
    tmp_path, monkeypatch
):
    model = wide(tmp_path, tie_word_embeddings=True)
    options = {"max_kl": None, "verify": False}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(BlockLoop, "_head", lambda self: (_ for _ in ()).throw(KeyboardInterrupt))
        api.export(model, named("q3_k_m"), tmp_path / "a.gguf", **options)
    with monkeypatch.context() as patch:
        patch.setattr(sensitivity, "measure", None)
        first = api.export(model, named("q3_k_m"), tmp_path / "a.gguf", **options)
    assert 0.95 < first.size_bytes / llama_cpp_bytes(model, "q3_k_m") <= 1
    assert first.manifest["label"] == "q3_k_m"

    folder = api.quantize(model, named("Q3-K-M"), tmp_path / "folder", **options)
    converted = api.export(folder.path, None, tmp_path / "b.gguf", **options)
    assert converted.size_bytes <= llama_cpp_bytes(model, "q3_k_m")
    repeated = api.export(model, first.manifest["spec"], tmp_path / "c.gguf", **options)
    expected, *others = (open_for_running(each.path) for each in (first, converted, repeated))
    for other in others:
        for module in expected.outline.linears:
            assert torch.equal(other.matrix(module).dequantize(), expected.matrix(module).dequantize()), (
                module
            )


@pytest.mark.parametrize("family", ["granitemoe", pytest.param("qwen3_5_moe_text", marks=thorough)])
def test_a_name_works_on_experts(qtool, tmp_path, family):
    sizes = {"hidden_size": 256, "intermediate_size": 256}
    sizes |= {"num_hidden_layers": 1} if family == "granitemoe" else {"moe_intermediate_size": 256}
    model = architectures.write(tmp_path / "m", family, **sizes)
    result = qtool("export", model, "--quant", named("q4_k_m"), "--json").json
    assert result["format"] == "gguf" and result["path"].endswith("-q4_k_m.gguf")
    assert 0.95 < result["size_bytes"] / llama_cpp_bytes(model, "q4_k_m") <= 1
    assert "experts.0" not in json.dumps(result["manifest"]["spec"])
    assert qtool("quantize", model, "--quant", "q4_k_m", "--dry-run").code == 0


@thorough
@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_a_name_works_without_a_gguf(qtool, tmp_path, family):
    model = architectures.write(tmp_path / "m", family)
    result = qtool("generate", model, "--quant", named("q5_k_m"), "--prompt", "a", "--max-new-tokens", 2)
    assert result.code == 0


def test_a_name_implies_gguf_unless_a_format_is_given(qtool, model):
    def format_of(*words):
        return qtool("export", model, "--quant", *words, "--dry-run", "--json").json["format"]

    assert [format_of("IQ4_NL"), format_of("iq4_nl", "-o", "a.so"), format_of("q4_0")] == ["gguf", "so", "so"]
    qtool("export", model, "--quant", "q4_k_m", "--for", "vllm").refused(2, "GGUF's types", "--size")


@pytest.mark.parametrize(
    ("name", "main", "other"),
    [("q8_0", "int8-g32", "q6_k"), pytest.param("q4_0", "int4-g32", "iq4_xs", marks=thorough)],
)
def test_q4_0_and_q8_0_make_room_for_the_manifest(tmp_path, name, main, other):
    model = wide(tmp_path, intermediate_size=1024)
    calibration = {"calibration": tmp_path / "text.txt"} if name == "q4_0" else {}
    (tmp_path / "text.txt").write_text(tiny.prose()[:3000])
    written = api.export(model, name, tmp_path / "m.gguf", max_kl=None, **calibration)
    assert written.size_bytes <= llama_cpp_bytes(model, name)
    schemes = open_for_running(written.path).schemes
    in_blocks = [str(scheme) for module, scheme in schemes.items() if module not in (EMBEDDING, HEAD)]
    assert set(in_blocks) == {main, other} and in_blocks.count(other) <= 2


@thorough
def test_desktop_spends_its_bytes_anew_only_where_fast_mixes_run(qtool, tmp_path, text):
    model = wide(tmp_path, vocab_size=2048)

    def planned(*command):
        return qtool(*command, model, "--quant", "desktop", "--dry-run", "--json").json

    for command in (["quantize"], ["export", "--for", "vllm"], ["export", "--format", "pte"]):
        assert "int4-gptq-g32" in planned(*command)["plan"].values()
    assert set(planned("export", "--format", "gguf")["plan"].values()) == {"auto"}

    as_written = load_spec("desktop").data() | {"rebalance": False}
    plain = api.export(model, as_written, tmp_path / "a.gguf", calibration=text)
    mixed = api.export(model, "desktop", tmp_path / "b.gguf", calibration=text)
    assert 0.95 < mixed.size_bytes / plain.size_bytes < 1.005
    assert mixed.verification["kl"] < 0.6 * plain.verification["kl"]
    assert {scheme.type for scheme in open_for_running(mixed.path).schemes.values()} <= {
        "int",
        "iq4_nl",
        "iq4_xs",
    }
