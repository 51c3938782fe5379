"""What scripts rely on: streams, JSON and exit codes."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from qtool.cli.app import app
from qtool.cli.console import printable


@pytest.mark.slow
def test_help_does_not_import_torch():
    names = [command.name for command in app.registered_commands]
    script = (
        "import sys; from qtool.cli import main\n"
        f"for arguments in [['--help'], ['spec', 'schema'], *([name, '--help'] for name in {names})]:\n"
        "    assert main(arguments) == 0\n"
        "assert 'torch' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "--max-new-tokens" in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["quantise"], 2, "quantize"),
        (["generate", "MODEL"], 2, "--prompt"),
        (["generate", "MODEL", "--prompt", "a", "--max-new-tokens", "0"], 2, "--max-new-tokens"),
        (["generate", "MODEL", "--prompt", "a", "--temperature", "nan"], 2, "--temperature"),
        (["generate", "MODEL", "--prompt", "a", "--top-p", "0"], 2, "--top-p"),
        (["generate", "MODEL", "--prompt", "a", "--dtype", "int4"], 2, "bfloat16"),
        (["generate", "MODEL", "--prompt", "a", "--device", "cuda:63"], 3, "--device cpu"),
        (["generate", "./*.so", "--prompt", "a"], 2, "does not exist"),
        (["generate", "--dso-path", "absent.so", "--prompt", "a"], 2, "absent.so does not exist"),
        (["export", "MODEL", "-o", "a.gguf", "--max-seq-length", "9"], 2, "has none"),
        (["export", "MODEL", "-o", "a.so", "--format", "pt2"], 2, "different formats"),
        (["export", "MODEL", "-o", "a"], 2, "does not tell a format"),
        (["export", "MODEL", "--device", "xpu"], 2, "not built yet"),
        (["export", "MODEL", "--device", "cuda"], 3, "no cuda device"),
        (["export", "MODEL", "--max-seq-length", "257"], 2, "made for 256"),
        (["where", "nobody/nothing"], 2, "qtool download"),
    ],
)
def test_a_failure_is_one_json_object_and_an_exit_code(qtool, model, arguments, code, words):
    result = qtool(*[model if each == "MODEL" else each for each in arguments], "--json")
    result.refused(code, words)
    report = json.loads(result.out)
    assert (report["schema_version"], report["ok"], report["error"]["exit_code"]) == (1, False, code)
    assert words in report["error"]["message"]


def test_a_bug_is_one_line_unless_debugging(qtool, monkeypatch):
    monkeypatch.setattr("qtool.hub.cached", lambda: 1 / 0)
    plain = qtool("list")
    plain.refused(1, "ZeroDivisionError", "--debug")
    assert plain.err.count("\n") == 1
    assert "Traceback" in qtool("list", "--debug").err


def test_the_default_model_is_said_and_stdout_holds_only_the_result(qtool, model, monkeypatch):
    monkeypatch.setenv("QTOOL_MODEL", str(model))
    result = qtool("quantize", "--quant", '<"linear:int4":<"groupsize":32>>')
    assert result.out == "tiny-int4-g32\n" and "$QTOOL_MODEL" in result.err
    shown = qtool("inspect", "tiny-int4-g32")
    assert re.search(r"format +compressed-tensors\n", shown.out) and "14 x int4-g32 (rtn)" in shown.out


def test_torchchat_spellings(qtool, model):
    arguments = [
        "--checkpoint-path",
        model / "model.safetensors",
        "--tokenizer-path",
        model / "tokenizer.json",
    ]
    plan = qtool(
        "export",
        "llama3",
        *arguments,
        "--quantize",
        "int8",
        "--output-dso-path",
        "m.so",
        "--dry-run",
        "--json",
    )
    assert plan.json["path"] == str(Path("m.so").absolute())
    assert set(plan.json["plan"].values()) == {"int8-channel"}


def test_presets_and_schema(qtool):
    assert qtool("spec", "presets", "--json").json["presets"]["int8"] == {"linear:int8": {}}
    assert "linear:int4-gptq" in json.loads(qtool("spec", "schema").out)["properties"]


def test_text_cannot_steer_the_terminal():
    assert printable("a\x1b[2J\tb\r\n日") == "a\\x1b[2J\tb\\r\n日"


@pytest.mark.slow
def test_force_replaces_an_artifact_beside_the_model_unless_it_is_the_model(qtool, model):
    (old := model / "model.so").write_text("old")
    assert qtool("export", model, "-o", old, "--force", "--dry-run").code == 0
    assert qtool("export", model, "--quant", "int8", "-o", model / "model.gguf").code == 0
    qtool("export", model / "model.gguf", "-o", model / "model.gguf", "--force").refused(
        2, "replace the input"
    )


def test_a_folder_with_a_files_suffix_is_pointed_out(qtool, model):
    [warning] = qtool("quantize", model, "--quant", "int8", "-o", "a.gguf", "--dry-run", "--json").json[
        "warnings"
    ]
    assert "qtool export" in warning
