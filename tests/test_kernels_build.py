"""Compiling and choosing the kernels, and the fallback."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from test_kernels import CPU, assert_product, make_weight

from qtool.errors import InputError, UnavailableError
from qtool.kernels import Backend, build, cpu, native, reference
from qtool.spec import Scheme


@pytest.fixture
def unbuilt(tmp_path, monkeypatch):
    """An empty build cache, and no memory of the library that other tests loaded."""
    monkeypatch.setenv("QTOOL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(build, "built", build.built.__wrapped__)
    monkeypatch.setattr(native, "_load", native._load.__wrapped__)


def script(path: Path, text: str) -> Path:
    path.write_text(text)
    path.chmod(0o755)
    return path


def test_a_backend_records_the_path_in_use(monkeypatch):
    for forced in ("", *native.runnable_paths()):
        monkeypatch.setenv("QTOOL_CPU_PATH", forced)
        backend = Backend(CPU, torch.bfloat16)
        assert backend.pack(make_weight("int4", 7, 32, 32))[0] is backend.ops is cpu
        assert backend.used == {f"cpu-{forced or native.runnable_paths()[0]}": 1} and not backend.fallbacks


def test_a_path_that_cannot_run_is_refused(monkeypatch):
    for name in {"avx9", *build.PATHS} - set(native.runnable_paths()):
        monkeypatch.setenv("QTOOL_CPU_PATH", name)
        with pytest.raises(InputError, match=f"QTOOL_CPU_PATH is '{name}'.*portable"):
            native.path()
        with pytest.raises(RuntimeError, match="QTOOL_CPU_PATH"):
            cpu.swiglu(torch.ones(1, 2))


def test_grouped_fp8_is_left_to_the_reference():
    assert "fp8-g32" in cpu.supports(Scheme(bits=8, groupsize=32, type="fp"), 96, CPU)


@pytest.mark.parametrize(
    "cxx, text, reason",
    [
        ("./nothing", None, "CXX names ./nothing, which was not found"),
        ("./it's", None, "CXX names ./it's, which was not found"),
        ("./cxx -O1", "#!/bin/sh\necho 'error: no C++20' >&2; exit 1", "failed (error: no C++20)"),
        ("./cxx", "not a program", "failed (Exec format error)"),
        ("./cxx", "#!/bin/sh\n", "did not load"),
    ],
)
def test_without_a_compiler_torch_runs_and_says_so(unbuilt, tmp_path, monkeypatch, caplog, cxx, text, reason):
    if text:
        script(tmp_path / "cxx", text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CXX", cxx)
    backend, w, x = Backend(CPU, torch.float32), make_weight("int4", 7, 96, 32), torch.randn(2, 96)
    backend.pack(w)
    kernel, packed = backend.pack(w)
    assert kernel is backend.ops is reference and backend.used == {"reference": 2}
    assert_product(kernel.matmul(x, packed, None, None), x, w)
    assert reason in backend.fallbacks[0] and caplog.text.count("Falling back to plain torch") == 1
    with pytest.raises(UnavailableError):
        native.runnable_paths()


@pytest.mark.skipif("avx_vnni" not in build.PATHS, reason="needs x86")
@pytest.mark.slow
def test_a_toolchain_without_avx_vnni_builds_the_rest(tmp_path, monkeypatch, caplog):
    ready, cxx = build.built(), shlex.join(build.compiler())
    text = f"""#!/bin/sh
    for last; do :; done
    case "$*" in
        *-mavxvnni*) echo 'error: unsupported instruction' >&2; exit 1 ;;
        *absent.cpp*|*-shared*) exec {cxx} "$@" ;;
        *) cp {shlex.quote(str(ready))}/$last . ;;
    esac"""
    monkeypatch.setenv("CXX", shlex.quote(str(script(tmp_path / "cxx", text))))
    monkeypatch.setenv("QTOOL_CACHE", str(tmp_path))
    monkeypatch.setattr(build, "built", build.built.__wrapped__)
    assert set(build.PATHS) - set(build.built_paths()) == {"avx_vnni"} and "left out" in caplog.text
    code = "from qtool.kernels import native; print(*native.runnable_paths())"
    printed = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert printed == [name for name in native.runnable_paths() if name != "avx_vnni"]


def test_a_cache_that_cannot_be_written_is_done_without(unbuilt, tmp_path, monkeypatch, caplog):
    (tmp_path / "cache").touch()
    monkeypatch.setenv("CXX", "true")
    assert build.built().is_dir() and "Set QTOOL_CACHE" in caplog.text


@pytest.mark.slow
def test_a_cached_build_needs_no_compiler_and_no_triton():
    build.built()
    code = "import sys; from qtool.kernels import native; print(native.missing(), 'triton' in sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"CXX": "/nothing"})
    assert printed.split() == [b"None", b"False"]


@pytest.mark.skipif(not shutil.which("nm"), reason="needs binutils")
@pytest.mark.parametrize("name", build.PATHS)
def test_a_path_shares_no_code_with_the_others(name):
    """The linker keeps one copy of a shared function, which could be the one for a newer CPU."""
    symbols = subprocess.check_output(["nm", "--defined-only", build.built() / f"{name}.o"], text=True)
    assert not [line for line in symbols.splitlines() if line.split()[1] in "TW"]
