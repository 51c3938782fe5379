"""A model on several ranks, under graphs and when one of them dies. The ranks are real processes."""

import signal
import subprocess
import threading
import time
from types import SimpleNamespace

import pytest

from qtool.distributed import heartbeat
from qtool.errors import UnavailableError
from qtool.kernels.gpu import optimizations
from qtool.models.native import NativeModel
from qtool.runtime.engine import Engine
from qtool.runtime.generation import Request
from qtool.runtime.loading import open_model
from qtool.runtime.replay.transfers import Fence
from qtool.runtime.sampling import Sampling
from tests.helpers import gpu, graphs, stand_in_ranks, tiny

pytestmark = [pytest.mark.slow, pytest.mark.skipif(gpu.DEVICE.type != "cpu", reason="plays the GPUs")]
PATIENCE_SECONDS = 120  # A test that would otherwise hang fails after this long.


@pytest.fixture
def children(monkeypatch):
    """The ranks that have been started."""
    started = []
    popen = subprocess.Popen

    def start(command, **options):
        process = popen(command, **options)
        if "-m" in command:
            started.append(process)
        return process

    monkeypatch.setattr(subprocess, "Popen", start)
    return started


def wait_forever(monkeypatch, then):
    """Make the device never finish its work, as when a collective waits. `then` is called as that begins."""
    calls = [then]
    deadline = time.monotonic() + PATIENCE_SECONDS

    def is_reached(fence):
        if calls:
            calls.pop()()
        assert time.monotonic() < deadline
        return False

    monkeypatch.setattr(Fence, "is_reached", is_reached)


@pytest.mark.parametrize("ranks, victim", [(2, 1), pytest.param(4, 2, marks=pytest.mark.thorough)])
def test_a_rank_that_dies_while_the_host_waits_for_its_device_is_noticed(
    model, children, monkeypatch, ranks, victim
):
    runner = open_model(model, ranks=ranks).load(8)
    with monkeypatch.context() as patch, pytest.raises(UnavailableError, match="Another rank has died"):
        wait_forever(patch, then=children[victim - 1].kill)
        runner.advance_to_cpu(tiny.IDS[:2], 0)
    with pytest.raises(UnavailableError):
        runner.advance_to_cpu(tiny.IDS[:2], 0)
    runner.close()
    assert all(child.poll() is not None for child in children)
    assert not any(thread.name.startswith("qtool-") for thread in threading.enumerate())


@pytest.mark.thorough
def test_a_rank_that_falls_silent_is_given_up(model, children, monkeypatch):
    monkeypatch.setattr(heartbeat, "_SILENCE_SECONDS", 4)
    runner = open_model(model, ranks=2).load(8)
    children[0].send_signal(signal.SIGSTOP)
    with pytest.raises(UnavailableError, match="Another rank has died"):
        runner.advance_to_cpu(tiny.IDS[:2], 0)
    runner.close()


def test_time_for_which_rank_0_was_suspended_is_no_silence(monkeypatch):
    monkeypatch.setattr(heartbeat, "_SILENCE_SECONDS", 0.2)
    answered = threading.Event()

    def suspend(seconds):
        time.sleep(0.5)
        answered.set()

    def allreduce(stoppers):
        polls = iter([answered.is_set(), answered.is_set(), True])
        return SimpleNamespace(is_completed=lambda: next(polls), wait=lambda: None)

    monkeypatch.setattr(heartbeat, "time", SimpleNamespace(sleep=suspend))
    beats = heartbeat.Heartbeat(SimpleNamespace(allreduce=allreduce), leads=True, on_loss=lambda: None)
    assert answered.wait(PATIENCE_SECONDS)
    beats.stop()
    assert not beats.has_lost


@pytest.mark.gpu_offline
@pytest.mark.thorough
def test_ranks_replay_graphs_that_hold_their_collectives_and_notice_a_death(tmp_path, children, monkeypatch):
    nccl = stand_in_ranks.install(monkeypatch)
    folder = tiny.write(tmp_path / "tiny", **graphs.SIZES)
    tokenizer = NativeModel(folder).tokenizer
    with optimizations.disabled("fused-residual"):  # The other rank is told, or its stream would be wrong.
        runner = open_model(folder, ranks=2).load(8)
    assert {"cuda-graph", "graph-sampling", "dependent-launch", "2 ranks"} <= set(runner.kernels)

    request = Request(tiny.IDS[:5], 3, Sampling(temperature=1.5, seed=1), stop_ids=())
    found = Engine(runner, tokenizer).complete(request)
    assert found.tokens == Engine(tiny.runner(folder), tokenizer).complete(request).tokens
    expected = tiny.transformers_logits(folder, tiny.IDS[:8])
    rows = runner.logits_along(tiny.IDS[:6], tiny.IDS[6:8])
    assert max(map(gpu.distance, rows, expected[5:])) < 1e-4
    assert graphs.replays(runner) == {(1, 1): 2, (4, 1): 1}

    # The rank dies after it has been told of the step, so only the graph's collectives wait for it.
    graph = runner.graphs._graphs[0]
    replay = graph.replay
    monkeypatch.setattr(
        graph, "replay", lambda *given, **named: (children[0].kill(), replay(*given, **named))
    )
    with pytest.raises(UnavailableError, match="Another rank has died"):
        runner.advance_to_cpu(tiny.IDS[7:8], 7)
    assert nccl.is_aborted.wait(PATIENCE_SECONDS)
    runner.close()
