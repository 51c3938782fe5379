"""The calibration sequences in the float model or the quantized one, as recordings of finished modules."""

import io
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import IO

import torch
from torch import Tensor

from qtool.models.transformers.forward_pass import ForwardPass
from qtool.models.transformers.nested import map_tensors, tensors_in
from qtool.models.transformers.replay import Recordings, Replay
from qtool.models.transformers.skeleton import Skeleton
from qtool.quantize.sources.transformers.passes import StreamReader, Watch
from qtool.quantize.sources.transformers.stash import Stash

_LENGTH_BYTES = 8


@dataclass
class Stream:
    """This rank's sequences in one of the two models. Each runs alone, so no state leaks between them."""

    skeleton: Skeleton
    sequences: Sequence[list[int]]
    stash: Stash
    recordings: list[Recordings] = field(init=False)

    def __post_init__(self) -> None:
        self.recordings = [{} for _ in self.sequences]

    def watch(
        self,
        weights: ForwardPass,
        entry: str,
        *,
        reader: StreamReader | None = None,
        silenced: bool = False,
        producer: str = "",
        record: Collection[str] = (),
    ) -> Iterator[Watch]:
        """Yield what a `Watch` saw of each sequence. Those modules in `record` that finish are recorded."""
        for sequence, recordings in zip(self.sequences, self.recordings, strict=True):
            watch = Watch(
                weights, recordings, device=self.skeleton.device, record=record, keep=self.stash.put
            )
            self._run(sequence, watch.aim(entry, reader, silenced=silenced, producer=producer))
            yield watch

    def advance(self, weights: ForwardPass, block: str, *, earlier: Sequence[str], keeps_all: bool) -> None:
        """Move past a block. Unless `keeps_all`, forget the outputs of the `earlier` blocks."""
        for sequence, recordings in zip(self.sequences, self.recordings, strict=True):
            if block not in recordings:
                replay = Replay(
                    weights,
                    recordings,
                    device=self.skeleton.device,
                    record=[block],
                    until=block,
                    keep=self.stash.put,
                )
                self._run(sequence, replay)
            for path in recordings.keys() - {*earlier, block}:
                del recordings[path]
            if earlier and not keeps_all:
                recordings[earlier[-1]] = recordings[earlier[-1]].without_output()

    def save(self, file: IO[bytes]) -> None:
        for recordings in self.recordings:
            # A copy leaves out the rest of the file in which a tensor may lie.
            write_tensors(
                {path: tensors_in(map_tensors(torch.clone, each)) for path, each in recordings.items()}, file
            )
            self.stash.release_pages()

    def load(self, file: IO[bytes], like: Recordings) -> None:
        """Read what `save` wrote, which is only tensors. `like` has recordings of the same structure."""
        for recordings in self.recordings:
            for path, tensors in read_tensors(file).items():
                kept = [tensor if tensor.is_meta else self.stash.put(tensor) for tensor in tensors]
                recordings[path] = map_tensors(lambda _, kept=kept: kept.pop(0), like[path])  # type: ignore[misc]
            self.stash.release_pages()

    def _run(self, sequence: list[int], forward_pass: ForwardPass) -> None:
        self.skeleton.run(torch.tensor([sequence]), forward_pass)
        self.stash.release_pages()


def write_tensors(tensors: dict[str, list[Tensor]], file: IO[bytes]) -> None:
    buffer = io.BytesIO()
    torch.save(tensors, buffer)
    file.write(buffer.tell().to_bytes(_LENGTH_BYTES))
    file.write(buffer.getbuffer())


def read_tensors(file: IO[bytes]) -> dict[str, list[Tensor]]:
    length = int.from_bytes(file.read(_LENGTH_BYTES))
    return torch.load(io.BytesIO(file.read(length)), weights_only=True)
