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
from qtool.system.output import cache_dir
from qtool.system.programs import run_tool

log = logging.getLogger(__name__)

SOURCES = Path(__file__).parent / "csrc"
LIBRARY = "eager.so"
_DIGEST = "sha256"  # The file that holds the digest of a finished build.

_TORCH = Path(torch.__file__).parent
TORCH_HEADERS = f"-I{_TORCH / 'include'}"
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

_UNITS = {
    **{name: ["path.cpp", f"-DQTOOL_PATH={name}", *flags] for name, flags in PATHS.items()},
    **{name: [f"{name}.cpp", TORCH_HEADERS] for name in ("eager", "ops", "branches", "team", "dispatch")},
    "attached": ["attached.cpp"],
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
    left_out: dict[str, UnavailableError] = {}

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
            left_out[name] = error

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(unit, _UNITS))
    for name, error in left_out.items():
        log.warning("The %s kernels are left out, so CPUs that have them run slower ones. %s", name, error)
    link(LIBRARY_OBJECTS, folder)
    (folder / _DIGEST).write_bytes(_digest(folder))


def _digest(folder: Path) -> bytes:
    """Of the files that a build makes, and of which of them are there."""
    names = [LIBRARY, *(f"{name}.o" for name in _UNITS), *(f"{name}.absent" for name in _RECENT)]
    digest = hashlib.sha256()
    for name in names:
        if (folder / name).exists():
            digest.update(name.encode())
            digest.update((folder / name).read_bytes())
    return digest.hexdigest().encode()


def _is_whole(folder: Path) -> bool:
    """Loading a library that is cut short kills the process, and a damaged one may compute anything."""
    try:
        return (folder / _DIGEST).read_bytes() == _digest(folder)
    except OSError:
        return False


def built_paths() -> list[str]:
    return [name for name in PATHS if not (built() / f"{name}.absent").exists()]


@functools.cache
def built() -> Path:
    """The folder that holds LIBRARY and the objects that an artifact links."""
    folder = cache_dir() / "kernels" / _key()
    was_built = folder.is_dir()
    if _is_whole(folder):
        return folder
    if was_built:
        log.warning("The compiled kernels in %s are damaged, and must be compiled again.", folder)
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
    if was_built and not _is_whole(folder):
        shutil.rmtree(folder, ignore_errors=True)
    try:
        return draft.rename(folder)
    except OSError:  # another process finished first, or there is no cache to keep them in
        return draft
