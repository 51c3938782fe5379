"""AOTInductor: a decoder as a `.so` or `.pt2`, with our kernels linked in.

Every op of the decoder is one of ours, so Inductor writes only the calls between them.
"""

import os
import re
import shlex
import shutil
import subprocess
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qtool.errors import UnavailableError
from qtool.export.aoti import private_paths
from qtool.formats import artifact
from qtool.kernels.cpu import build, cpu_kernel, native
from qtool.kernels.gpu import toolkit
from qtool.models.chain import FusedCpuDecoder
from qtool.models.decoder import Decoder, SingleSequence
from qtool.models.rope import long_rope_after
from qtool.system import memory
from qtool.system.programs import check_executable, environment

# csrc/loading.cpp says why these are wrapped.
_WRAPPED = ("free", "lseek", "lseek64", "malloc", "memcpy", "mmap", "mmap64", "munmap")
_compiling = threading.Lock()  # Inductor's settings and the environment belong to the whole process.


def _declarations() -> dict[Any, list[str]]:
    header = (build.SOURCES / "ops.h").read_text()
    found = {
        match[1]: match[0] for match in re.finditer(r"AOTITorchError aoti_torch_cpu_(\w+)\([^)]*\)", header)
    }
    return {op: [found[op.name().removeprefix("qtool::")]] for op in native.OPS}


def _payload(payload: bytes, work: Path) -> str:
    """Compile the manifest and tokenizer into an object, and name it as the linker's -l wants."""
    (work / "payload.zip").write_bytes(payload)
    # A section that is not allocated stays in the file, and out of memory.
    contents = {artifact.SECTION: '.incbin "payload.zip"', artifact.CHECKSUM: ".zero 4"}
    assembly = "".join(f'.pushsection {name},""\n{text}\n.popsection\n' for name, text in contents.items())
    (work / "payload.cpp").write_text(f'asm(R"({assembly})");\n')
    build.run_compiler("-c", "payload.cpp", "-o", "payload.o", folder=work)
    # Inductor's own assembly asks for an executable stack, with which glibc 2.41 refuses to load a library.
    # It has no option for linker flags, but splits these names into words.
    return f":payload.o -Wl,-z,noexecstack {private_paths.LINKER_FLAGS}"


def _compiler_options(work: Path) -> dict[str, Any]:
    """The kernels choose their instructions at run time. The code around them must run anywhere."""
    from torch._inductor import list_options

    command = build.compiler()
    oldest = "x86-64" if "avx2" in build.PATHS else "armv8-a"
    options: dict[str, Any] = {}
    if "cpp.march" in list_options():  # torch 2.11 lacks it.
        options["cpp.march"] = oldest
    if len(command) > 1 or not options:  # Inductor takes one word
        check_executable(work.parent, "Set TMPDIR to a folder on another disk.")
        script, last = work / "cxx", "" if options else f" -march={oldest}"
        script.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"{last}\n')
        script.chmod(0o700)
        command = [str(script)]
    return options | {"cpp.cxx": (None, command[0]), "cpp.vec_isa_ok": False}


@contextmanager
def _paged_out(module: nn.Module, work: Path) -> Iterator[None]:
    """Inductor copies all the constants into memory of its own. So ours go to disk, and are read past."""
    large = [
        (vars(part), name)
        for part in module.modules()
        for name, value in vars(part).items()
        if isinstance(value, Tensor) and value.nbytes > 1 << 22
    ]
    spill, done = memory.Spill(sum(owner[name].nbytes for owner, name in large), work), threading.Event()
    for owner, name in large:
        owner[name] = spill.put(owner[name])
    memory.release()

    def rest() -> None:
        while not done.wait(0.02):
            spill.rest()

    threading.Thread(target=rest, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _follow_long_rope(decoder: Decoder) -> None:
    """An artifact has no runner to change its table, so it gets both of LongRoPE's, and its op chooses."""
    config = decoder.config
    original_length = long_rope_after(config, decoder.capacity)
    if original_length is None:
        return
    assert isinstance(decoder.branches, FusedCpuDecoder)
    decoder.branches.follow_long_rope(original_length, config.hidden)


def compile_decoder(decoder: Decoder, format: artifact.Format, payload: bytes, work: Path) -> Path:
    """Build the artifact in the empty folder `work`. The decoder cannot run again."""
    _follow_long_rope(decoder)
    sequence = SingleSequence(decoder)
    for state in filter(None, sequence.cache.states):
        state[0] = cpu_kernel.cache_stub(state[0])
    native.make_traceable()
    for name in (*build.ARTIFACT_OBJECTS, "loading.o"):
        shutil.copyfile(build.built() / name, work / name)
    wrapping = ",".join([":loading.o -Wl", *(f"--wrap={name}" for name in _WRAPPED)])
    libraries = [*(f":{name}" for name in build.ARTIFACT_OBJECTS), wrapping]
    with _paged_out(decoder, work):
        return compile_module(
            sequence, torch.device("cpu"), _declarations(), libraries, format, payload, work
        )


def compile_module(
    module: nn.Module,
    device: torch.device,
    shims: dict[Any, list[str]],
    libraries: list[str],
    format: artifact.Format,
    payload: bytes,
    work: Path,
) -> Path:
    """`shims` declare the module's ops in C, and `libraries`, which lie in `work`, define them."""
    options = {
        "aot_inductor.custom_ops_to_c_shims": shims,
        "aot_inductor.custom_op_libs": [*libraries, _payload(payload, work)],
        "aot_inductor.force_mmap_weights": True,  # also what lets constants pass 2 GB
        "aot_inductor.precompile_headers": False,
        # Inductor has no option for the compiler's flags either, but splits this one into words.
        "aot_inductor.compile_wrapper_opt_level": f"O0 {private_paths.compiler_flags(work)}",
        **_compiler_options(work),
        "compile_threads": 1,
    }
    search = os.pathsep.join(filter(None, [str(work), os.environ.get("LIBRARY_PATH")]))
    variables = {"LIBRARY_PATH": search, "TORCHINDUCTOR_CACHE_DIR": str(work / "cache")}
    if device.type == "cuda":
        from torch.utils import cpp_extension

        # Inductor takes its headers from the one, and finds a driver to link against only by the other.
        cpp_extension.CUDA_HOME = variables["CUDA_HOME"] = str(toolkit.find_home())
    path = work / f"model.{format}"
    with _compiling, environment(**variables), warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
        warnings.simplefilter("ignore", FutureWarning)
        # Inductor draws a number by which the code knows its own weights. With a new one for each artifact,
        # code that is still loaded refuses those of a file that has replaced its own.
        torch.default_generator.seed()
        _compile(module, device, format, options, path)
    shutil.rmtree(work / "cache", ignore_errors=True)  # For a .pt2, it holds another copy of the weights.
    if format == "pt2":
        private_paths.clean_package(path)
    else:
        private_paths.clean_library(path)
    return path


def trace(
    module: nn.Module, device: torch.device
) -> tuple[torch.export.ExportedProgram, tuple[Tensor, Tensor]]:
    example = torch.zeros(1, 2, dtype=torch.int64, device=device), torch.arange(2, device=device)
    length = torch.export.Dim("length", min=1)  # the ops check it against the cache
    return torch.export.export(module, example, dynamic_shapes=({1: length}, {0: length})), example


def _compile(
    module: nn.Module, device: torch.device, format: artifact.Format, options: dict[str, Any], path: Path
) -> None:
    from torch._inductor import aot_compile, aoti_compile_and_package

    try:
        with torch.no_grad():
            program, example = trace(module, device)
            if format == "pt2":
                aoti_compile_and_package(program, package_path=str(path), inductor_configs=options)
            else:
                aot_compile(
                    program.module(), example, options=options | {"aot_inductor.output_path": str(path)}
                )
    except RuntimeError as error:
        cause = _system_failure(error)
        if cause is None:
            raise
        if isinstance(cause, OSError):
            raise cause from None
        lines = (cause.output or b"").decode(errors="replace").splitlines()
        line = next((line for line in lines if "error" in line or "cannot find" in line), "it gave no reason")
        raise UnavailableError(
            f"The C++ compiler failed ({line.strip()}). Check the disk space in TMPDIR, and that Python's "
            "headers are installed (python3-dev), or set CXX to another C++20 compiler."
        ) from error


def _system_failure(error: BaseException | None) -> OSError | subprocess.CalledProcessError | None:
    """The failure of a file or of a program that Inductor has wrapped in errors of its own."""
    while error is not None:
        if isinstance(error, OSError | subprocess.CalledProcessError):
            return error
        error = error.__cause__ or error.__context__
    return None
