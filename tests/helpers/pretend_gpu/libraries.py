"""Compiles the pretend runtime and driver against the CUDA toolkit's headers."""

import hashlib
import re
import subprocess
from pathlib import Path

from filelock import FileLock

from qtool.kernels.gpu import toolkit
from qtool.system.output import cache_dir

RUNTIME = "libpretend_gpu.so"
DRIVER = "libcuda.so.1"

_SOURCES = Path(__file__).parent / "csrc"
# The real runtime's own versions of these need no driver.
_LEFT_TO_THE_REAL_RUNTIME = {"cudaGetErrorName", "cudaGetErrorString"}
# These succeed and do nothing, as does all of cuBLAS. Any other function that csrc/ lacks is refused.
_IGNORED = {
    "cuDevicePrimaryCtxRelease_v2",
    "cuEventDestroy_v2",
    "cuFuncSetCacheConfig",
    "cuGraphUpload",
    "cuLogsRegisterCallback",
    "cuLogsUnregisterCallback",
    "cuStreamDestroy_v2",
    "cudaEventDestroy",
    "cudaFuncSetAttribute",
    "cudaGetLastError",
    "cudaPeekAtLastError",
    "cudaStreamDestroy",
}


def _declared(include, header, prefix):
    """Return the functions of a header, by the names that they have once its macros are expanded."""
    text = subprocess.check_output(
        ["g++", "-E", "-P", f"-I{include}", "-x", "c", include / header], text=True
    )
    return set(re.findall(rf"(?:CUresult|cudaError_t)\s+({prefix}[A-Z]\w+)\s*\(", text))


def _cublas_functions(environment):
    libraries = sorted(environment.glob("lib/*/site-packages/nvidia/**/libcublas*.so.*"))
    symbols = subprocess.check_output(["nm", "--dynamic", "--defined-only", *libraries], text=True)
    return set(re.findall(r" T (cublas\w+)", symbols))


def _write_defaults(path, names):
    """Define each function weakly, so that a definition in csrc/ takes its place."""
    lines = ["int pretend_gpu_lacks(const char*);"]
    for name in sorted(names):
        is_ignored = name in _IGNORED or name.startswith("cublas")
        result = "0" if is_ignored else f'pretend_gpu_lacks("{name}")'
        lines.append(f"__attribute__((weak)) int {name}(void) {{ return {result}; }}")
    path.write_text("\n".join(lines))
    subprocess.run(["gcc", "-fPIC", "-c", path, "-o", path.with_suffix(".o")], check=True)
    return path.with_suffix(".o")


def _compile(folder, include, cublas_functions):
    def link(name, *inputs):
        flags = ["-std=c++20", "-shared", "-fPIC", f"-I{include}", f"-Wl,-soname,{name}"]
        subprocess.run(["g++", *flags, *inputs, "-o", folder / name], check=True)

    runtime_functions = _declared(include, "cuda_runtime_api.h", "cuda") - _LEFT_TO_THE_REAL_RUNTIME
    runtime_defaults = _write_defaults(folder / "runtime.c", runtime_functions | cublas_functions)
    link(RUNTIME, _SOURCES / "card.cpp", _SOURCES / "runtime.cpp", runtime_defaults)
    driver_defaults = _write_defaults(folder / "driver.c", _declared(include, "cuda.h", "cu"))
    link(DRIVER, _SOURCES / "driver.cpp", driver_defaults, folder / RUNTIME)


def built(environment):
    """Return a folder that has both libraries. As on many servers, the driver has no name `libcuda.so`."""
    include = toolkit.find_home() / "include"
    cublas_functions = _cublas_functions(environment)
    sources = [path.read_bytes() for path in (Path(__file__), *sorted(_SOURCES.iterdir()))]
    key = hashlib.sha256(repr((sources, include, sorted(cublas_functions))).encode()).hexdigest()
    folder = cache_dir() / "pretend-gpu" / key[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / "done").exists():
            _compile(folder, include, cublas_functions)
            (folder / "done").touch()
    return folder
