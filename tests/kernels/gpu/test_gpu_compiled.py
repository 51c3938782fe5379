"""What the compilers make of the GPU kernels, for six generations of NVIDIA's GPUs."""

import json
import os
import subprocess
import sys

import pytest

from qtool.kernels.gpu import cuda_kernel, nvrtc, tile_sizes
from tests.helpers import compile_gpu, written_kernels
from tests.helpers.paths import ROOT

pytestmark = [
    pytest.mark.gpu_offline,
    pytest.mark.slow,
    pytest.mark.skipif(not nvrtc.version(), reason="needs NVRTC"),
]
HOPPER = 90
SHARED_KIB = {90: 227, 100: 227}  # The others are held to what sm_86, sm_89 and sm_120 give a block.
PRODUCTS = (
    "matmul.gemm",
    "matmul.byte_gemm",
    "cuda.matmul",
    "cuda.matmul_experts",
    "attention.attend",
    "expert_matmul.gemm",
    "delta_rule.prepare_chunks",
    "delta_rule.scan_chunks",
)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(each, marks=[] if each == HOPPER else [pytest.mark.thorough])
        for each in compile_gpu.CAPABILITIES
    ],
)
def capability(request):
    return request.param


@pytest.fixture(scope="module")
def compiled(capability, tmp_path_factory):
    cache = str(tmp_path_factory.mktemp("compiled"))
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": cache, "QTOOL_CACHE": cache}
    command = [sys.executable, "-m", compile_gpu.__name__, str(capability)]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def has(kernel, *words):
    return any(all(word in name for word in words) for name in kernel["instructions"])


def test_every_kernel_is_compiled(compiled, capability):
    assert {kernel["kernel"] for kernel in compiled} == written_kernels.names()
    in_cuda = [kernel["constants"]["TOKENS"] for kernel in compiled if kernel["kernel"] == "cuda.matmul"]
    assert set(in_cuda) == {tile.tokens for tile in cuda_kernel.TILES}
    tiles = {
        (c.get("BLOCK_TOKENS", 1), c.get("BLOCK_ROWS"), c.get("BLOCK_SLABS", 1))
        for k in compiled
        if (c := k["constants"])
    }
    if capability != 100:  # Its tensor memory is too small for some.
        assert tiles >= {tile[:3] for tile in tile_sizes.TILES}


def test_nothing_spills_or_overfills_shared_memory(compiled, capability):
    for kernel in compiled:
        assert kernel["stack"] == 0 and not has(kernel, "STL"), kernel
        assert kernel["shared"] <= SHARED_KIB.get(capability, 99) << 10, kernel


def test_a_kernel_that_starts_early_waits_for_the_one_before(compiled, capability):
    dependent = [kernel for kernel in compiled if kernel["dependent"]]
    assert bool(dependent) == (capability >= HOPPER)
    assert not [kernel["kernel"] for kernel in dependent if not has(kernel, "ACQBULK")]


def test_no_kernel_is_only_a_trap(compiled, capability):
    """Triton gives such a kernel, with no error, for one that needs more tensor memory than sm_100 has."""
    assert not [kernel["kernel"] for kernel in compiled if not has(kernel, "EXIT")]


def test_no_kernel_names_the_folder_it_was_built_from(compiled, capability):
    assert not [kernel["kernel"] for kernel in compiled if kernel["names_our_folder"]]


def test_weights_are_read_128_bits_at_a_time_and_go_to_tensor_cores(compiled, capability):
    for kernel in compiled:
        if kernel["kernel"] in (*PRODUCTS, "matmul.gemv", "expert_matmul.gemv"):
            assert has(kernel, "LDG", ".128"), kernel
        if kernel["kernel"] in PRODUCTS:
            assert any(name.split(".")[0].endswith("MMA") for name in kernel["instructions"]), kernel
        if kernel["kernel"].startswith("cuda.matmul"):
            product = "HGMMA.64x64x16.F32" if kernel["constants"]["WARPGROUPS"] else "HMMA.16816.F32"
            assert has(kernel, "LDGSTS", ".128") and has(kernel, product), kernel


def test_eight_bit_arithmetic_is_used_where_it_exists(compiled, capability):
    by_type = {k["constants"]["LAYOUT"]["fp8"]: k for k in compiled if k["kernel"] == "matmul.byte_gemm"}
    # The tensor cores of sm_100 have instructions of their own, whose names do not give the types.
    assert has(by_type[False], "MMA", "S8.S8") or has(by_type[False], "UTCIMMA")
    assert (has(by_type[True], "MMA", "E4M3.E4M3") or has(by_type[True], "UTCQMMA")) == (capability >= 89)
