"""Calibration tokens in batches, which shrink, leave the GPU, and go to disk as memory demands."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal

import torch
from torch import Tensor

from qtool.errors import UnavailableError
from qtool.numerics.weight import Weight, dense
from qtool.system.memory import Spill

log = logging.getLogger(__name__)

_HOST = torch.device("cpu")
_RESIDENT_BYTES = 2 << 30  # beyond this, streams would take the room that a large layer's solve needs
_HOST_BYTES = 1 << 29  # and beyond this they lie on disk


@dataclass
class Batch:
    """Sequences end to end, with no padding: `x` through the float model, `z` through the quantized one."""

    lengths: list[int]
    x: Tensor
    z: Tensor
    mixed: Tensor | None = None  # the out_proj linear's input, where it is kept between passes

    def halves(self) -> list["Batch"]:
        if not (count := len(self.lengths) // 2):
            return [self]
        cut = sum(self.lengths[:count])
        return [
            Batch(lengths, self.x[rows], self.z[rows], None if self.mixed is None else self.mixed[rows])
            for lengths, rows in (
                (self.lengths[:count], slice(cut)),
                (self.lengths[count:], slice(cut, None)),
            )
        ]


def _group(sequences: Sequence[list[int]], tokens: int) -> Iterator[list[list[int]]]:
    batch: list[list[int]] = []
    for sequence in sequences:
        if batch and sum(map(len, batch)) + len(sequence) > tokens:
            yield batch
            batch = []
        batch.append(sequence)
    yield batch


def free_bytes(device: torch.device) -> float:
    if device.type not in ("cuda", "xpu"):
        return math.inf
    gpu = getattr(torch, device.type)
    return gpu.mem_get_info(device)[0] + gpu.memory_reserved(device) - gpu.memory_allocated(device)


def place(size: int, device: torch.device, offload: bool) -> Literal["device", "host", "disk"]:
    """Where streams of so many bytes lie."""
    if device != _HOST and not offload and size <= min(_RESIDENT_BYTES, free_bytes(device) / 8):
        return "device"
    return "disk" if size > _HOST_BYTES or (offload and device == _HOST) else "host"


class ActivationStore:
    def __init__(
        self,
        embeddings: tuple[Weight, Weight],
        sequences: Sequence[list[int]],
        size: int,
        device: torch.device,
        gain: float = 1.0,
        scratch: Path | None = None,
        offload: bool = False,
    ) -> None:
        """`embeddings` are the float one and the one that is stored. `scratch` is a folder to spill into."""
        where = place(total := 8 * sum(map(len, sequences)) * embeddings[0].shape[1], device, offload)
        self.device, self.home, self._batches = device, device if where == "device" else _HOST, []
        self._spill = Spill(total, scratch) if where == "disk" else None
        if self._spill:
            log.info("The calibration activations lie on disk, and are read in batches.")
        elif self.home != device:
            log.info("The calibration activations stay in the host's memory, and visit the GPU in batches.")
        for batch in _group(sequences, size * max(map(len, sequences))):
            ids = torch.tensor([token for sequence in batch for token in sequence], device=device)
            x, z = (dense(embedding[ids]).mul_(gain).to(self.home) for embedding in embeddings)
            x, z = map(self._spill.put, (x, z)) if self._spill else (x, z)
            self._batches.append(Batch([len(sequence) for sequence in batch], x, z))

    def _streams(self) -> Iterator[Tensor]:
        """In an order that does not depend on the batches' sizes."""
        for stream in (*(batch.x for batch in self._batches), *(batch.z for batch in self._batches)):
            yield stream
            self._rest()

    def save(self, file: IO[bytes]) -> None:
        for stream in self._streams():
            file.write(stream.cpu().numpy().data)

    def load(self, file: Any) -> None:
        for stream in self._streams():
            file.readinto((values := torch.empty(stream.shape)).numpy().data)
            stream.copy_(values)

    def _rest(self) -> None:
        if self._spill:
            self._spill.rest()

    def each(self, step: Callable[[Batch], object]) -> None:
        """A step that runs out of memory is run again, so it must allocate before it changes anything."""
        done = 0
        while done < len(self._batches):
            try:
                step(self._batches[done])
                self._rest()
                done += 1
                continue
            except torch.OutOfMemoryError:
                pass  # its traceback holds the step's tensors, so room is made outside
            done = self._make_room(done)

    def _make_room(self, failed: int) -> int:
        """Returns where the failed batch now lies."""
        if (count := len(self._batches[failed].lengths)) > 1:
            log.warning("The GPU ran out of memory, so the batch is halved, to %d.", -(-count // 2))
            halves = [batch.halves() for batch in self._batches]
            self._batches = [half for pair in halves for half in pair]
            return sum(map(len, halves[:failed]))
        if self.home == _HOST:
            raise UnavailableError(
                f"The GPU has no room for one sequence of {self._batches[failed].lengths[0]} tokens. "
                "Lower calibration_seq_length in the spec, or pass --device cpu."
            )
        self._leave()
        return failed

    def leave_room(self, size: int) -> None:
        """Before work of this many bytes that cannot be run again."""
        if self.home != _HOST and free_bytes(self.device) < size:
            self._leave()

    def _leave(self) -> None:
        log.warning("The GPU is short of memory, so the calibration activations move to the host.")
        self.home = _HOST
        for batch in self._batches:
            batch.x, batch.z = batch.x.cpu(), batch.z.cpu()
            batch.mixed = None if batch.mixed is None else batch.mixed.cpu()
