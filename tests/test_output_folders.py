"""An output folder's files, its manifest's list of them, and what --force may replace."""

import json
from pathlib import Path

import pytest

from qtool.errors import InputError
from qtool.models.pretrained import Pretrained
from qtool.models.saving import update_folder
from qtool.output import size_on_disk

TEMPLATE = "additional_chat_templates/tool_use.jinja"


def quantize(qtool, model, *options):
    return qtool("quantize", model, "--quant", "int8", "-o", "out", *options)


def test_files_in_subfolders_are_written_listed_counted_and_replaced(qtool, model, monkeypatch):
    carried = Pretrained(model).tokenizer_files | {TEMPLATE: b"{{ tools }}"}
    monkeypatch.setattr(Pretrained, "tokenizer_files", carried)
    assert quantize(qtool, model).code == 0
    assert Path("out", TEMPLATE).read_bytes() == b"{{ tools }}"
    listed = json.loads(Path("out/qtool.json").read_text())["files"]
    assert TEMPLATE in listed
    sizes = [Path("out", name).stat().st_size for name in [*listed, "qtool.json"]]
    assert size_on_disk(Path("out")) == sum(sizes)

    assert quantize(qtool, model, "--force").code == 0
    Path("out/additional_chat_templates/mine.jinja").write_text("mine")
    quantize(qtool, model, "--force").refused(2, "additional_chat_templates/mine.jinja")


def test_an_updated_folder_is_still_our_own(qtool, model):
    assert quantize(qtool, model).code == 0
    updated = update_folder(Path("out"), {"verification": {"kl": 0.5}}, {"README.md": b"card"})
    assert updated == json.loads(Path("out/qtool.json").read_text())
    assert updated["verification"] == {"kl": 0.5}
    assert "README.md" in updated["files"]
    assert quantize(qtool, model, "--force").code == 0


@pytest.mark.parametrize(
    "name",
    ["../outside", "a/../../outside", "{root}/outside", "", "a\0", "qtool.json/a", "model.safetensors"],
)
def test_a_carried_name_stays_inside_the_folder_and_off_the_weights(tmp_path, name):
    folder = tmp_path / "out"
    folder.mkdir()
    (folder / "qtool.json").write_text("{}")
    with pytest.raises(InputError, match="no place in a model's folder"):
        update_folder(folder, files={name.format(root=tmp_path): b"x"})
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["out", "qtool.json"]
