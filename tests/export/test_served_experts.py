"""Folders of models with experts, as each consumer needs them. transformers itself is the judge."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from qtool.api import export, quantize
from qtool.errors import InputError
from tests.helpers import architectures
from tests.helpers.stored_logits import stored_logits

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

INT8 = {"linear:int8": {}}
ZERO_POINTS = {"linear:int4": {"symmetric": False}}
IDS = torch.arange(3, 40)[None]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    return {family: architectures.write(folder / family, family) for family in ("granitemoe", "qwen3_moe")}


def with_override(spec, match, use):
    return spec | {"overrides": [{"match": match, "use": use}]}


def check_in_transformers(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(model(IDS).logits, stored_logits(folder, IDS), atol=1e-4, rtol=1e-4)


def test_experts_that_transformers_loads_only_fused_stay_float_for_it(sources, tmp_path):
    written = quantize(sources["granitemoe"], INT8, tmp_path / "out", consumer="transformers", verify=False)
    check_in_transformers(written.path)
    assert "library_name: transformers" in (written.path / "README.md").read_text()
    assert not [module for module in written.manifest["layers"] if "experts" in module]


def test_experts_that_no_consumer_loads_apart_are_quantized_only_for_qtool(tmp_path):
    source = architectures.write(tmp_path / "m", "gpt_oss")
    for_servers = export(source, INT8, tmp_path / "out", format="compressed-tensors", dry_run=True)
    assert (
        for_servers.left_float["linear of experts that stay fused for every consumer"]["count"] == 2 * 6 * 3
    )
    assert len(for_servers.plan) == 2 * 4

    written = quantize(source, INT8, tmp_path / "out", verify=False)
    assert written.consumer is None and written.warnings[0].startswith("Only qtool loads")
    assert len(written.manifest["layers"]) == 2 * (4 + 6 * 3)
    with pytest.raises(OSError, match="no file named"):
        check_in_transformers(written.path)
    with pytest.raises(InputError, match=r"vLLM loads the experts of a gpt_oss model only as floats.*hf"):
        export(written.path, None, tmp_path / "served", consumer="vllm", dry_run=True)
    check_in_transformers(export(written.path, None, tmp_path / "floats", format="hf", verify=False).path)


def test_those_that_vllm_loads_apart_are_quantized_with_a_warning_about_transformers(sources, tmp_path):
    planned = quantize(sources["granitemoe"], INT8, tmp_path / "out", dry_run=True)
    assert planned.consumer == "vllm"
    assert [module for module in planned.plan if "experts" in module]
    assert [warning for warning in planned.warnings if warning.startswith("transformers cannot run")]


@pytest.mark.parametrize(("consumer", "symmetric"), [(None, True), ("transformers", True), ("vllm", False)])
def test_default_zero_points_give_way_where_transformers_may_load_the_experts(
    sources, tmp_path, consumer, symmetric
):
    planned = quantize(
        sources["qwen3_moe"], {"linear:hqq": {}}, tmp_path / "o", consumer=consumer, dry_run=True
    )
    assert planned.spec["linear:hqq"]["symmetric"] is symmetric
    assert not planned.warnings


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        (ZERO_POINTS, "experts with zero points"),
        (with_override(INT8, "*.experts.*", None), "float experts that are stored apart"),
    ],
)
def test_what_is_refused_for_transformers_does_fail_there(sources, tmp_path, spec, cause):
    source = sources["qwen3_moe"]
    with pytest.raises(InputError, match=f"transformers cannot run .*{cause}"):
        quantize(source, spec, tmp_path / "out", consumer="transformers", dry_run=True)
    written = quantize(source, spec, tmp_path / "out", verify=False)
    assert [warning for warning in written.warnings if cause in warning]
    assert "library_name: vllm" in (written.path / "README.md").read_text()
    with pytest.raises(RuntimeError):
        check_in_transformers(written.path)


@pytest.mark.parametrize(
    ("consumer", "spec", "cause"),
    [
        (
            None,
            with_override(INT8, "*.down_proj", {"linear:int4": {}}),
            "different schemes among .* and 16 more",
        ),
        ("vllm", {"linear:fp8": {"activations": "static"}}, "experts with FP8 with static"),
        ("vllm", {"linear:int3": {}}, "experts with int3"),
        ("tgi", {"linear:fp8": {}}, "quantized experts"),
    ],
)
def test_experts_that_a_consumer_cannot_run_are_refused(sources, tmp_path, consumer, spec, cause):
    with pytest.raises(InputError, match=cause):
        quantize(sources["qwen3_moe"], spec, tmp_path / "out", consumer=consumer, dry_run=True)


def test_a_folder_that_transformers_would_misread_is_written_only_for_a_named_server(sources, tmp_path):
    spec = with_override(INT8, "model.layers.0.*", {"linear:int4": {}})
    with pytest.raises(InputError, match=r"transformers would load .* wrong"):
        quantize(sources["qwen3_moe"], spec, tmp_path / "out", dry_run=True)
    written = quantize(sources["qwen3_moe"], spec, tmp_path / "out", consumer="vllm", verify=False)
    assert [warning for warning in written.warnings if warning.startswith("transformers would load")]
    with pytest.raises(AssertionError, match="not close"):
        check_in_transformers(written.path)


def test_experts_that_llm_compressor_spells_otherwise_get_the_loaders_names_back(tmp_path):
    source = architectures.write(tmp_path / "m", "mixtral")
    expected = stored_logits(source, IDS)
    tensors = {}
    for name, tensor in load_file(source / "model.safetensors").items():
        spelled = (
            name.replace(".w1.", ".gate_proj.").replace(".w3.", ".up_proj.").replace(".w2.", ".down_proj.")
        )
        tensors[spelled] = tensor.clone()
    save_file(tensors, source / "model.safetensors")
    written = export(source, None, tmp_path / "out", format="hf", verify=False)
    check_in_transformers(written.path)
    torch.testing.assert_close(stored_logits(written.path, IDS), expected)


def test_experts_may_have_a_scheme_of_their_own(sources, tmp_path):
    spec = with_override({"linear:int4": {}}, "*.experts.*", INT8)
    written = quantize(sources["qwen3_moe"], spec, tmp_path / "out", verify=False)
    check_in_transformers(written.path)
    config = json.loads((written.path / "config.json").read_text())["quantization_config"]
    assert sum(len(group["targets"]) for group in config["config_groups"].values()) < 12


def test_a_head_that_vllm_builds_only_for_floats_stays_float(sources, tmp_path):
    def plan_of(source, spec):
        return export(source, spec, tmp_path / "out", consumer="vllm", dry_run=True).plan

    gpt_oss = architectures.write(tmp_path / "m", "gpt_oss")
    with_embedding = INT8 | {"embedding": {"bitwidth": 8}}
    assert "lm_head" in plan_of(sources["qwen3_moe"], with_embedding)
    assert "lm_head" not in plan_of(gpt_oss, with_embedding)
    with pytest.raises(InputError, match="a quantized head"):
        plan_of(gpt_oss, INT8 | {"head": {"bitwidth": 8}})


def test_experts_in_nvfp4_reach_another_loader_only_if_a_server_is_named(sources, tmp_path):
    source = sources["qwen3_moe"]
    spec = {"linear:nvfp4": {"method": "rtn", "activations": "float"}}
    with pytest.raises(InputError, match="transformers cannot run experts with NVFP4"):
        export(source, spec, tmp_path / "out", consumer="transformers", dry_run=True)

    own = quantize(source, spec, tmp_path / "own", verify=False)
    assert own.consumer is None and own.warnings[0].startswith("Only qtool loads")
    assert "library_name: qtool" in (own.path / "README.md").read_text()
    with pytest.raises(OSError, match="no file named"):
        check_in_transformers(own.path)
    with pytest.raises(InputError, match="transformers would load experts in NVFP4 with wrong weights"):
        export(own.path, None, tmp_path / "out", format="compressed-tensors", dry_run=True)

    served = export(own.path, None, tmp_path / "out", consumer="vllm", verify=False)
    config = json.loads((served.path / "config.json").read_text())["quantization_config"]
    assert config["quant_method"] == "compressed-tensors"
