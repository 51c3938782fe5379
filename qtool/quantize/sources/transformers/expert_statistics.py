"""The statistics on which one expert is solved: a blend of its own tokens and everyone's.

The float and the quantized model do not always choose the same experts. An expert's *own* tokens are those
that the float model sends it, taken from both streams, and each counts by its gate. Alone they are too few
to estimate a Hessian well, and there may be none. So the *common* tokens, which are all the tokens wherever
they were sent, are added at one small weight each. The blend does better than either part on other text.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from qtool.models.linears import InputGroup
from qtool.quantize.calibration.input_statistics import Inputs, StreamTarget
from qtool.quantize.calibration.preview import capped_importance
from qtool.quantize.solver import Weights
from qtool.quantize.sources.partial_forward import stacked_matrix
from qtool.quantize.sources.transformers.passes import StreamReader
from qtool.quantize.sources.transformers.routing import ExpertRunner, Routed, padded_batches

_COMMON_SHARE = 2.0  # The common tokens together count this many times as much as an average expert's own.
# Each expert must run on the common tokens to get its down projection's input, so that takes only a sample.
_COMMON_SAMPLE = 2048
_TINY = 1e-12


@dataclass(frozen=True)
class _Batch:
    """Some of the tokens that calibrate an expert."""

    rows: Tensor
    gates: Tensor
    """[rows, 1]. The gate is zero for a token that the router did not send."""
    importance: Tensor
    """[rows, 1], which multiplies each token's error."""


@dataclass(frozen=True)
class ExpertStatistics:
    runner: ExpertRunner
    floats: Routed
    quantized: Routed
    float_output: Tensor
    """The sum of the float experts' outputs."""
    common_inputs: Inputs | None
    """The statistics of the experts' input over all the tokens."""
    reader: StreamReader | None
    channel_scales: Tensor | None
    """These divide the quantized experts' input. They were folded after `quantized` was gathered."""

    def of_in_proj(self, expert: int, group: InputGroup) -> Inputs:
        source = self.runner.source
        statistics = source.statistics(group)
        for batch in self._batches(expert, common_count=0):
            x = self._scaled(self.floats, batch)
            z = self._scaled(self.quantized, batch)
            statistics.add(x, z, importance=batch.importance)
        inputs = statistics.finish(source.process_group)

        common = self.common_inputs
        assert common
        inputs.peak = common.peak
        if statistics.needs_gram:
            inputs.gram.add_(common.gram, alpha=self._common_weight)
            inputs.correlation.add_(common.correlation, alpha=self._common_weight)
        return inputs

    def of_out_proj(
        self, expert: int, group: InputGroup, *, originals: Weights, current: Weights, up: str
    ) -> Inputs:
        """`originals` has the expert's floats. In `current`, its gate_proj and `up` are solved."""
        runner = self.runner
        source = runner.source
        entry = f"{group.linears[0].name}.weight"
        float_weights = source.pass_on(originals, source.stored).for_one_expert()
        current_weights = source.pass_on(current, source.stored).for_one_expert()
        weight = stacked_matrix(group, originals, torch.float32) if self.reader else None
        statistics = source.statistics(group, weight)
        peaks = []
        for batch in self._batches(expert, common_count=min(_COMMON_SAMPLE, len(self.floats.x))):
            x = self.floats.x[batch.rows].to(runner.device)
            z = self._scaled(self.quantized, batch)
            inner_x = runner.watch(expert, x, float_weights, entry=entry).arguments[0]
            seen = runner.watch(expert, z, current_weights, entry=entry, producer=f"{up}.weight")
            target = self._target(batch, float_weights.linear(entry, inner_x)) if self.reader else None
            statistics.add(inner_x, seen.arguments[0], target, importance=batch.importance)
            peaks.append(seen.producer_peak)
        return source.finish(statistics, peaks)

    def preview(self, expert: int, group: InputGroup, originals: Weights) -> Inputs:
        """Return the inputs of an expert's down projection in the float model."""
        runner = self.runner
        source = runner.source
        entry = f"{group.linears[0].name}.weight"
        weights = source.pass_on(originals, source.stored).for_one_expert()
        statistics = source.statistics(group)
        peaks = []
        for batch in self._batches(expert, common_count=min(_COMMON_SAMPLE, len(self.floats.x))):
            x = self.floats.x[batch.rows].to(runner.device)
            seen = runner.watch(expert, x, weights, entry=entry, producer=f"{group.producer}.weight")
            inner = seen.arguments[0]
            statistics.add(None, inner, importance=batch.importance * capped_importance(inner))
            peaks.append(seen.producer_peak)
        return source.finish(statistics, peaks)

    @cached_property
    def _common_weight(self) -> float:
        """What multiplies each common token's squared error. Every rank has the same."""
        source = self.runner.source
        gates = self.floats.gates
        sums = torch.tensor([float(gates.square().sum()), len(gates)], device=source.device)
        squared_gates, count = source.process_group.all_reduce_sum(sums).tolist()
        return _COMMON_SHARE * squared_gates / self.runner.experts.count / count

    def _batches(self, expert: int, *, common_count: int) -> Iterator[_Batch]:
        """Yield the expert's own tokens, and an evenly spaced sample that stands for the common ones."""
        source = self.runner.source
        rows, gates = self.floats.tokens_of(expert)
        importance = gates
        if common_count:
            count = len(self.floats.x)
            common_rows = torch.linspace(0, count - 1, common_count, dtype=torch.float64).round().long()
            common_importance = math.sqrt(self._common_weight * count / common_count)
            rows = torch.cat([rows, common_rows])
            gates = F.pad(gates, (0, 0, 0, common_count))
            importance = F.pad(importance, (0, 0, 0, common_count), value=common_importance)
        for batch in padded_batches([rows, gates, importance.to(source.device)], source.batch_tokens):
            yield _Batch(*batch)
            source.stash.release_pages()

    def _scaled(self, routed: Routed, batch: _Batch) -> Tensor:
        x = routed.x[batch.rows].to(self.runner.device)
        return x if self.channel_scales is None else x.div_(self.channel_scales)

    def _target(self, batch: _Batch, float_output: Tensor) -> StreamTarget:
        """A token's experts share its stream's error in the way that moves them least: by g / sum(g^2)."""
        assert self.reader and self.floats.stream is not None and self.quantized.stream is not None
        rows = batch.rows
        shares = batch.gates / self.floats.gates[rows].square().sum(1, keepdim=True).clamp(min=_TINY)
        float_stream = self.floats.stream[rows]
        stream_error = (float_stream - self.quantized.stream[rows]).mul_(shares / self.reader.scale)
        weigh_by = float_stream.add_(self.float_output[rows], alpha=self.reader.scale)
        device = self.runner.device
        return StreamTarget(stream_error.to(device), float_output=float_output, weigh_by=weigh_by.to(device))
