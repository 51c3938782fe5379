"""The block loop: read, calibrate, solve, write, forget. Every rank runs it, and rank 0 writes.

The output has a shard for the embedding, one for each block, one for the head and the small tensors beside
it, and then the shards of any tensors that are only copied.
"""

import logging
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from qtool.checkpoint.channel_scales import ChannelScales, read_file
from qtool.distributed.process_group import ProcessGroup
from qtool.formats.stored import ALL
from qtool.models.config import EMBEDDING
from qtool.models.linears import InputGroup
from qtool.models.messages import decode_address, encode_address
from qtool.models.native import NativeModel
from qtool.models.opening import open_address
from qtool.models.pretrained import Pretrained
from qtool.models.saving import FolderWriter, copied_shards, shard_count
from qtool.quantize.calibration.activation_store import stream_bytes
from qtool.quantize.embedding_inputs import embedding_inputs
from qtool.quantize.resume import Journal, link
from qtool.quantize.solver import Solver, Weights
from qtool.quantize.sources.interface import BlockSource, Uncalibrated
from qtool.quantize.sources.native import NativeSource
from qtool.quantize.task import Task
from qtool.system import memory
from qtool.system.progress import Progress, silent

log = logging.getLogger(__name__)

TASK_NAME = "quantize"

_LARGE_STREAM_BYTES = 64 << 20
# With large streams, the work between two entries of the journal takes this many times as long as one entry.
_WORK_PER_ENTRY = 40
_MOST_SECONDS_PER_ENTRY = 600


def start_other_ranks(model: Pretrained, task: Task, process_group: ProcessGroup) -> None:
    """Have the other ranks, if there are any, run `assist`."""
    if process_group.size > 1:
        process_group.start_task(TASK_NAME, {"model": encode_address(model.address), "task": task.encode()})


def assist(arguments: Mapping[str, Any], process_group: ProcessGroup) -> None:
    """Run the loop as a rank other than 0, which calibrates and solves but writes no shard."""
    model = open_address(decode_address(arguments["model"]))
    task = Task.decode(arguments["task"])
    BlockLoop(model, task, process_group, writer=None).run()
    if task.journal:
        Journal(*task.journal).leave(process_group)
    process_group.barrier()


class BlockLoop:
    def __init__(
        self, model: Pretrained, task: Task, process_group: ProcessGroup, *, writer: FolderWriter | None
    ) -> None:
        self.model = model
        self.task = task
        self.process_group = process_group
        self.writer = writer
        self.journal = Journal(*task.journal) if task.journal else None
        self.device = process_group.select_device(task.device)
        self.head_shard = len(model.outline.blocks) + 1
        self.copied_shards = copied_shards(model.outline)
        self.shard_count = shard_count(model.outline)
        self.solver = Solver(
            recipes=task.plan.recipes,
            dtype=model.checkpoint.dtype,
            strict=task.strict,
            scale_dtype=task.scale_dtype,
            read=self._read,
            chunk_size=task.memory_settings.chunk,
            process_group=process_group,
            operand_dtype=task.operand_dtype,
        )
        self.block_source = self._choose_source()
        self._next_entry_time = 0.0

    @torch.inference_mode()
    def run(self, progress: Progress = silent) -> None:
        first = self._resume(self.journal) if self.journal else 0
        progress("Quantizing", first, self.shard_count)
        ceiling = memory.resident() + self.task.memory_settings.reused
        for index in range(first, self.shard_count):
            with memory.reusing(ceiling) if self._reuses_memory(index) else nullcontext():
                shard = self._make_shard(index)
                if self.journal and self._is_recorded(index):
                    self._record(self.journal, index + 1, shard)
                elif self.journal and shard:
                    self.journal.add_shard(shard)
                memory.release()
            progress("Quantizing", index + 1, self.shard_count)

    def _reuses_memory(self, index: int) -> bool:
        """Tell whether this shard is a block with small matrices, whose memory the next block will use."""
        is_calibrated_on_cpu = isinstance(self.block_source, NativeSource) and self.device.type == "cpu"
        settings = self.task.memory_settings
        if not is_calibrated_on_cpu or settings.offload or not settings.reused:
            return False
        if not 0 < index < self.head_shard - 1:
            return False
        largest = max(max(group.size, group.width**2) for group in self._groups(index - 1))
        return torch.float32.itemsize * largest < memory.LARGEST_IN_HEAP

    def _is_recorded(self, index: int) -> bool:
        """Tell whether the journal gets an entry after this shard.

        Saving large streams can take longer than a block does, so then a few blocks share an entry.
        """
        streams = stream_bytes(sum(map(len, self.task.sequences)), self.model.outline.hidden)
        if streams < _LARGE_STREAM_BYTES or index >= self.head_shard - 1:
            return True
        # The embedding is soon done again. Rank 0 decides, since the ranks' clocks differ.
        return index > 0 and self.process_group.broadcast_object(time.monotonic() >= self._next_entry_time)

    def _groups(self, block: int) -> list[InputGroup]:
        return [group for part in self.model.outline.blocks[block].parts for group in part]

    def _make_shard(self, index: int) -> Path | None:
        """Return the shard's file, on the rank that writes it."""
        if index > self.head_shard:
            names = self.copied_shards[index - self.head_shard - 1]
            return self.writer.write_copies(names) if self.writer else None
        if index == 0:
            weights = self._embedding()
        elif index < self.head_shard:
            weights = self._block(index - 1)
        else:
            weights = self._head()
        return self.writer.write(weights) if self.writer else None

    def _choose_source(self) -> BlockSource:
        if not self.task.sequences:
            return Uncalibrated(self.model.outline, self.solver)
        scratch = self.writer.folder if self.writer else None
        if self.journal:
            scratch = self.journal.folder
        if isinstance(self.model, NativeModel):
            return NativeSource(
                self.model.config, self.task, solver=self.solver, device=self.device, scratch=scratch
            )
        from qtool.quantize.sources.transformers.source import TransformersSource

        return TransformersSource(
            self.model, self.task, solver=self.solver, device=self.device, scratch=scratch
        )

    def _embedding(self) -> Weights:
        weights: Weights = {}
        group = self.model.outline.embedding
        inputs = None
        if self.solver.needs_inputs(group):
            inputs = embedding_inputs(self.model, self.task, self.device)
        self.solver.solve(group, weights, inputs)
        self.block_source.start(weights[f"{EMBEDDING}.weight"])
        return weights

    def _block(self, index: int) -> Weights:
        return self.block_source.solve_block(index)

    def _head(self) -> Weights:
        outline = self.model.outline
        weights: Weights = {name: self._read(name) for name in outline.beside_head}
        if not self.task.tied:
            self.solver.solve(outline.head, weights, self.block_source.head_inputs(outline.head, weights))
            memory.release()
        return weights

    def _read(self, name: str, rows: slice = ALL) -> Tensor:
        return self.model.checkpoint.tensor(self.model.stored_name(name), rows).to(self.device)

    def _record(self, journal: Journal, done: int, shard: Path | None) -> None:
        """Enter in the journal all that a later run needs in order to go on after `done` shards."""
        started = time.monotonic()
        notes = {}
        attachments: dict[str, Callable[[IO[bytes]], object]] = {}
        if self.writer:
            notes = {"layers": self.solver.records, "writer": self.writer.state()}
            attachments["scales"] = lambda stream: stream.write(ChannelScales(self.solver.folds).encode())
        if self.task.sequences and done <= self.head_shard:
            attachments["streams"] = self.block_source.save
        journal.record(self.process_group, done, notes, shard, attachments)
        finished = time.monotonic()
        interval = min(_WORK_PER_ENTRY * (finished - started), _MOST_SECONDS_PER_ENTRY)
        self._next_entry_time = finished + interval

    def _resume(self, journal: Journal) -> int:
        """Restore what an unfinished run has recorded, and return the number of shards that it finished."""
        journal.create()
        done, notes = journal.latest(self.process_group)
        if done == 0:
            return 0
        if self.writer:
            blocks = len(self.model.outline.blocks)
            log.info("Going on from an unfinished run, after %d of %d blocks.", min(done - 1, blocks), blocks)
            self.solver.records = notes["layers"]  # As in the manifest, this key holds the linears.
            scales = read_file(journal.attachment(self.process_group, done, "scales"))
            self.solver.folds = dict(scales.folds)
            for name in self.writer.restore(notes["writer"]):
                link(journal.folder / name, self.writer.folder / name)
        if self.task.sequences and done <= self.head_shard:
            with journal.attachment(self.process_group, done, "streams").open("rb") as stream:
                self.block_source.load(stream)
        return done
