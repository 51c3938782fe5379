"""What a script relies on from the process: its streams, its signals, and the examples that use them."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import yaml

from qtool.cli.meter import Meter
from tests.helpers.hub_server import MEMBER, HubServer
from tests.helpers.paths import ROOT

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("qtool spec schema >&-", 0),
        ("qtool spec presets <&- 2>&-", 0),
        ("qtool where nobody/nothing 2>&-", 2),
        ("qtool spec schema >/dev/full", 3),
        ("qtool spec schema --json >/dev/full", 3),
        ("qtool where nobody/nothing 2>/dev/full", 2),
        ("qtool export --quant - <&-", 2),
        ("qtool export --quant - </dev/zero", 2),
        ("qtool export --quant /dev/zero", 2),
    ],
)
@slow
def test_closed_full_and_endless_streams(shell, line, code):
    result = shell(line)
    result.refused(code)
    assert "Exception ignored" not in result.err and (code == 0 or result.out == "")


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [["spec", "schema"], ["spec", "schema", "--json"], ["--help"]])
def test_a_reader_that_has_gone_is_no_error(arguments):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([sys.executable, "-m", "qtool", *arguments], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.slow
def test_json_is_alone_on_stdout_whatever_a_library_prints(shell):
    script = "import os, qtool.hub, qtool.cli\n"
    script += "qtool.hub.cached = lambda: os.write(1, b'noise') and []; qtool.cli.main()"
    result = shell('python -c "$SCRIPT" list --json', SCRIPT=script)
    assert result.json["models"] == [] and "noise" in result.err


def test_json_may_come_before_the_command(qtool):
    assert "int4" in qtool("--json", "spec", "presets").json["presets"]
    assert qtool("--version", "--json").json["version"]


@slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_cleanly_and_the_same_command_goes_on(qtool, model, number):
    stall = (
        "import sys, time; from qtool.cli import console, main\n"
        "c = console.console\n"
        "c.progress = lambda _, done, total: done == 2 and (c.note('NOW'), time.sleep(500))\n"
        "sys.exit(main())"
    )
    arguments = ["quantize", model, "--quant", "int4", "-o", "out", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", stall, *arguments], **pipes) as process:
        assert "NOW\n" in process.stderr
        process.send_signal(number)
        out, err = process.communicate()
    assert process.returncode == json.loads(out)["error"]["exit_code"] == 130 and "Traceback" not in err
    assert not Path("out").exists() and "after 1 of 2 blocks" in qtool(*arguments).err


def on_a_terminal(**variables):
    script = (
        "from qtool.cli.console import console\nfor done in range(4): console.progress('[red]Task', done, 3)"
    )
    ours, theirs = pty.openpty()
    environment = {k: v for k, v in os.environ.items() if "COLOR" not in k} | {"TERM": "xterm", **variables}
    with subprocess.Popen([sys.executable, "-c", script], stderr=theirs, env=environment):
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    assert b"[red]Task" in shown and b"100%" in shown
    return shown


@pytest.mark.slow
def test_a_terminal_gets_a_bar_in_colour_unless_it_asks_otherwise():
    colour = re.compile(rb"\x1b\[[\d;]*(3\d|9\d)[\d;]*m")
    assert colour.search(on_a_terminal()) and not colour.search(on_a_terminal(NO_COLOR="1"))
    assert b"\x1b" not in on_a_terminal(TERM="dumb")


def test_plain_lines_give_the_time_left_also_after_a_resume():
    lines, times = [], iter([0, 1, 60, 600])
    meter = Meter(lines.append, lambda: next(times))
    for done in (50, 51, 55, 100):
        meter("Quantizing", done, 100)
    assert lines == ["Quantizing: 50%", "Quantizing: 55%, about 9 min left", "Quantizing: 100%"]


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("qu", "quantize"),
        ("export --max-s", "--max-seq-length"),
        ("export --format gg", "gguf"),
        ("export --quant mob", "mobile"),
        ("generate smollm2-135m-", "smollm2-135m-base"),
        ("generate llama3", ""),  # a file's name fits, which the shell then offers
    ],
)
@slow
def test_bash_completes(shell, typed, offered):
    line = f"""touch llama3.so; eval "$(qtool completion bash)"
        COMP_WORDS=(qtool {typed}); COMP_CWORD={len(typed.split())}
        $(complete -p qtool | grep -o '_qtool\\w*') qtool; echo "${{COMPREPLY[*]}}\""""
    assert shell(line).out == f"{offered}\n"


@pytest.mark.slow
@pytest.mark.parametrize("shell_name", ["zsh", "fish"])
def test_other_shells_get_answers(qtool, shell, shell_name):
    assert f"complete_{shell_name}" in qtool("completion", shell_name).out
    asked = {"_TYPER_COMPLETE_ARGS": "qtool qu", "_TYPER_COMPLETE_FISH_ACTION": "get-args"}
    assert "quantize" in shell("qtool", _QTOOL_COMPLETE=f"complete_{shell_name}", **asked).out


@pytest.mark.parametrize(
    "arguments",
    [
        ["download", "--hf-token", MEMBER, "a/b", MEMBER],
        ["inspect", "hf_" + "aB3" * 12],
        ["inspect", f"./{MEMBER}", f"--hf-token={MEMBER}", "--debug"],
    ],
)
def test_a_token_in_the_wrong_place_is_not_repeated(qtool, arguments):
    result = qtool(*arguments, "--json")
    assert (
        result.code == 2 and "***" in result.err and not re.search("hf_(member|aB3)", result.out + result.err)
    )


@pytest.fixture
def hub(model, tmp_path):
    """The variables for a Hub that has the tiny model, gated."""
    from qtool.kernels.cpu import build

    (cache := tmp_path / "cache").mkdir()
    (cache / "kernels").symlink_to(build.built().parent)
    with HubServer() as server:
        server.publish(
            "acme/tiny", {file.name: file.read_bytes() for file in model.iterdir()}, access="gated"
        )
        home = {"HF_HOME": tmp_path / "hf", "HF_HUB_CACHE": tmp_path / "hf/hub", "QTOOL_CACHE": cache}
        yield {
            "HF_ENDPOINT": server.url,
            "HF_HUB_OFFLINE": 0,
            "HF_TOKEN": MEMBER,
            "NO_PROXY": "127.0.0.1",
            **home,
        }


@pytest.mark.thorough
def test_the_example_script_gates_and_leaks_no_token(shell, hub, text, tmp_path):
    line = f"'{ROOT}/examples/pipeline.sh' acme/tiny '{text}' 'my out'"
    failed = shell(line, **hub, SPEC="int4", MAX_KL=1e-6, FORMAT="gguf")
    failed.refused(4, "over --max-kl")
    out = shell.folder / "my out"
    assert json.loads((out / "scores.json").read_text())["kl"] > 1e-6 and not (out / "model.gguf").exists()
    passed = shell(line, **hub, FORMAT="gguf")
    assert passed.code == 0 and passed.out.splitlines()[:2] == ["my out/quantized", "my out/model.gguf"], (
        passed.err
    )
    written = [file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()]
    assert not any(MEMBER.encode() in data for data in [*written, (passed.out + passed.err).encode()])


@pytest.mark.thorough
def test_the_workflows_steps_run(shell, hub):
    workflow = yaml.safe_load((ROOT / ".github/workflows/quantize.yml").read_text())
    inputs, job = workflow[True]["workflow_dispatch"]["inputs"], workflow["jobs"]["quantize"]  # YAML's `on`
    variables = {k: inputs[re.search(r"inputs\.(\w+)", v)[1]]["default"] for k, v in job["env"].items()}
    variables |= {"MODEL": "acme/tiny", "TEXT": ROOT / variables["TEXT"], **hub}
    steps = {step["name"]: step["run"] for step in job["steps"] if "run" in step}
    assert list(steps) == ["Install", "Download", "Quantize", "Gate", "Export", "Generate"]
    for line in list(steps.values())[1:]:
        result = shell(line, **variables)
        assert result.code == 0, result.err
    assert "in the .so" in result.err
    assert all((shell.folder / name).is_file() for name in job["steps"][-1]["with"]["path"].split())
