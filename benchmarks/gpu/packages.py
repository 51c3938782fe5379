"""Which of qtool's dependencies this Python lacks. It imports none of them."""

import importlib.metadata
import re
import tomllib
from pathlib import Path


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
