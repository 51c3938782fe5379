"""The record of folded channel scales turns the original tensors into the stored ones."""

import json
from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from qtool import hub
from qtool.checkpoint import channel_scales
from qtool.errors import InputError
from qtool.formats.manifest import Manifest
from qtool.models.native import NativeModel
from qtool.quantize.job import JobOptions, plan_job
from qtool.spec import parse_spec
from tests.helpers import tiny

FEW = {"calibration_limit": 4, "calibration_seq_length": 32}
SMOOTH = {"linear:int8-sq": FEW}
WEIGHT_PATTERNS = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.gguf")  # Servers load whatever these match.


def tensors_of(folder):
    return {name: t for file in Path(folder).glob("*.safetensors") for name, t in load_file(file).items()}


def scales_of(folder):
    return channel_scales.read(Path(folder), Manifest.decode(Path(folder, "qtool.json").read_bytes(), folder))


def export_hf(qtool, source, spec, output):
    assert qtool("export", source, "--quant", spec, "--format", "hf", "-o", output).code == 0


def assert_factors_explain(original, folder):
    """Norms and biases are not rounded, and int8 moves a weight by under 1% of its row's largest."""
    factors = scales_of(folder).factors()
    stored = tensors_of(folder)
    for name, tensor in tensors_of(original).items():
        expected = factors.get(name, channel_scales.Factors()).scale_tensor(tensor)
        if tensor.dim() == 1:
            assert_close(stored[name], expected, atol=1e-5, rtol=1e-4)
        else:
            assert (stored[name] - expected).norm() < 0.03 * expected.norm(), name
        if name.endswith(("v_proj.weight", "up_proj.weight", "input_layernorm.weight")):
            assert (stored[name] - tensor).norm() > 0.1 * tensor.norm(), name


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gemma2", "phi3"])
def test_the_factors_give_the_stored_tensors(qtool, tmp_path, family):
    original = tiny.family(tmp_path / "original", family)
    export_hf(qtool, original, SMOOTH, "out")
    assert_factors_explain(original, "out")


@pytest.mark.slow
def test_the_record_follows_the_model_into_each_folder_and_is_no_weight(qtool, model):
    spec = {"linear:int4-gptq": FEW | {"groupsize": 32}}
    assert qtool("quantize", model, "--quant", spec, "-o", "own").code == 0
    record = Path("own", channel_scales.FILE_NAME).read_bytes()
    for format in ("compressed-tensors", "gptq", "awq", "hf"):
        assert qtool("export", "own", "--format", format, "-o", format).code == 0
        assert Path(format, channel_scales.FILE_NAME).read_bytes() == record
        index = json.loads(Path(format, "model.safetensors.index.json").read_text())
        found = {file.name for pattern in WEIGHT_PATTERNS for file in Path(format).rglob(pattern)}
        assert found == set(index["weight_map"].values())


@pytest.mark.slow
def test_a_second_quantization_adds_its_scales_to_the_first(qtool, model):
    export_hf(qtool, model, SMOOTH, "first")
    export_hf(qtool, "first", {"linear:int8-sq": FEW | {"alpha": 0.9, "node_type": "*"}}, "second")
    assert "lm_head.weight" in scales_of("second").factors()
    assert_factors_explain(model, "second")


@pytest.mark.slow
def test_a_lost_record_is_not_taken_for_no_scales(qtool, model):
    export_hf(qtool, model, "int8", "plain")
    assert scales_of("plain").factors() == {}
    assert not Path("plain", channel_scales.FILE_NAME).exists()

    export_hf(qtool, model, SMOOTH, "folded")
    Path("folded", channel_scales.FILE_NAME).write_bytes(b"damaged")
    with pytest.raises(InputError, match="is damaged"):
        scales_of("folded")
    Path("folded", channel_scales.FILE_NAME).unlink()
    export_hf(qtool, "folded", "int8", "rounded")
    assert scales_of("folded") is None
    assert scales_of("rounded") is None


@pytest.mark.slow
@pytest.mark.parametrize("spec", [SMOOTH, {"linear:int4-gptq": FEW | {"node_type": "*"}}])
def test_the_records_size_is_known_beforehand(qtool, model, spec):
    assert qtool("quantize", model, "--quant", spec, "-o", "out").code == 0
    job = plan_job(NativeModel(model), hub.resolve(str(model)), parse_spec(spec), options=JobOptions())
    assert job.channel_scales_bytes() == Path("out", channel_scales.FILE_NAME).stat().st_size
