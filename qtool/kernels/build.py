"""Compiles csrc/ on first use, into a cache keyed by all that the result depends on."""

import atexit
import functools
import hashlib
import logging
import os
import platform
import shlex
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from qtool.errors import UnavailableError
from qtool.output import cache_dir
from qtool.programs import run_tool

log = logging.getLogger(__name__)

SOURCES = Path(__file__).parent / "csrc"
LIBRARY = "eager.so"
FLAGS = ["-std=c++20", "-O3", "-fPIC", "-fvisibility=hidden", "-ffp-contract=fast", "-fno-math-errno"]

_AVX2 = ["-mavx2", "-mfma", "-mf16c", "-mprfchw"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq"]
_FASTER = {
    "x86_64": {
        "avx512_vnni": [*_AVX512, "-mavx512vnni"],
        "avx512": _AVX512,
        "avx_vnni": [*_AVX2, "-mavxvnni"],
        "avx2": _AVX2,
    },
    "aarch64": {"neon_dot": ["-march=armv8.2-a+dotprod"]},
}
_RECENT = ("avx_vnni",)  # which needs GCC 11 and binutils 2.36; RHEL 9 has 2.35


def paths(machine: str) -> dict[str, list[str]]:
    """An architecture's paths, best first, with their compiler flags."""
    return _FASTER.get("aarch64" if machine == "arm64" else machine, {}) | {"portable": []}


PATHS = paths(platform.machine())

_TORCH = Path(torch.__file__).parent
TORCH_HEADERS = f"-I{_TORCH / 'include'}"
_UNITS = {
    **{name: ["path.cpp", f"-DQTOOL_PATH={name}", *flags] for name, flags in PATHS.items()},
    **{name: [f"{name}.cpp", TORCH_HEADERS] for name in ("eager", "ops", "branches", "team", "dispatch")},
    "loading": ["loading.cpp"],
}
LIBRARY_OBJECTS = [f"{name}.o" for name in _UNITS if name != "loading"]
ARTIFACT_OBJECTS = [name for name in LIBRARY_OBJECTS if name != "eager.o"]


def compiler() -> list[str]:
    """The C++ compiler's command: $CXX, else the first of the usual names."""
    try:
        chosen = shlex.split(os.environ.get("CXX", ""))
    except ValueError:  # a lone quote, which can be part of a path
        chosen = [os.environ["CXX"]]
    for command in [chosen] if chosen else [["g++"], ["clang++"], ["c++"]]:
        if found := shutil.which(command[0]):
            return [str(Path(found).absolute()), *command[1:]]  # it runs in another folder
    cause = f"CXX names {chosen[0]}, which was not found" if chosen else "No C++ compiler was found"
    raise UnavailableError(f"{cause}. Install g++ or clang++, or set CXX to one.")


def run_compiler(*arguments: str, folder: Path) -> None:
    run_tool([*compiler(), *arguments], folder, "Set CXX to a working C++20 compiler.")


def _key() -> str:
    digest = hashlib.sha256(
        repr((FLAGS, PATHS, list(_UNITS), torch.__version__, platform.platform(), _TORCH.resolve())).encode()
    )
    for source in sorted(SOURCES.iterdir()):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def link(inputs: list[str], folder: Path) -> None:
    run_compiler("-shared", *inputs, f"-L{_TORCH / 'lib'}", "-ltorch_cpu", "-o", LIBRARY, folder=folder)


def _compile(folder: Path) -> None:
    def unit(name: str) -> None:
        source, *flags = _UNITS[name]
        try:
            run_compiler(*FLAGS, *flags, "-c", str(SOURCES / source), "-o", f"{name}.o", folder=folder)
        except UnavailableError as error:
            if name not in _RECENT:
                raise
            run_compiler(
                *FLAGS, flags[0], "-c", str(SOURCES / "absent.cpp"), "-o", f"{name}.o", folder=folder
            )
            (folder / f"{name}.absent").touch()
            log.warning(
                "The %s kernels are left out, so CPUs that have them run slower ones. %s", name, error
            )

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(unit, _UNITS))
    link(LIBRARY_OBJECTS, folder)


def built_paths() -> list[str]:
    return [name for name in PATHS if not (built() / f"{name}.absent").exists()]


@functools.cache
def built() -> Path:
    """The folder that holds LIBRARY and the objects that an artifact links."""
    folder = cache_dir() / "kernels" / _key()
    if folder.is_dir():
        return folder
    compiler()
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=folder.parent))
    except OSError as error:
        log.warning("Cannot keep the kernels in %s: %s. Set QTOOL_CACHE.", folder.parent, error.strerror)
        draft = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, draft, ignore_errors=True)
    log.info("Compiling the CPU kernels, once for this machine.")
    _compile(draft)
    try:
        return draft.rename(folder)
    except OSError:  # another process finished first, or there is no cache to keep them in
        return draft
