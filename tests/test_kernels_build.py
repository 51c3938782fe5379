"""Compiling and choosing the kernels, the fallback, and the AVX-512 code under emulation."""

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


def test_a_cache_that_cannot_be_written_is_done_without(unbuilt, tmp_path, monkeypatch, caplog):
    (tmp_path / "cache").touch()
    monkeypatch.setenv("CXX", "true")
    assert build.built().is_dir() and "Set QTOOL_CACHE" in caplog.text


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


# The 16-lane code with each intrinsic as Intel defines it, lane by lane, so that AVX2 can run it.
EMULATION = """
#include <immintrin.h>
#include <cstdint>
#include <cstring>
#define __AVX512BW__ 1
#ifdef VNNI
#define __AVX512VNNI__ 1
#endif
#define asm(...)
#define LANES(name, Result, count, arguments, lane)                       \\
  __attribute__((noinline)) static __m512i emulated_##name arguments {   \\
    Result r[count];                                                     \\
    for (int i = 0; i < count; ++i) r[i] = lane;                         \\
    __m512i v;                                                           \\
    memcpy(&v, r, sizeof v);                                             \\
    return v;                                                            \\
  }
template <class T, class V> static T at(const V& v, int i) {
  T x;
  memcpy(&x, (const char*)&v + i * sizeof x, sizeof x);
  return x;
}
template <class A, class B> static int64_t dot(const __m512i& a, const __m512i& b, int i, int n) {
  int64_t sum = 0;
  for (int j = i * n; j < (i + 1) * n; ++j) sum += at<A>(a, j) * at<B>(b, j);
  return sum;
}
static int16_t saturate(int64_t x) { return x > 32767 ? 32767 : x < -32768 ? -32768 : x; }
using V = __m512i;
LANES(dpbusd_epi32, int32_t, 16, (V s, V a, V b), (at<int32_t>(s, i) + dot<uint8_t, int8_t>(a, b, i, 4)))
LANES(dpwssd_epi32, int32_t, 16, (V s, V a, V b), (at<int32_t>(s, i) + dot<int16_t, int16_t>(a, b, i, 2)))
LANES(maddubs_epi16, int16_t, 32, (V a, V b), saturate(dot<uint8_t, int8_t>(a, b, i, 2)))
LANES(madd_epi16, int32_t, 16, (V a, V b), (dot<int16_t, int16_t>(a, b, i, 2)))
LANES(set1_epi16, int16_t, 32, (short a), a)
LANES(cvtepi8_epi32, int32_t, 16, (__m128i a), at<int8_t>(a, i))
LANES(cvtepi8_epi16, int16_t, 32, (__m256i a), at<int8_t>(a, i))
LANES(cvtepu16_epi32, int32_t, 16, (__m256i a), at<uint16_t>(a, i))
LANES(cvtph_ps, float, 16, (__m256i a), _cvtsh_ss(at<uint16_t>(a, i)))
"""
EMULATING_COMPILER = """#!/bin/sh
case "$*" in
  *QTOOL_PATH=avx512_vnni*) exec {cxx} "$@" -mno-avx512f -include {header} -DVNNI ;;
  *QTOOL_PATH=avx512*) exec {cxx} "$@" -mno-avx512f -include {header} ;;
  *) exec {cxx} "$@" '-D__builtin_cpu_supports(feature)=1' ;;
esac
"""


@pytest.mark.slow
def test_avx512_paths_under_emulation(tmp_path):
    if native.runnable_paths()[0] not in ("avx2", "avx512"):
        pytest.skip("this CPU runs both paths itself, or lacks the AVX2 that emulates them")
    names = [line[len("LANES(") :].split(",")[0] for line in EMULATION.splitlines() if line[:6] == "LANES("]
    header = tmp_path / "emulation.h"
    header.write_text(EMULATION + "".join(f"#define _mm512_{name} emulated_{name}\n" for name in names))
    text = EMULATING_COMPILER.format(cxx=shlex.join(build.compiler()), header=shlex.quote(str(header)))
    env = {"CXX": shlex.quote(str(script(tmp_path / "cxx", text))), "QTOOL_CACHE": str(tmp_path)}
    tests = Path(__file__).with_name("test_kernels.py")
    command = [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", "-k", "avx512", tests]
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr
