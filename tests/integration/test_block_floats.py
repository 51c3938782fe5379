"""NVFP4, MXFP4 and block FP8: qtool's folders in the tools that load them, and their folders in qtool."""

from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, MambaConfig

from qtool import api
from qtool.errors import InputError
from qtool.models.native import NativeModel
from tests.helpers import architectures, tiny
from tests.helpers.distances import distance
from tests.helpers.other_tools import IDS, python_of, run
from tests.helpers.quantized_sources import config_of, tensors_in

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

FEW = {"calibration_limit": 2, "calibration_seq_length": 64}
RTN = {"method": "rtn"}
ALONE = RTN | {"activations": "float"}
# These go by llm-compressor's names.
SPECS = {
    "NVFP4": {"linear:nvfp4": RTN | FEW},
    "NVFP4A16": {"linear:nvfp4": ALONE},
    "MXFP4": {"linear:mxfp4": RTN},
    "MXFP4A16": {"linear:mxfp4": ALONE},
    "FP8_BLOCK": {"linear:fp8-block": RTN},
}
SIZES = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "architectures": ["LlamaForCausalLM"]}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("block_floats") / "tiny", **SIZES)


def export(model, spec, output, **options):
    return api.export(model, spec, output, verify=False, **options).path


def forms(folder):
    return {name: (each.shape, each.dtype) for name, each in tensors_in(folder).items()}


@torch.no_grad()
def transformers_logits(folder):
    """compressed-tensors unpacks FP4 to bfloat16, which holds every value exactly, and is then widened."""
    loaded = tiny.transformers_model(folder)
    loaded.hf_quantizer.compressor.decompress_model(loaded)
    for parameter in loaded.parameters():
        if parameter.dtype == torch.bfloat16:
            parameter.data = parameter.data.float()
    return loaded(torch.tensor([IDS])).logits[0]


@pytest.mark.parametrize(
    "spec",
    [
        SPECS["NVFP4"],
        SPECS["MXFP4"],
        SPECS["FP8_BLOCK"],
        pytest.param(SPECS["NVFP4A16"], marks=pytest.mark.thorough),
        pytest.param(SPECS["MXFP4A16"], marks=pytest.mark.thorough),
        pytest.param({"linear:fp8-block": ALONE}, marks=pytest.mark.thorough),
        pytest.param({"linear:int5": {}}, marks=pytest.mark.thorough),
        pytest.param({"linear:int6": {"symmetric": False}}, marks=pytest.mark.thorough),
    ],
    ids=["nvfp4", "mxfp4", "fp8-block", "nvfp4a16", "mxfp4a16", "fp8-block-a16", "int5", "int6"],
)
def test_transformers_gives_our_logits(model, tmp_path, spec):
    folder = export(model, spec, tmp_path / "out", consumer="transformers")
    ours = tiny.logits(folder, IDS)
    assert distance(transformers_logits(folder), ours) < distance(tiny.logits(model, IDS), ours) / 100


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["MXFP4A16", "NVFP4A16"])
def test_transformers_reads_experts_in_mxfp4_and_misreads_those_in_nvfp4(qtool, tmp_path, name):
    source = architectures.write(tmp_path / "m", "qwen3_moe", torch.bfloat16)
    result = qtool("export", source, "--quant", SPECS[name], "--for", "vllm", "-o", "out", "--json").json
    with torch.no_grad():
        theirs = AutoModelForCausalLM.from_pretrained("out")(torch.tensor([IDS])).logits[0].float()
    is_right = distance(theirs, tiny.logits(Path("out"), IDS)) < 0.1
    is_warned_of = any("with wrong weights" in warning for warning in result["warnings"])
    assert (is_right, is_warned_of) == (name == "MXFP4A16", name == "NVFP4A16")


def test_fp4_for_transformers_rounds_no_activations_where_it_unpacks_as_it_loads(tmp_path):
    config = MambaConfig(vocab_size=512, hidden_size=64, num_hidden_layers=1, time_step_rank=32)
    architectures.randomize(AutoModelForCausalLM.from_config(config)).bfloat16().save_pretrained(
        tmp_path / "m"
    )
    source = architectures.add_tokenizer(tmp_path / "m")
    with pytest.raises(InputError, match="MXFP4 with rounded activations in a mamba model"):
        export(
            source, {"linear:mxfp4": {"activations": "rounded"}}, tmp_path / "out", consumer="transformers"
        )
    folder = export(source, SPECS["MXFP4"], tmp_path / "out", consumer="transformers")
    _, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_fp4_for_transformers_is_warned_of_in_another_dtype_than_bfloat16(model, tmp_path, dtype):
    options = {"consumer": "transformers", "dtype": dtype, "dry_run": True}
    planned = api.export(model, SPECS["MXFP4"], tmp_path / "out", **options)
    assert any("unpacks FP4" in warning for warning in planned.warnings) == (dtype == "float16")


def test_a_server_gets_no_head_in_block_fp8(model, tmp_path):
    spec = SPECS["FP8_BLOCK"] | {"head": {"grid": "fp8_block"}}
    with pytest.raises(InputError, match="a head in block FP8"):
        api.export(model, spec, tmp_path / "out", consumer="vllm", dry_run=True)


def test_what_llm_compressor_wrote_is_read_and_ours_is_like_it(model, tmp_path):
    run("llm_compressor", model, tmp_path, *SPECS, script="run_llm_compressor_blocks.py")
    for name, spec in SPECS.items():
        theirs = architectures.add_tokenizer(tmp_path / name)
        expected = torch.load(f"{theirs}.pt")
        loss = distance(tiny.logits(model, IDS), expected)
        assert distance(tiny.logits(theirs, IDS), expected) < loss / 100, name
        ours = export(model, spec, tmp_path / f"{name}-ours", consumer="vllm")
        assert forms(ours) == forms(theirs), name
        assert NativeModel(ours).schemes == NativeModel(theirs).schemes
        converted = export(theirs, None, tmp_path / f"{name}-converted", format="modelopt")
        assert tiny.logits(converted, IDS).equal(tiny.logits(theirs, IDS))


def test_modelopt_dequantizes_its_folders_and_ours_as_we_do(model, tmp_path):
    python_of("modelopt")
    names = {
        "NVFP4_DEFAULT_CFG": "NVFP4",
        "W4A16_NVFP4_CFG": "NVFP4A16",
        "MXFP4_DEFAULT_CFG": "MXFP4",
        "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG": "FP8_BLOCK",
    }
    for name in names.values():
        export(model, SPECS[name], tmp_path / name, format="modelopt")
    run("modelopt", model, tmp_path, *names, script="run_modelopt_blocks.py")
    for theirs, ours in ((tmp_path / config, tmp_path / name) for config, name in names.items()):
        for folder in (theirs, ours):
            read = NativeModel(folder)
            expected = torch.load(f"{folder}.pt")
            assert read.schemes.keys() == expected.keys()
            for module, values in expected.items():
                assert_close(read.matrix(module).dequantize(), values, rtol=2e-7, atol=0)
        assert forms(ours) == forms(theirs)
        algorithms = [config_of(folder)["quantization_config"]["quant_algo"] for folder in (ours, theirs)]
        assert algorithms[0].upper() == algorithms[1].upper()


def test_vllms_emulation_of_nvfp4(model, tmp_path):
    """vLLM computes in bfloat16, which moves some activations to another level of FP4."""
    python_of("vllm")
    first = export(model, SPECS["NVFP4"], tmp_path / "first", consumer="vllm", dtype="bfloat16")
    converted = export(first, None, tmp_path / "converted", format="modelopt")
    run("vllm", first, f"{first}.pt", converted, f"{converted}.pt")
    theirs = torch.load(f"{first}.pt")
    ours = tiny.logits(first, IDS)
    assert_close(torch.load(f"{converted}.pt"), theirs, rtol=0, atol=1e-3)
    assert tiny.kl(ours, theirs) < tiny.kl(ours, tiny.logits(model, IDS))
