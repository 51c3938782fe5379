"""Finds which of qtool's dependencies this Python lacks, and supplies them for one run.

It imports none of them, and changes nothing in the Python that runs it.
"""

import importlib.metadata
import os
import platform
import re
import shlex
import subprocess
import sys
import tomllib
from collections.abc import Iterable
from pathlib import Path

ORIGINAL_ENVIRONMENT = dict(
    os.environ
)  # With this, a Python finds none of the packages that are supplied here.


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def lacking(project: Path) -> dict[str, str]:
    """Each requirement in the project's pyproject.toml that is absent or too old, with what was found."""
    dependencies = tomllib.loads((project / "pyproject.toml").read_text())["project"]["dependencies"]
    found = {}
    for dependency in dependencies:
        requirement = dependency.partition(";")[0].strip()
        try:
            version = importlib.metadata.version(re.match(r"[\w.-]+", requirement)[0])
        except importlib.metadata.PackageNotFoundError:
            found[requirement] = "not installed"
            continue
        oldest = re.search(r">=\s*([\d.]+)", requirement)
        if oldest and _numbers(version) < _numbers(oldest[1]):
            found[requirement] = f"{version} is too old"
    return found


def put_first_on_path(folder: Path) -> None:
    """For this process and for those that it starts."""
    sys.path.insert(1, str(folder))  # The script's own folder stays ahead of it.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


def _install(folder: Path, *arguments: str) -> None:
    """A failure is left for pip to report, since what is then still lacking may not be needed."""
    options = ["--quiet", "--disable-pip-version-check", "--no-warn-conflicts", "--target", str(folder)]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, *arguments], stdout=sys.stderr)
    put_first_on_path(folder)


def _remedy(requirements: Iterable[str]) -> str:
    install = [sys.executable, "-m", "pip", "install", *requirements]
    download = ["pip", "download", "--dest", "wheels", "--only-binary", ":all:"]
    download += ["--python-version", platform.python_version()]
    for tag in ("manylinux_2_28", "manylinux2014"):
        download += ["--platform", f"{tag}_{platform.machine()}"]
    return (
        f"Run: {shlex.join(install)}\n"
        f"Without a network, pass --wheels the folder that this makes on another machine: "
        f"{shlex.join([*download, *requirements])}"
    )


def supply(project: Path, folder: Path, wheels: Path | None) -> dict[str, str]:
    """Install into `folder` all of `wheels`, or else what is lacking. Returns what is still lacking."""
    wanted = lacking(project)
    # torch is what the run measures on, so it is never replaced.
    has_torch = not any(re.match(r"torch\b", requirement) for requirement in wanted)
    if wheels:
        _install(folder, "--no-index", "--no-deps", *map(str, wheels.glob("*.whl")))
    elif wanted and has_torch:
        print(f"Installing for this run: {' '.join(wanted)}", file=sys.stderr)
        _install(folder, "--retries", "0", *wanted)
    if wanted := lacking(project):
        for requirement, found in wanted.items():
            print(f"Lacking {requirement}: {found}.", file=sys.stderr)
        print(_remedy(wanted), file=sys.stderr)
    return wanted
