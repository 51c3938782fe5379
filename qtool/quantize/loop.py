"""The block loop: read, calibrate, solve, write, forget. Every rank runs it, and rank 0 writes.

The output has a shard for the embedding, one for each block, and one for the last norm and the head.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from qtool.checkpoint.channel_scales import ChannelScales, read_file
from qtool.distributed.process_group import ProcessGroup
from qtool.formats.stored import ALL
from qtool.models.config import EMBEDDING, FINAL_NORM, HEAD
from qtool.models.messages import decode_address, encode_address
from qtool.models.pretrained import Pretrained
from qtool.models.saving import FolderWriter
from qtool.models.structure import block_branches, vocabulary_group
from qtool.numerics.weight import Weight, row_chunks
from qtool.quantize.resume import Journal, link
from qtool.quantize.solver import Solver, Weights
from qtool.quantize.sources.interface import BlockSource, Uncalibrated
from qtool.quantize.sources.native import NativeSource
from qtool.quantize.task import Task
from qtool.system import memory
from qtool.system.progress import Progress, silent

log = logging.getLogger(__name__)

TASK_NAME = "quantize"

_EMBEDDING_CHUNK = 1 << 24  # This many of the embedding's floats are read at a time.


def start_other_ranks(model: Pretrained, task: Task, process_group: ProcessGroup) -> None:
    """Have the other ranks, if there are any, run `assist`."""
    if process_group.size > 1:
        process_group.start_task(TASK_NAME, {"model": encode_address(model.address), "task": task.encode()})


def assist(arguments: Mapping[str, Any], process_group: ProcessGroup) -> None:
    """Run the loop as a rank other than 0, which calibrates and solves but writes no shard."""
    model = decode_address(arguments["model"]).open()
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
        self.shard_count = model.config.layers + 2
        # A calibrated plan replaces this source after the embedding.
        self.block_source: BlockSource = Uncalibrated()
        self.solver = Solver(
            recipes=task.plan.recipes,
            dtype=model.checkpoint.dtype,
            strict=task.strict,
            scale_dtype=task.scale_dtype,
            read=self._read,
            chunk_size=task.memory_settings.chunk,
            process_group=process_group,
        )

    @torch.inference_mode()
    def run(self, progress: Progress = silent) -> None:
        first = self._resume(self.journal) if self.journal else 0
        progress("Quantizing", first, self.shard_count)
        for index in range(first, self.shard_count):
            if index == 0:
                weights = self._embedding()
            elif index == self.shard_count - 1:
                weights = self._final_norm_and_head()
            else:
                weights = self._block(index - 1)
            shard = self.writer.write(weights) if self.writer else None
            del weights
            if self.journal:
                self._record(self.journal, index + 1, shard)
            memory.release()
            progress("Quantizing", index + 1, self.shard_count)

    def _embedding(self) -> Weights:
        weights: Weights = {}
        self.solver.solve(vocabulary_group(self.model.config, EMBEDDING), weights)
        if self.task.sequences:
            self.block_source = self._embed_tokens(weights[f"{EMBEDDING}.weight"])
        return weights

    def _block(self, index: int) -> Weights:
        weights: Weights = {}
        for branch in block_branches(self.model.config, index):
            weights |= {name: self._read(name) for name in branch.tensors()}
            branch_inputs = self.block_source.begin(branch, weights)
            channel_scales = {}
            for group in branch_inputs.groups:
                channel_scales[group.name] = self.solver.solve(
                    group, weights, branch_inputs.gather_inputs(group)
                )
            branch_inputs.advance(channel_scales)
            del branch_inputs  # It holds float weights, which must not outlive their branch.
        return weights

    def _final_norm_and_head(self) -> Weights:
        weights: Weights = {f"{FINAL_NORM}.weight": self._read(f"{FINAL_NORM}.weight")}
        if not self.task.tied:
            head = vocabulary_group(self.model.config, HEAD)
            self.solver.solve(head, weights, self.block_source.head_inputs(head, weights))
            memory.release()
        return weights

    def _read(self, name: str, rows: slice = ALL) -> Tensor:
        return self.model.checkpoint.tensor(self.model.stored_name(name), rows).to(self.device)

    def _embed_tokens(self, stored_embedding: Weight) -> NativeSource:
        """Start a source on the calibration tokens. It gets only the rows of the embedding that they use."""
        used = sorted({token for sequence in self.task.sequences for token in sequence})
        ids = torch.tensor(used)
        float_rows = []
        for chunk in row_chunks(stored_embedding.shape, _EMBEDDING_CHUNK):
            ids_in_chunk = ids[(ids >= chunk.start) & (ids < chunk.stop)]
            float_rows.append(self._read(f"{EMBEDDING}.weight", chunk)[ids_in_chunk - chunk.start])
        row_of = {token: row for row, token in enumerate(used)}
        renumbered = [[row_of[token] for token in sequence] for sequence in self.task.sequences]
        return self._native_source(torch.cat(float_rows), stored_embedding[ids], renumbered)

    def _native_source(
        self, float_embedding: Weight, stored_embedding: Weight, sequences: Sequence[list[int]]
    ) -> NativeSource:
        scratch = self.writer.folder if self.writer else None
        return NativeSource(
            self.model.config,
            (float_embedding.to(self.device), stored_embedding.to(self.device)),
            sequences,
            solver=self.solver,
            fp8_cache=self.task.plan.fp8_cache,
            batch_size=self.task.memory_settings.batch_size,
            offload=self.task.memory_settings.offload,
            device=self.device,
            operand_dtype=self.task.operand_dtype,
            process_group=self.process_group,
            scratch=self.journal.folder if self.journal else scratch,
        )

    def _record(self, journal: Journal, done: int, shard: Path | None) -> None:
        """Enter in the journal all that a later run needs in order to go on after `done` shards."""
        notes = {}
        attachments: dict[str, Callable[[IO[bytes]], object]] = {}
        if self.writer:
            notes = {"layers": self.solver.records, "writer": self.writer.state()}
            attachments["scales"] = lambda stream: stream.write(ChannelScales(self.solver.folds).encode())
        if isinstance(self.block_source, NativeSource) and done < self.shard_count:
            attachments["streams"] = self.block_source.batches.save
        journal.record(self.process_group, done, notes, shard, attachments)

    def _resume(self, journal: Journal) -> int:
        """Restore what an unfinished run has recorded, and return the number of shards that it finished."""
        journal.create()
        done, notes = journal.latest(self.process_group)
        if done == 0:
            return 0
        if self.writer:
            blocks = self.model.config.layers
            log.info("Going on from an unfinished run, after %d of %d blocks.", min(done - 1, blocks), blocks)
            self.solver.records = notes["layers"]  # As in the manifest, this key holds the linears.
            scales = read_file(journal.attachment(self.process_group, done, "scales"))
            self.solver.folds = dict(scales.folds)
            for name in self.writer.restore(notes["writer"]):
                link(journal.folder / name, self.writer.folder / name)
        if self.task.sequences and done < self.shard_count:
            # The source starts with blank activations of the right shapes, and then reads the saved ones.
            blank = torch.zeros(1, self.model.config.hidden)
            source = self._native_source(blank, blank, [[0] * len(each) for each in self.task.sequences])
            with journal.attachment(self.process_group, done, "streams").open("rb") as stream:
                source.batches.load(stream)
            self.block_source = source
        return done
