"""One block's passes over the streams.

For each stage, both streams run as far as that stage's input. A branch whose linears are all solved is
recorded, so that later stages need not run it again.
"""

from collections.abc import Sequence
from itertools import islice

import torch

from qtool.formats.stored import ALL
from qtool.models.linears import InputGroup, LinearInfo
from qtool.quantize.calibration.input_statistics import Inputs
from qtool.quantize.calibration.preview import capped_importance, previewed
from qtool.quantize.solver import Weights
from qtool.quantize.sources.partial_forward import stacked_matrix
from qtool.quantize.sources.transformers.experiments import BlockExperiments
from qtool.quantize.sources.transformers.passes import BlockWeights
from qtool.quantize.sources.transformers.tokens import CalibrationTokens


class Block:
    """One block while it is quantized.

    `originals` has its floats as they were read, and `current` its weights as they stand. The experts' floats
    are read as they are needed, and only those of the batch that is being solved are in `current`.
    """

    def __init__(self, source: CalibrationTokens, index: int) -> None:
        self.source = source
        self.solver = source.solver
        self.index = index
        self.path = source.model.probe.blocks[index]
        self.stages = source.model.stages[index]
        self.experiments = BlockExperiments(source.model, index)
        self.names = list(source.model.outline.blocks[index].tensors)
        self.originals: Weights = {
            name: self.solver.read(name, ALL)
            for name in self.names
            if name.removesuffix(".weight") not in source.in_experts
        }
        self.current = dict(self.originals)

    def solve(self, position: int) -> None:
        """Solve a stage that has no experts."""
        stage = self.stages[position]
        self.fold_early(position)
        if self.solver.needs_inputs(stage.group):
            group = self.with_producer(stage.group, position)
            self.solver.solve(group, self.current, self._inputs(group, position))
        else:
            self.solver.solve(stage.group, self.current)

    def fold_early(self, position: int) -> None:
        """Fold later stages' channel scales into this stage's linears, if solving them rules that out."""
        solver = self.solver
        modules = self.stages[position].group.rows_by_module
        if all(map(solver.divides_rows, modules)):
            return
        for later, stage in enumerate(self.stages[position + 1 :], position + 1):
            # Linears that share their input with experts go without, since the experts are not in memory.
            if stage.experts or not solver.needs_inputs(stage.group):
                continue
            group = self.with_producer(stage.group, later)
            if group.producer in modules and solver.folds_early(group):
                changed = solver.fold_early(group, self.current, self._preview(group, stage.entry))
                self.current |= changed
                self.originals |= changed

    def finish(self) -> Weights:
        """Move both streams past the block, and return its tensors."""
        source = self.source
        earlier = source.model.probe.blocks[: self.index]
        source.float_stream.advance(self.floats(), self.path, earlier=earlier, keeps_all=source.keeps_all)
        self.originals = {}
        source.quantized_stream.advance(
            self.quantized(), self.path, earlier=earlier, keeps_all=source.keeps_all
        )
        return {name: self.current[name] for name in self.names}

    def floats(self) -> BlockWeights:
        return self.source.pass_on(self.originals, self.source.stored)

    def quantized(self) -> BlockWeights:
        return self.source.pass_on(self.current, self.source.embedded)

    def finished_before(self, position: int) -> set[str]:
        """Return the modules whose outputs are final once the stages before this one are solved."""
        if position == len(self.stages):
            return {self.path}
        unfinished = {path for stage in self.stages[position:] for path in stage.branches}
        finished: set[str] = set()
        for stage in self.stages[:position]:
            if stage.branches & unfinished:
                continue
            finished |= stage.branches
        return finished

    def with_producer(self, group: InputGroup, position: int) -> InputGroup:
        """Return the group with its producer. A linear in a recorded branch is none, as it may not change."""
        finished = self.finished_before(position)
        earlier: Sequence[LinearInfo] = [
            linear
            for stage in self.stages[:position]
            if not stage.branches & finished
            for linear in stage.group.linears
        ]
        return self.experiments.with_producer(group, earlier)

    def _preview(self, group: InputGroup, entry: str) -> Inputs:
        """Return the group's inputs in the float model, on the first few sequences."""
        source = self.source
        statistics = source.statistics(group)
        watches = source.float_stream.watch(self.floats(), entry, producer=f"{group.producer}.weight")
        peaks = []
        for seen in islice(watches, previewed(source.sequences, source.process_group.size)):
            x = seen.arguments[0]
            statistics.add(None, x, importance=capped_importance(x))
            peaks.append(seen.producer_peak)
        return source.finish(statistics, peaks)

    def _inputs(self, group: InputGroup, position: int) -> Inputs:
        source = self.source
        entry = self.stages[position].entry
        reader = None
        if len(group.linears) == 1 and self.solver.needs_gram(group):
            reader = self.experiments.stream_reader(entry)
        weight = stacked_matrix(group, self.current, torch.float32) if reader else None
        statistics = source.statistics(group, weight)
        producer = f"{group.producer}.weight" if group.producer and not group.producer_is_norm else ""
        producer_peak = source.gather(
            statistics,
            # The float weights never change, so this pass can finish that stream's branch.
            source.float_stream.watch(
                self.floats(), entry, reader=reader, record=self.finished_before(position + 1)
            ),
            source.quantized_stream.watch(
                self.quantized(),
                entry,
                reader=reader,
                silenced=True,
                producer=producer,
                record=self.finished_before(position),
            ),
            reader,
            makes_keys=position == 0 and not reader,  # Nearly every block begins with its attention.
        )
        return source.finish(statistics, [producer_peak])
