"""How many threads to run. torch counts the cores of the affinity mask, but knows of no container's quota."""

import math
import os
from pathlib import Path

import torch

from qtool.system.control_groups import control_groups, read_words

_PINNING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY")


def use_threads(count: int | None) -> None:
    """Set torch's number of threads. None means OMP_NUM_THREADS, or else one for each usable core."""
    if count is None and not os.environ.get("OMP_NUM_THREADS"):
        usable_cores = min(torch.get_num_threads(), _cores_in_affinity_mask(), quota())
        # A thread that is throttled holds up all the others, so a fraction of a core is not worth one.
        count = max(1, int(usable_cores))
    if count and count != torch.get_num_threads():
        torch.set_num_threads(count)


def _cores_in_affinity_mask() -> float:
    """Return their number, or infinity where the mask says nothing about the process."""
    if not hasattr(os, "sched_getaffinity"):
        return math.inf
    if any(name in os.environ for name in _PINNING_VARIABLES):
        return math.inf  # OpenMP has counted the cores already, and then pinned this thread to one of them.
    return len(os.sched_getaffinity(0))


def quota(root: Path = Path("/")) -> float:
    """Return how many cores the container lets this process keep busy. `root` holds /proc and /sys."""
    return min((_quota_of(group) for group in control_groups("cpu", root)), default=math.inf)


def _quota_of(group: Path) -> float:
    """Return one control group's own quota, in cores = CPU time in each period / length of the period."""
    words = read_words(group / "cpu.max")
    if not words:  # Version 1 has a file for each number.
        words = read_words(group / "cpu.cfs_quota_us") + read_words(group / "cpu.cfs_period_us")
    if len(words) != 2 or not all(word.isdecimal() and int(word) > 0 for word in words):
        return math.inf  # A group without a quota has "max", -1, or no such file.
    cpu_time, period = words
    return int(cpu_time) / int(period)
