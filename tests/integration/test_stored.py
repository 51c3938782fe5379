"""What users stored with format version 1 still opens, whole."""

import json
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from qtool import api
from qtool.formats.artifact import Artifact
from qtool.formats.manifest import Manifest
from qtool.models.native import NativeModel
from qtool.models.structure import linear_infos
from qtool.quantize.plan import make_plan
from qtool.runtime.loading import ArtifactModel
from qtool.runtime.runners.aoti import check_platform, this_platform
from qtool.spec import load_spec, parse_spec
from tests.helpers import tiny
from tests.helpers.paths import STORED

V1 = STORED / "v1"
KNOWN = json.loads((V1 / "logits.json").read_text())
MANIFEST = json.loads((V1 / "checkpoint/qtool.json").read_text())


@pytest.mark.parametrize("name", ["checkpoint", "model.gguf", "model.pte"])
def test_it_gives_the_logits_that_it_gave(qtool, name):
    model = api.load(V1 / name)
    ids = model.tokenizer.encode_chat([{"role": "user", "content": KNOWN["prompt"]}])
    assert ids == KNOWN["ids"] and model.tokenizer.stop_ids == {0, 2}
    assert_close(model.runner.advance_to_cpu(ids, 0), torch.tensor(KNOWN["logits"]), atol=0.1, rtol=0)
    assert qtool("inspect", V1 / name, "--json").json["manifest"]["layers"] == MANIFEST["layers"]


def test_its_weights_are_exact_and_it_converts(qtool):
    written = api.export(V1 / "checkpoint", format="compressed-tensors", dtype="float32")
    for folder in (V1 / "checkpoint", written.path):
        assert_close(tiny.logits(folder, KNOWN["ids"])[-1], torch.tensor(KNOWN["logits"]), atol=2e-4, rtol=0)


def test_the_spec_and_the_one_on_record_mean_what_they_meant():
    linears = linear_infos(NativeModel(V1 / "checkpoint").config)
    for spec in (load_spec(str(V1 / "spec.json")), parse_spec(MANIFEST["spec"])):
        recipes = make_plan(spec, linears).recipes
        done = {name: (recipe.method, str(recipe.scheme)) for name, recipe in recipes.items()}
        assert done == {
            name: (layer["method"], layer["scheme"]) for name, layer in MANIFEST["layers"].items()
        }


def test_a_librarys_manifest_is_understood():
    stored = (V1 / "so-manifest.json").read_bytes()
    record = json.loads(stored)
    assert Manifest.decode(stored, "it").data() == record
    record["artifact"]["platform"] |= {"machine": "riscv64", "system": this_platform()["system"]}
    model = ArtifactModel(Artifact(Path("model.so"), "so", Manifest(**record), {}), None)
    assert (model.max_positions, model.artifact.device) == (32, "cpu")
    assert model.manifest.data()["layers"] == MANIFEST["layers"]
    with pytest.raises(api.UnavailableError, match="on riscv64"):
        check_platform(model.artifact)
