"""Ranks exchange data, and run only the tasks of a fixed table."""

import logging
import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import distributed
from torch.testing import assert_close

from qtool.cli.flags import as_flag
from qtool.distributed import launch
from qtool.distributed.process_group import DistributedGroup
from qtool.errors import InputError, option, options_spelled_by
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
        assert_close(runner.advance_to_cpu(tiny.IDS[start:end], start), expected, atol=2e-3, rtol=0)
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
        other = pool.submit(lambda: DistributedGroup(store, rank=1, size=2, local_rank=1).serve({}))
        yield DistributedGroup(store, rank=0, size=2, local_rank=0), other


def test_a_pickle_that_is_sent_is_not_loaded(served, tmp_path):
    first, other = served
    data = bytearray(pickle.dumps(Trap(tmp_path / "sprung")))
    first.broadcast(torch.tensor([len(data)]))
    first.broadcast(torch.frombuffer(data, dtype=torch.uint8))
    assert isinstance(other.exception(), ValueError)
    assert not (tmp_path / "sprung").exists()


def test_a_task_outside_the_table_is_refused(served):
    first, other = served
    first.start_task("os.getcwd", {})
    assert isinstance(other.exception(), InputError)


def test_a_child_rank_spells_options_as_its_parent_does(tmp_path, monkeypatch):
    """The child's side runs in this process, with the arguments that the parent gave it."""
    commands = []
    spellings = []

    def refuse_to_start(command, **options):
        commands.append(command)
        raise InterruptedError

    monkeypatch.setattr(launch.subprocess, "Popen", refuse_to_start)
    with options_spelled_by(as_flag), pytest.raises(InterruptedError), launch.start_ranks(2):
        pass

    group = SimpleNamespace(serve=lambda tasks: spellings.append(option("dtype", "bf16")))
    monkeypatch.setattr(launch, "_local_group", lambda folder, **ranks: group)
    monkeypatch.setattr(launch, "_exit_with_parent", lambda: None)
    monkeypatch.setattr(launch.os, "_exit", lambda code: None)
    launch.serve_parent({}, [str(tmp_path), *commands[0][-3:]])
    assert spellings == ["--dtype bf16"]
