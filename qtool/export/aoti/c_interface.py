"""Builds the C interface of an artifact from csrc/, once for each machine.

The interface calls the artifact's own AOTInductor container. For a CPU it also defines the few functions of
libtorch's that the container uses, so that the artifact runs where there is none (see csrc/torch_shim.cpp).
"""

import functools
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from qtool.formats import elf
from qtool.kernels.cpu import build, build_cache

SOURCES = Path(__file__).parent / "csrc"
HEADER = SOURCES / "qtool.h"
VERSION_SCRIPT = SOURCES / "exported.map"
WRAPPED_FUNCTIONS = ("dladdr",)  # The artifact's own calls of these go to csrc/own_file.cpp.

_COMMON_UNITS = ("interface", "context", "container", "own_file", "thread_count", "workers", "zip_formats")
_DEVICE_UNITS = {"cpu": ("cpu_device", "torch_shim"), "cuda": ("cuda_device",)}
_UNITS = (*_COMMON_UNITS, *_DEVICE_UNITS["cpu"], *_DEVICE_UNITS["cuda"])
_FLAGS = (*build.FLAGS, "-O2")
_OPENMP_LIBRARIES = (b"libgomp", b"libomp", b"libiomp")
_OPENMP_SYMBOL = re.compile(rb"OMP_|omp_|kmp")


def _compile(folder: Path) -> None:
    def compile_unit(name: str) -> None:
        source = str(SOURCES / f"{name}.cpp")
        build.run_compiler(*_FLAGS, build.TORCH_HEADERS, "-c", source, "-o", f"{name}.o", folder=folder)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(compile_unit, _UNITS))


@functools.cache
def built() -> Path:
    """Return the folder that holds the interface's object files, and build it if need be."""
    key = build_cache.key((_FLAGS, _UNITS), SOURCES)
    return build_cache.cached_build(
        build_cache.folder_for(f"interface-{key}"),
        files=[f"{name}.o" for name in _UNITS],
        title="the C interface",
        check_tools=build.compiler,
        compile_into=_compile,
    )


def objects(device: torch.device) -> list[Path]:
    """Return the object files that an artifact for this device links."""
    return [built() / f"{name}.o" for name in (*_COMMON_UNITS, *_DEVICE_UNITS[device.type])]


def drop_unused_openmp(library: Path) -> None:
    """Inductor always links to OpenMP, and some linkers record that although nothing of it is called."""
    with library.open("r+b") as stream:
        if not _OPENMP_SYMBOL.search(elf.dynamic_names(stream)):
            elf.drop_needed_libraries(stream, _OPENMP_LIBRARIES)


def needs_libtorch(library: Path) -> bool:
    """Tell whether a `.so` calls any function of torch's that it does not define itself."""
    with library.open("rb") as stream:
        return any(name.startswith(("libtorch", "libc10")) for name in elf.needed_libraries(stream))
