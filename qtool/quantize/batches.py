"""Calibration tokens in batches, which shrink and then leave the GPU when its memory runs out."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qtool.errors import UnavailableError
from qtool.weight import Weight, dense

log = logging.getLogger(__name__)

_HOST = torch.device("cpu")
_RESIDENT_BYTES = 2 << 30  # beyond this, streams would take the room that a large layer's solve needs


@dataclass
class Batch:
    """Sequences end to end, with no padding: `x` through the float model, `z` through the quantized one."""

    lengths: list[int]
    x: Tensor
    z: Tensor
    mixed: Tensor | None = None  # the outward linear's input, where it is kept between passes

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


def _free_bytes(device: torch.device) -> float:
    if device.type not in ("cuda", "xpu"):
        return math.inf
    gpu = getattr(torch, device.type)
    return gpu.mem_get_info(device)[0] + gpu.memory_reserved(device) - gpu.memory_allocated(device)


class Batches:
    def __init__(
        self,
        embeddings: tuple[Weight, Weight],
        sequences: Sequence[list[int]],
        size: int,
        device: torch.device,
        gain: float = 1.0,
    ) -> None:
        """`embeddings` are the float one and the one that is stored."""
        self.device, self.home, self._batches = device, device, []
        room = min(_RESIDENT_BYTES, _free_bytes(device) / 8)
        if device != _HOST and 8 * sum(map(len, sequences)) * embeddings[0].shape[1] > room:
            log.info("The calibration activations stay in the host's memory, and visit the GPU in batches.")
            self.home = _HOST
        for batch in _group(sequences, size * max(map(len, sequences))):
            ids = torch.tensor([token for sequence in batch for token in sequence], device=device)
            x, z = (dense(embedding[ids]).mul_(gain).to(self.home) for embedding in embeddings)
            self._batches.append(Batch([len(sequence) for sequence in batch], x, z))

    def each(self, step: Callable[[Batch], object]) -> None:
        """A step that runs out of memory is run again, so it must allocate before it changes anything."""
        done = 0
        while done < len(self._batches):
            try:
                step(self._batches[done])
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
        if self.home != _HOST and _free_bytes(self.device) < size:
            self._leave()

    def _leave(self) -> None:
        log.warning("The GPU is short of memory, so the calibration activations move to the host.")
        self.home = _HOST
        for batch in self._batches:
            batch.x, batch.z = batch.x.cpu(), batch.z.cpu()
            batch.mixed = None if batch.mixed is None else batch.mixed.cpu()
