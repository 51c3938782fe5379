"""Compiles a module into a `.so` or `.pt2` with AOTInductor, and links in qtool's kernels and C interface.

Every op of the module is normally one of qtool's, so Inductor writes only the calls between them.

Inductor has no options for the flags of its compiler or its linker. But it splits the names of libraries,
and its optimization level, into words. So `_with_flags` passes flags after those.
"""

import os
import re
import shlex
import shutil
import subprocess
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qtool.errors import UnavailableError
from qtool.export.aoti import c_interface, private_paths
from qtool.export.aoti.cpu_module import CpuModule
from qtool.export.aoti.payload import compile_payload
from qtool.formats import artifact
from qtool.kernels import reference
from qtool.kernels.cpu import build, schemas
from qtool.kernels.gpu import toolkit
from qtool.system import memory
from qtool.system.programs import check_executable, environment

# The artifact's own calls of these functions go to csrc/loading.cpp, which says why.
_WRAPPED_FUNCTIONS = ("free", "lseek", "lseek64", "malloc", "memcpy", "mmap", "mmap64", "munmap")

_SPILLED_TENSOR_BYTES = 4 << 20  # A larger tensor waits on disk while Inductor runs.
_SECONDS_BETWEEN_PAGE_DROPS = 0.02

# Inductor's settings and the environment belong to the whole process, so one compilation runs at a time.
_compiling = threading.Lock()


def compile_decoder(module: CpuModule, format: artifact.Format, payload: bytes, work: Path) -> Path:
    """Build an artifact for the CPU in the empty folder `work`. The module cannot run afterwards."""
    module.replace_state_with_stubs()
    schemas.make_traceable()
    for name in build.ARTIFACT_OBJECTS:
        shutil.copyfile(build.built() / name, work / name)
    # A name that starts with a colon makes the linker's -l look for a file of exactly that name.
    libraries = [f":{name}" for name in build.ARTIFACT_OBJECTS]
    libraries[-1] = _with_flags(libraries[-1], _wrap_flags(_WRAPPED_FUNCTIONS))
    # Beside qtool's kernels, Inductor writes at most a few small loops. Threads for those would need OpenMP.
    has_own_kernels_only = reference.NAME not in module.decoder.backend.used
    with _weights_on_disk(module, work):
        return compile_module(
            module,
            device=torch.device("cpu"),
            shims=_op_declarations(),
            libraries=libraries,
            format=format,
            payload=payload,
            work=work,
            more_options={"cpp.threads": 1} if has_own_kernels_only else None,
        )


def _with_flags(setting: str, flags: str) -> str:
    """Append flags to a library's name or an optimization level, which Inductor splits into words."""
    return f"{setting} {flags}"


def _op_declarations() -> dict[Any, list[str]]:
    """Return the C declaration of each CPU op, as the headers in csrc/ have it."""
    header = "".join(file.read_text() for file in build.SOURCES.glob("*ops.h"))
    matches = re.finditer(r"AOTITorchError aoti_torch_cpu_(?P<name>\w+)\([^)]*\)", header)
    declarations = {f"qtool::{match['name']}": match.group() for match in matches}
    return {op: [declarations[op.name()]] for op in schemas.defined_ops()}


@contextmanager
def _weights_on_disk(module: nn.Module, work: Path) -> Iterator[None]:
    """Move the module's large tensors into a mapped file, and keep dropping the pages that have been read.

    Inductor copies all the constants into memory of its own, so they would otherwise be held twice.
    """
    large = [
        (part, name)
        for part in module.modules()
        for name, value in vars(part).items()
        if isinstance(value, Tensor) and value.nbytes > _SPILLED_TENSOR_BYTES
    ]
    spill = memory.Spill(sum(getattr(part, name).nbytes for part, name in large), work)
    for part, name in large:
        setattr(part, name, spill.put(getattr(part, name)))
    memory.release()
    done = threading.Event()

    def drop_pages() -> None:
        while not done.wait(_SECONDS_BETWEEN_PAGE_DROPS):
            spill.evict()

    threading.Thread(target=drop_pages, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def compile_module(
    module: nn.Module,
    device: torch.device,
    shims: dict[Any, list[str]],
    libraries: list[str],
    format: artifact.Format,
    payload: bytes,
    work: Path,
    more_options: Mapping[str, Any] | None = None,
) -> Path:
    """Build an artifact in the folder `work`, and return its path.

    `shims` declare the module's ops in C, and `libraries`, which lie in `work`, define them. `payload` is the
    zip of the manifest and the tokenizer's files. `more_options` are Inductor's.
    """
    options = {
        "aot_inductor.custom_ops_to_c_shims": shims,
        "aot_inductor.custom_op_libs": [*libraries, *_interface_libraries(payload, device, work)],
        "aot_inductor.link_libtorch": device.type != "cpu",
        "aot_inductor.force_mmap_weights": True,  # This also lets the constants pass 2 GB.
        "aot_inductor.precompile_headers": False,
        "aot_inductor.compile_wrapper_opt_level": _with_flags("O0", private_paths.compiler_flags(work)),
        **_compiler_options(work),
        "compile_threads": 1,
        **(more_options or {}),
    }
    library_folders = [str(work), str(build.TORCH_LIBRARIES), os.environ.get("LIBRARY_PATH")]
    variables = {
        "LIBRARY_PATH": os.pathsep.join(filter(None, library_folders)),
        "TORCHINDUCTOR_CACHE_DIR": str(work / "cache"),
    }
    if device.type == "cuda":
        from torch.utils import cpp_extension

        # Inductor finds its headers by this attribute, and a driver to link against only by the variable.
        cpp_extension.CUDA_HOME = str(toolkit.find_home())
        variables["CUDA_HOME"] = cpp_extension.CUDA_HOME

    path = work / f"model.{format}"
    with _compiling, environment(**variables), warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
        warnings.simplefilter("ignore", FutureWarning)
        # Inductor draws a number by which the code knows its own weights. With a new one for each artifact,
        # code that is still loaded refuses the weights of a file that has replaced its own.
        torch.default_generator.seed()
        with _system_failures_unwrapped():
            _run_inductor(module, device, format=format, options=options, path=path)
    shutil.rmtree(work / "cache", ignore_errors=True)  # For a .pt2, it holds another copy of the weights.
    if format == "pt2":
        private_paths.clean_package(path)
    else:
        private_paths.clean_library(path)
        c_interface.drop_unused_openmp(path)
    return path


def _wrap_flags(functions: Iterable[str]) -> str:
    return "-Wl," + ",".join(f"--wrap={name}" for name in functions)


def _interface_libraries(payload: bytes, device: torch.device, work: Path) -> list[str]:
    """Put the payload and the C interface in `work`, and return them and the linker's flags, as libraries."""
    for file in (*c_interface.objects(device), c_interface.VERSION_SCRIPT):
        shutil.copyfile(file, work / file.name)
    flags = [
        # Inductor's own assembly asks for an executable stack, with which glibc 2.41 loads no library.
        "-Wl,-z,noexecstack",
        private_paths.LINKER_FLAGS,
        _wrap_flags(c_interface.WRAPPED_FUNCTIONS),
        # The artifact calls its own functions, even in a program that is linked to another artifact.
        f"-Wl,--version-script={work / c_interface.VERSION_SCRIPT.name},-Bsymbolic",
        # Threads keep memory that the artifact's code frees when they end, so that code is never unloaded.
        "-Wl,-z,nodelete",
        # Older versions of glibc keep these apart from the C library.
        "-pthread -ldl",
    ]
    if device.type == "cpu":
        # libtorch comes last, so it is needed only for a function that nothing else has. It must follow
        # the C++ library, some of whose functions it also defines.
        flags.append("-Wl,--push-state,--as-needed -lstdc++ -lm -ltorch_cpu -Wl,--pop-state")
    objects = [f":{file.name}" for file in c_interface.objects(device)]
    return [*objects, _with_flags(f":{compile_payload(payload, work).name}", " ".join(flags))]


def _compiler_options(work: Path) -> dict[str, Any]:
    """Return the options that make Inductor use qtool's compiler, and write code that any CPU runs.

    The kernels choose their instructions when they run, so the code around them must not need newer ones.
    """
    from torch._inductor import list_options

    oldest_cpu = "x86-64" if "avx2" in build.PATHS else "armv8-a"
    options: dict[str, Any] = {"cpp.vec_isa_ok": False}
    last_flags = []
    if "cpp.march" in list_options():
        options["cpp.march"] = oldest_cpu
    else:  # torch 2.11 lacks that option, but the last -march on a command line wins.
        last_flags.append(f"-march={oldest_cpu}")

    command = build.compiler()
    program = command[0]
    if len(command) > 1 or last_flags:
        # Inductor takes a compiler's name but no arguments, so a script adds them.
        check_executable(work.parent, "Set TMPDIR to a folder on another disk.")
        script = work / "cxx"
        script.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@" {shlex.join(last_flags)}\n')
        script.chmod(0o700)
        program = str(script)
    options["cpp.cxx"] = (None, program)
    return options


def trace(
    module: nn.Module, device: torch.device
) -> tuple[torch.export.ExportedProgram, tuple[Tensor, Tensor]]:
    """Return the module's program for tokens [R, T] and input_pos [R * T], and an example of those.

    The three sizes are free of each other and unbounded, because the ops check them when they run.
    """
    # No size is 1, which torch would take for a constant, and no two are equal.
    tokens = torch.zeros(2, 3, dtype=torch.int64, device=device)
    input_pos = torch.arange(tokens.numel(), device=device)
    rows, row_length, positions = torch.export.dims("rows", "row_length", "positions", min=1)
    dynamic_shapes = ({0: rows, 1: row_length}, {0: positions})
    example = (tokens, input_pos)
    program = torch.export.export(module, example, dynamic_shapes=dynamic_shapes)
    _check_no_size_is_fixed(program)
    return program, example


def _check_no_size_is_fixed(program: torch.export.ExportedProgram) -> None:
    """torch refuses code that assumes the value of R or of T, but accepts code that assumes their product."""
    tokens_name = program.graph_signature.user_inputs[0]
    [tokens] = (node.meta["val"] for node in program.graph.nodes if node.name == tokens_name)
    for guard in tokens.shape[0].node.shape_env.guards:
        if guard.expr.is_Equality:
            raise RuntimeError(f"the traced model holds only for tokens whose sizes satisfy {guard.expr}")


@torch.no_grad()
def _run_inductor(
    module: nn.Module, device: torch.device, *, format: artifact.Format, options: dict[str, Any], path: Path
) -> None:
    from torch._inductor import aot_compile, aoti_compile_and_package

    program, example = trace(module, device)
    if format == "pt2":
        aoti_compile_and_package(program, package_path=str(path), inductor_configs=options)
    else:
        aot_compile(program.module(), example, options=options | {"aot_inductor.output_path": str(path)})


@contextmanager
def _system_failures_unwrapped() -> Iterator[None]:
    """Inductor wraps the failure of a file or of the compiler in errors of its own. Raise it as it was."""
    try:
        yield
    except RuntimeError as error:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, OSError | subprocess.CalledProcessError):
            cause = cause.__cause__ or cause.__context__
        if cause is None:
            raise
        if isinstance(cause, OSError):
            raise cause from None
        lines = (cause.output or b"").decode(errors="replace").splitlines()
        reasons = [line.strip() for line in lines if "error" in line or "cannot find" in line]
        reason = reasons[0] if reasons else "it gave no reason"
        raise UnavailableError(
            f"The C++ compiler failed ({reason}). Check the disk space in TMPDIR, and that Python's "
            "headers are installed (python3-dev), or set CXX to another C++20 compiler."
        ) from error
