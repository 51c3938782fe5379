"""Finds the CUDA toolkit, whose headers Inductor needs for a CUDA artifact. None of its programs is run."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path


def _candidate_homes() -> Iterator[Path]:
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        if home := os.environ.get(variable):
            yield Path(home).absolute()
    if nvcc := shutil.which("nvcc"):
        yield Path(nvcc).resolve().parents[1]  # The nvcc on the path may be a link into the toolkit's bin/.
    yield Path("/usr/local/cuda")
    yield from sorted(Path("/usr/local").glob("cuda-*"), reverse=True)


def find_home() -> Path | None:
    """Return the folder that has include/cuda_runtime.h. In a conda environment, that is under targets/."""
    for home in _candidate_homes():
        for folder in (home, *home.glob("targets/*-linux")):
            if (folder / "include" / "cuda_runtime.h").is_file():
                return folder
    return None
