"""Building qtool's wheel, and installing it as a user would."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.helpers import uv_install
from tests.helpers.paths import ROOT

# These would lead an installed qtool back to the checkout, change its defaults, or make each command compile
# torch's sources again.
_NOT_A_USERS = ("PYTHONPATH", "QTOOL_MODEL", "TRITON_INTERPRET", "PIP_CONSTRAINT", "PYTHONDONTWRITEBYTECODE")


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def copy_sources(folder):
    """Copy what a package is built from, with any uncommitted change."""
    for name in ("qtool", "configs"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


def build_wheel(sources, folder):
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=sources)
    return next(folder.glob("*.whl"))


def _pins():
    return [] if os.environ.get("QTOOL_TEST_NEWEST") else ["--constraint", ROOT / "constraints.txt"]


@dataclass(frozen=True)
class Environment:
    """A virtual environment, which starts with nothing in it, not even pip."""

    folder: Path

    @classmethod
    def create(cls, folder):
        venv.create(folder, symlinks=True)
        return cls(folder)

    @property
    def packages(self):
        return Path(sysconfig.get_path("purelib", "venv", {"base": self.folder, "platbase": self.folder}))

    def install(self, *arguments):
        """Install with uv, since pip takes minutes over torch."""
        command = [sys.executable, "-m", uv_install.__name__, "--python", self.folder / "bin/python"]
        run(*command, *_pins(), *arguments, cwd=ROOT, env=self._variables())

    def install_with_pip(self, *arguments):
        command = [sys.executable, "-m", "pip", "--python", self.folder / "bin/python", "install"]
        run(*command, "--no-compile", *_pins(), *arguments, cwd=self.folder, env=self._variables())

    @contextmanager
    def restored_afterwards(self):
        """Undo whatever is installed meanwhile. Hard links spare a copy of torch's gigabytes."""
        before = self.folder.with_name(f"{self.folder.name}-before")
        shutil.copytree(self.folder, before, symlinks=True, copy_function=os.link)
        try:
            yield
        finally:
            shutil.rmtree(self.folder)
            before.rename(self.folder)

    def shell(self, script, folder, **variables):
        """Run lines of sh in `folder`, with this environment's commands first on the path."""
        variables = self._variables() | {name: str(value) for name, value in variables.items()}
        return run("sh", "-ec", script, cwd=folder, env=variables)

    def _variables(self):
        variables = {name: value for name, value in os.environ.items() if name not in _NOT_A_USERS}
        return variables | {"PATH": os.pathsep.join([str(self.folder / "bin"), os.environ["PATH"]])}
