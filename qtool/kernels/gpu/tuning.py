"""Chooses among a product's tiles: the first, unless another has been timed faster on this kind of GPU.

The choices are kept in the cache's tuning.json, as {"GPU, Triton's version: problem": "tile"}.
"""

import functools
import json
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from qtool.kernels.gpu.launch import is_recording
from qtool.system.output import cache_dir, write_whole

log = logging.getLogger(__name__)

Tile = TypeVar("Tile")

_TOLERANCE = 0.01  # A tile's result may be this far from the default tile's, relative to its norm.


def _read_choices(file: Path) -> dict[str, str]:
    """A missing or damaged file holds no choices."""
    try:
        choices = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return choices if isinstance(choices, dict) else {}


_known_choices = functools.cache(_read_choices)


def _save_choice(file: Path, key: str, choice: str) -> None:
    _known_choices(file)[key] = choice
    choices = _read_choices(file) | {key: choice}  # Another process may have added some since the first read.
    try:
        write_whole(file, json.dumps(choices, indent=1).encode())
    except OSError as error:
        log.warning("Cannot keep the tuning in %s: %s. Set QTOOL_CACHE.", file, error.strerror)


@functools.cache
def _describe_platform(device: torch.device) -> str:
    import triton

    name = "interpreter" if device.type == "cpu" else getattr(torch, device.type).get_device_name(device)
    return f"{name}, Triton {triton.__version__}"


def milliseconds(work: Callable[[], object], device: torch.device) -> float:
    """Time `work`. Triton's benchmark empties the L2 cache before each run, as a model's other linears do."""
    from triton.testing import do_bench

    with torch.accelerator.device_index(device.index):
        return do_bench(work, warmup=2, rep=10, return_mode="median")


def _fastest(
    problem: str, tiles: Sequence[Tile], *, run: Callable[[Tile], Tensor], device: torch.device
) -> Tile:
    """Only the default tile has passed the self-test, so the others must first agree with it."""
    default = tiles[0]
    expected = run(default).float()
    times = {}
    for tile in tiles:
        if tile == default or (run(tile) - expected).norm() <= _TOLERANCE * expected.norm():
            times[tile] = milliseconds(functools.partial(run, tile), device)
        else:
            log.warning("%s gives other results than the default for %s, and is not used.", tile, problem)
    return min(times, key=lambda tile: times[tile])


def choose(
    problem: str, tiles: Sequence[Tile], *, run: Callable[[Tile], Tensor], device: torch.device
) -> Tile:
    """Return the tile to use. With QTOOL_TUNE=1, a problem that is new is first timed by calling `run`."""
    file = cache_dir() / "tuning.json"
    key = f"{_describe_platform(device)}: {problem}"
    saved_choice = _known_choices(file).get(key)
    for tile in tiles:
        if str(tile) == saved_choice:
            return tile
    if os.environ.get("QTOOL_TUNE") != "1" or len(tiles) == 1 or is_recording():
        return tiles[0]
    fastest = _fastest(problem, tiles, run=run, device=device)
    _save_choice(file, key, str(fastest))
    return fastest
