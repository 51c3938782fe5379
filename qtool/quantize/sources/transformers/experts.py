"""Calibrating a block's experts, one after another, on the tokens that its router sends to each.

The float and the quantized model do not always choose the same experts. An expert's statistics come from the
tokens that the float model sends it, taken from both streams, and each counts by its gate. A few other tokens
are added at a small weight, so that even an expert that the text never reaches is calibrated.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qtool.formats.stored import ALL
from qtool.models.linears import InputGroup
from qtool.models.transformers.replay import Recording
from qtool.quantize.calibration.input_statistics import Inputs, StreamTarget
from qtool.quantize.solver import Weights
from qtool.quantize.sources.partial_forward import stacked_matrix
from qtool.quantize.sources.transformers.block import Block
from qtool.quantize.sources.transformers.passes import BlockWeights, StreamReader, Watch
from qtool.quantize.sources.transformers.streams import Stream

_OTHER_TOKENS = 256
_OTHER_SHARE = 0.1  # The other tokens together count as this share of an average expert's own.


@dataclass(frozen=True)
class _Routed:
    """What the experts are given in one stream, with a row for each of this rank's tokens."""

    x: Tensor
    indices: Tensor
    gates: Tensor
    stream: Tensor | None
    """What the experts' output is added to."""

    def tokens_of(self, expert: int) -> tuple[Tensor, Tensor]:
        """Return the rows that are sent to an expert, and their gates as [rows, 1]."""
        rows, places = (self.indices == expert).nonzero(as_tuple=True)
        return rows, self.gates[rows, places, None]


class ExpertsStage:
    def __init__(self, block: Block, position: int) -> None:
        self.block = block
        self.position = position
        self.tokens = block.tokens
        self.solver = block.solver
        self.device = block.tokens.device
        self.stage = block.stages[position]
        assert self.stage.experts
        self.experts = self.stage.experts
        self.groups = [self.experts.groups(expert, block.index) for expert in range(self.experts.count)]

    def solve(self) -> None:
        block = self.block
        tokens = self.tokens
        reader = block.experiments.stream_reader(self.stage.entry)
        routed_linears = [linear for in_group, _ in self.groups for linear in in_group.linears]
        readers = replace(self.stage.group, linears=(*self.stage.group.linears, *routed_linears))
        readers = block.with_producer(readers, self.position)

        floats = self._gather(tokens.float_stream, block.floats(), reader)
        quantized = self._gather(tokens.quantized_stream, block.quantized(), reader)
        float_output = self._outputs(floats, block.floats())
        self._record(tokens.float_stream, float_output)

        channel_scales = None
        inputs = None
        if self.solver.needs_inputs(readers):
            inputs = self._all_token_inputs(readers, floats, quantized)
            channel_scales = self.solver.fold_channel_scales(readers, block.current, inputs)
        if self.stage.group.linears:
            self.solver.solve_scaled(self.stage.group, block.current, inputs, channel_scales)

        folds_into_up = self._folds_into_up()
        for expert in range(self.experts.count):
            self._solve_expert(
                expert,
                floats,
                quantized,
                float_output=float_output,
                reader=reader,
                channel_scales=channel_scales,
                folds_into_up=folds_into_up,
            )
        self._record(tokens.quantized_stream, self._outputs(quantized, block.quantized(), channel_scales))

    def _gather(self, stream: Stream, weights: BlockWeights, reader: StreamReader | None) -> _Routed:
        count = sum(map(len, stream.sequences))
        record = self.block.finished_before(self.position)
        columns: list[Tensor] = []
        start = 0
        for seen in stream.watch(weights, self.stage.entry, reader=reader, silenced=True, record=record):
            parts = [*seen.arguments[:3], seen.stream] if reader else seen.arguments[:3]
            columns = columns or [stream.stash.zeros((count, part.shape[1]), part.dtype) for part in parts]
            for column, part in zip(columns, parts, strict=True):
                column[start : start + len(part)] = part
            start += len(parts[0])
        return _Routed(columns[0], columns[1], gates=columns[2], stream=columns[3] if reader else None)

    def _all_token_inputs(self, readers: InputGroup, floats: _Routed, quantized: _Routed) -> Inputs:
        statistics = self.tokens.statistics(readers)
        size = self.tokens.batch_tokens
        for x, z in zip(floats.x.split(size), quantized.x.split(size), strict=True):
            statistics.add(x.to(self.device), z.to(self.device))
            self.tokens.stash.release_pages()
        return statistics.finish(self.tokens.process_group)

    def _outputs(
        self, routed: _Routed, weights: BlockWeights, channel_scales: Tensor | None = None
    ) -> Tensor:
        """Return the sum of the experts' outputs for each token. Each expert's weights are read once."""
        total = self.tokens.stash.zeros((len(routed.x), self.experts.out_proj.part_shape[0]))
        for expert in routed.indices.unique().tolist():
            rows, gates = routed.tokens_of(expert)
            x = routed.x[rows].to(self.device)
            if channel_scales is not None:
                x /= channel_scales
            output = self._run(expert, x, gates, weights)
            assert output is not None
            total.index_add_(0, rows, output.cpu())
            self.tokens.stash.release_pages()
        return total

    def _run(
        self, expert: int, x: Tensor, gates: Tensor, forward_pass: BlockWeights | Watch
    ) -> Tensor | None:
        """Send all these tokens to one expert, through the model's own code."""
        skeleton = self.tokens.skeleton
        indices = torch.full((len(x), 1), expert, device=self.device)
        with skeleton.using(forward_pass):
            return skeleton.model.get_submodule(self.experts.path)(x, indices, gates.to(self.device))
        return None

    def _inner(self, expert: int, x: Tensor, weights: Weights, producer: str = "") -> Watch:
        """Run an expert as far as the input of its last linear."""
        entry = f"{self.groups[expert][1].linears[0].name}.weight"
        watch = Watch(self.tokens.pass_on(weights, self.tokens.stored), {}, device=self.device)
        self._run(expert, x, x.new_ones(len(x), 1), watch.aim(entry, None, silenced=False, producer=producer))
        return watch

    def _record(self, stream: Stream, output: Tensor) -> None:
        lengths = [len(sequence) for sequence in stream.sequences]
        for recordings, rows in zip(stream.recordings, output.split(lengths), strict=True):
            recordings[self.experts.path] = Recording(rows, {})

    def _folds_into_up(self) -> bool:
        """Tell whether an expert's up projection can absorb the channel scales of its down projection."""
        experiments = self.block.experiments
        for in_group, out_group in self.groups:
            if experiments.reached(out_group.linears[0]):
                return bool(experiments.with_producer(out_group, in_group.linears[-1:]).producer)
        return False

    def _solve_expert(
        self,
        expert: int,
        floats: _Routed,
        quantized: _Routed,
        *,
        float_output: Tensor,
        reader: StreamReader | None,
        channel_scales: Tensor | None,
        folds_into_up: bool,
    ) -> None:
        tokens = self.tokens
        current = self.block.current
        in_group, out_group = self.groups[expert]
        names = [f"{linear.name}.weight" for linear in (*in_group.linears, *out_group.linears)]
        read = {name: self.solver.read(name, ALL) for name in names}
        current |= read

        own_rows, gates = floats.tokens_of(expert)
        count = len(floats.x)
        other_rows = torch.arange(0, count, max(1, count // _OTHER_TOKENS))
        other_weight = (
            _OTHER_SHARE * floats.gates.square().sum() / self.experts.count / len(other_rows)
        ).sqrt()
        rows = torch.cat([own_rows, other_rows])
        importance = torch.cat([gates, other_weight.expand(len(other_rows), 1)]).to(self.device)
        x = floats.x[rows].to(self.device)
        z = quantized.x[rows].to(self.device)
        scaled_x = x
        if channel_scales is not None:
            scaled_x = x / channel_scales
            z /= channel_scales

        inputs = None
        if self.solver.needs_inputs(in_group):
            statistics = tokens.statistics(in_group)
            statistics.add(scaled_x, z, importance=importance)
            inputs = statistics.finish(tokens.process_group)
        self.solver.solve_scaled(in_group, current, inputs, channel_scales)

        inputs = None
        if self.solver.needs_inputs(out_group):
            up = in_group.linears[-1].name
            if folds_into_up:
                out_group = replace(out_group, producer=up)
            inner_x = self._inner(expert, x, self.block.originals | read).arguments[0]
            seen = self._inner(expert, z, current, producer=f"{up}.weight")
            weight = None
            target = None
            if reader and floats.stream is not None and quantized.stream is not None:
                weight = stacked_matrix(out_group, current, torch.float32)
                # The chosen experts share the stream's error in the way that moves them least,
                # which is by g / sum(g^2).
                shares = torch.cat([gates, torch.zeros(len(other_rows), 1)])
                shares /= floats.gates[rows].square().sum(1, keepdim=True).clamp(min=1e-12)
                stream_error = (floats.stream[rows] - quantized.stream[rows]) * (shares / reader.scale)
                target = StreamTarget(
                    stream_error.to(self.device),
                    float_output=inner_x @ weight.T,
                    weigh_by=(floats.stream[rows] + reader.scale * float_output[rows]).to(self.device),
                )
            statistics = tokens.statistics(out_group, weight)
            statistics.add(inner_x, seen.arguments[0], target, importance=importance)
            inputs = statistics.finish(tokens.process_group)
            assert seen.producer_peak is not None
            inputs.producer_peak = tokens.process_group.all_reduce_max(seen.producer_peak)
        self.solver.solve(out_group, current, inputs)
        tokens.stash.release_pages()

        routed_tokens = int(
            tokens.process_group.all_reduce_sum(torch.tensor([len(own_rows)], device=self.device))
        )
        for name in names:
            record = self.solver.records.get(name.removesuffix(".weight"))
            if record is not None:
                record["tokens"] = routed_tokens
