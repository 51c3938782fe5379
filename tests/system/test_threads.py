"""The number of threads follows the flag, the affinity mask and the container's quota."""

import math
import os

import pytest
import torch

from qtool.system import threads
from tests.helpers.kernel_cases import threads as using_threads

V1 = "5:memory:/docker/a\n4:cpu,cpuacct:/docker/a\n0::/\n"


@pytest.mark.parametrize(
    "groups, files, cores",
    [
        ("0::/\n", {"cpu.max": "250000 100000\n"}, 2.5),
        ("0::/\n", {"cpu.max": "max 100000\n"}, math.inf),
        ("0::/a/b\n", {"a/cpu.max": "100000 50000", "a/b/cpu.max": "800000 100000", "c/cpu.max": "1 1"}, 2),
        (V1, {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 0.5),
        (V1, {"cpu,cpuacct/cpu.cfs_quota_us": "-1", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, math.inf),
        ("nonsense", {"cpu.max": "100000 0"}, math.inf),
        (None, {}, math.inf),
    ],
)
def test_quota(tmp_path, groups, files, cores):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert threads.quota(tmp_path) == cores


@pytest.mark.parametrize(
    "flag, variable, quota, expected",
    [(None, "", math.inf, 8), (None, "", 2.5, 2), (None, "", 0.5, 1), (None, "16", 2, 16), (3, "16", 2, 3)],
)
def test_the_flag_beats_the_variable_which_beats_the_limits(monkeypatch, flag, variable, quota, expected):
    chosen = [16]
    monkeypatch.setattr(torch, "get_num_threads", lambda: chosen[-1])
    monkeypatch.setattr(torch, "set_num_threads", chosen.append)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr(threads, "quota", lambda: quota)
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    threads.use_threads(flag)
    assert chosen[-1] == expected


def test_a_command_keeps_to_the_quota(qtool, model, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(threads, "quota", lambda: 1.5)
    with using_threads(3):
        assert qtool("bench", model, "--json", "--prompt-tokens=4", "--new-tokens=2").json["threads"] == 1
