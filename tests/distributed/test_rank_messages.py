"""Ranks exchange data, and run only the tasks of a fixed table."""

import logging
import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch import distributed
from torch.testing import assert_close

from qtool.distributed.process_group import DistributedGroup
from qtool.errors import InputError
from qtool.runtime.loading import open_model
from tests.helpers import tiny

# Every Python that finds this on its path refuses to unpickle a class or a function, and says that it ran.
GUARD = """
import os, pathlib, sys
def refuse(event, arguments):
    if event == "pickle.find_class":
        os._exit(77)
sys.addaudithook(refuse)
pathlib.Path(__file__).with_name(f"guarded-{os.getpid()}").touch()
"""


@pytest.fixture
def guard(tmp_path, monkeypatch):
    """The folder in which each process that was started under GUARD leaves a file."""
    folder = tmp_path / "guard"
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(GUARD)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    return folder


@pytest.mark.slow
def test_a_rank_that_cannot_unpickle_calibrates(qtool, model, guard):
    spec = {"linear:int4-awq": {"calibration_limit": 4, "calibration_seq_length": 32, "groupsize": 16}}
    assert qtool("quantize", model, "--quant", spec, "--devices", 2, "-o", "out").code == 0
    assert list(guard.glob("guarded-*"))


@pytest.mark.slow
def test_a_rank_that_cannot_unpickle_runs_and_follows_long_rope(tmp_path, guard):
    phi = tiny.family(tmp_path / "phi", "phi3")
    judge = tiny.transformers_model(phi)
    runner = open_model(phi, ranks=2).load(64)
    for start, end in [(0, 9), (9, 17), (17, 30), (5, 12)]:  # The factors change beyond 16 tokens.
        expected = judge(torch.tensor([tiny.IDS[:end]])).logits[0, -1].detach()
        assert_close(runner.feed(tiny.IDS[start:end], start), expected, atol=2e-3, rtol=0)
    runner.close()
    assert list(guard.glob("guarded-*"))


class Trap:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return Path.touch, (self.file,)


@pytest.fixture
def served(monkeypatch, caplog):
    """Rank 0, and the future of a rank 1 in a thread, which has no task in its table."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr("qtool.distributed.process_group.redirected", lambda *streams: nullcontext())
    caplog.set_level(logging.INFO, "qtool")  # This restores the level, which a serving rank changes.
    store = distributed.HashStore()
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(lambda: DistributedGroup(store, 1, 2, 1).serve({}))
        yield DistributedGroup(store, 0, 2, 0), other


def test_a_pickle_that_is_sent_is_not_loaded(served, tmp_path):
    first, other = served
    data = bytearray(pickle.dumps(Trap(tmp_path / "sprung")))
    first.broadcast(torch.tensor([len(data)]))
    first.broadcast(torch.frombuffer(data, dtype=torch.uint8))
    assert isinstance(other.exception(), ValueError)
    assert not (tmp_path / "sprung").exists()


def test_a_task_outside_the_table_is_refused(served):
    first, other = served
    first.assign("os.getcwd", {})
    assert isinstance(other.exception(), InputError)
