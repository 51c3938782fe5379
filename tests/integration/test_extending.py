"""A method, a format, a family and a kernel can each be added as docs/architecture.md says."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from qtool import api
from qtool.export.exporters import TARGETS
from qtool.formats import names
from qtool.formats.codecs import CODECS, Codec
from qtool.kernels import dispatch, reference
from qtool.models import families
from qtool.numerics.weight import rounded
from qtool.quantize.methods.interface import Method
from qtool.spec.keys import KEYS, Key
from qtool.spec.options import Linear
from tests.helpers import tiny


def test_a_method(qtool, model, monkeypatch):
    def clip(rows):
        return rounded(rows.weight.clamp(-0.01, 0.01), rows.recipe.scheme, rows.scale_dtype)

    monkeypatch.setitem(
        sys.modules, "qtool.quantize.methods.clip", SimpleNamespace(METHOD=Method(round=clip))
    )
    monkeypatch.setitem(KEYS, "linear:clip", Key("clip", 4, Linear))
    layers = api.export(model, {"linear:clip": {}}, format="awq").manifest["layers"].values()
    assert all(layer["method"] == "clip" and layer["weight_error"] > 0.5 for layer in layers)


def test_a_family(qtool, model, monkeypatch):
    expected = 2 * tiny.logits(model)
    monkeypatch.setitem(
        families.FAMILIES, "loud", lambda fields: replace(families.llama(fields), logit_gain=2)
    )
    assert torch.equal(tiny.logits(tiny.configure(model, model_type="loud")), expected)
    assert api.quantize(model, "int8").size_bytes
    with pytest.raises(api.InputError, match="no GGUF of a loud"):
        api.export(model, format="gguf")


def test_a_kernel(qtool, model, monkeypatch):
    kernel = type("Kernel", (), {})()
    vars(kernel).update(vars(reference), NAME="mine")
    monkeypatch.setitem(dispatch.FUSED, "cpu", [kernel, *dispatch.FUSED["cpu"]])
    assert api.load(model, quant="int4").kernels == ["mine"]


def test_a_formats_one_line_reaches_every_table(qtool):
    members = {*Codec.__annotations__, *(name for name in vars(Codec) if not name.startswith("_"))}
    for name in names.CODECS:
        assert name == CODECS[name].NAME and members <= vars(CODECS[name]).keys()
    assert set(TARGETS) == set(names.FORMATS)
