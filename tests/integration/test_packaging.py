"""What the package holds and asks for. test_fresh_install.py runs it."""

import importlib.metadata
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.helpers.installing import Environment, build_wheel, copy_sources, run
from tests.helpers.paths import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
BASE = [Requirement(each) for each in PROJECT["dependencies"]]
EXTRAS = {
    name: [Requirement(each) for each in listed] for name, listed in PROJECT["optional-dependencies"].items()
}


def closure(requirements):
    """The names of the installed distributions that these need."""
    seen = set()
    pending = [(each, "") for each in requirements]
    while pending:
        wanted, asked_extra = pending.pop()
        if wanted.marker and not wanted.marker.evaluate({"extra": asked_extra}):
            continue
        for extra in ("", *wanted.extras):
            key = canonicalize_name(wanted.name), extra
            if key not in seen:
                seen.add(key)
                pending += [
                    (Requirement(each), extra) for each in importlib.metadata.requires(wanted.name) or ()
                ]
    return {name for name, _ in seen}


@pytest.mark.parametrize(
    ("system", "machine", "wanted"),
    [
        ("linux", "x86_64", True),
        ("linux", "aarch64", True),
        ("linux", "ppc64le", False),
        ("darwin", "arm64", False),
        ("win32", "AMD64", False),
    ],
)
def test_triton_is_asked_for_only_where_it_exists(system, machine, wanted):
    [triton] = [each for each in BASE if each.name == "triton"]
    assert triton.marker.evaluate({"sys_platform": system, "platform_machine": machine}) == wanted


def test_every_dependency_is_capped():
    every = [*BASE, *(each for listed in EXTRAS.values() for each in listed)]
    uncapped = {each.name for each in every if not any(bound.operator == "<" for bound in each.specifier)}
    assert uncapped == {"regex"}  # Its versions are dates.


def test_the_constraints_pin_all_that_the_tests_install():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pinned = {canonicalize_name(line.partition("==")[0]) for line in lines if "==" in line}
    assert closure([*BASE, *EXTRAS["dev"]]) - pinned == set()


@pytest.mark.slow
def test_a_git_url_installs_the_wheels_files_and_those_are_all_the_sources(tmp_path):
    clone = copy_sources(tmp_path / "clone")
    settings = ["-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    for step in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        run("git", "-C", clone, *settings, *step)

    def contents(folder):
        return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}

    presets = {Path("configs", name): data for name, data in contents(clone / "configs").items()}
    expected = contents(clone / "qtool") | presets
    for name, source in {"wheel": build_wheel(clone, tmp_path), "git": f"git+{clone.as_uri()}"}.items():
        environment = Environment.create(tmp_path / name)
        environment.install_with_pip("--no-deps", source)
        assert contents(environment.packages / "qtool") == expected
        assert (environment.folder / "bin/qtool").exists()
