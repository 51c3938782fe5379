"""The typed manifest gives back all that it was given."""

import json
from pathlib import Path

import pytest

from qtool import api
from qtool.errors import InputError
from qtool.formats.manifest import Manifest
from tests.helpers.paths import STORED


@pytest.mark.parametrize("name", ["checkpoint/qtool.json", "ranks/qtool.json", "so-manifest.json"])
def test_a_stored_manifest_is_written_back_whole(name):
    stored = (STORED / "v1" / name).read_bytes()
    assert json.loads(Manifest.decode(stored, name).encode()) == json.loads(stored)


def test_unknown_keys_survive_a_conversion(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stored = api.quantize(model, "int8", "first", verify=False).manifest
    stored["later"] = {"a": [1, None]}
    next(iter(stored["layers"].values()))["rank"] = 8
    Path("first/qtool.json").write_text(json.dumps(stored))
    api.export("first", output="second", format="hf", verify=False)
    converted = json.loads(Path("second/qtool.json").read_text())
    assert converted["later"] == stored["later"]
    assert converted["layers"] == stored["layers"]


@pytest.mark.parametrize(
    ("field", "value"),
    [("tensor_parallel", 0), ("tensor_parallel", True), ("label", 4), ("layers", {"a": {"method": "rtn"}})],
)
def test_a_malformed_field_is_named(field, value):
    with pytest.raises(InputError, match=f"'{field}' in it is malformed"):
        Manifest.decode(json.dumps({"format_version": 1, field: value}).encode(), "it")
