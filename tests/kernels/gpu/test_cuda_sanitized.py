"""The CUDA kernel on real threads, under the sanitizers of races and of addresses."""

import shutil

import pytest
import torch

from qtool.kernels.gpu import cuda_kernel, nvrtc
from qtool.kernels.gpu.cuda_tiles import EXPERT_TILES, SHORT_STEP, TALL_TILE, TILES, Division
from qtool.kernels.gpu.launch import recording
from qtool.kernels.interface import InputNorm, Routes
from qtool.kernels.packed import PackedExperts
from tests.helpers import cuda_host, gpu
from tests.helpers.cuda_variants import ASYMMETRIC, IQ4_XS, MXFP4, NVFP4, SCHEMES, WARPGROUP_TILES, forced
from tests.helpers.matrices import random_weight

pytestmark = [
    pytest.mark.gpu_offline,
    pytest.mark.slow,
    pytest.mark.thorough,
    pytest.mark.usefixtures("seed"),
]
SANITIZERS = ["thread", "address,alignment"]
DTYPE = torch.float16


def product(tile, scheme):
    """Return a launch whose two blocks share the second of three tiles, its output, and the right one.

    Its tokens, rows and columns all end inside a tile.
    """
    multiple = max(scheme.groupsize, scheme.grid_info.width_multiple)
    columns = (3 * tile.step_columns // multiple + 1) * multiple
    w = random_weight(scheme, 2 * tile.rows + 4, columns, DTYPE)
    tokens = min(tile.tokens - 1, 19)
    x, gains, bias = (torch.randn(shape).to(DTYPE) for shape in ((tokens, columns), columns, w.shape[0]))
    residual = torch.randn(tokens, w.shape[0]).to(DTYPE)
    norm = InputNorm(gains, 1e-5) if tile.tokens <= SHORT_STEP else None
    with forced(tile, Division(2, shares_tiles=True)), recording() as launches:
        y = cuda_kernel.matmul(x, cuda_kernel.pack(w), bias, residual, norm=norm)
    inputs = torch.rms_norm(x.float(), [columns], gains.float(), norm.eps) if norm else x.float()
    return launches[0], y, inputs @ w.dequantize().T + bias + residual


@pytest.mark.parametrize("sanitizer", SANITIZERS)
@pytest.mark.parametrize(
    "tile, scheme",
    [
        (TILES[0], SCHEMES[-1]),
        (TALL_TILE, ASYMMETRIC),
        (TILES[3], NVFP4),
        (WARPGROUP_TILES[0], IQ4_XS),
        (WARPGROUP_TILES[1], MXFP4),
    ],
    ids=lambda value: str(getattr(value, "tokens", value)),
)
def test_a_product_is_clean(monkeypatch, sanitizer, tile, scheme):
    monkeypatch.setattr(cuda_kernel, "starts_early", lambda device: True)
    launch, y, right = product(tile, scheme)
    assert cuda_host.run_sanitized(launch, sanitizer) is None
    assert gpu.distance(y, right) < 2e-3


@pytest.mark.parametrize("sanitizer", SANITIZERS)
def test_experts_are_clean(sanitizer):
    weights = [random_weight(NVFP4, 36, 48, seed=seed) for seed in range(3)]
    ids = torch.tensor([[2], [0], [2]], dtype=torch.int32)
    grouping = (ids.new_tensor([1, 0, 2]), ids.new_tensor([0, 1, 1, 3]))
    x = torch.randn(3, 48).to(DTYPE)
    packed = PackedExperts(map(cuda_kernel.pack, weights), 3)
    with forced(EXPERT_TILES[1]), recording() as launches:
        y = cuda_kernel.matmul_experts(x, packed, None, Routes(ids, ids.float(), grouping))
    assert cuda_host.run_sanitized(launches[0], sanitizer) is None
    right = torch.stack(
        [weights[expert].dequantize() @ row.float() for expert, row in zip(ids[:, 0], x, strict=True)]
    )
    assert gpu.distance(y, right) < 2e-3


@pytest.mark.parametrize(
    "sanitizer, file, right, wrong, report",
    [
        (SANITIZERS[0], "reduce.h", "if (kDepthWarps == 1) return;\n  __syncthreads();", "", "data race"),
        (
            SANITIZERS[1],
            "fetch.h",
            " && place.first_token + token < problem.tokens",
            "",
            "heap-buffer-overflow",
        ),
    ],
    ids=["a missing barrier", "a missing bound"],
)
def test_a_planted_fault_is_reported(tmp_path, sanitizer, file, right, wrong, report):
    programs = shutil.copytree(nvrtc.PROGRAMS, tmp_path / "programs")
    (programs / file).write_text((programs / file).read_text().replace(right, wrong))
    launch, _, _ = product(TILES[0], SCHEMES[-1])
    assert report in cuda_host.run_sanitized(launch, sanitizer, programs)
