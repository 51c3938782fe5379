"""Calibration activations, in batches that shrink, leave the GPU and go to disk as memory demands."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal

import torch
from torch import Tensor

from qtool.errors import UnavailableError, option
from qtool.numerics.weight import Weight, dense
from qtool.system.memory import Spill

log = logging.getLogger(__name__)

_HOST = torch.device("cpu")
# On a GPU, streams may take this share of the free memory. The estimate adds a block's work to them, and has
# them offloaded if the sum is over the card's memory or the user's cap.
_RESIDENT_SHARE = 1 / 2
_HOST_BYTES = 1 << 29  # Streams that are larger lie on disk.


@dataclass
class Batch:
    """Sequences end to end, with no padding, as two residual streams of shape [tokens, hidden]."""

    lengths: list[int]
    float_stream: Tensor
    """The stream of the float model."""
    quantized_stream: Tensor
    """The stream of the model as it has been quantized so far."""
    out_proj_input: Tensor | None = None
    """The input of the mixer's output group, if it is kept until the quantized stream moves on."""

    def halves(self) -> list["Batch"]:
        """Return two batches with half of the sequences each, or this one if it has only one sequence."""
        count = len(self.lengths) // 2
        if count == 0:
            return [self]
        tokens = sum(self.lengths[:count])
        return [
            self._part(self.lengths[:count], slice(None, tokens)),
            self._part(self.lengths[count:], slice(tokens, None)),
        ]

    def _part(self, lengths: list[int], rows: slice) -> "Batch":
        out_proj_input = None if self.out_proj_input is None else self.out_proj_input[rows]
        return Batch(
            lengths,
            float_stream=self.float_stream[rows],
            quantized_stream=self.quantized_stream[rows],
            out_proj_input=out_proj_input,
        )


def stream_bytes(tokens: int, hidden: int) -> int:
    """Return the bytes of both streams."""
    return 2 * torch.float32.itemsize * tokens * hidden


def free_bytes(device: torch.device) -> float:
    """Return the memory that torch could still allocate on a GPU, and infinity for any other device."""
    if device.type not in ("cuda", "xpu"):
        return math.inf
    gpu = getattr(torch, device.type)
    free, _ = gpu.mem_get_info(device)
    return free + gpu.memory_reserved(device) - gpu.memory_allocated(device)


def place(size: int, device: torch.device, offload: bool) -> Literal["device", "host", "disk"]:
    """Return where streams of `size` bytes lie."""
    if device != _HOST and not offload and size <= _RESIDENT_SHARE * free_bytes(device):
        return "device"
    if size > _HOST_BYTES or (offload and device == _HOST):
        return "disk"
    return "host"


class ActivationStore:
    def __init__(
        self,
        embeddings: tuple[Weight, Weight],
        sequences: Sequence[list[int]],
        batch_size: int,
        device: torch.device,
        *,
        embedding_scale: float = 1.0,
        scratch: Path | None = None,
        offload: bool = False,
    ) -> None:
        """`embeddings` are the float one and the one that is stored. `scratch` is a folder to spill into."""
        float_embedding, stored_embedding = embeddings
        size = stream_bytes(sum(map(len, sequences)), hidden=float_embedding.shape[1])
        where = place(size, device, offload)
        self.device = device
        self.home = device if where == "device" else _HOST  # The batches lie here between steps.
        self._size = size
        self._scratch = scratch
        self._spill = Spill(size, scratch) if where == "disk" else None
        if self._spill:
            log.info("The calibration activations lie on disk, and are read in batches.")
        elif self.home != device:
            log.info("The calibration activations stay in the host's memory, and visit the GPU in batches.")

        def embed(embedding: Weight, ids: Tensor) -> Tensor:
            return self._at_home(dense(embedding[ids]).mul_(embedding_scale))

        self._batches = []
        for batch in _batched(sequences, most_tokens=batch_size * max(map(len, sequences))):
            ids = torch.tensor([token for sequence in batch for token in sequence], device=device)
            lengths = [len(sequence) for sequence in batch]
            self._batches.append(
                Batch(
                    lengths,
                    float_stream=embed(float_embedding, ids),
                    quantized_stream=embed(stored_embedding, ids),
                )
            )

    def each(self, step: Callable[[Batch], object]) -> None:
        """Run `step` on every batch.

        A step that runs out of memory is run again, so it must allocate before it changes anything.
        """
        done = 0
        while done < len(self._batches):
            # The error's traceback holds the step's tensors, so room is made only after the handler.
            try:
                step(self._batches[done])
                has_failed = False
            except torch.OutOfMemoryError:
                has_failed = True
            if has_failed:
                done = self._make_room(done)
            else:
                self._release_pages()
                done += 1

    def leave_room(self, size: int) -> None:
        """Make sure that the GPU has `size` bytes free, before work that cannot be run again."""
        if self.home != _HOST and free_bytes(self.device) < size:
            self._move_to_host()

    def save(self, file: IO[bytes]) -> None:
        for stream in self._streams():
            file.write(stream.cpu().numpy().data)

    def load(self, file: Any) -> None:
        for stream in self._streams():
            values = torch.empty(stream.shape)
            file.readinto(values.numpy().data)
            stream.copy_(values)

    def _streams(self) -> Iterator[Tensor]:
        """Yield the float stream and then the quantized one, so that the batches' sizes do not matter."""
        float_parts = [batch.float_stream for batch in self._batches]
        quantized_parts = [batch.quantized_stream for batch in self._batches]
        for stream in float_parts + quantized_parts:
            yield stream
            self._release_pages()

    def _at_home(self, stream: Tensor) -> Tensor:
        stream = stream.to(self.home)
        return self._spill.put(stream) if self._spill else stream

    def _release_pages(self) -> None:
        """Let go of the memory that batches on disk took while they were used."""
        if self._spill:
            self._spill.evict()

    def _make_room(self, failed: int) -> int:
        """Halve the batches, or else move them to the host. Return the new index of the failed one."""
        lengths = self._batches[failed].lengths
        if len(lengths) > 1:
            log.warning(
                "The GPU ran out of memory, so the batch is halved, to %d.", math.ceil(len(lengths) / 2)
            )
            halves = [batch.halves() for batch in self._batches]
            self._batches = [half for pair in halves for half in pair]
            return sum(map(len, halves[:failed]))
        if self.home == _HOST:
            raise UnavailableError(
                f"The GPU has no room for one sequence of {lengths[0]} tokens. "
                f"Lower calibration_seq_length in the spec, or pass {option('device', 'cpu')}."
            )
        self._move_to_host()
        return failed

    def _move_to_host(self) -> None:
        log.warning("The GPU is short of memory, so the calibration activations move to the host.")
        self.home = _HOST
        if place(self._size, _HOST, offload=False) == "disk":
            self._spill = Spill(self._size, self._scratch)
        for batch in self._batches:
            batch.float_stream = self._at_home(batch.float_stream)
            batch.quantized_stream = self._at_home(batch.quantized_stream)
            batch.out_proj_input = None if batch.out_proj_input is None else batch.out_proj_input.cpu()


def _batched(sequences: Sequence[list[int]], most_tokens: int) -> Iterator[list[list[int]]]:
    """Yield runs of sequences, each with as many as fit in `most_tokens`."""
    batch: list[list[int]] = []
    for sequence in sequences:
        if batch and sum(map(len, batch)) + len(sequence) > most_tokens:
            yield batch
            batch = []
        batch.append(sequence)
    yield batch
