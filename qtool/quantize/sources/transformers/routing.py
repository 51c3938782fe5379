"""What a block's router sends to its experts, and running the experts on it, one at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qtool.models.transformers.experts import Experts
from qtool.models.transformers.forward_pass import ForwardPass
from qtool.quantize.sources.transformers.passes import BlockWeights, StreamReader, Watch
from qtool.quantize.sources.transformers.streams import Stream
from qtool.quantize.sources.transformers.tokens import CalibrationTokens

# On a CPU, torch compiles a bfloat16 product for each new shape, and keeps about a thousand of them, which
# take a gigabyte. Every expert has another number of tokens, so those are padded to a multiple of this.
_ROW_MULTIPLE = 128


def padded_batches(columns: Sequence[Tensor], size: int) -> Iterator[list[Tensor]]:
    """Yield at least one batch of these tensors' rows. Padding is zeros: the first token, with no gate."""
    for parts in zip(*(column.split(size) for column in columns), strict=True):
        count = len(parts[0])
        padding = -count % _ROW_MULTIPLE if count else _ROW_MULTIPLE
        yield [torch.cat([part, part.new_zeros(padding, *part.shape[1:])]) for part in parts]


@dataclass(frozen=True)
class Routed:
    """What the experts are given in one stream, with a row for each of this rank's tokens."""

    x: Tensor
    indices: Tensor
    gates: Tensor
    stream: Tensor | None
    """What the experts' output is added to."""

    @classmethod
    def gather(
        cls,
        stream: Stream,
        weights: BlockWeights,
        *,
        entry: str,
        reader: StreamReader | None,
        record: set[str],
    ) -> "Routed":
        """Run a stream up to the experts, and on to `reader` as if their output were zero."""
        count = sum(map(len, stream.sequences))
        columns: list[Tensor] = []
        start = 0
        for seen in stream.watch(weights, entry, reader=reader, silenced=True, record=record):
            parts = [*seen.arguments[:3], seen.stream] if reader else seen.arguments[:3]
            columns = columns or [stream.stash.zeros((count, part.shape[1]), part.dtype) for part in parts]
            for column, part in zip(columns, parts, strict=True):
                column[start : start + len(part)] = part
            start += len(parts[0])
        return cls(x=columns[0], indices=columns[1], gates=columns[2], stream=columns[3] if reader else None)

    def tokens_of(self, expert: int) -> tuple[Tensor, Tensor]:
        """Return the rows that are sent to an expert, and their gates as [rows, 1]."""
        rows, places = (self.indices == expert).nonzero(as_tuple=True)
        return rows, self.gates[rows, places, None]


class ExpertRunner:
    """Sends tokens to one expert at a time, through the model's own code."""

    def __init__(self, source: CalibrationTokens, experts: Experts) -> None:
        self.source = source
        self.experts = experts
        self.device = source.device

    def outputs(self, routed: Routed, weights: BlockWeights, channel_scales: Tensor | None = None) -> Tensor:
        """Return the sum of the experts' outputs for each token. Each expert's weights are read once."""
        total = self.source.stash.zeros((len(routed.x), self.experts.out_proj.part_shape[0]))
        size = self.source.batch_tokens
        for expert in routed.indices.unique().tolist():
            own_weights = weights.for_one_expert()
            for rows, gates in padded_batches(routed.tokens_of(expert), size):
                x = routed.x[rows].to(self.device)
                if channel_scales is not None:
                    x /= channel_scales
                output = self._run(expert, x, gates, own_weights)
                assert output is not None
                total.index_add_(0, rows, output.cpu())
                self.source.stash.release_pages()
        return total

    def watch(
        self, expert: int, x: Tensor, weights: BlockWeights, *, entry: str, producer: str = ""
    ) -> Watch:
        """Run an expert as far as the input of the linear whose weight is `entry`."""
        watch = Watch(weights, {}, device=self.device).aim(entry, None, silenced=False, producer=producer)
        self._run(expert, x, x.new_ones(len(x), 1), watch)
        return watch

    def _run(self, expert: int, x: Tensor, gates: Tensor, forward_pass: ForwardPass) -> Tensor | None:
        """Return None if the pass stops the run."""
        skeleton = self.source.skeleton
        indices = torch.full((len(x), 1), expert, device=self.device)
        with skeleton.using(forward_pass):
            return skeleton.model.get_submodule(self.experts.path)(x, indices, gates.to(self.device))
        return None
