"""Compiles csrc/int4/ with NVRTC, which comes with torch's CUDA builds, so that no toolkit is needed."""

import functools
import hashlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from qtool.errors import UnavailableError, cause_in
from qtool.system.output import cache_dir, write_whole

SOURCES = Path(__file__).parent / "csrc"
REMEDY = "Install a CUDA build of torch with pip, which brings NVRTC and cuda-bindings."
PROGRAMS = SOURCES / "int4"


def _bindings() -> ModuleType:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # The first call loads the library.
    except (ImportError, RuntimeError) as error:
        raise UnavailableError(f"NVRTC cannot be loaded ({cause_in(str(error))}). {REMEDY}") from error
    return nvrtc


def _call(function: Any, *arguments: object) -> list[Any]:
    """Call one of NVRTC's functions, each of which returns a status and then its results."""
    status, *results = function(*arguments)
    if status:
        raise UnavailableError(f"NVRTC failed ({status.name}). {REMEDY}")
    return results


def version() -> str | None:
    """Return NVRTC's version, or None if it cannot be loaded."""
    try:
        major, minor = _call(_bindings().nvrtcVersion)
    except UnavailableError:
        return None
    return f"{major}.{minor}"


def _read_output(get_size: Any, get_bytes: Any, program: object) -> bytes:
    (size,) = _call(get_size, program)
    buffer = bytearray(size)
    _call(get_bytes, program, buffer)
    return bytes(buffer)


def _read_sources(kernel: str) -> dict[bytes, bytes]:
    """Return the text of a kernel's program, and then that of every header, by their names."""
    files = [PROGRAMS / f"{kernel}.cu", *sorted(PROGRAMS.glob("*.h"))]
    return {file.name.encode(): file.read_bytes() for file in files}


def _compile(sources: Mapping[bytes, bytes], options: tuple[str, ...]) -> bytes:
    nvrtc = _bindings()
    name, *header_names = sources
    source, *headers = sources.values()
    (program,) = _call(nvrtc.nvrtcCreateProgram, source, name, len(headers), headers, header_names)
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if status:
            log = _read_output(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog, program)
            lines = log.rstrip(b"\0").decode(errors="replace").splitlines()
            cause = next((line for line in lines if "error" in line), status.name)
            raise UnavailableError(f"NVRTC failed ({cause}). Install a build of torch made for this GPU.")
        return _read_output(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN, program)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _checksum(image: bytes) -> bytes:
    return hashlib.sha256(image).hexdigest().encode()


@functools.cache
def _cached_cubin(kernel: str, options: tuple[str, ...]) -> bytes:
    """Compile, or read the result of an earlier process from the cache.

    A file's first line is the checksum of the rest, since the driver would read past the end of a cut cubin.
    """
    sources = _read_sources(kernel)
    key = hashlib.sha256(repr((options, version(), sources)).encode()).hexdigest()
    file = cache_dir() / "kernels" / f"{key[:16]}.cubin"
    with suppress(OSError):
        checksum, _, image = file.read_bytes().partition(b"\n")
        if checksum == _checksum(image):
            return image
    image = _compile(sources, options)
    with suppress(OSError):  # Without a cache that can be written, each process compiles for itself.
        write_whole(file, _checksum(image) + b"\n" + image)
    return image


def compile_kernel(kernel: str, capability: int, macros: Mapping[str, int]) -> bytes:
    """Return the cubin of a kernel's program with these macros, for a GPU that need not be present."""
    defines = [f"-D{name}={int(value)}" for name, value in macros.items()]
    # The suffix allows the instructions that only this generation has.
    architecture = f"sm_{capability}a" if macros.get("WARPGROUPS") else f"sm_{capability}"
    return _cached_cubin(kernel, ("-std=c++17", f"-arch={architecture}", *defines))
