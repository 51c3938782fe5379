"""The paths and names on docs/architecture.md exist, and its example works."""

import ast
import re

import pytest

from qtool import api
from qtool.quantize.methods.table import METHODS
from qtool.spec.keys import KEYS, Key
from qtool.spec.options import LinearOptions
from tests.helpers.manual import PAGES, blocks, code_spans
from tests.helpers.paths import ROOT

PAGE = PAGES["architecture.md"]
PATH = r"[\w/]+(?:/|\.(?:py|cpp|h))"
NAME = r"\w+(?:\.\w+)?"


def names_defined_in(scope):
    """What a module or a class defines, with its functions' keywords and its classes' members."""
    names = set()
    for node in scope.body:
        match node:
            case ast.ClassDef():
                members = names_defined_in(node)
                names |= {node.name, *members, *(f"{node.name}.{member}" for member in members)}
            case ast.FunctionDef():
                names |= {node.name, *(keyword.arg for keyword in node.args.kwonlyargs)}
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
                names.add(name)
    return names


def names_defined_by(path):
    return names_defined_in(ast.parse(path.read_text(encoding="utf-8")))


def test_every_path_exists():
    paths = [span for span in code_spans(PAGE) if re.fullmatch(PATH, span)]
    assert paths
    assert not [path for path in paths if not (ROOT / "qtool" / path).exists() and not (ROOT / path).exists()]


@pytest.mark.slow
def test_every_name_is_defined():
    shown = {span for span in code_spans(PAGE) if re.fullmatch(NAME, span) and not re.fullmatch(PATH, span)}
    assert shown
    assert not shown.difference(*map(names_defined_by, (ROOT / "qtool").rglob("*.py")))


def test_a_name_is_in_the_file_that_the_page_gives_for_it():
    pairs = re.findall(rf"`({NAME})`\s+(?:in\s+|\()`([\w/]+\.py)`", PAGE)
    assert pairs
    for name, path in pairs:
        assert name in names_defined_by(ROOT / "qtool" / path), (name, path)


def test_the_example_of_a_method_works(model, tmp_path, monkeypatch):
    [program] = blocks(PAGE, "python")
    variables = {}
    exec(program, variables)
    assert '`"linear:clip": Key("clip", 4, LinearOptions)`' in PAGE
    monkeypatch.setitem(METHODS, "clip", variables["METHOD"])
    monkeypatch.setitem(KEYS, "linear:clip", Key("clip", 4, LinearOptions))
    written = api.quantize(model, {"linear:clip": {}}, tmp_path / "out", verify=False)
    assert {layer["method"] for layer in written.manifest["layers"].values()} == {"clip"}
