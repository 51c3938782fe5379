"""Outputs at mount points, behind links and on full disks."""

import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from qtool.cli.failures import explain
from qtool.system.output import staged, state_folder


@pytest.mark.slow
def test_a_link_stays_and_its_target_is_written(qtool, model, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    Path("out").symlink_to(tmp_path / "elsewhere")
    assert state_folder(Path("out")).is_relative_to(tmp_path / ".elsewhere.partial")
    assert qtool("export", model, "--format", "hf", "-o", "out").code == 0
    assert qtool("export", model, "--format", "hf", "-o", "out", "--force").code == 0
    assert Path("out").is_symlink()
    assert (tmp_path / "elsewhere/config.json").is_file()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [("int8", ["quantize"]), ("a/b", ["export", "--format", "gptq"]), ("model.gguf", ["export"])],
)
def test_force_replaces_our_own_output_inside_the_models_folder(qtool, model, name, options):
    source = {file: file.read_bytes() for file in model.iterdir()}
    command = [*options, model, "-o", model / name, "--json"]
    first = qtool(*command, "--quant", "int8").json
    qtool(*command, "--quant", "int4").refused(2, "--force")
    second = qtool(*command, "--quant", "int4", "--force").json
    assert second["size_bytes"] < first["size_bytes"]
    assert source == {file: file.read_bytes() for file in source}


@pytest.mark.slow
def test_a_file_goes_into_the_folder_that_is_named(qtool, model):
    Path("existing").mkdir()
    Path("existing/notes").write_text("mine")
    command = ["export", model, "--format", "gguf", "-o", "existing/"]
    assert qtool(*command).code == 0
    qtool(*command).refused(2, "existing/tiny.gguf", "--force")
    assert qtool(*command, "--force").code == 0
    assert sorted(file.name for file in Path("existing").iterdir()) == ["notes", "tiny.gguf"]
    assert Path("existing/tiny.gguf").read_bytes().startswith(b"GGUF")


@pytest.mark.parametrize("format", ["so", "pt2"])
def test_a_compiled_file_is_planned_for_the_folder_that_is_named(qtool, model, format):
    plan = qtool("export", model, "--format", format, "-o", f"{model}/", "--dry-run", "--json").json
    assert Path(plan["path"]) == model / f"tiny.{format}"


# This runs in a mount namespace of its own, where one process makes all the runs.
MOUNTED = """
import os, subprocess, sys
from pathlib import Path
from qtool.cli import main
from qtool.system.output import state_folder

def mount(*arguments):
    subprocess.run(["mount", *arguments], check=True)

def export(*options):
    return main(["export", sys.argv[1], *options])

for name in ("disk", "host", "same disk", "fixed", "fixed/out", "behind"):
    Path(name).mkdir()
for name in ("host.gguf", "fixed/model.gguf"):
    Path(name).touch()
mount("-t", "tmpfs", "none", "disk")
Path("disk/lost+found").mkdir()
mount("--bind", "host", "same disk")
mount("--bind", "-o", "ro", "fixed", "fixed")
mount("--bind", "behind", "fixed/out")
mount("--bind", "host.gguf", "fixed/model.gguf")

for output in ("disk", "same disk", "fixed/out"):
    assert state_folder(Path(output)).is_relative_to(Path(output).absolute())
    assert export("--format", "hf", "-o", output) == 0
    assert export("--format", "hf", "-o", output) == 2
    assert export("--quant", "int8", "--format", "compressed-tensors", "-o", output, "--force") == 0
assert sorted(os.listdir("disk")) == sorted([*os.listdir("host"), "lost+found"])
assert export("-o", "fixed/model.gguf") == 0
assert export("-o", "fixed/model.gguf") == 2
assert export("-o", "fixed/model.gguf", "--force") == 0
"""


@pytest.mark.slow
def test_mount_points_are_filled_in_place(qtool, model, tmp_path):
    unshare = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("needs mount namespaces")
    variables = os.environ | {"QTOOL_CACHE": str(tmp_path / "cache")}
    command = [*unshare, sys.executable, "-c", MOUNTED, model]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]

    assert (
        qtool("export", model, "--quant", "int8", "--format", "compressed-tensors", "-o", "plain").code == 0
    )
    assert qtool("export", model, "-o", "plain.gguf").code == 0
    expected = {file.name: file.read_bytes() for file in Path("plain").iterdir()}
    for folder in ("host", "behind"):
        assert {file.name: file.read_bytes() for file in Path(folder).iterdir()} == expected
    assert Path("host.gguf").read_bytes() == Path("plain.gguf").read_bytes()
    assert not list(tmp_path.rglob("*.partial")) + list(tmp_path.glob("cache/partial/*"))


def test_an_empty_folder_in_an_unwritable_parent_is_filled_in_place(tmp_path, monkeypatch):
    """Root may write anywhere, so the parent's permission is simulated."""
    output = tmp_path / "out"
    output.mkdir()
    monkeypatch.setattr(os, "access", lambda path, mode: Path(path) != tmp_path)
    with staged(output, folder=True, force=False) as draft:
        (draft / "config.json").write_text("{}")
        assert list(tmp_path.iterdir()) == [output]
    assert list(output.iterdir()) == [output / "config.json"]


WRITERS = {
    "safetensors": lambda values, file: save_file({"values": values}, file),
    "numpy": lambda values, file: np.save(file, values.numpy()),
    "torch": torch.save,
    "python": lambda values, file: file.write_bytes(values.numpy().tobytes()),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_write_that_finds_no_room_is_exit_3(tmp_path, writer):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, limits[1]))
    try:
        with pytest.raises(Exception) as failure:
            WRITERS[writer](torch.zeros(1 << 18), tmp_path / "file")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    code, message = explain(failure.value)
    assert code == 3
    assert "no room on the disk" in message


@pytest.mark.slow
def test_a_disk_that_fills_is_exit_3_and_the_run_can_be_repeated(qtool, model):
    command = ["export", model, "--quant", "int8", "--format", "gptq", "-o", "out"]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 14, limits[1]))
    try:
        result = qtool(*command)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    result.refused(3, "no room on the disk")
    assert not Path("out").exists()
    assert qtool(*command).code == 0


def test_a_final_slash_asks_for_a_folder_to_put_the_file_in(qtool, model):
    assert qtool("export", model, "-o", "new/", "--format", "gguf").code == 0
    assert [file.name for file in Path("new").iterdir()] == ["tiny.gguf"]
