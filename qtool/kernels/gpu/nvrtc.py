"""Compiles csrc/int4.cu to cubins with NVRTC, which comes with torch's CUDA builds. No toolkit is needed."""

import functools
import hashlib
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from qtool.errors import UnavailableError, cause_in
from qtool.system.output import cache_dir, write_whole

SOURCES = Path(__file__).parent / "csrc"
REMEDY = "Install a CUDA build of torch with pip, which brings NVRTC and cuda-bindings."
_HEADERS = ("device.h", "layout.h")


class Binary(NamedTuple):
    image: bytes
    name: str
    threads: int
    shared: int = 0  # bytes of dynamic shared memory


def _bindings() -> ModuleType:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # The first call loads the library.
    except (ImportError, RuntimeError) as error:
        raise UnavailableError(f"NVRTC cannot be loaded ({cause_in(str(error))}). {REMEDY}") from error
    return nvrtc


def _call(function: Any, *arguments: object) -> list[Any]:
    """Each of NVRTC's functions returns a status, and then its results."""
    status, *results = function(*arguments)
    if status:
        raise UnavailableError(f"NVRTC failed ({status.name}). {REMEDY}")
    return results


def version() -> str | None:
    """NVRTC's version, or None if it cannot be loaded."""
    try:
        major, minor = _call(_bindings().nvrtcVersion)
    except UnavailableError:
        return None
    return f"{major}.{minor}"


def _fetch(get_size: Any, get_bytes: Any, program: object) -> bytes:
    (size,) = _call(get_size, program)
    buffer = bytearray(size)
    _call(get_bytes, program, buffer)
    return bytes(buffer)


def _run(options: tuple[str, ...]) -> bytes:
    nvrtc = _bindings()
    source = (SOURCES / "int4.cu").read_bytes()
    headers = [(SOURCES / name).read_bytes() for name in _HEADERS]
    names = [name.encode() for name in _HEADERS]
    (program,) = _call(nvrtc.nvrtcCreateProgram, source, b"int4.cu", len(headers), headers, names)
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [each.encode() for each in options])
        if status:
            log = _fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog, program)
            lines = log.rstrip(b"\0").decode(errors="replace").splitlines()
            cause = next((line for line in lines if "error" in line), status.name)
            raise UnavailableError(f"NVRTC failed ({cause}). Install a build of torch made for this GPU.")
        return _fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN, program)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@functools.cache
def _cubin(options: tuple[str, ...]) -> bytes:
    """Kept in the cache behind its own hash, since the driver would read past the end of a cut file."""
    sources = [(SOURCES / name).read_bytes() for name in ("int4.cu", *_HEADERS)]
    key = hashlib.sha256(repr((options, version(), sources)).encode()).hexdigest()
    file = cache_dir() / "kernels" / f"{key[:16]}.cubin"
    with suppress(OSError):
        checksum, _, image = file.read_bytes().partition(b"\n")
        if checksum == _checksum(image):
            return image
    image = _run(options)
    with suppress(OSError):  # Without a cache that can be written, each process compiles for itself.
        write_whole(file, _checksum(image) + b"\n" + image)
    return image


def _checksum(image: bytes) -> bytes:
    return hashlib.sha256(image).hexdigest().encode()


def compile(name: str, capability: int, warps: int, **constants: int) -> Binary:
    """One of the file's kernels, for a GPU that need not be present."""
    defines = [f"-D{key}={int(value)}" for key, value in constants.items()]
    return Binary(_cubin(("-std=c++17", f"-arch=sm_{capability}", *defines)), name, 32 * warps)
