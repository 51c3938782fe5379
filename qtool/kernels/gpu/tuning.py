"""Which of a few tiles to use: the first, unless another has been timed faster on this kind of GPU."""

import functools
import json
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import torch

from qtool.kernels.gpu.launch import is_recording
from qtool.system.output import cache_dir, write_whole

log = logging.getLogger(__name__)

T = TypeVar("T")


def _read(file: Path) -> dict[str, str]:
    try:
        found = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}


_known = functools.cache(_read)


def _keep(file: Path, key: str, choice: str) -> None:
    _known(file)[key] = choice
    try:
        write_whole(file, json.dumps(_read(file) | {key: choice}, indent=1).encode())
    except OSError as error:
        log.warning("Cannot keep the tuning in %s: %s. Set QTOOL_CACHE.", file, error.strerror)


@functools.cache
def _hardware(device: torch.device) -> str:
    import triton

    name = "interpreter" if device.type == "cpu" else getattr(torch, device.type).get_device_name(device)
    return f"{name}, Triton {triton.__version__}"


def milliseconds(work: Callable[[], object], device: torch.device) -> float:
    from triton.testing import do_bench  # it empties L2 before each run, as the other layers would

    with torch.accelerator.device_index(device.index):
        return do_bench(work, warmup=2, rep=10, return_mode="median")


def choose(problem: object, tiles: Sequence[T], run: Callable[[T], torch.Tensor], device: torch.device) -> T:
    """With QTOOL_TUNE=1, a problem that is new is timed, by `run`."""
    file, key = cache_dir() / "tuning.json", f"{_hardware(device)}: {problem}"
    if known := [tile for tile in tiles if str(tile) == _known(file).get(key)]:
        return known[0]
    if os.environ.get("QTOOL_TUNE") != "1" or len(tiles) == 1 or is_recording():
        return tiles[0]
    times, expected = {}, run(tiles[0]).float()
    for tile in tiles:  # only the default has been held to the reference
        if tile == tiles[0] or (run(tile) - expected).norm() <= 0.01 * expected.norm():
            times[tile] = milliseconds(functools.partial(run, tile), device)
        else:
            log.warning("%s gives other results than the default for %s, and is not used.", tile, problem)
    best = min(times, key=times.__getitem__)
    _keep(file, key, str(best))
    return best
