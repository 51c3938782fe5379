"""How many threads to run. torch counts the cores of the affinity mask, but knows of no container's quota."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import torch


def words(file: Path) -> list[str]:
    try:
        return file.read_text(errors="replace").split()
    except OSError:
        return []


def _limit(group: Path) -> float:
    """One control group's own quota, in cores."""
    found = words(group / "cpu.max") or words(group / "cpu.cfs_quota_us") + words(group / "cpu.cfs_period_us")
    if len(found) == 2 and all(word.isdecimal() and int(word) for word in found):
        return int(found[0]) / int(found[1])
    return math.inf  # "max", -1, or no such file


def control_groups(controller: str, root: Path = Path("/")) -> Iterator[Path]:
    """The folders of this process's control groups, and of their parents."""
    for line in words(root / "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if controllers == "" or controller in controllers.split(","):
            # A container may see its own group as the mount's root, under its host's name for it.
            group, mount = Path(path.lstrip("/")), root / "sys/fs/cgroup" / controllers
            yield from (mount / each for each in (group, *group.parents))


def quota(root: Path = Path("/")) -> float:
    """The cores that this process may keep busy."""
    return min(map(_limit, control_groups("cpu", root)), default=math.inf)


def use_threads(count: int | None) -> None:
    """For None, as many as OMP_NUM_THREADS says, else one for each core that can really be had."""
    if count is None and not os.environ.get("OMP_NUM_THREADS"):
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else math.inf
        if os.environ.keys() & {"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY"}:
            cores = math.inf  # OpenMP has counted them, and then pinned this thread to one
        # A thread that is throttled holds up all the others, so a fraction of a core is not worth one.
        count = max(1, int(min(torch.get_num_threads(), cores, quota())))
    if count and count != torch.get_num_threads():
        torch.set_num_threads(count)
