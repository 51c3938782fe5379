"""Files of every type of block, in llama.cpp."""

from pathlib import Path

import gguf
import pytest
import torch

from qtool.formats.gguf.types import SCHEMES
from qtool.models.native import NativeModel
from tests.helpers import gguf_files, tiny
from tests.helpers.gguf_files import distance
from tests.helpers.llama_cpp import needs_llama_cpp, quantize, run
from tests.helpers.quantized_sources import gpt_oss_in_mxfp4
from tests.helpers.rope_settings import YARN

TEXT = tiny.prose()[:120]
thorough = pytest.mark.thorough


def rounding(grid, **options):
    if "fp4" in grid:
        options["activations"] = "float"
    return {f"linear:{grid}": options if grid.startswith("int") else {"method": "rtn", **options}}


def mix(usual, **by_pattern):
    overrides = [{"match": f"*{pattern}*", "use": use} for pattern, use in by_pattern.items()]
    return usual | {"overrides": overrides}


def assert_llama_cpp_agrees(file, model):
    """llama.cpp rounds the inputs of a quantized product to 8 bits, which could hide a small fault.

    So it also runs the floats that it makes of the file's blocks.
    """
    ids, logits = run(file, TEXT)
    expected = tiny.logits(model, ids)[-1].float()
    floats = quantize(file, "floats.gguf", "F32", "--allow-requantize")
    assert distance(logits, expected) < 0.08
    assert distance(run(floats, TEXT)[1], expected) < 0.005


def export_and_compare(qtool, model, spec):
    """llama.cpp must give the quantized folder's logits, and the file must read back to its very numbers."""
    assert qtool("quantize", model, "--quant", spec, "--max-kl", "none", "-o", "quantized").code == 0
    command = ("export", "quantized", "--max-kl", "none", "-o", "m.gguf", "--json")
    estimated = qtool(*command, "--dry-run").json["estimated_bytes"]
    result = qtool(*command).json
    assert 0 <= estimated - result["size_bytes"] < 8000
    assert_llama_cpp_agrees("m.gguf", Path("quantized"))
    read, given = NativeModel(Path("m.gguf")), NativeModel(Path("quantized"))
    assert read.schemes == given.schemes
    for module in given.schemes:
        assert torch.equal(read.matrix(module).codes, given.matrix(module).codes), module
        expected = given.matrix(module).dequantize()
        # The folder of a float32 model keeps in float32 the scales that a GGUF has in float16.
        assert distance(read.matrix(module).dequantize(), expected) < 2e-3, module
    return gguf.GGUFReader("m.gguf")


@needs_llama_cpp
@pytest.mark.slow
def test_a_file_with_every_type_gives_our_logits(qtool, tmp_path):
    model = gguf_files.write_wide(tmp_path / "m", "mistral")
    uses = [rounding(grid) for grid in ("q2_k", "q3_k", "q4_k", "q5_k", "iq4_nl", "iq4_xs", "mxfp4", "nvfp4")]
    uses += [rounding(grid, groupsize=32) for grid in ("int4", "int5", "int8", "affine4", "affine5")]
    linears = [name for name, each in NativeModel(model).outline.linears.items() if each.block is not None]
    spec = mix(rounding("q6_k"), **dict(zip(linears, uses, strict=False)))
    spec |= {"embedding": {"grid": "q4_k"}, "head": {"grid": "iq4_xs"}}
    reader = export_and_compare(qtool, model, spec)
    assert {tensor.tensor_type.name for tensor in reader.tensors} == {"F32", *SCHEMES}


@needs_llama_cpp
@thorough
@pytest.mark.parametrize("case", ["granitemoe", "gpt_oss", "qwen3_5_moe_text", "phi3", "glm4", "gemma3"])
def test_stacks_and_experts_take_k_quants(qtool, tmp_path, case):
    # llama.cpp rounds the ends of YaRN's ramp, which the usual gpt-oss does not.
    changes = {"rope_scaling": YARN} if case == "gpt_oss" else {}
    model = gguf_files.write_wide(tmp_path / "m", case, **changes)
    spec = mix(rounding("q4_k"), down_proj=rounding("q3_k"), out_proj=rounding("iq4_nl"))
    spec["overrides"] = spec["overrides"][: 2 if "qwen" in case else 1]
    reader = export_and_compare(qtool, model, spec)
    assert reader.fields["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_Q4_K_M


@needs_llama_cpp
@thorough
@pytest.mark.parametrize(
    "case", ["mistral", "mixtral", "qwen3", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text"]
)
def test_nvfp4_runs_with_its_global_scales(qtool, tmp_path, case):
    reader = export_and_compare(qtool, gguf_files.write_wide(tmp_path / "m", case), rounding("nvfp4"))
    scales = [tensor.data for tensor in reader.tensors if tensor.name.endswith(".scale")]
    assert scales and all((each < 0.01).all() for each in scales)


@needs_llama_cpp
@thorough
def test_gpt_oss_keeps_the_codes_of_its_experts(qtool, tmp_path):
    source = tiny.configure(gpt_oss_in_mxfp4(tmp_path / "m"), rope_scaling=YARN, rope_parameters=None)
    assert qtool("export", source, "-o", "m.gguf").code == 0
    experts = [tensor for tensor in gguf.GGUFReader("m.gguf").tensors if tensor.name.endswith("exps.weight")]
    assert {tensor.tensor_type.name for tensor in experts} == {"MXFP4"}
    assert_llama_cpp_agrees("m.gguf", source)


@pytest.mark.parametrize(
    "case, spec, words",
    [
        ("qwen2", rounding("nvfp4"), "global scale"),
        ("llama", rounding("nvfp4"), "beside a bias"),
        ("qwen3", {"embedding": {"grid": "nvfp4"}}, "embedding"),
        pytest.param("qwen3_5_text", rounding("q4_k"), "whole blocks of 256", marks=thorough),
    ],
)
def test_what_llama_cpp_would_misread_is_refused(qtool, tmp_path, case, spec, words):
    result = qtool("export", gguf_files.write_wide(tmp_path / "m", case), "--quant", spec, "-o", "m.gguf")
    result.refused(2, words)
    assert "Quantizing" not in result.err
