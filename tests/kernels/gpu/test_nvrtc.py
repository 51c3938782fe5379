"""Compiling the CUDA kernel with NVRTC, and keeping the result."""

import sys

import pytest
import torch

from qtool.errors import UnavailableError
from qtool.kernels.gpu import cuda_kernel, nvrtc
from qtool.kernels.gpu.launch import recording
from qtool.spec import Scheme
from tests.helpers.matrices import random_weight

pytestmark = pytest.mark.gpu_offline
needs_nvrtc = pytest.mark.skipif(not nvrtc.version(), reason="needs NVRTC")


@pytest.fixture
def compile_kernel(tmp_path, monkeypatch):
    """Compiles as a new process would, on a machine that has no toolkit."""
    monkeypatch.setenv("QTOOL_CACHE", str(tmp_path))
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(nvrtc, "_cached_cubin", nvrtc._cached_cubin.__wrapped__)
    w = cuda_kernel.pack(random_weight(Scheme(bits=4, groupsize=32), 4, 32))
    with recording() as launches:
        cuda_kernel.read_rows(torch.tensor([0]), w, torch.float16)
    return launches[0].compile


@needs_nvrtc
def test_the_kernel_is_built_without_nvcc_and_kept_unless_its_file_is_cut(compile_kernel, tmp_path):
    image = compile_kernel(86).image
    assert image.startswith(b"\x7fELF") and b".text.read_rows" in image
    (file,) = tmp_path.glob("kernels/*.cubin")
    written = file.stat().st_ino
    assert compile_kernel(86).image == image and file.stat().st_ino == written
    file.write_bytes(file.read_bytes()[:-100])
    assert compile_kernel(86).image == image and file.read_bytes().endswith(image)


@needs_nvrtc
def test_a_failed_build_gives_its_cause(compile_kernel):
    with pytest.raises(UnavailableError, match="invalid value for --gpu-architecture"):
        compile_kernel(10)


def test_without_nvrtc_the_remedy_is_named(compile_kernel, monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    assert nvrtc.version() is None
    with pytest.raises(UnavailableError, match=r"NVRTC cannot be loaded.*CUDA build of torch"):
        compile_kernel(86)
