"""Only the command line knows flags. A library message names an option through `errors.option`."""

import ast
import re
from pathlib import Path

import pytest
import typer

import qtool
from qtool.cli.app import app

PACKAGE = Path(qtool.__file__).parent
COMMANDS = typer.main.get_command(app).commands
FLAGS = {
    flag
    for command in COMMANDS.values()
    for parameter in command.params
    for flag in parameter.opts
    if flag.startswith("--")
}
# A whole command is quoted within a string, or is all of one.
WHOLE_COMMAND = re.compile(rf"'qtool [^']*('|$)|^(qtool )?({'|'.join(COMMANDS)}) .*")
# These files spell the command lines of other programs, some of whose flags have the names of qtool's.
OTHER_PROGRAMS = {"formats/consumers/commands.py", "formats/consumers/table.py"}


def flags_in(source):
    """Each of qtool's flags that a string spells, outside docstrings and quoted commands, with its line."""
    tree = ast.parse(source)
    skipped = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    found = []
    for node in ast.walk(tree):
        if isinstance(node, ast.JoinedStr):
            parts = [part for part in node.values if isinstance(part, ast.Constant)]
            skipped.update(parts)
            text = "X".join(part.value for part in parts)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in skipped:
            text = node.value
        else:
            continue
        words = re.findall(r"--[a-z][a-z-]*", WHOLE_COMMAND.sub("", text))
        found += [(node.lineno, word) for word in words if word in FLAGS]
    return found


def test_the_search_finds_a_flag_but_not_a_whole_command():
    assert flags_in('fail(f"{name} exists. Pass --force.")') == [(1, "--force")]
    assert flags_in("""fail("Run 'qtool eval --reference'.")""") == []


@pytest.mark.slow
def test_no_library_message_spells_a_flag():
    names = {file.relative_to(PACKAGE).as_posix() for file in PACKAGE.rglob("*.py")}
    found = [
        f"qtool/{name}:{line} {flag}"
        for name in sorted(names - OTHER_PROGRAMS)
        if not name.startswith("cli/")
        for line, flag in flags_in((PACKAGE / name).read_text(encoding="utf-8"))
    ]
    assert found == []
