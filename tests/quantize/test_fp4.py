"""Whole models in FP4: scales that are folded before rounding, and activations as servers round them."""

from pathlib import Path

import pytest
import torch

from qtool.checkpoint import channel_scales
from qtool.models import opening
from qtool.models.opening import open_pretrained
from qtool.numerics.weight import dense
from tests.helpers import architectures, tiny
from tests.helpers.quantizing import FEW, quantize

pytestmark = pytest.mark.slow


def with_inner_outliers(folder):
    """Make some inputs of o_proj and down_proj far larger than the rest. The model's outputs stay."""

    def change(tensors):
        for name, tensor in tensors.items():
            if name.endswith(("v_proj.weight", "v_proj.bias", "up_proj.weight", "up_proj.bias")):
                tensor[5::16] *= 16
            elif name.endswith(("o_proj.weight", "down_proj.weight")):
                tensor[:, 5::16] /= 16

    return tiny.edit(folder, change)


def kl_of(manifest):
    return manifest["verification"]["kl"]


def assert_factors_explain(original, folder):
    """Each stored tensor is the original times its recorded factors, up to its rounding."""
    factors = channel_scales.read_file(Path(folder, channel_scales.FILE_NAME)).factors()
    source = open_pretrained(original)
    output = open_pretrained(Path(folder))
    for module in source.outline.linears:
        name = f"{module}.weight"
        expected = factors.get(name, channel_scales.Factors()).scale_tensor(stored(source, name))
        assert (dense(stored(output, name)) - expected).norm() < 0.3 * expected.norm(), name


def stored(model, name):
    return model.checkpoint[model.stored_name(name)]


@pytest.mark.parametrize("grid", ["nvfp4", pytest.param("mxfp4", marks=pytest.mark.thorough)])
def test_both_sources_fold_scales_into_a_producer_before_it_is_rounded(qtool, tmp_path, monkeypatch, grid):
    model = with_inner_outliers(tiny.family(tmp_path / "m", "llama", num_hidden_layers=1))
    plain = quantize(qtool, model, {f"linear:{grid}": FEW | {"equalize": False}}, output="plain")
    own = quantize(qtool, model, {f"linear:{grid}": FEW}, output="own")
    with monkeypatch.context() as patch:
        patch.setattr(opening, "is_native", lambda config: False)
        theirs = quantize(qtool, model, {f"linear:{grid}": FEW}, output="theirs")

    assert kl_of(own) < 0.5 * kl_of(plain)
    assert kl_of(theirs) == pytest.approx(kl_of(own), rel=0.15)
    for folder, manifest in {"own": own, "theirs": theirs}.items():
        assert all(layer["scaled"] for layer in manifest["layers"].values())
        assert_factors_explain(model, folder)


def test_a_producer_in_affine_int8_is_as_close_as_its_record_says(qtool, tmp_path):
    """If its rows were divided after rounding, its bfloat16 offsets would be rounded a second time."""
    model = tiny.write(tmp_path / "m", dtype=torch.bfloat16, num_hidden_layers=1)
    layers = quantize(qtool, model, {"linear:affine8": FEW | {"method": "gptq"}})["layers"]
    factors = channel_scales.read_file(Path("out", channel_scales.FILE_NAME)).factors()
    module = "model.layers.0.mlp.up_proj"
    name = f"{module}.weight"
    expected = factors[name].scale_tensor(stored(open_pretrained(model), name).float())
    error = (dense(stored(open_pretrained(Path("out")), name)) - expected).norm() / expected.norm()
    assert error < 1.12 * layers[module]["weight_error"]


@pytest.mark.parametrize(
    "family", ["qwen3_moe", pytest.param("qwen3_5_moe_text", marks=pytest.mark.thorough)]
)
def test_experts_and_delta_nets_share_scales_as_vllm_fuses_them(qtool, tmp_path, family):
    changes = {"num_hidden_layers": 1} if family == "qwen3_moe" else {}
    model = architectures.write(tmp_path / "m", family, **changes)
    layers = quantize(qtool, model, {"linear:nvfp4": FEW})["layers"]

    assert all(layers[module]["scaled"] for module in layers if module.endswith("down_proj"))
    assert_factors_explain(model, "out")
    output = open_pretrained(Path("out"))
    weights = {module: stored(output, f"{module}.weight") for module in layers}
    for block in output.outline.blocks:
        for group in block.groups:
            fused = [weights[module] for module in group.rows_by_module if module in weights]
            assert len({float(weight.super_scales[0]) for weight in fused}) <= 1
            assert len({float(weight.input_scale) for weight in fused}) <= 1
    for part in ("gate_proj", "down_proj"):
        of_experts = [weights[each] for each in layers if ".0.mlp.experts." in each and each.endswith(part)]
        assert len({float(weight.input_scale) for weight in of_experts}) == 1


@pytest.mark.thorough
@pytest.mark.parametrize("key", ["linear:nvfp4", "linear:fp8-block"])
def test_two_ranks_share_scales_as_one_does(qtool, tmp_path, key):
    model = tiny.write(
        tmp_path / "m", hidden_size=128, intermediate_size=384, head_dim=32, num_hidden_layers=1
    )
    spec = {key: FEW | {"method": "gptq"}}
    one, two = (quantize(qtool, model, spec, "--devices", count, output=f"{count}") for count in (1, 2))
    assert kl_of(two) == pytest.approx(kl_of(one), rel=0.15)
