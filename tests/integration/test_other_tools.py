"""What qtool writes, in the tools that load it; and what they write, in qtool.

Tools that need an environment of their own run only where a variable names its Python.
"""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from qtool.models.native import NativeModel
from qtool.runtime.loading import open_model
from tests.helpers import tiny
from tests.helpers.distances import distance
from tests.helpers.other_tools import IDS, run

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
FEW = {"calibration_limit": 4, "calibration_seq_length": 64}


@pytest.fixture
def model(tmp_path):
    """Of sizes that servers' kernels take."""
    sizes = {
        "hidden_size": 256,
        "intermediate_size": 256,
        "head_dim": 64,
        "architectures": ["LlamaForCausalLM"],
    }
    return tiny.write(tmp_path / "tiny", dtype=torch.float16, **sizes)


def export(qtool, model, spec, format):
    return Path(qtool("export", model, "--quant", spec, "--format", format, "--json").json["path"])


def test_transformers_loads_a_model_whose_embedding_was_quantized(qtool, tmp_path):
    model = tiny.family(tmp_path / "m", "qwen2")
    assert qtool("quantize", model, "--quant", {"linear:hqq": {}, "embedding": {}}, "-o", "own").code == 0
    result = qtool("export", "own", "--format", "compressed-tensors", "--json").json
    assert "floats for model.embed_tokens" in result["warnings"][0]
    assert_close(tiny.transformers_logits(result["path"]), tiny.logits(Path("own")), atol=2e-3, rtol=0)


@torch.no_grad()
def auto_round_logits(folder):
    from transformers import AutoModelForCausalLM, AutoRoundConfig

    loaded = AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=AutoRoundConfig(backend="torch")
    )
    assert hasattr(loaded.model.layers[0].mlp.up_proj, "qweight")
    return loaded(torch.tensor([IDS])).logits[0].float()


@pytest.mark.parametrize("key", ["int2", "int3", "int4-gptq", "int8"])
def test_auto_round_loads_gptq(qtool, model, key):
    folder = export(qtool, model, {f"linear:{key}": FEW if "gptq" in key else {}}, "gptq")
    assert distance(auto_round_logits(folder), tiny.logits(folder, IDS)) < 0.02


@pytest.mark.parametrize("format", ["gptq", "awq"])
def test_one_sided_groups_are_exact_in_auto_rounds_layers(qtool, model, format):
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM
    from auto_round_extension.torch.qlinear_torch import QuantLinear

    folder = export(qtool, model, {"linear:int4": {"groupsize": 32, "symmetric": False}}, format)
    tensors, module = load_file(folder / "model-00002-of-00004.safetensors"), "model.layers.0.mlp.up_proj"
    layer = (
        QuantLinear(4, 32, 256, 256, False)
        if format == "gptq"
        else WQLinear_GEMM(4, 32, 256, 256, False, "cpu")
    )
    layer.load_state_dict({part: tensors[f"{module}.{part}"] for part in ("qweight", "qzeros", "scales")})
    weight = NativeModel(folder).matrix(module)
    assert weight.zeros[2, :2].tolist() == [0, 15]
    assert layer(torch.eye(256).half()[None])[0].T.equal(weight.dequantize().half())


def test_auto_rounds_awq_layer_gives_our_product(qtool, model, seed):
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM

    folder, module = export(qtool, model, {"linear:int4-awq": FEW}, "awq"), "model.layers.0.self_attn.k_proj"
    layer, tensors = (
        WQLinear_GEMM(4, 128, 256, 128, False, "cpu"),
        load_file(folder / "model-00002-of-00004.safetensors"),
    )
    layer.load_state_dict({part: tensors[f"{module}.{part}"] for part in ("qweight", "qzeros", "scales")})
    x = torch.randn(1, 5, 256).half()
    assert distance(layer(x).float(), x.float() @ NativeModel(folder).matrix(module).dequantize().T) < 2e-3


@pytest.mark.parametrize(
    "format, bits, symmetric",
    [
        pytest.param("auto_gptq", 2, True, marks=pytest.mark.thorough),
        pytest.param("auto_gptq", 3, True, marks=pytest.mark.thorough),
        ("auto_gptq", 4, False),
        pytest.param("auto_gptq", 8, True, marks=pytest.mark.thorough),
        ("auto_awq", 4, False),
        pytest.param("auto_round", 4, True, marks=pytest.mark.thorough),
        pytest.param("auto_round", 4, False, marks=pytest.mark.thorough),
    ],
)
def test_what_auto_round_wrote(qtool, model, format, bits, symmetric):
    from auto_round import AutoRound
    from transformers import AutoTokenizer

    def tuner():
        loaded = tiny.transformers_model(model, torch.float16), AutoTokenizer.from_pretrained(model)
        return AutoRound(
            *loaded,
            bits=bits,
            sym=symmetric,
            group_size=32,
            iters=0,
            disable_opt_rtn=True,
            device_map="cpu",
            enable_torch_compile=False,
        )

    tuner().quantize_and_save("theirs", format=format)
    tuner().quantize_and_save("rounded", format="fake")
    folder, rounded = (next(Path(name).rglob("config.json")).parent for name in ("theirs", "rounded"))
    expected = tiny.logits(tiny.configure(rounded, quantization_config=None), IDS)
    if format == "auto_gptq" and not symmetric:  # there it writes a zero point of 0 as 1
        assert (
            distance(tiny.logits(folder, IDS), expected) < 0.02 < distance(tiny.logits(model, IDS), expected)
        )
    else:  # its floats are bfloat16 on some CPUs, and even so tell a small code from the next
        ours, theirs = NativeModel(folder), NativeModel(rounded)
        for module in ours.schemes:
            assert_close(
                ours.matrix(module).dequantize(), theirs.matrix(module).float(), rtol=0.01, atol=1e-4
            )
    assert distance(tiny.logits(folder, IDS, own_kernels=True), expected) < 0.03
    assert {scheme.bits for scheme in NativeModel(folder).schemes.values()} == {bits}


def test_what_llm_compressor_wrote(model, tmp_path):
    schemes = ["W4A16", "W4A16_ASYM", "W8A16", "W8A8", "W4A8", "FP8", "FP8_DYNAMIC"]
    run("llm_compressor", model, tmp_path, *schemes)
    for scheme in schemes:
        expected, limit = torch.load(tmp_path / f"{scheme}.pt"), 0.05 if "A8" in scheme else 1e-4
        assert distance(tiny.logits(tmp_path / scheme, IDS), expected) < limit, scheme
        assert open_model(tmp_path / scheme).load(8).kernels != ["reference"]


def test_modelopts_own_files_are_read_and_ours_are_like_them(qtool, model, tmp_path):
    specs = {
        "FP8_DEFAULT_CFG": {"linear:fp8": {"activations": "static", **FEW}},
        "FP8_PER_CHANNEL_PER_TOKEN_CFG": {"linear:fp8": {}},
        "INT4_AWQ_CFG": {"linear:int4-awq": FEW},
        "W4A8_AWQ_BETA_CFG": {"linear:w4a8-awq": FEW},
        "INT8_WEIGHT_ONLY_CFG": {"linear:int8": {}},
    }
    run("modelopt", model, tmp_path, *specs)

    def form(folder):
        tensors = {name: t for file in folder.glob("*.safetensors") for name, t in load_file(file).items()}
        settings = json.loads((folder / "hf_quant_config.json").read_text())["quantization"]
        kept = {name: t for name, t in tensors.items() if "_proj" in name and "pre_quant" not in name}
        return (
            settings["quant_algo"],
            settings.get("group_size"),
            {n: (t.shape, t.dtype) for n, t in kept.items()},
        )

    for name, spec in specs.items():
        expected = torch.load(tmp_path / f"{name}.pt")  # its simulation breaks ties otherwise than its export
        assert (
            distance(tiny.logits(tmp_path / name, IDS), expected)
            < distance(tiny.logits(model, IDS), expected) / 2
        )
        assert form(export(qtool, model, spec, "modelopt")) == form(tmp_path / name), name


@pytest.mark.parametrize(
    "format, spec",
    [
        ("compressed-tensors", {"linear:int4-gptq": FEW}),
        ("compressed-tensors", {"linear:int8-sq": FEW}),
        ("compressed-tensors", {"linear:fp8": {}}),
        ("gptq", {"linear:int4-gptq": FEW}),
        ("awq", {"linear:int4-awq": FEW}),
        ("modelopt", {"linear:fp8": {}}),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_vllm(qtool, model, format, spec):
    folder = export(qtool, model, spec, format)
    run("vllm", folder, "theirs.pt")
    ours = tiny.logits(folder, IDS)
    assert tiny.kl(ours, torch.load("theirs.pt")) < max(0.002, tiny.kl(ours, tiny.logits(model, IDS)) / 5)
