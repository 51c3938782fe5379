"""Chooses the CUDA kernel's tile for a product, and how many blocks share its tiles."""

from typing import NamedTuple

import torch

from qtool.kernels.gpu import driver, optimizations
from qtool.kernels.gpu.cuda_layout import SLAB_COLUMNS, STRIP_ROWS
from qtool.kernels.gpu.launch import is_nvidia, multiprocessors_to_fill, starts_early
from qtool.kernels.sizes import ceil_div, round_up

WARPS = 8  # This must agree with tile.h.
SHORT_STEP = 16
"""Up to this many tokens, a product fuses its norm, and a token's bits do not depend on the other tokens."""

_MMA_TOKENS = 8
_WARPGROUP_TOKENS = 64
_SHARED_BYTES = 99 << 10  # Every GPU from sm_80 on gives a block this much.
LARGE_SHARED_BYTES = 113 << 10  # An H100 holds two such blocks: one that runs, and one of the next launch.
_SLIM_SHARED_BYTES = 49 << 10
_DRIVER_SHARED_BYTES = 1 << 10  # The driver keeps this much beside each block's own.
_FEWEST_STEPS = 4  # A block with fewer would spend more on sharing a tile than on multiplying.
_MOST_SHARERS = 3  # One block adds up a shared tile, which for the largest would take too long with more.
_BUSY_ENOUGH = 2 / 3  # A short step should run on at least this share of the multiprocessors.
_FULL_ENOUGH = 0.8  # Waves of whole tiles may leave this share of the GPU's time in use, and no less.


class Tile(NamedTuple):
    """The part of the output that a block computes at once. csrc/int4/tile.h says what the fields mean."""

    tokens: int
    row_warps: int
    warp_strips: int = 1
    warp_slabs: int = 1

    @property
    def rows(self) -> int:
        return self.row_warps * self.warp_strips * STRIP_ROWS

    @property
    def padded_tokens(self) -> int:
        """A tensor core gives the sums of whole groups of tokens."""
        return round_up(self.tokens, _MMA_TOKENS)

    @property
    def step_columns(self) -> int:
        return WARPS // self.row_warps * self.warp_slabs * SLAB_COLUMNS

    def count_in(self, tokens: int, rows: int) -> int:
        return ceil_div(tokens, self.tokens) * ceil_div(rows, self.rows)


# A short step's tiles have 32 rows, so that 4096 rows fill 128 multiprocessors with no split of the depth.
# All their warps lie along the depth, so they all add in the same order.
TILES = (
    Tile(tokens=2, row_warps=1, warp_slabs=2),
    Tile(tokens=8, row_warps=1),
    Tile(tokens=16, row_warps=1),
    Tile(tokens=32, row_warps=4),
    Tile(tokens=64, row_warps=4),
    Tile(tokens=128, row_warps=8),
)
# Each tile reads all of x, which for 16 tokens is twice the size of 32 rows. This one halves that traffic.
TALL_TILE = Tile(tokens=16, row_warps=1, warp_strips=2)
# This one has short steps, so that two launches overlap even where a multiprocessor has only 100 KiB.
SLIM_TILE = Tile(tokens=2, row_warps=1)
# Experts have many tiles between them, and often short rows.
EXPERT_TILES = (
    Tile(tokens=2, row_warps=4, warp_slabs=2),
    Tile(tokens=16, row_warps=4, warp_slabs=2),
    *TILES[3:],
)


class Division(NamedTuple):
    blocks: int
    shares_tiles: bool = False


def shared_bytes(device: torch.device) -> int:
    """Return the shared memory that a block takes, unless its tile has other needs."""
    if device.type != "cuda":
        return _SHARED_BYTES
    available = torch.cuda.get_device_properties(device).shared_memory_per_multiprocessor
    holds_two = available >= 2 * (LARGE_SHARED_BYTES + _DRIVER_SHARED_BYTES)
    return LARGE_SHARED_BYTES if holds_two else _SHARED_BYTES


def has_warpgroups(device: torch.device) -> bool:
    """Only Hopper has wgmma. Later GPUs have other instructions in its place."""
    return is_nvidia(device) and driver.capability(device) == 90 and optimizations.enabled("warpgroup-mma")


def macros_of(tile: Tile, device: torch.device) -> dict[str, int]:
    uses_warpgroups = tile.tokens >= _WARPGROUP_TOKENS and has_warpgroups(device)
    if uses_warpgroups:
        # They keep one more stage in use, and their registers leave no room for a second block anyway.
        memory = 2 * LARGE_SHARED_BYTES
    elif tile == SLIM_TILE:
        memory = _SLIM_SHARED_BYTES
    else:
        memory = shared_bytes(device)
    return {
        "TOKENS": tile.tokens,
        "ROW_WARPS": tile.row_warps,
        "WARP_STRIPS": tile.warp_strips,
        "WARP_SLABS": tile.warp_slabs,
        "WARPGROUPS": uses_warpgroups,
        "SHARED_BYTES": memory,
    }


def _first_to_hold(tokens: int, tiles: tuple[Tile, ...]) -> Tile:
    return next((tile for tile in tiles if tokens <= tile.tokens), tiles[-1])


def _keep_memory_busy(tiles: int, device: torch.device) -> bool:
    """A multiprocessor can draw more than its share of the bandwidth, so a short step needs only some."""
    return tiles >= _BUSY_ENOUGH * multiprocessors_to_fill(device)


def tile_for(tokens: int, rows: int, device: torch.device) -> Tile:
    tile = _first_to_hold(tokens, TILES)
    has_large_memory = shared_bytes(device) == LARGE_SHARED_BYTES
    if tile.tokens == SLIM_TILE.tokens and starts_early(device) and not has_large_memory:
        return SLIM_TILE
    if tile.tokens == TALL_TILE.tokens and has_large_memory:  # No other holds three of its stages.
        return TALL_TILE if _keep_memory_busy(TALL_TILE.count_in(tokens, rows), device) else tile
    if tile == TILES[-1] and _MOST_SHARERS * tile.count_in(tokens, rows) < multiprocessors_to_fill(device):
        return TILES[-2]
    return tile


def divide(tile: Tile, *, tokens: int, rows: int, columns: int, device: torch.device) -> Division:
    """Give each block whole tiles, or else an equal share of all the tiles' steps."""
    multiprocessors = multiprocessors_to_fill(device)
    tiles = tile.count_in(tokens, rows)
    if not multiprocessors:
        return Division(blocks=1)
    if tokens > SHORT_STEP:
        waves = ceil_div(tiles, multiprocessors)
        # Blocks of one tile each start in order, so neighbours find each other's operands in the L2 cache.
        if tiles >= _FULL_ENOUGH * waves * multiprocessors:
            return Division(tiles)
    elif optimizations.enabled("whole-depth"):
        return Division(min(tiles, multiprocessors))
    steps = tiles * ceil_div(columns, tile.step_columns)
    blocks = max(tiles, steps // _FEWEST_STEPS)
    return Division(min(blocks, multiprocessors), shares_tiles=True)


def tile_for_lone_choices(choices: int, rows: int, device: torch.device) -> Tile:
    """Return the tile for experts that are read once for each choice."""
    tile = EXPERT_TILES[0]
    return tile if _keep_memory_busy(choices * tile.count_in(1, rows), device) else TILES[0]


def tile_for_grouped_choices(choices: int, experts: int) -> Tile:
    """Return a tile with room for one and a half times an expert's average share, since shares differ."""
    return _first_to_hold(ceil_div(3 * choices, 2 * experts), EXPERT_TILES[1:])
