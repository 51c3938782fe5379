"""A run that is stopped goes on from its last block, and gives the bytes of one that never was."""

import errno
import itertools
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from qtool.checkpoint.shards import ShardWriter
from qtool.quantize import loop
from qtool.quantize.auto import allocation
from qtool.quantize.calibration import activation_store
from qtool.quantize.loop import BlockLoop
from qtool.quantize.resume import Journal
from tests.helpers import tiny
from tests.helpers.quantizing import contents

FEW = {"calibration_limit": 6, "calibration_seq_length": 32}
GPTQ = {"linear:int4-gptq": FEW | {"node_type": "*"}, "embedding": {}, "kv_cache": {}}
STATE = Path(".out.partial/resume")


def stop(qtool, arguments, owner, name, call, failure=KeyboardInterrupt):
    """Run until the `call`-th call of a method, which fails."""
    calls, method = iter(range(1, 99)), getattr(owner, name)

    def failing(*given, **options):
        if next(calls) == call:
            raise failure
        return method(*given, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, failing)
        assert qtool(*arguments, "-o", "out").code in (3, 130)
    assert not Path("out").exists()


def finish(qtool, arguments):
    """Returns the blocks that were still to do."""
    blocks, method = [], BlockLoop._block
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(BlockLoop, "_block", lambda self, index: blocks.append(index) or method(self, index))
        assert qtool(*arguments, "-o", "out").code == 0
    assert qtool(*arguments, "-o", "clean").code == 0
    assert contents("out") == contents("clean") and sorted(map(str, Path().iterdir())) == ["clean", "out"]
    return blocks


STOPS = [
    (ShardWriter, "write", 1, [0, 1]),
    (ShardWriter, "write", 3, [1]),
    (activation_store.ActivationStore, "each", 11, [1]),  # with the streams half moved
    (activation_store.ActivationStore, "save", 3, [1]),
    (Journal, "_clear", 4, []),  # with two entries
    (ShardWriter, "finish", 1, []),
]
FAILURES = [KeyboardInterrupt, OSError(errno.ENOSPC, "No space left on device")]


@pytest.mark.parametrize(
    "owner, name, call, left, failure",
    [
        # The failures take turns, and `make thorough` gives each place the other one.
        pytest.param(*place, failure, marks=[pytest.mark.thorough] if (row + column) % 2 else [])
        for row, place in enumerate(STOPS)
        for column, failure in enumerate(FAILURES)
    ],
)
@pytest.mark.slow
def test_it_goes_on_from_the_last_block(qtool, model, owner, name, call, left, failure):
    stop(qtool, arguments := ("quantize", model, "--quant", GPTQ), owner, name, call, failure)
    assert finish(qtool, arguments) == left


@pytest.mark.slow
@pytest.mark.parametrize("call, left", [(4, [1, 2, 3, 4]), (6, [4])])
def test_blocks_that_are_quick_beside_an_entry_share_one(qtool, tmp_path, monkeypatch, call, left):
    model = tiny.family(tmp_path / "m", "llama", num_hidden_layers=5)
    monkeypatch.setattr(loop, "_LARGE_STREAM_BYTES", 0)
    monkeypatch.setattr(loop, "_WORK_PER_ENTRY", 2.5)
    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=itertools.count().__next__))
    stop(qtool, arguments := ("quantize", model, "--quant", GPTQ), ShardWriter, "write", call)
    assert finish(qtool, arguments) == left


@pytest.mark.slow
def test_an_export_with_its_activations_on_disk(qtool, tmp_path, monkeypatch):
    monkeypatch.setattr(activation_store, "_HOST_BYTES", 0)
    model = tiny.family(tmp_path / "m", "phi3")
    arguments = ("export", model, "--quant", {"linear:int4-awq": FEW}, "--format", "awq")
    stop(qtool, arguments, ShardWriter, "write", 3)
    assert finish(qtool, arguments) == [1]


@pytest.mark.slow
def test_auto_does_not_measure_again(qtool, model, monkeypatch):
    arguments = ("quantize", model, "--quant", {"linear:auto": {"bits": 5, "method": "rtn", **FEW}})
    stop(qtool, arguments, ShardWriter, "write", 3)
    measured, choose = [], allocation.choose_schemes
    monkeypatch.setattr(allocation, "choose_schemes", lambda *a, **k: measured.append(1) or choose(*a, **k))
    assert finish(qtool, arguments) == [1] and len(measured) == 1  # for the clean run


def flip(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


CHANGES = {
    "spec": lambda model: None,  # The test gives another spec itself.
    "calibration": lambda model: ["--seed", 1],
    "dtype": lambda model: ["--dtype", "bf16"],
    "weights": lambda model: flip(model / "model.safetensors"),
    "config": lambda model: tiny.configure(model, rope_theta=99) and None,
    "streams": lambda model: flip(next(STATE.glob("*/*.streams"))),
    "shard": lambda model: flip(next(STATE.glob("*/*.safetensors"))),
    "entry": lambda model: flip(next(STATE.glob("*/*.json"))),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.slow
def test_stale_or_damaged_state_is_never_used(qtool, model, change):
    stop(qtool, ["quantize", model, "--quant", GPTQ], ShardWriter, "write", 3)
    spec = {"linear:int4-awq": FEW} if change == "spec" else GPTQ
    options = CHANGES[change](model) or ()
    assert finish(qtool, ["quantize", model, "--quant", spec, *options]) == [0, 1]


KILLED = """
import os, sys
from qtool.cli import main
from qtool.quantize.resume import Journal
method, calls = getattr(Journal, sys.argv[1]), iter(range(1, 99))
def killing(*given):
    return os.kill(os.getpid(), 9) if next(calls) == int(sys.argv[2]) else method(*given)
setattr(Journal, sys.argv[1], killing)
main(sys.argv[3:])
"""


@pytest.mark.thorough
def test_sigkill_again_and_again(qtool, model):
    arguments = ["quantize", str(model), "--quant", json.dumps(GPTQ), "--threads", "1"]
    for point in (["record", "2"], ["_clear", "2"], ["_write", "1"]):
        command = [sys.executable, "-c", KILLED, *point, *arguments, "-o", "out"]
        assert subprocess.run(command, capture_output=True, env=os.environ).returncode == -signal.SIGKILL
        assert not Path("out").exists()
    assert finish(qtool, arguments) == [1]
