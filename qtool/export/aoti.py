"""AOTInductor: a decoder as a `.so` or `.pt2`, with our kernels linked in.

Every op of the decoder is one of ours, so Inductor writes only the calls between them.
"""

import os
import re
import shlex
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from qtool.errors import UnavailableError
from qtool.formats import artifact
from qtool.kernels import build, native
from qtool.models.decoder import Decoder

_WRAPPED = ("malloc", "memcpy", "mmap", "mmap64", "munmap")  # csrc/loading.cpp says why


def _declarations() -> dict[Any, list[str]]:
    header = (build.SOURCES / "ops.h").read_text()
    found = {
        match[1]: match[0] for match in re.finditer(r"AOTITorchError aoti_torch_cpu_(\w+)\([^)]*\)", header)
    }
    return {op: [found[op.name().removeprefix("qtool::")]] for op in native.OPS}


def _objects(payload: bytes, work: Path) -> list[str]:
    """Put all that is linked in into `work`, and name it as the linker's -l wants."""
    (work / "payload.zip").write_bytes(payload)
    # A section that is not allocated stays in the file, and out of memory.
    contents = {artifact.SECTION: '.incbin "payload.zip"', artifact.CHECKSUM: ".zero 4"}
    assembly = "".join(f'.pushsection {name},""\n{text}\n.popsection\n' for name, text in contents.items())
    (work / "payload.cpp").write_text(f'asm(R"({assembly})");\n')
    build.run_compiler("-c", "payload.cpp", "-o", "payload.o", folder=work)
    build.run_compiler(*build.FLAGS, "-c", str(build.SOURCES / "loading.cpp"), "-o", "loading.o", folder=work)
    for name in build.ARTIFACT_OBJECTS:
        shutil.copyfile(build.built() / name, work / name)
    # Inductor's own assembly asks for an executable stack, with which glibc 2.41 refuses to load a library.
    # It has no option for linker flags, but splits these names into words.
    flags = ",".join(["-Wl,-z,noexecstack", *(f"--wrap={name}" for name in _WRAPPED)])
    return [*(f":{name}" for name in build.ARTIFACT_OBJECTS), ":loading.o", f":payload.o {flags}"]


def _compiler(work: Path) -> str:
    """Inductor takes one word, and CXX may be several."""
    command = build.compiler()
    if len(command) == 1:
        return command[0]
    script = work / "cxx"
    script.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    script.chmod(0o700)
    return str(script)


@contextmanager
def _environment(**values: str) -> Iterator[None]:
    before = os.environ.copy()
    os.environ.update(values)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def compile_decoder(decoder: Decoder, format: artifact.Format, payload: bytes, work: Path) -> Path:
    """Build the artifact in the empty folder `work`. The decoder loses its caches, and cannot run again."""
    decoder.branches.drop_caches()
    options = {
        "aot_inductor.custom_ops_to_c_shims": _declarations(),
        "aot_inductor.custom_op_libs": _objects(payload, work),
        "aot_inductor.force_mmap_weights": True,  # also what lets constants pass 2 GB
        "aot_inductor.precompile_headers": False,
        "aot_inductor.compile_wrapper_opt_level": "O0",
        "cpp.cxx": (None, _compiler(work)),
        # The kernels choose their instructions at run time. The code around them must run anywhere.
        "cpp.march": "x86-64" if "avx2" in build.PATHS else "armv8-a",
        "cpp.vec_isa_ok": False,
        "compile_threads": 1,
    }
    search = os.pathsep.join(filter(None, [str(work), os.environ.get("LIBRARY_PATH")]))
    with (
        _environment(LIBRARY_PATH=search, TORCHINDUCTOR_CACHE_DIR=str(work / "cache")),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore", FutureWarning)
        return _compile(decoder, format, options, work / f"model.{format}")


def _compile(decoder: Decoder, format: artifact.Format, options: dict[str, Any], path: Path) -> Path:
    from torch._inductor import aot_compile, aoti_compile_and_package, exc

    native.make_traceable()
    example = torch.zeros(1, 2, dtype=torch.int64), torch.arange(2)
    length = torch.export.Dim("length", min=1)  # the attention op checks it against the cache
    try:
        with torch.no_grad():
            program = torch.export.export(decoder, example, dynamic_shapes=({1: length}, {0: length}))
            if format == "pt2":
                aoti_compile_and_package(program, package_path=str(path), inductor_configs=options)
            else:
                aot_compile(
                    program.module(), example, options=options | {"aot_inductor.output_path": str(path)}
                )
    except (exc.InductorError, exc.CppCompileError) as error:
        cause = getattr(error, "inner_exception", error)
        if isinstance(cause, OSError):
            raise cause from error
        if not isinstance(cause, exc.CppCompileError):
            raise
        line = next((line for line in cause.output.splitlines() if "error" in line), "it gave no reason")
        raise UnavailableError(
            f"The C++ compiler failed ({line.strip()}). Check the disk space in TMPDIR, and that Python's "
            "headers are installed (python3-dev), or set CXX to another C++20 compiler."
        ) from error
    return path
