"""An NVIDIA GPU's generation, and where the CUDA toolkit is. Only a CUDA export needs the toolkit."""

import os
import shutil
from pathlib import Path

import torch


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
