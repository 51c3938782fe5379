"""Compiles csrc/ on first use, into a cache whose key covers the sources, flags, torch and platform.

A "path" is the kernels as they are compiled for one instruction set. A build holds every path of its
architecture, less any optional one that the compiler lacks, and chooses among them when it runs. A matrix
path only adds tiles for prompts to the next path, so little is compiled for it (see csrc/matrix_tiles.h).
"""

import functools
import logging
import os
import platform
import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

from qtool.errors import UnavailableError
from qtool.kernels.cpu import build_cache
from qtool.system.programs import run_tool

log = logging.getLogger(__name__)

SOURCES = Path(__file__).parent / "csrc"
LIBRARY = "eager.so"  # This is the library that Python loads.

_TORCH = Path(torch.__file__).parent
TORCH_HEADERS = f"-I{_TORCH / 'include'}"
TORCH_LIBRARIES = _TORCH / "lib"
HIDE_TORCH_FOLDER = f"-fmacro-prefix-map={_TORCH}=torch"
FLAGS = [
    "-std=c++20",
    "-O3",
    "-fPIC",
    "-fvisibility=hidden",
    "-ffp-contract=fast",
    "-fno-math-errno",
    HIDE_TORCH_FOLDER,
]

_AVX2 = ["-mavx2", "-mfma", "-mf16c", "-mprfchw"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq"]
_VECTOR_PATHS = {
    "x86_64": {
        "amx": [*_AVX512, "-mavx512vnni", "-mamx-tile", "-mamx-int8"],
        "avx512_vnni": [*_AVX512, "-mavx512vnni"],
        "avx512": _AVX512,
        "avx_vnni": [*_AVX2, "-mavxvnni"],
        "avx2": _AVX2,
    },
    "aarch64": {
        # GCC's first scheduling pass would start all of a tile's products at once, and spill their sums.
        "neon_i8mm": ["-march=armv8.2-a+dotprod+i8mm", "-fno-schedule-insns"],
        "neon_dot": ["-march=armv8.2-a+dotprod"],
    },
}
MATRIX_PATHS = {"amx": "avx512_vnni", "neon_i8mm": "neon_dot"}
"""Each matrix path, and its base."""

# A build goes on without these if they do not compile. AVX-VNNI and AMX need binutils 2.36, and RHEL 9 has
# 2.35.
_OPTIONAL_PATHS = ("avx_vnni", *MATRIX_PATHS)


def paths(machine: str) -> dict[str, list[str]]:
    """Return an architecture's paths, fastest first, with the compiler's flags for each."""
    if machine == "arm64":  # This is macOS's name for it.
        machine = "aarch64"
    return _VECTOR_PATHS.get(machine, {}) | {"portable": []}


PATHS = paths(platform.machine())


@dataclass(frozen=True)
class Unit:
    """One run of the compiler, which makes the object file `name`.o."""

    name: str
    source: str
    flags: tuple[str, ...] = ()

    @property
    def object_file(self) -> str:
        return f"{self.name}.o"

    def arguments(self) -> list[str]:
        return [*FLAGS, *self.flags, "-c", str(SOURCES / self.source), "-o", self.object_file]


def _unit(name: str) -> Unit:
    return Unit(name, f"{name}.cpp", (TORCH_HEADERS,))


def _path_unit(name: str, flags: list[str]) -> Unit:
    source = "matrix_path.cpp" if name in MATRIX_PATHS else "path.cpp"
    return Unit(name, source, (f"-DQTOOL_PATH={name}", *flags))


def stand_in(path_name: str) -> Unit:
    """Return the unit that takes the place of a path that is left out."""
    flags = () if path_name in MATRIX_PATHS else (f"-DQTOOL_PATH={path_name}",)
    return Unit(path_name, "absent.cpp", flags)


def kernel_units(machine: str) -> list[Unit]:
    """Return the units that make up the kernels themselves, which need nothing of torch."""
    units = [_path_unit(name, flags) for name, flags in paths(machine).items()]
    if not any(unit.name in MATRIX_PATHS for unit in units):
        units.append(Unit("no_matrix_path", "absent.cpp"))
    return [*units, *map(_unit, ("dispatch", "matrix_support", "prefetch_tuning", "scratch", "thread_pool"))]


_OP_UNITS = [_unit(name) for name in ("ops", "experts_ops", "mixer_ops", "artifact_ops")]
_DECODER_UNITS = [_unit(name) for name in ("branch_table", "branches", "projection", "routing")]
_COMMON_UNITS = [*kernel_units(platform.machine()), *_OP_UNITS, *_DECODER_UNITS]
_LIBRARY_UNITS = [_unit("eager")]
_ARTIFACT_UNITS = [_unit("attached_memory"), _unit("loading")]
_UNITS = [*_LIBRARY_UNITS, *_COMMON_UNITS, *_ARTIFACT_UNITS]
LIBRARY_OBJECTS = [unit.object_file for unit in _COMMON_UNITS + _LIBRARY_UNITS]
ARTIFACT_OBJECTS = [unit.object_file for unit in _COMMON_UNITS + _ARTIFACT_UNITS]


def _command_in_cxx() -> list[str]:
    text = os.environ.get("CXX", "")
    try:
        return shlex.split(text)
    except ValueError:  # The text has a lone quote, which can be part of a file's name.
        return [text]


def compiler() -> list[str]:
    """Return the C++ compiler's command: $CXX, or else the first of the usual names that is installed."""
    chosen = _command_in_cxx()
    candidates = [chosen] if chosen else [["g++"], ["clang++"], ["c++"]]
    for program, *arguments in candidates:
        if found := shutil.which(program):
            # The name is made absolute because the compiler runs in another folder.
            return [str(Path(found).absolute()), *arguments]
    cause = f"CXX names {chosen[0]}, which was not found" if chosen else "No C++ compiler was found"
    raise UnavailableError(f"{cause}. Install g++ or clang++, or set CXX to one.")


def run_compiler(*arguments: str, folder: Path) -> None:
    run_tool([*compiler(), *arguments], folder, "Set CXX to a working C++20 compiler.")


def link(inputs: list[str], folder: Path) -> None:
    run_compiler("-shared", *inputs, f"-L{TORCH_LIBRARIES}", "-ltorch_cpu", "-o", LIBRARY, folder=folder)


def _cache_key() -> str:
    return build_cache.key((FLAGS, PATHS, [unit.name for unit in _UNITS]), SOURCES)


def _cache_folder() -> Path:
    return build_cache.folder_for(_cache_key())


def _absence_marker(path_name: str) -> str:
    return f"{path_name}.absent"


def _compile_unit(unit: Unit, folder: Path) -> UnavailableError | None:
    """Return the compiler's error if the unit is an optional path that had to be left out."""
    try:
        run_compiler(*unit.arguments(), folder=folder)
    except UnavailableError as error:
        if unit.name not in _OPTIONAL_PATHS:
            raise
        run_compiler(*stand_in(unit.name).arguments(), folder=folder)
        (folder / _absence_marker(unit.name)).touch()
        return error
    return None


def _compile(folder: Path) -> None:
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        errors = list(pool.map(functools.partial(_compile_unit, folder=folder), _UNITS))
    for unit, error in zip(_UNITS, errors, strict=True):
        if error:
            log.warning(
                "The %s kernels are left out, so CPUs that have them run slower ones. "
                "To try again with another compiler, delete %s. %s",
                unit.name,
                _cache_folder(),
                error,
            )
    link(LIBRARY_OBJECTS, folder)


@functools.cache
def built() -> Path:
    """Return the folder that holds LIBRARY and the objects that an artifact links, built if need be."""
    return build_cache.cached_build(
        _cache_folder(),
        files=[LIBRARY, *(unit.object_file for unit in _UNITS), *map(_absence_marker, _OPTIONAL_PATHS)],
        title="the CPU kernels",
        check_tools=compiler,
        compile_into=_compile,
    )


def built_paths() -> list[str]:
    """Return the paths that the compiler could build, whether or not this CPU runs them."""
    return [name for name in PATHS if not (built() / _absence_marker(name)).exists()]
