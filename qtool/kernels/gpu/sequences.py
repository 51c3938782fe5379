# mypy: allow-untyped-defs
"""Triton helpers that find a program's place among runs of tokens which lie end to end.

Sequence s has the tokens from sequence_starts[s] up to sequence_starts[s + 1]. If `sequence_starts` is None,
one sequence has all the step's tokens. The starts are read on the device, so no grid depends on them.

A token with a negative position is padding. Padding comes after the real tokens of its sequence.
"""

import triton
import triton.language as tl

_SEARCH_BLOCK = tl.constexpr(32)  # One warp compares this many sequences at once.


@triton.jit
def sequence_of_token(token, sequence_starts, sequence_count):
    """Count the sequences after the first that start at or before the token."""
    sequence = tl.full((), 0, tl.int32)
    for first in range(1, sequence_count, _SEARCH_BLOCK):
        candidates = first + tl.arange(0, _SEARCH_BLOCK)
        exists = candidates < sequence_count
        starts = tl.load(sequence_starts + candidates, mask=exists, other=0)
        sequence += tl.sum((exists & (starts <= token)).to(tl.int32))
    return sequence


@triton.jit
def tokens_of_sequence(sequence, sequence_starts, step_tokens):
    """Return a sequence's first token, and how many it has."""
    if sequence_starts is None:
        first_token = tl.full((), 0, tl.int32)
        token_count = step_tokens
    else:
        first_token = tl.load(sequence_starts + sequence).to(tl.int32)
        token_count = tl.load(sequence_starts + sequence + 1).to(tl.int32) - first_token
    return first_token, token_count


@triton.jit
def first_tile(sequence, first_token, TILE_ROWS: tl.constexpr, ROWS_PER_TOKEN: tl.constexpr = 1):
    """Number a sequence's first tile.

    No tile spans two sequences, so each earlier sequence is allowed one extra tile for its remainder.
    `count_tiles`, in launch.py, gives the size of the grid.
    """
    return first_token * ROWS_PER_TOKEN // TILE_ROWS + sequence


@triton.jit
def locate_tile(
    tile,
    sequence_starts,
    sequence_count,
    step_tokens,
    TILE_ROWS: tl.constexpr,
    ROWS_PER_TOKEN: tl.constexpr = 1,
):
    """Return a tile's sequence, that sequence's first token and count of tokens, and the tile's first row.

    The row counts from the sequence's start. It lies past the end if the sequence has no need of the tile.
    """
    sequence = tl.full((), 0, tl.int32)
    if sequence_starts is not None:
        for first in range(1, sequence_count, _SEARCH_BLOCK):
            candidates = first + tl.arange(0, _SEARCH_BLOCK)
            exists = candidates < sequence_count
            starts = tl.load(sequence_starts + candidates, mask=exists, other=0).to(tl.int32)
            first_tiles = first_tile(candidates, starts, TILE_ROWS, ROWS_PER_TOKEN)
            sequence += tl.sum((exists & (first_tiles <= tile)).to(tl.int32))
    first_token, token_count = tokens_of_sequence(sequence, sequence_starts, step_tokens)
    first_row = (tile - first_tile(sequence, first_token, TILE_ROWS, ROWS_PER_TOKEN)) * TILE_ROWS
    return sequence, first_token, token_count, first_row


@triton.jit
def count_real_tokens(positions, token_count):
    """Count the tokens at `positions` that are not padding."""
    count = tl.full((), 0, tl.int32)
    for first in range(0, token_count, _SEARCH_BLOCK):
        tokens = first + tl.arange(0, _SEARCH_BLOCK)
        count += tl.sum((tl.load(positions + tokens, mask=tokens < token_count, other=-1) >= 0).to(tl.int32))
    return count
