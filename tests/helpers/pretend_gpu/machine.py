"""Runs a program on the pretend GPU, with one of the environments that `make cuda-torches` installs."""

import os
import resource
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from qtool.kernels.gpu import toolkit
from tests.helpers.paths import ROOT
from tests.helpers.pretend_gpu import libraries

TORCHES = ("oldest", "newest")
_MOST_BYTES = 8 << 30  # No process may take more memory than this, with the pretend GPU's included.
_MOST_SECONDS = 600  # This is of CPU time, and ends a wait for something that no kernel will do.


def environment_of(torch):
    return Path(os.environ.get("QTOOL_TEST_CUDA_TORCHES", ROOT / "build")) / f"cuda-torch-{torch}"


@dataclass
class Run:
    """How a program ended, and what it and its children asked of the GPU.

    A launch is its kernel's name, with ":dependent" if it may start early. A graph is a list of launches,
    among which torch's own kernels are "torch", and the other nodes are "copy" and "fill".
    """

    code: int
    out: str | None
    err: str | None
    log: list[str]

    def _entries(self, kind):
        return [line.removeprefix(kind).strip() for line in self.log if line.startswith(kind)]

    @property
    def refusals(self):
        return self._entries("refused")

    @property
    def launches(self):
        """Those that were made or captured through the driver."""
        return self._entries("launch")

    @property
    def replays(self):
        """The graph of each replay."""
        return [entry.split() for entry in self._entries("graph")]


def _set_limits():
    resource.setrlimit(resource.RLIMIT_CPU, (_MOST_SECONDS, _MOST_SECONDS))
    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))


class Machine:
    def __init__(self, torch):
        self.environment = environment_of(torch)
        self.python = self.environment / "bin/python"
        self.libraries = libraries.built(self.environment)

    @property
    def library_path(self):
        """Where a program without Python finds the driver, and torch's and NVIDIA's libraries."""
        packages = next(self.environment.glob("lib/*/site-packages"))
        folders = [self.libraries, packages / "torch/lib", *packages.glob("nvidia/*/lib")]
        return os.pathsep.join(map(str, folders))

    def variables(self):
        """The driver is only put on the library path, so a program that forgot to link to it still fails."""
        variables = os.environ | {
            "LD_PRELOAD": str(self.libraries / libraries.RUNTIME),
            "LD_LIBRARY_PATH": str(self.libraries),
            "TRITON_LIBCUDA_PATH": str(self.libraries),
            "PYTHONPATH": os.pathsep.join([str(Path(__file__).parent / "startup"), str(ROOT)]),
        }
        for name in ("TRITON_INTERPRET", "CUDA_VISIBLE_DEVICES", "PYTHONDONTWRITEBYTECODE"):
            variables.pop(name, None)
        return variables

    def run(self, *command, capture=True, **variables):
        with tempfile.NamedTemporaryFile("r") as log:
            done = subprocess.run(
                [str(word) for word in command],
                env=self.variables() | {"PRETEND_GPU_LOG": log.name} | variables,
                capture_output=capture,
                text=True,
                preexec_fn=_set_limits,
            )
            return Run(done.returncode, done.stdout, done.stderr, log.read().splitlines())


def machine_or_skip(torch):
    if not (environment_of(torch) / "installed").exists():
        pytest.skip("needs `make cuda-torches`")
    if toolkit.find_home() is None:
        pytest.skip("needs the CUDA toolkit's headers")
    return Machine(torch)
