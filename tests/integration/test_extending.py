"""A method, a grid, a folder format, a family and a kernel can each be added with no other file changed.

Each is defined here, and entered in the tables that docs/architecture.md names.
"""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from qtool import api
from qtool.export.exporters import exporter_for
from qtool.formats import names
from qtool.formats.codecs import CODECS
from qtool.formats.stored import Quantized
from qtool.kernels import dispatch, reference
from qtool.models import families
from qtool.numerics.grids import GRIDS, Grid, GridParams
from qtool.numerics.weight import QuantizedWeight, rounded
from qtool.quantize.methods.interface import Method
from qtool.quantize.methods.table import METHODS
from qtool.spec import Scheme
from qtool.spec.constraints import FormatConstraints
from qtool.spec.grids import GRID_INFO, GridInfo
from qtool.spec.keys import KEYS, Key
from qtool.spec.options import Awq, Gptq, LinearOptions
from tests.helpers import tiny
from tests.helpers.quantizing import FEW

GROUP = 32
LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
RTN = {"linear:uneven4": {"groupsize": GROUP}}
GPTQ = {"linear:uneven4-gptq": {"groupsize": GROUP, **FEW}}
AWQ = {"linear:uneven4-awq": {"groupsize": GROUP, "symmetric": True, **FEW}}


class UnevenGrid(Grid):
    """Sixteen uneven levels. A group's largest magnitude lies on the first, so scales have either sign."""

    table = torch.tensor(LEVELS, dtype=torch.float32)
    midpoints = (table[1:] + table[:-1]) / 2

    def span(self, groups, shrink=1.0):
        extreme = groups.gather(-1, groups.abs().argmax(-1, keepdim=True))
        scales = self.positive_scales(extreme.abs() * shrink / -LEVELS[0]).copysign(-extreme)
        return GridParams(scales, torch.zeros_like(scales))

    def round(self, positions):
        return self.levels(self.codes(positions))

    def codes(self, levels):
        return torch.bucketize(levels.contiguous(), self.midpoints).to(torch.uint8)

    def levels(self, codes):
        return self.table[codes.long()]

    def snap(self, wanted, params):
        scales = wanted.to(self.scale_dtype).float()
        return scales.where((scales != 0) & scales.isfinite(), params.scales)


class BytesFormat:
    """A folder format that stores each code in a byte of its own, with the matrix transposed."""

    NAME = "bytes"
    CONSTRAINTS = FormatConstraints(name="The bytes format", grids=("uneven",), uniform=True, tables=())

    def encode(self, name, weight):
        if isinstance(weight, torch.Tensor):
            return {name: weight}
        return {f"{name}.steps": weight.scales, f"{name}.bytes": weight.codes.T}

    def describe(self, schemes, ignored, embedding, fp8_cache=False):
        [scheme] = set(schemes.values())
        return {"quant_method": self.NAME, "group": scheme.groupsize}

    def beside(self, settings):
        return {"bytes.json": settings}

    def find(self, settings, stored, source):
        scheme = Scheme(bits=4, groupsize=settings["group"], type="uneven")

        def weight(scales, codes):
            def read():
                return QuantizedWeight(codes.read().T.contiguous(), scales.read(), None, scheme)

            return Quantized(codes.shape[::-1], scheme, (scales, codes), read)

        found = [name.removesuffix(".bytes") for name in stored if name.endswith(".bytes")]
        return {name: weight(stored[f"{name}.steps"], stored[f"{name}.bytes"]) for name in found}, False


@pytest.fixture
def uneven_grid(monkeypatch):
    monkeypatch.setitem(GRID_INFO, "uneven", GridInfo("uneven{bits}"))
    monkeypatch.setitem(GRIDS, "uneven", UnevenGrid)
    monkeypatch.setitem(KEYS, "linear:uneven4", Key("rtn", 4, LinearOptions, grid="uneven"))
    monkeypatch.setitem(KEYS, "linear:uneven4-gptq", Key("gptq", 4, Gptq, grid="uneven"))
    monkeypatch.setitem(KEYS, "linear:uneven4-awq", Key("awq", 4, Awq, grid="uneven"))


@pytest.fixture
def bytes_format(monkeypatch):
    monkeypatch.setitem(CODECS, "bytes", BytesFormat())
    names.FORMATS.append("bytes")
    yield
    names.FORMATS.remove("bytes")


def tensors_in(folder):
    return {name: t for file in Path(folder).glob("*.safetensors") for name, t in load_file(file).items()}


def values_of(codes, scales):
    """What the uneven grid's codes mean, by numpy alone."""
    return torch.from_numpy(np.array(LEVELS, np.float32)[codes] * scales.numpy().repeat(GROUP, 1))


def decoded_own_folder(folder):
    stored = tensors_in(folder)
    floats = {name: t for name, t in stored.items() if ".weight_" not in name}
    for name in [name.removesuffix("_codes") for name in stored if name.endswith("_codes")]:
        pairs = stored[f"{name}_codes"].numpy().view(np.uint8)
        codes = np.stack([pairs % 16, pairs // 16], -1).reshape(len(pairs), -1)
        floats[name] = values_of(codes, stored[f"{name}_scales"])
    return floats


def transformers_logits_with(model, tensors):
    judge = tiny.transformers_model(model)
    judge.load_state_dict(tensors)
    with torch.no_grad():
        return judge(torch.tensor([tiny.IDS])).logits[0]


def test_a_grid_rounds_each_weight_to_its_nearest_level(qtool, model, uneven_grid):
    api.quantize(model, RTN, "out")
    found = decoded_own_folder("out")
    linears = {name: weight for name, weight in tensors_in(model).items() if "_proj.weight" in name}
    assert len(linears) == 14
    for name, weight in linears.items():
        groups = weight.numpy().reshape(-1, GROUP)
        extremes = np.take_along_axis(groups, np.abs(groups).argmax(1)[:, None], 1)
        choices = extremes / LEVELS[0] * np.array(LEVELS)
        nearest = np.abs(groups[:, :, None] - choices[:, None]).argmin(2)
        expected = np.take_along_axis(choices, nearest, 1).reshape(weight.shape)
        np.testing.assert_allclose(found[name].numpy(), expected, rtol=1e-5, atol=1e-20)


@pytest.mark.slow
def test_calibrated_methods_gain_on_a_new_grid_and_their_folders_run(qtool, model, uneven_grid):
    losses = {}
    for method, spec in {"rtn": RTN, "gptq": GPTQ, "awq": AWQ}.items():
        layers = api.quantize(model, spec, method).manifest["layers"].values()
        assert {(layer["method"], layer["scheme"]) for layer in layers} == {(method, "uneven4-g32")}
        expected = transformers_logits_with(model, decoded_own_folder(method))
        assert_close(tiny.logits(Path(method)), expected, atol=1e-4, rtol=0)
        losses[method] = tiny.kl(tiny.transformers_logits(model), expected)
    assert losses["gptq"] < 0.9 * losses["rtn"]
    assert losses["awq"] < losses["rtn"]


@pytest.mark.slow
def test_kernels_pass_over_a_new_grid_with_a_notice(qtool, model, uneven_grid, caplog):
    int8_attention = {"match": "*.self_attn.*", "use": {"linear:int8": {}}}
    api.quantize(model, RTN | {"overrides": [int8_attention]}, "out")
    kernels = api.load("out").kernels
    assert "reference" in kernels and any(name.startswith("cpu") for name in kernels)
    assert "The cpu kernel cannot multiply uneven4 weights." in caplog.text
    assert tiny.kl(tiny.logits(Path("out")), tiny.logits(Path("out"), own_kernels=True)) < 1e-3
    assert qtool("generate", "out", "--prompt", "The", "--max-new-tokens", 2).code == 0


@pytest.mark.slow
def test_other_loaders_and_formats_refuse_a_new_grid(qtool, model, uneven_grid):
    assert api.quantize(model, RTN, "out").consumer is None
    with pytest.raises(OSError, match="no file named"):
        tiny.transformers_model(Path("out"))
    for format in [format for format in names.FORMATS if format != "hf"]:
        for source, spec in ((model, RTN), ("out", None)):
            with pytest.raises(api.InputError, match=r"cannot hold .*\(uneven4-g32\)"):
                api.export(source, spec, format=format)
    assert_close(tensors_in(api.export("out", format="hf").path), decoded_own_folder("out"))


def test_zero_points_are_refused_on_a_grid_that_has_none(qtool, model, uneven_grid):
    qtool("quantize", model, "--quant", {"linear:uneven4": {"symmetric": False}}).refused(2, "no zero point")


def test_a_folder_on_a_new_grid_is_refused_if_damaged_or_unknown(qtool, model, uneven_grid, monkeypatch):
    api.quantize(model, RTN, "out")
    with monkeypatch.context() as older_qtool:
        older_qtool.delitem(GRID_INFO, "uneven")
        qtool("inspect", "out").refused(2, "does not know")
    config = json.loads(Path("out/config.json").read_text())
    config["quantization_config"]["qtool_schemes"]["model.layers.1.mlp.up_proj"]["bits"] = 3
    Path("out/config.json").write_text(json.dumps(config))
    qtool("inspect", "out").refused(2, "model.layers.1.mlp.up_proj", "do not fit")


@pytest.mark.slow
@pytest.mark.parametrize("spec", [RTN, GPTQ], ids=["rtn", "gptq"])
def test_a_folder_format(qtool, model, uneven_grid, bytes_format, spec):
    assert qtool("export", model, "--quant", spec, "--format", "bytes", "-o", "out").code == 0
    assert json.loads(Path("out/bytes.json").read_text()) == {"quant_method": "bytes", "group": GROUP}
    stored = tensors_in("out")
    floats = {name: t for name, t in stored.items() if not name.endswith((".bytes", ".steps"))}
    for name in [name.removesuffix(".bytes") for name in stored if name.endswith(".bytes")]:
        floats[name] = values_of(stored[f"{name}.bytes"].numpy().T, stored[f"{name}.steps"])
    expected = transformers_logits_with(model, floats)
    assert 1e-4 < tiny.kl(tiny.transformers_logits(model), expected) < 0.02
    assert_close(tiny.logits(Path("out")), expected, atol=1e-4, rtol=0)
    qtool("export", model, "--quant", "int4", "--format", "bytes").refused(2, "bytes format cannot hold int4")


def test_every_format_has_a_name_and_an_exporter():
    assert set(CODECS) <= set(names.FORMATS)
    assert [exporter_for(format).name for format in names.FORMATS] == names.FORMATS


def test_a_method(qtool, model, monkeypatch):
    def clip(rows):
        return rounded(rows.weight.clamp(-0.01, 0.01), rows.recipe.scheme, rows.scale_dtype)

    monkeypatch.setitem(METHODS, "clip", Method(round=clip))
    monkeypatch.setitem(KEYS, "linear:clip", Key("clip", 4, LinearOptions))
    layers = api.export(model, {"linear:clip": {}}, format="awq").manifest["layers"].values()
    assert all(layer["method"] == "clip" and layer["weight_error"] > 0.5 for layer in layers)


def test_a_family(qtool, model, monkeypatch):
    expected = 2 * tiny.logits(model)
    monkeypatch.setitem(
        families.FAMILIES, "loud", lambda fields: replace(families.llama(fields), logit_scale=2)
    )
    assert torch.equal(tiny.logits(tiny.configure(model, model_type="loud")), expected)
    assert api.quantize(model, "int8").size_bytes
    with pytest.raises(api.InputError, match="no GGUF of a loud"):
        api.export(model, format="gguf")


def test_a_kernel(qtool, model, monkeypatch):
    kernel = type("Kernel", (), {})()
    vars(kernel).update(vars(reference), NAME="mine")
    monkeypatch.setitem(dispatch.OWN_KERNELS, "cpu", [kernel, *dispatch.OWN_KERNELS["cpu"]])
    assert api.load(model, quant="int4").kernels == ["mine"]
