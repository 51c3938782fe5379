"""An output folder's files, its manifest's list of them, and what --force may replace."""

import json
import os
import shutil
from pathlib import Path

import pytest

from qtool.errors import InputError
from qtool.formats.manifest import Manifest
from qtool.models.native import NativeModel
from qtool.models.saving import update_folder
from qtool.system.output import size_on_disk, staged
from tests.helpers.paths import STORED

TEMPLATE = "additional_chat_templates/tool_use.jinja"


def quantize(qtool, model, *options):
    return qtool("quantize", model, "--quant", "int8", "-o", "out", *options)


@pytest.mark.slow
def test_files_in_subfolders_are_written_listed_counted_and_replaced(qtool, model, monkeypatch):
    carried = NativeModel(model).tokenizer_files | {TEMPLATE: b"{{ tools }}"}
    monkeypatch.setattr(NativeModel, "tokenizer_files", carried)
    assert quantize(qtool, model).code == 0
    assert Path("out", TEMPLATE).read_bytes() == b"{{ tools }}"
    listed = json.loads(Path("out/qtool.json").read_text())["files"]
    assert TEMPLATE in listed
    sizes = [Path("out", name).stat().st_size for name in [*listed, "qtool.json"]]
    assert size_on_disk(Path("out")) == sum(sizes)

    assert quantize(qtool, model, "--force").code == 0
    Path("out/additional_chat_templates/mine.jinja").write_text("mine")
    quantize(qtool, model, "--force").refused(2, "additional_chat_templates/mine.jinja")


@pytest.mark.slow
def test_an_updated_folder_is_still_our_own(qtool, model):
    assert quantize(qtool, model).code == 0
    updated = update_folder(Path("out"), Manifest(verification={"kl": 0.5}), {"README.md": b"card"}).data()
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


def export_hf(qtool, model, *options):
    return qtool("export", model, "--format", "hf", "-o", "out", *options)


def append_space(file):
    file.write_bytes(file.read_bytes() + b" ")


def swap_last_byte(file):
    """Neither the size nor the time shows this edit."""
    before = file.stat()
    data = file.read_bytes()
    file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def add_field(file):
    file.write_text(json.dumps(json.loads(file.read_text()) | {"note": "mine"}))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("README.md", append_space),
        ("generation_config.json", add_field),
        ("model-00002-of-00004.safetensors", swap_last_byte),
        ("qtool.json", add_field),
    ],
)
def test_force_leaves_an_edited_file_alone(qtool, model, name, edit):
    assert export_hf(qtool, model).code == 0
    edit(Path("out", name))
    edited = Path("out", name).read_bytes()
    export_hf(qtool, model, "--force").refused(2, name, "has changed")
    assert Path("out", name).read_bytes() == edited
    assert list(Path().iterdir()) == [Path("out")]


@pytest.mark.slow
def test_force_replaces_a_folder_whose_files_were_only_touched_or_deleted(qtool, model):
    assert export_hf(qtool, model).code == 0
    Path("out/config.json").touch()
    Path("out/README.md").unlink()
    assert export_hf(qtool, model, "--force").code == 0


UNSEALED_CARD = """---
library_name: transformers
tags: [qtool, hf]
---

# A model in the hf format

qtool wrote it from:

```yaml
source: "tiny"
```

The source's licence applies. `qtool.json` records what was done to each layer.
"""


def stored_folder(card=None):
    """A folder whose manifest has no checksums. All its files have one time, as after a download."""
    shutil.rmtree("out", ignore_errors=True)
    folder = shutil.copytree(STORED / "v1/checkpoint", Path("out"))
    if card:
        names = [*(file.name for file in folder.iterdir()), "README.md"]
        (folder / "README.md").write_text(card)
        record = {"format_version": 1, "source": "tiny", "format": "hf", "files": names}
        (folder / "qtool.json").write_text(json.dumps(record))
    for file in folder.iterdir():
        os.utime(file, (1e9, 1e9))
    return folder


@pytest.mark.slow
def test_a_folder_without_checksums_is_replaced_unless_it_was_edited(qtool, model):
    stored_folder()
    assert export_hf(qtool, model, "--force").code == 0
    stored_folder(UNSEALED_CARD)
    assert export_hf(qtool, model, "--force").code == 0

    add_field(stored_folder() / "config.json")
    export_hf(qtool, model, "--force").refused(2, "config.json", "has changed")
    stored_folder(UNSEALED_CARD + "My results.\n")
    export_hf(qtool, model, "--force").refused(2, "README.md", "has changed")


def mode_of(path):
    return Path(path).stat().st_mode & 0o7777


@pytest.mark.slow
def test_a_private_output_stays_private_while_and_after_it_is_replaced(qtool, model):
    Path("out").mkdir(mode=0o700)
    assert export_hf(qtool, model).code == 0
    assert mode_of("out") == 0o700

    Path("out/config.json").chmod(0o600)
    assert export_hf(qtool, model, "--force").code == 0
    assert (mode_of("out"), mode_of("out/config.json")) == (0o700, 0o600)

    Path("model.gguf").touch(mode=0o600)
    with staged(Path("model.gguf"), folder=False, force=True) as draft:
        draft.write_bytes(b"new")
        assert mode_of(".model.gguf.partial") == 0o700
    assert mode_of("model.gguf") == 0o600
    assert Path("model.gguf").read_bytes() == b"new"
