"""Ranks that run the GPU's kernels and graphs on the stand-in driver. Running this module starts one.

gloo plays NCCL. As there, a collective inside a graph waits for a dead rank until it is aborted, and then
leaves wrong numbers without an error.
"""

import os
import sys
import threading
import time

import pytest

from qtool.api.rank_tasks import TASKS
from qtool.distributed import launch
from qtool.distributed.process_group import DistributedGroup
from qtool.errors import UnavailableError
from qtool.models.decoder import backend_for
from qtool.runtime.runners import tensor_parallel
from tests.helpers import graphs
from tests.helpers.paths import ROOT


class Nccl:
    def __init__(self, fake):
        self.is_aborting = threading.Event()
        self.is_aborted = threading.Event()
        self._live_graphs = fake.variable("live_graphs")
        self._earlier_graphs = self._live_graphs.value

    def abort(self):
        """It returns only once the graphs that hold its collectives are gone."""
        self.is_aborting.set()
        while self._live_graphs.value > self._earlier_graphs:
            time.sleep(0.01)
        self.is_aborted.set()


def install(patch):
    """Return the stand-in for NCCL."""
    fake = graphs.prepare(patch)
    nccl = Nccl(fake)
    graphs.only_shapes(patch, (1, 1), (4, 1))
    graphs.make_launches_dependent(patch)
    patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    patch.setattr(launch, "_CHILD_MODULE", "tests.helpers.stand_in_ranks")
    run_collective = DistributedGroup._run_collective

    def run_or_capture(group, tensor, start):
        def in_graph():
            try:
                run_collective(group, tensor, start)
            except UnavailableError:
                nccl.is_aborting.wait()

        group._nccl = nccl
        if not fake.stream or not tensor.is_floating_point():
            return run_collective(group, tensor, start)
        fake.capture_function(in_graph)
        return tensor

    def gpu_backend(model, device, **options):
        return backend_for(model, device, **options | {"kind": "cuda", "self_contained": True})

    patch.setattr(DistributedGroup, "_run_collective", run_or_capture)
    patch.setattr(tensor_parallel, "backend_for", gpu_backend)
    return nccl


if __name__ == "__main__":
    install(pytest.MonkeyPatch())
    launch.serve_parent(TASKS, sys.argv[1:])
