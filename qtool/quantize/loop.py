"""The block loop: read, calibrate, solve, write, forget. Every rank runs it, and rank 0 writes."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Any

import torch
from pydantic import TypeAdapter
from torch import Tensor

from qtool.checkpoint import channel_scales
from qtool.checkpoint.channel_scales import ChannelScales
from qtool.checkpoint.reader import dtype_name
from qtool.distributed.process_group import ProcessGroup
from qtool.formats.stored import ALL
from qtool.models.config import EMBEDDING, FINAL_NORM, HEAD
from qtool.models.layout import block_layout, table_group
from qtool.models.messages import decode_address, dtype_named, encode_address
from qtool.models.pretrained import Pretrained
from qtool.models.saving import FolderWriter
from qtool.numerics.weight import Weight, row_chunks
from qtool.quantize.memory_settings import MemorySettings
from qtool.quantize.plan import Plan
from qtool.quantize.resume import Journal, link
from qtool.quantize.solver import Solver, Weights
from qtool.quantize.sources.native import NativeSource
from qtool.system import memory
from qtool.system.progress import Progress, silent

log = logging.getLogger(__name__)

TASK_NAME = "quantize"


@dataclass(frozen=True)
class Task:
    """All that a rank needs beside the model."""

    plan: Plan
    sequences: Sequence[list[int]]  # none where nothing is calibrated
    device: torch.device
    memory_settings: MemorySettings
    operands: torch.dtype
    scales: torch.dtype
    strict: bool
    tied: bool
    state: tuple[Path, str] | None  # the journal's state folder and key

    def encode(self) -> dict[str, Any]:
        """The task as JSON data, for the other ranks."""
        return {
            "plan": TypeAdapter(Plan).dump_python(self.plan, mode="json"),
            "sequences": self.sequences,
            "device": str(self.device),
            "memory_settings": asdict(self.memory_settings),
            "operands": dtype_name(self.operands),
            "scales": dtype_name(self.scales),
            "strict": self.strict,
            "tied": self.tied,
            "state": [str(part) for part in self.state] if self.state else None,
        }

    @classmethod
    def decode(cls, data: Mapping[str, Any]) -> "Task":
        state = data["state"]
        return cls(
            plan=TypeAdapter(Plan).validate_python(data["plan"]),
            sequences=data["sequences"],
            device=torch.device(data["device"]),
            memory_settings=MemorySettings(**data["memory_settings"]),
            operands=dtype_named(data["operands"]),
            scales=dtype_named(data["scales"]),
            strict=data["strict"],
            tied=data["tied"],
            state=(Path(state[0]), state[1]) if state else None,
        )


def ask_for_help(model: Pretrained, task: Task, team: ProcessGroup) -> None:
    """Have the other ranks, if there are any, run `assist`."""
    if team.size > 1:
        team.start_task(TASK_NAME, {"model": encode_address(model.address), "task": task.encode()})


def assist(arguments: Mapping[str, Any], team: ProcessGroup) -> None:
    """The part of a rank other than 0."""
    model = decode_address(arguments["model"]).open()
    task = Task.decode(arguments["task"])
    loop = BlockLoop(model, task, team, Journal(*task.state) if task.state else None)
    loop.run(None)
    if loop.journal:
        loop.journal.leave(team)
    team.barrier()


class BlockLoop:
    def __init__(self, model: Pretrained, task: Task, team: ProcessGroup, journal: Journal | None) -> None:
        self.model, self.task, self.team, self.journal = model, task, team, journal
        self.device = team.select_device(task.device)
        self.streams: NativeSource | None = None
        self.solver = Solver(
            task.plan.recipes,
            model.checkpoint.dtype,
            task.strict,
            task.scales,
            self._read,
            task.memory_settings.chunk,
            team,
        )

    @torch.inference_mode()
    def run(self, writer: FolderWriter | None, progress: Progress = silent) -> None:
        count, self.scratch = self.model.config.layers + 2, writer.folder if writer else None
        if self.journal:
            self.journal.create()
            self.scratch = self.journal.folder
        progress("Quantizing", first := self._resume(writer, count), count)
        for index in range(first, count):
            weights = self._block(index - 1) if 0 < index < count - 1 else self._table(last=index > 0)
            shard = writer.write(weights) if writer else None
            del weights
            self._record(index + 1, writer, shard)
            memory.release()
            progress("Quantizing", index + 1, count)

    def _record(self, done: int, writer: FolderWriter | None, shard: Path | None) -> None:
        if not self.journal:
            return
        notes = {}
        attachments: dict[str, Callable[[IO[bytes]], object]] = {}
        if writer:
            notes = {"layers": self.solver.records, "writer": writer.state()}
            attachments["scales"] = lambda stream: stream.write(ChannelScales(self.solver.folds).encode())
        is_finished = done == self.model.config.layers + 2
        if self.streams and not is_finished:
            attachments["streams"] = self.streams.batches.save
        self.journal.record(self.team, done, notes, shard, attachments)

    def _resume(self, writer: FolderWriter | None, count: int) -> int:
        if not self.journal:
            return 0
        done, notes = self.journal.latest(self.team)
        if done and writer:
            log.info(
                "Going on from an unfinished run, after %d of %d blocks.",
                *(min(done - 1, count - 2), count - 2),
            )
            self.solver.records = notes["layers"]
            scales = channel_scales.read_file(self.journal.attachment(self.team, done, "scales"))
            self.solver.folds = dict(scales.folds)
            for name in writer.restore(notes["writer"]):
                link(self.journal.folder / name, writer.folder / name)
        if 0 < done < count and self.task.sequences:
            blank = torch.zeros(1, self.model.config.hidden)
            self._start((blank, blank), [[0] * len(each) for each in self.task.sequences])
            assert self.streams
            with self.journal.attachment(self.team, done, "streams").open("rb") as stream:
                self.streams.batches.load(stream)
        return done

    def _read(self, name: str, rows: slice = ALL) -> Tensor:
        return self.model.checkpoint.tensor(self.model.stored_name(name), rows).to(self.device)

    def _start(self, embeddings: tuple[Weight, Weight], sequences: Sequence[list[int]]) -> None:
        config, memory_settings = self.model.config, self.task.memory_settings
        embeddings = embeddings[0].to(self.device), embeddings[1].to(self.device)
        rest = (
            memory_settings.batch_size,
            self.device,
            self.task.operands,
            self.team,
            self.scratch,
            memory_settings.offload,
        )
        self.streams = NativeSource(config, embeddings, sequences, *rest)

    def _table(self, last: bool) -> Weights:
        """The embedding; or the last norm, and the head unless it is tied."""
        config = self.model.config
        if not last:
            self.solver.solve(table_group(config, EMBEDDING), weights := dict[str, Weight]())
            if self.task.sequences:
                self._embed(weights[f"{EMBEDDING}.weight"])
            return weights
        weights = {f"{FINAL_NORM}.weight": self._read(f"{FINAL_NORM}.weight")}
        if self.streams and not self.task.tied:
            self.streams.solve_normed(table_group(config, HEAD), weights, self.solver)
        elif not self.task.tied:
            self.solver.solve(table_group(config, HEAD), weights)
        return weights

    def _embed(self, stored: Weight) -> None:
        """Start the streams from the rows that the tokens use."""
        used = sorted({token for sequence in self.task.sequences for token in sequence})
        ids, place, rows = torch.tensor(used), {token: at for at, token in enumerate(used)}, []
        for chunk in row_chunks(stored.shape, 1 << 24):
            inside = ids[(ids >= chunk.start) & (ids < chunk.stop)] - chunk.start
            rows.append(self._read(f"{EMBEDDING}.weight", chunk)[inside])
        renumbered = [[place[token] for token in sequence] for sequence in self.task.sequences]
        self._start((torch.cat(rows), stored[ids]), renumbered)

    def _block(self, index: int) -> Weights:
        weights: Weights = {}
        for branch in block_layout(self.model.config, index):
            weights |= {name: self._read(name) for name in branch.tensors()}
            if self.streams:
                self.streams.solve_branch(branch, weights, self.solver, self.task.plan.kv_cache)
                continue
            for group in branch.groups:
                self.solver.solve(group, weights)
        return weights
