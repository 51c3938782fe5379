"""Damaged checkpoints and unsafe outputs: a message, an exit code, and nothing lost."""

import codecs
import errno
import json
import os
import shutil
from pathlib import Path

import pytest
import torch

from qtool.checkpoint import discovery, shards
from qtool.system.output import staged
from tests.helpers import tiny
from tests.helpers.quantizing import contents

WEIGHTS = "model.safetensors"
DOWN = "model.layers.1.mlp.down_proj.weight"


def index(folder, file):
    names = discovery.find_tensors(folder)
    (folder / WEIGHTS).rename(folder.parent / WEIGHTS)
    (folder / shards.INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(names, file)}))


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


DAMAGE = {
    "cut short": lambda m: os.truncate(m / WEIGHTS, 50000),
    "not a safetensors file": lambda m: (m / WEIGHTS).write_bytes(b""),
    "git lfs pull": lambda m: (m / WEIGHTS).write_text("version https://git-lfs.github.com/spec/v1\noid x\n"),
    "model-00002-of-00002.safetensors": lambda m: index(m, "model-00002-of-00002.safetensors"),
    "outside its folder, at ../": lambda m: index(m, f"../{WEIGHTS}"),
    "outside its folder, at /": lambda m: index(m, str(m.parent / WEIGHTS)),
    f"{DOWN} in": lambda m: tiny.edit(m, lambda t: t[DOWN][5].fill_(torch.nan)),
    "model.embed_tokens.weight in": lambda m: tiny.edit(
        m, lambda t: t["model.embed_tokens.weight"][7].fill_(torch.inf)
    ),
    "I8, not a float": lambda m: tiny.edit(m, lambda t: t.update({DOWN: t[DOWN].to(torch.int8)})),
    "LoRA adapter": lambda m: (m / "config.json").rename(m / "adapter_config.json"),
    "no config.json": lambda m: (m / "config.json").unlink(),
    "not valid JSON": lambda m: (m / "config.json").write_text("{"),
    "no tokenizer.json": lambda m: (m / "tokenizer.json").unlink(),
    "900 tokens": lambda m: (m / "tokenizer.json").write_text(tiny.tokenizer_json(900), encoding="utf-8"),
    "'layers'": lambda m: (m / "qtool.json").write_text('{"format_version": 1, "layers": [1]}'),
    "pickled": lambda m: ((m / WEIGHTS).unlink(), torch.save(Trap(), m / "pytorch_model.bin")),
    "Upgrade": lambda m: (m / "qtool.json").write_text('{"format_version": 99}'),
}


ALSO = {  # the name and the remedy
    "cut short": (WEIGHTS, "Download or copy it again"),
    "git lfs pull": (WEIGHTS,),
    "model-00002-of-00002.safetensors": ("Download or copy it again",),
    f"{DOWN} in": (WEIGHTS, "download it again"),
    "LoRA adapter": ("--adapter",),
}


@pytest.mark.slow
@pytest.mark.parametrize("words", DAMAGE)
def test_a_damaged_checkpoint_is_named(qtool, model, words):
    DAMAGE[words](model)
    qtool("quantize", model, "--quant", "int4", "-o", "out").refused(2, words, *ALSO.get(words, ()))
    qtool("generate", model, "--prompt", "a").refused(2, words)
    assert list(Path().iterdir()) == []


def test_a_weight_beyond_the_dtype_is_named(qtool, model):
    tiny.edit(model, lambda tensors: tensors[DOWN][5].fill_(1e5))
    qtool("quantize", model, "--quant", "int4", "--dtype", "fp16").refused(2, DOWN, "--dtype bfloat16")


def test_a_config_from_windows_and_a_file_for_a_folder_give_the_same_model(model):
    expected = tiny.logits(model)
    config = json.dumps(json.loads((model / "config.json").read_text()), indent=1).replace("\n", "\r\n")
    (model / "config.json").write_bytes(codecs.BOM_UTF16_LE + config.encode("utf-16-le"))
    assert torch.equal(tiny.logits((model / WEIGHTS).rename(model / "weights.safetensors")), expected)
    assert torch.equal(tiny.logits(model), expected)


@pytest.mark.slow
def test_outputs_never_replace_data_unasked(qtool, model):
    before = contents(model)
    quantize = ("quantize", model, "--quant", "int4", "-o")
    qtool(*quantize, model, "--force").refused(2, "would replace the input")
    qtool(*quantize, model.parent, "--force").refused(2, "would replace the input")
    qtool("export", model, "--format", "so", "-o", model / WEIGHTS, "--force").refused(2, "replace the input")
    qtool(*quantize, model / WEIGHTS / "out").refused(2, "not a writable folder")
    assert contents(model) == before

    Path("mine").mkdir()
    Path("mine/notes").write_text("kept")
    qtool(*quantize, "mine", "--force").refused(2, "did not write")
    assert contents("mine") == {"notes": b"kept"}

    assert qtool(*quantize, "out").code == 0
    first = contents("out")
    qtool("quantize", model, "--quant", "int8", "-o", "out").refused(2, "--force")
    assert contents("out") == first
    assert qtool("quantize", model, "--quant", "int8", "-o", "out", "--force").code == 0
    assert contents("out") != first
    Path("out/README.md").write_text("kept")
    qtool(*quantize, "out", "--force").refused(2, "README.md")
    Path("mine/qtool.json").write_text('{"linear:int4": {}}')
    qtool(*quantize, "mine", "--force").refused(2, "did not write")
    tokenizer = shutil.copytree(model, "tokenizer")
    arguments = ["--tokenizer-path", tokenizer, "-o", "tokenizer/tokenizer.json", "--format", "so", "--force"]
    qtool("export", model, *arguments).refused(2, "replace the input")


def test_odd_paths(qtool, model, text, monkeypatch):
    Path("loop").symlink_to("loop")
    for path in ("loop", "x" * 300):
        qtool("quantize", model, "--quant", "int4", "-o", path).refused(2, "Check the path")
        qtool("generate", "--dso-path", path, "--prompt", "a").refused(2, "Check the path")
    qtool("eval", model, "--text", "~no-such-user/a").refused(2, "Cannot read")
    monkeypatch.setenv("HOME", str(text.parent))
    plan = qtool(
        "quantize", model, "--quant", "desktop", f"--calibration=~/{text.name}", "--dry-run", "--json"
    )
    assert plan.json["calibration"]["source"] == ["a local file"]


def test_a_full_disk_is_refused_early(qtool, model, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(10**9, 10**9, 1000))
    result = qtool("quantize", model, "--quant", "int4")
    result.refused(3, "1000 B free")
    assert "Quantizing" not in result.err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("failure", "code"), [(OSError(errno.ENOSPC, "No space left on device"), 3), (KeyboardInterrupt(), 130)]
)
def test_a_run_that_stops_keeps_the_old_output(qtool, model, monkeypatch, failure, code):
    assert qtool("quantize", model, "--quant", "int4", "-o", "out").code == 0
    before = contents("out")

    def fail(*arguments):
        raise failure

    monkeypatch.setattr(shards.ShardWriter, "finish", fail)
    qtool("quantize", model, "--quant", "int8", "-o", "out", "--force").refused(code)
    assert contents("out") == before
    assert {path.name for path in Path().iterdir()} == {"out", ".out.partial"}


def test_two_runs_cannot_write_one_output(qtool, model):
    with staged(Path("out"), folder=True, force=False):
        qtool("quantize", model, "--quant", "int4", "-o", "out").refused(2, "Another run")


def test_others_can_read_what_is_written(qtool, model):
    before = os.umask(0o022)
    try:
        assert qtool("quantize", model, "--quant", "int4", "-o", "out").code == 0
    finally:
        os.umask(before)
    assert {file.stat().st_mode & 0o777 for file in Path("out").iterdir()} == {0o644}
