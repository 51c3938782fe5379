"""One recorded step as a CUDA graph, which Python replays. csrc/loaded_plan.h does this in an artifact."""

from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from qtool.kernels.gpu import driver
from qtool.kernels.gpu.driver import Binary
from qtool.kernels.gpu.launch import Launch
from qtool.kernels.gpu.sampling_ops import Draw
from qtool.models.step import Span
from qtool.runtime.replay.activations import with_memory
from qtool.runtime.replay.inputs import InputLayout
from qtool.runtime.replay.recording import Program
from qtool.runtime.replay.transfers import upload

Binaries = dict[Hashable, Binary]
"""Compiled kernels, by their launches' `compilation_key`."""


def _compile_missing(launches: Sequence[Launch], binaries: Binaries, device: torch.device) -> None:
    capability = driver.capability(device)
    distinct = {launch.compilation_key(): launch for launch in launches}
    missing = {key: launch for key, launch in distinct.items() if key not in binaries}
    with ThreadPoolExecutor() as pool:
        compiled = pool.map(lambda launch: launch.compile(capability), missing.values())
        binaries.update(zip(missing, compiled, strict=True))
    for key in missing:
        driver.load(binaries[key], device)  # Loading a kernel may not be possible during a capture.


def _capture_by_driver(program: Program, device: torch.device, binaries: Binaries) -> driver.Graph:
    overlapping = program.overlapping_launches()
    _compile_missing(program.launches, binaries, device)

    def enqueue() -> None:
        for operation in program.operations:
            if not isinstance(operation, Launch):
                operation.run()
                continue
            driver.launch(
                binaries[operation.compilation_key()],
                grid=operation.grid_3d,
                arguments=operation.binary_arguments(),
                device=device,
                dependent=operation in overlapping,
            )

    return driver.Graph(enqueue, device)


def _capture_by_torch(program: Program) -> torch.cuda.CUDAGraph:
    """AMD's GPUs lack NVIDIA's driver, so Triton launches the program's kernels there."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
        for operation in program.operations:
            operation.run()
    return graph


class StepGraph:
    """It has memory of its own, so the tensors of `program` keep their values until its next replay."""

    def __init__(
        self, program: Program, layout: InputLayout, *, device: torch.device, binaries: Binaries
    ) -> None:
        self.layout = layout
        self.program = with_memory(program, device)
        self.replays = 0
        self._device = device
        self._graph: driver.Graph | torch.cuda.CUDAGraph
        with torch.accelerator.device_index(device.index):
            if torch.version.hip:
                self._graph = _capture_by_torch(self.program)
            else:
                self._graph = _capture_by_driver(self.program, device, binaries)

    def replay(self, spans: Sequence[Span], draws: Sequence[Draw] = (), *, follows: bool = False) -> None:
        """Queue a step. One that `follows` runs the tokens that the last replay drew, and not its own ids."""
        self.replays += 1
        first = self.layout.shape.tokens if follows else 0
        with torch.accelerator.device_index(self._device.index):
            upload(self.layout.numbers(spans, draws)[first:], self.program.inputs[first:])
            self._graph.replay()

    def close(self) -> None:
        self._graph.reset()
