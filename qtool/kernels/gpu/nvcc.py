"""Compiles csrc/int4.cu on first use, to cubins. They need neither torch's headers nor a linker."""

import functools
import hashlib
import logging
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from qtool.errors import UnavailableError
from qtool.output import cache_dir, write_whole
from qtool.programs import run_tool

log = logging.getLogger(__name__)

SOURCES = Path(__file__).parent / "csrc"


class Binary(NamedTuple):
    image: bytes
    name: str
    threads: int
    shared: int = 0  # bytes of dynamic shared memory


def capability(device: torch.device) -> int:
    """90 for compute capability 9.0."""
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def _named_homes() -> list[Path]:
    return [Path(home).absolute() for name in ("CUDA_HOME", "CUDA_PATH") if (home := os.environ.get(name))]


def program() -> str | None:
    names = [*(f"{home}/bin/nvcc" for home in _named_homes()), "nvcc", "/usr/local/cuda/bin/nvcc"]
    return next((str(Path(found).absolute()) for found in map(shutil.which, names) if found), None)


def toolkit() -> Path | None:
    """The folder with CUDA's headers. nvcc on the path may be a link or a script that lies elsewhere."""
    beside = [Path(found).resolve().parents[1]] if (found := program()) else []
    usual = [Path("/usr/local/cuda"), *sorted(Path("/usr/local").glob("cuda-*"), reverse=True)]
    homes = [*_named_homes(), *beside, *usual]
    folders = (folder for home in homes for folder in (home, *home.glob("targets/*-linux")))  # as in conda
    return next((folder for folder in folders if (folder / "include" / "cuda_runtime.h").is_file()), None)


def _run(flags: tuple[str, ...]) -> bytes:
    if (nvcc := program()) is None:
        raise UnavailableError("nvcc was not found. Install the CUDA toolkit, or set CUDA_HOME.")
    log.info("Compiling the CUDA kernel, once for this GPU.")
    with tempfile.TemporaryDirectory(prefix="qtool-") as folder:
        command = [nvcc, *flags, str(SOURCES / "int4.cu"), "-o", "int4.cubin"]
        run_tool(command, Path(folder), "Set CUDA_HOME to a toolkit for this GPU.")
        return Path(folder, "int4.cubin").read_bytes()


@functools.cache
def _cubin(flags: tuple[str, ...]) -> bytes:
    digest = hashlib.sha256(repr((flags, program())).encode())
    for source in sorted(SOURCES.iterdir()):
        digest.update(source.read_bytes())
    file = cache_dir() / "kernels" / f"{digest.hexdigest()[:16]}.cubin"
    with suppress(OSError):
        return file.read_bytes()
    image = _run(flags)
    with suppress(OSError):  # it is then compiled by each process
        write_whole(file, image)
    return image


def compile(name: str, capability: int, warps: int, **constants: int) -> Binary:
    defines = (f"-D{key}={int(value)}" for key, value in constants.items())
    return Binary(_cubin(("-cubin", "-std=c++17", f"-arch=sm_{capability}", *defines)), name, 32 * warps)
