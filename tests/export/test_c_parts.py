"""The parts of the C interface that need no model, judged by zlib and by qtool's own count of threads."""

import ctypes
import os
import random
import subprocess
import zlib
from contextlib import suppress

import pytest

from qtool.export.aoti import c_interface
from qtool.kernels.cpu import build
from qtool.system.threads import quota
from tests.helpers import tiny
from tests.helpers.paths import NATIVE

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    objects = [str(c_interface.built() / name) for name in ("zip_formats.o", "thread_count.o")]
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{c_interface.SOURCES}"]
    build.run_compiler(*flags, str(NATIVE / "c_parts.cpp"), *objects, "-o", "parts.so", folder=folder)
    library = ctypes.CDLL(str(folder / "parts.so"))
    library.crc_of.restype = ctypes.c_uint32
    return library


def deflate(data, level=6, strategy=zlib.Z_DEFAULT_STRATEGY):
    compressor = zlib.compressobj(level, wbits=-15, strategy=strategy)
    return compressor.compress(data) + compressor.flush()


def inflate(parts, stream, size):
    """Return the bytes, or None if the stream is refused. Nothing may be written past them."""
    buffer = ctypes.create_string_buffer(b"\xaa" * (size + 300), size + 300)
    is_valid = parts.decompress(stream, len(stream), buffer, size)
    assert buffer.raw[size:] == b"\xaa" * 300
    return buffer.raw[:size] if is_valid else None


def test_the_crc_is_zlibs_at_any_length_and_in_pieces(parts):
    data = random.Random(0).randbytes(1000)
    for cut in range(70):
        first = parts.crc_of(0, data, cut)
        assert first == zlib.crc32(data[:cut])
        assert parts.crc_of(ctypes.c_uint32(first), data[cut:], len(data) - cut) == zlib.crc32(data)


@pytest.mark.parametrize(("level", "strategy"), [(0, 0), (1, 0), (9, 0), (6, zlib.Z_FIXED), (6, zlib.Z_RLE)])
def test_it_inflates_each_kind_of_block(parts, level, strategy):
    noise = random.Random(0).randbytes(32_000)
    every_match_length = b"".join(noise[size : 2 * size] * 2 for size in range(300))
    for data in (b"", b"a", bytes(70_000), noise * 3, every_match_length, tiny.prose().encode()):
        assert inflate(parts, deflate(data, level, strategy), len(data)) == data


def test_a_damaged_stream_stays_within_its_buffer(parts):
    data = tiny.prose()[:3000].encode()
    stream = deflate(data)
    assert inflate(parts, stream[:-1], len(data)) is None
    assert inflate(parts, stream, len(data) - 1) is None
    assert inflate(parts, stream, len(data) + 1) is None
    for bit in range(1000):
        damaged = bytearray(stream)
        damaged[bit // 8] ^= 1 << bit % 8
        inflated = inflate(parts, bytes(damaged), len(data))
        with suppress(zlib.error):  # zlib also refuses codes that are incomplete, which the CRC deals with.
            expected = zlib.decompress(damaged, wbits=-15)
            assert inflated == (expected if len(expected) == len(data) else None)


@pytest.mark.parametrize("expression", ["1", "omp_get_num_threads()"])
def test_openmp_is_needed_only_if_it_is_called(tmp_path, expression):
    source = f'extern "C" int omp_get_num_threads(); extern "C" int one() {{ return {expression}; }}'
    (tmp_path / "a.cpp").write_text(source)
    build.run_compiler(
        "-shared", "-fPIC", "a.cpp", "-Wl,--no-as-needed", "-lgomp", "-o", "a.so", folder=tmp_path
    )
    assert "libgomp" in subprocess.check_output(["ldd", tmp_path / "a.so"], text=True)
    c_interface.drop_unused_openmp(tmp_path / "a.so")
    needed = subprocess.check_output(["ldd", tmp_path / "a.so"], text=True)
    assert "libc.so" in needed and ("libgomp" in needed) == (expression != "1")
    assert ctypes.CDLL(str(tmp_path / "a.so")).one() == 1


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.mark.parametrize(
    "files",
    [
        {},
        {"proc/self/cgroup": "0::/a/b\n", "sys/fs/cgroup/a/b/cpu.max": "max 100000\n"},
        {"proc/self/cgroup": "0::/a/b\n", "sys/fs/cgroup/a/cpu.max": "190000 100000\n"},
        {"proc/self/cgroup": "0::/a/b\n", "sys/fs/cgroup/cpu.max": "50000 100000\n"},
        {
            "proc/self/cgroup": "5:cpuset:/\n4:cpu,cpuacct:/a\n",
            "sys/fs/cgroup/cpu,cpuacct/a/cpu.cfs_quota_us": "100000\n",
            "sys/fs/cgroup/cpu,cpuacct/a/cpu.cfs_period_us": "100000\n",
        },
    ],
)
def test_the_default_count_of_threads_keeps_within_a_quota(parts, tmp_path, monkeypatch, files):
    write(tmp_path, files)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert parts.default_threads(bytes(tmp_path)) == max(
        1, int(min(len(os.sched_getaffinity(0)), quota(tmp_path)))
    )
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    assert parts.default_threads(bytes(tmp_path)) == 5


def test_the_hardware_threads_of_a_core_count_once(parts, tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    names = [
        f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list" for cpu in os.sched_getaffinity(0)
    ]
    write(tmp_path, dict.fromkeys(names, "0-255\n"))
    assert parts.default_threads(bytes(tmp_path)) == 1
