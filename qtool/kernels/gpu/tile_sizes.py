"""The tiles of the Triton products, and which of them suit a weight and a number of tokens."""

from typing import NamedTuple

import torch

from qtool.kernels.gpu import optimizations
from qtool.kernels.gpu.launch import (
    MIN_TILE,
    TENSOR_MEMORY_COLUMNS,
    has_tensor_memory,
    multiprocessors_to_fill,
)
from qtool.kernels.gpu.layout import Layout, layout_of, multiplies_bytes
from qtool.kernels.packed import Packed, PackedExperts
from qtool.kernels.sizes import ceil_div

_SHARED_BYTES = 96 << 10  # Most GPUs give a program a little more shared memory than this.


class Tile(NamedTuple):
    """The tokens and rows that one program computes. `depth` is how many slabs the GEMV reads at once."""

    tokens: int
    rows: int
    depth: int
    warps: int
    stages: int


# The first tile for each count of tokens is its default.
TILES = (
    Tile(tokens=1, rows=8, depth=16, warps=4, stages=1),
    Tile(tokens=1, rows=16, depth=16, warps=8, stages=1),
    Tile(tokens=1, rows=16, depth=8, warps=4, stages=1),
    Tile(tokens=16, rows=64, depth=1, warps=4, stages=4),
    Tile(tokens=16, rows=128, depth=1, warps=4, stages=3),
    Tile(tokens=64, rows=64, depth=1, warps=4, stages=3),
    Tile(tokens=64, rows=128, depth=1, warps=8, stages=2),
    Tile(tokens=128, rows=128, depth=1, warps=8, stages=3),
    Tile(tokens=128, rows=64, depth=1, warps=4, stages=2),
)
REGIMES = tuple(sorted({tile.tokens for tile in TILES}))


def regime_for(tokens: int) -> int:
    """Return the tokens of the smallest tile that holds this many, or else of the largest."""
    return next((regime for regime in REGIMES if tokens <= regime), REGIMES[-1])


def _tiles_of(regime: int) -> list[Tile]:
    return [tile for tile in TILES if tile.tokens == regime]


def _fit_shared_memory(tile: Tile, layout: Layout, *, input_size: int, word_size: int) -> Tile:
    """Shorten a tile's pipeline until it fits. Each stage holds a slab of activations and of weights."""
    words = tile.rows * layout.plane_width * (2 if layout.high_bits else 1)
    stage_bytes = tile.tokens * layout.slab_width * input_size + words * word_size
    return tile._replace(stages=max(1, min(tile.stages, _SHARED_BYTES // stage_bytes)))


def _fit_tensor_memory(regime: int, layout: Layout) -> list[Tile]:
    """Return the tiles of the largest regime, up to this one, whose sums fit in tensor memory.

    Triton gives each plane's product a column for each token, and a tile of 128 rows 16 more for its weights.
    """
    fitting = [
        tile
        for tile in TILES
        if 1 < tile.tokens <= regime
        and layout.planes * tile.tokens + (16 if tile.rows >= 128 else 0) <= TENSOR_MEMORY_COLUMNS
    ]
    return [tile for tile in fitting if tile.tokens == fitting[-1].tokens]


def tiles_for(tokens: int, w: Packed | PackedExperts, dtype: torch.dtype) -> list[Tile]:
    """Return the tiles that suit a product, with the default first."""
    regime = regime_for(tokens)
    if dtype == torch.float32:  # Without tensor cores, a larger tile would only take more registers.
        regime = min(regime, MIN_TILE)
    if multiplies_bytes(w.scheme):  # With nothing to unpack, a tensor core is the faster for one token too.
        return _tiles_of(max(regime, MIN_TILE))

    layout = layout_of(w)
    if layout.span_width % layout.plane_width:
        # A plane crosses groups, so each weight loads its own scale, which only the GEMM can do.
        return [_tiles_of(MIN_TILE)[0]._replace(stages=1)]
    if layout.planes > 8:  # The wide slabs of 2-bit and 3-bit codes leave room for fewer tokens.
        regime = min(regime, 64)
    tiles = _tiles_of(regime)
    if regime > 1 and has_tensor_memory(w.data.device):
        tiles = _fit_tensor_memory(regime, layout)
    return [
        _fit_shared_memory(tile, layout, input_size=dtype.itemsize, word_size=w.data.itemsize)
        for tile in tiles
    ]


def count_splits(tile_count: int, tile: Tile, *, layout: Layout, device: torch.device) -> int:
    """Return into how many parts the columns are split (split-K), where the tiles alone are too few."""
    programs_wanted = multiprocessors_to_fill(device)
    # With two tiles for each multiprocessor, an even load is not worth a merge.
    if tile_count >= 2 * programs_wanted and optimizations.enabled("whole-depth"):
        return 1
    if tile.tokens == MIN_TILE:  # Memory limits so few tokens, and more programs hide its latency.
        programs_wanted *= 4
    most_splits = layout.slabs // 2  # A split needs two slabs to overlap a load with a product.
    return max(1, min(ceil_div(programs_wanted, tile_count), most_splits))
