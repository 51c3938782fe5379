"""Times short work on a GPU.

A small product takes a few microseconds, which is less than it takes to start a graph or record an event. So
one graph holds many launches. They go round copies of the weight that together are several times the size of
the L2 cache, since in a model each weight comes from memory. As in a model, a launch may overlap the last.
"""

import math
import statistics
import time
from collections.abc import Callable, Sequence

import torch

LEAST_LAUNCHES = 100
REPLAYS = 5
_MOST_COPIES = 64  # This holds back only the tiny sizes.


def microseconds(works: Sequence[Callable[[], object]], device: torch.device) -> float:
    """The time of one call, when all of them are made in turn, again and again."""
    if device.type == "cpu":
        started = time.perf_counter()
        for work in works:
            work()
        return (time.perf_counter() - started) * 1e6 / len(works)
    launches = list(works) * math.ceil(LEAST_LAUNCHES / len(works))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for work in launches:
            work()
    graph.replay()  # The first replay also uploads the graph.
    milliseconds = []
    for _ in range(REPLAYS):
        start = torch.cuda.Event(enable_timing=True)
        end = torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        milliseconds.append(start.elapsed_time(end))
    return statistics.median(milliseconds) * 1e3 / len(launches)


def copies_needed(size: int, device: torch.device) -> int:
    """How many weights of `size` bytes it takes for none to be in the L2 cache when its turn comes again."""
    cache = 0 if device.type == "cpu" else torch.cuda.get_device_properties(device).L2_cache_size
    return min(max(2, math.ceil(4 * cache / size)), _MOST_COPIES)


def wall_milliseconds(work: Callable[[], object], device: torch.device, repeats: int) -> float:
    """The median time from a call until its results are there, with Python's own time included."""
    taken = []
    for _ in range(repeats + 1):
        started = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        taken.append(time.perf_counter() - started)
    return statistics.median(taken[1:]) * 1e3  # The first call may compile or capture.
