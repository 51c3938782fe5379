"""The calibration tokens of a `TransformersModel`, and the statistics that are summed over them."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from qtool.models.config import EMBEDDING, HEAD
from qtool.models.linears import InputGroup
from qtool.models.pretrained import Pretrained
from qtool.models.transformers.forward_pass import ForwardPass
from qtool.models.transformers.model import TransformersModel
from qtool.models.transformers.stored_weights import StoredWeights
from qtool.numerics.weight import QuantizedWeight, Weight
from qtool.quantize.calibration.input_statistics import Inputs, InputStatistics, StreamTarget, sink_importance
from qtool.quantize.solver import Solver, Weights
from qtool.quantize.sources.transformers.experiments import needs_every_output
from qtool.quantize.sources.transformers.passes import BlockWeights, StreamReader, Watch
from qtool.quantize.sources.transformers.stash import Stash, held_bytes, lie_on_disk
from qtool.quantize.sources.transformers.streams import Stream, read_tensors, write_tensors
from qtool.quantize.task import Task

log = logging.getLogger(__name__)


class _EmbeddedWeights(StoredWeights):
    """The source's weights, but for the rows of a quantized embedding that the calibration tokens use."""

    ids: Tensor | None = None
    embedding: Tensor | None = None

    def rows(self, name: str, ids: Tensor) -> Tensor:
        if name != f"{EMBEDDING}.weight" or self.ids is None or self.embedding is None:
            return super().rows(name, ids)
        places = torch.searchsorted(self.ids, ids.cpu()).clamp(max=len(self.ids) - 1)
        if not torch.equal(self.ids[places], ids.cpu()):  # The model has put other ids in the tokens' place.
            return super().rows(name, ids)
        return self.embedding[places].to(self.device)


class CalibrationTokens:
    """This rank's sequences, as a float stream and a quantized one."""

    def __init__(
        self, model: Pretrained, task: Task, *, solver: Solver, device: torch.device, scratch: Path | None
    ) -> None:
        """Activations that are too large for memory go to files in the folder `scratch`."""
        assert isinstance(model, TransformersModel)
        self.model = model
        self.solver = solver
        self.device = device
        self.operand_dtype = task.operand_dtype
        self.process_group = solver.process_group
        self.keeps_all = needs_every_output(model.probe)
        self.sequences = task.sequences[self.process_group.rank :: self.process_group.size]
        self.batch_tokens = task.memory_settings.batch_size * max(map(len, self.sequences))

        tokens = sum(map(len, self.sequences))
        on_disk = lie_on_disk(held_bytes(tokens, model.outline.hidden), task)
        if on_disk:
            log.info("The calibration activations lie on disk, and are read in batches.")
        self.stash = Stash(on_disk=on_disk or self.keeps_all, folder=scratch)
        self.skeleton = model.skeleton(device)
        self.float_stream = Stream(self.skeleton, self.sequences, self.stash)
        self.quantized_stream = Stream(self.skeleton, self.sequences, self.stash)
        self.stored = StoredWeights(model, device)
        self.embedded = _EmbeddedWeights(model, device)
        self.in_experts = {
            name for name, linear in model.outline.linears.items() if linear.expert is not None
        }

    def start(self, stored_embedding: Weight) -> None:
        if isinstance(stored_embedding, QuantizedWeight):
            ids = torch.tensor(sorted({token for sequence in self.sequences for token in sequence}))
            self.embedded.ids = ids
            self.embedded.embedding = stored_embedding[ids].dequantize().cpu()

    def save(self, file: IO[bytes]) -> None:
        embedding = [each for each in (self.embedded.ids, self.embedded.embedding) if each is not None]
        write_tensors({EMBEDDING: embedding}, file)
        self.float_stream.save(file)
        self.quantized_stream.save(file)

    def load(self, file: IO[bytes]) -> None:
        embedding = read_tensors(file)[EMBEDDING]
        if embedding:
            self.embedded.ids, self.embedded.embedding = embedding
        self.float_stream.load(file, like=self.model.probe.recordings)
        self.quantized_stream.load(file, like=self.model.probe.recordings)

    def head_inputs(self, head: InputGroup, weights: Weights) -> Inputs | None:
        if not self.solver.needs_inputs(head):
            return None
        entry = f"{HEAD}.weight"
        statistics = self.statistics(head)
        self.gather(
            statistics,
            self.float_stream.watch(self.pass_on({}, self.stored), entry),
            self.quantized_stream.watch(self.pass_on({}, self.embedded), entry),
        )
        return statistics.finish(self.process_group)

    def pass_on(self, held: Weights, stored: ForwardPass) -> BlockWeights:
        fleeting = {f"{module}.weight" for module in self.in_experts}
        return BlockWeights(held, stored, operand_dtype=self.operand_dtype, fleeting=fleeting)

    def statistics(self, group: InputGroup, weight: Tensor | None = None) -> InputStatistics:
        """Return empty statistics. Only those with a `StreamTarget` need the group's float `weight`."""
        if weight is None:
            weight = torch.empty(0, group.width, device=self.device)
        return InputStatistics(
            weight,
            self.solver.needs_gram(group),
            self.operand_dtype,
            keeps_sample=self.solver.needs_sample(group),
        )

    def finish(self, statistics: InputStatistics, producer_peaks: Sequence[Tensor | None]) -> Inputs:
        """Return the statistics over all the ranks, with the peaks that any watches saw of a producer."""
        inputs = statistics.finish(self.process_group)
        if peaks := [peak for peak in producer_peaks if peak is not None]:
            inputs.producer_peak = self.process_group.all_reduce_max(torch.stack(peaks).amax(0))
        return inputs

    def gather(
        self,
        statistics: InputStatistics,
        floats: Iterator[Watch],
        quantized: Iterator[Watch],
        reader: StreamReader | None = None,
        *,
        makes_keys: bool = False,
    ) -> Tensor | None:
        """Add what the two streams' watches see, in batches. Return the peaks of any watched producer."""
        producer_peak = None
        for pairs in self._batches(zip(floats, quantized, strict=True)):
            x = torch.cat([seen.arguments[0] for seen, _ in pairs])
            z = torch.cat([seen.arguments[0] for _, seen in pairs])
            target = None
            if reader:
                # The quantized stream lacks the linear's output, which should make up the whole difference.
                output = torch.cat([seen.output for seen, _ in pairs])
                stream = torch.cat([seen.stream for seen, _ in pairs])
                wanted = (stream - torch.cat([seen.stream for _, seen in pairs])).div_(reader.scale)
                target = StreamTarget(wanted.sub_(output), float_output=output, weigh_by=stream)
            importance = None
            if makes_keys:
                importance = sink_importance(x, [len(seen.arguments[0]) for seen, _ in pairs])
            statistics.add(x, z, target, importance=importance)
            for _, seen in pairs:
                if seen.producer_peak is not None:
                    peak = seen.producer_peak
                    producer_peak = peak if producer_peak is None else producer_peak.maximum(peak)
        return producer_peak

    def _batches(self, pairs: Iterator[tuple[Watch, Watch]]) -> Iterator[list[tuple[Watch, Watch]]]:
        """Short sequences are summed several at a time, since each sum touches the whole Gram matrix."""
        batch: list[tuple[Watch, Watch]] = []
        tokens = 0
        for sequence, pair in zip(self.sequences, pairs, strict=True):
            if batch and tokens + len(sequence) > self.batch_tokens:
                yield batch
                batch = []
                tokens = 0
            batch.append(pair)
            tokens += len(sequence)
        yield batch
