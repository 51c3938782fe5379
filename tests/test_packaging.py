"""qtool as it is installed, away from the checkout and with nothing but its base dependencies."""

import importlib.metadata
import json
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
BASE = [
    Requirement(each)
    for each in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
]


def closure(requirements, **platform):
    """The installed distributions that these need on a platform, by name."""
    found, pending = {}, [(each, "") for each in requirements]
    while pending:
        wanted, extra = pending.pop()
        if wanted.marker is None or wanted.marker.evaluate({"extra": extra, **platform}):
            distribution = importlib.metadata.distribution(wanted.name)
            if distribution.name.lower() not in found or wanted.extras:
                found[distribution.name.lower()] = distribution
                pending += [
                    (Requirement(r), e) for r in distribution.requires or () for e in ("", *wanted.extras)
                ]
    return found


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


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


def install(folder, source):
    """A new environment with qtool from `source`. Its dependencies are links to ours, to save gigabytes."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder, "platbase": folder}))
    needed = closure(each for each in BASE if each.name != "triton")
    assert "transformers" not in needed
    for distribution in (each for name, each in needed.items() if name != "triton"):
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(distribution.locate_file(top))
    pip = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--python", folder / "bin/python"]
    run(*pip, "install", "--no-deps", "--no-compile", source, cwd=folder)
    return {file.relative_to(packages) for file in (packages / "qtool").rglob("*") if file.is_file()}


@pytest.mark.slow
def test_a_wheel_and_a_git_url_each_run_the_main_job(shell, model, tmp_path):
    clone, untracked = tmp_path / "clone", shutil.ignore_patterns("__pycache__")
    for name in ("qtool", "configs"):
        shutil.copytree(ROOT / name, clone / name, ignore=untracked)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, clone)
    git = [
        "git",
        "-C",
        clone,
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.org",
        "-c",
        "commit.gpgsign=false",
    ]
    for step in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        run(*git, *step)
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=clone)
    sources = {file.relative_to(clone) for file in (clone / "qtool").rglob("*") if file.is_file()}
    presets = {Path("qtool/configs", file.name) for file in (clone / "configs").iterdir()}
    for name, source in {"wheel": next(tmp_path.glob("*.whl")), "git": f"git+{clone.as_uri()}"}.items():
        assert install(tmp_path / name, source) == sources | presets
    shutil.rmtree(clone)

    job = """set -e; unset PYTHONPATH; PATH=$BIN:$PATH
        ! python -c 'import transformers' && ! python -c 'import triton' || exit 9
        python -c 'import qtool, sys; assert qtool.__file__.startswith(sys.prefix)'
        qtool export "$MODEL" --quant desktop -o "$OUT"
        qtool generate "$OUT" --chat --prompt Hello --max-new-tokens 4 --json >answer.json
    """
    answers = []
    for name in ("wheel", "git"):
        result = shell(job, BIN=tmp_path / name / "bin", MODEL=model, OUT=f"{name}.so")
        assert result.code == 0 and "shipped corpus" in result.err and "Verified" in result.err, result.err
        answers.append(json.loads((shell.folder / "answer.json").read_text()))
    assert (
        answers[0]["kernels"] == ["cpu, in the .so"]
        and answers[0]["samples"][0]["text"] == answers[1]["samples"][0]["text"]
    )
