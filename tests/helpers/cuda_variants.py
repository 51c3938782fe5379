"""The variants of the CUDA kernel, and a way to make a small case run any of them."""

from contextlib import ExitStack, contextmanager
from itertools import product
from unittest.mock import patch

import torch

from qtool.kernels.gpu import cuda_kernel, cuda_tiles
from qtool.kernels.gpu.cuda_tiles import EXPERT_TILES, SHORT_STEP, SLIM_TILE, TALL_TILE, TILES
from qtool.kernels.interface import InputNorm, Routes
from qtool.kernels.packed import PackedExperts
from qtool.spec import Scheme
from tests.helpers.matrices import random_weight

INT4 = Scheme(bits=4, groupsize=128)
ASYMMETRIC = Scheme(bits=4, groupsize=32, symmetric=False)
PER_CHANNEL = Scheme(bits=4, groupsize=None, symmetric=False)
IQ4_NL, IQ4_XS, NVFP4, MXFP4 = map(Scheme.on, ("iq4_nl", "iq4_xs", "nvfp4", "mxfp4"))
SCHEMES = [INT4, ASYMMETRIC, PER_CHANNEL, IQ4_NL, IQ4_XS, NVFP4, MXFP4, Scheme(bits=4, groupsize=96)]
_COLUMNS = 768


class OnWarpgroups(cuda_tiles.Tile):
    """A tile that `forced` runs on Hopper's wgmma."""


WARPGROUP_TILES = [OnWarpgroups(*tile) for tile in TILES[-2:]]


@contextmanager
def forced(tile, division=None):
    """Use this tile, and this division, whatever a product's shape."""
    with ExitStack() as stack:
        stack.enter_context(
            patch.object(cuda_tiles, "has_warpgroups", return_value=isinstance(tile, OnWarpgroups))
        )
        for chooser in ("tile_for", "tile_for_lone_choices", "tile_for_grouped_choices"):
            stack.enter_context(patch.object(cuda_tiles, chooser, return_value=tile))
        if tile == TALL_TILE:
            large = cuda_tiles.LARGE_SHARED_BYTES
            stack.enter_context(patch.object(cuda_tiles, "shared_bytes", return_value=large))
        if division:
            stack.enter_context(patch.object(cuda_tiles, "divide", return_value=division))
        yield


def _launch(tile, scheme, *, number, experts):
    """`number` chooses the dtype and the fusions."""
    dtype = (torch.bfloat16, torch.float16)[number % 2]
    gate = (None, "swiglu", "geglu")[number % 3]
    w = cuda_kernel.pack(random_weight(scheme, 32 if number % 5 else 30, _COLUMNS, dtype))
    x = torch.empty(tile.tokens, _COLUMNS, dtype=dtype)
    if experts:
        ids = torch.zeros(len(x), 1, dtype=torch.int32)
        routes = Routes(ids, ids.float(), grouping=(ids, ids))
        cuda_kernel.matmul_experts(x, PackedExperts([w], 1), None, routes, gate=gate)
        return
    norm = InputNorm(x[0], 1e-5) if tile.tokens <= SHORT_STEP and number % 7 else None
    out_dtype = torch.float32 if norm and not gate and number % 4 < 2 else None
    cuda_kernel.matmul(x, w, None, None, norm=norm, gate=gate, out_dtype=out_dtype)


def launch_variants(capability, everything):
    """Inside `recording`, launch each tile: with every scheme, or else with one that depends on the GPU."""
    is_large = capability in (90, 100)
    shared_bytes = cuda_tiles.LARGE_SHARED_BYTES if is_large else cuda_tiles.shared_bytes(torch.device("cpu"))
    tiles = [(tile, False) for tile in (*TILES, *[TALL_TILE] * is_large, *[SLIM_TILE] * (capability == 120))]
    tiles += [(tile, True) for tile in (EXPERT_TILES if everything else EXPERT_TILES[::4])]
    if capability == 90:
        tiles += product(WARPGROUP_TILES, (False, True) if everything else (False,))
    with (
        patch.object(cuda_kernel, "starts_early", return_value=capability >= 90),
        patch.object(cuda_tiles, "shared_bytes", return_value=shared_bytes),
    ):
        for (index, (tile, experts)), turn in product(
            enumerate(tiles), range(len(SCHEMES) if everything else 1)
        ):
            with forced(tile):
                scheme = SCHEMES[(capability + index + turn) % len(SCHEMES)]
                _launch(tile, scheme, number=capability + 2 * index + turn + index // 2, experts=experts)
        for scheme in SCHEMES if everything else SCHEMES[:1]:
            w = cuda_kernel.pack(random_weight(scheme, 32, _COLUMNS))
            cuda_kernel.read_rows(torch.tensor([0]), w, torch.float16)
