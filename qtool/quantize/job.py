"""One quantization: checked when it is made, then run one block at a time into a folder."""

import hashlib
import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

import qtool
from qtool.checkpoint.reader import dtype_name
from qtool.distributed.process_group import check_devices, start_ranks
from qtool.errors import InputError, UnavailableError
from qtool.formats import own
from qtool.formats.manifest import Manifest
from qtool.hub import Source
from qtool.models.config import EMBEDDING, HEAD
from qtool.models.layout import branch_layouts, matrix_shapes, stored_bytes, table_group
from qtool.models.pretrained import Pretrained, check_ids
from qtool.models.saving import FolderWriter, check_carried_names, folded_scales, scales_files
from qtool.quantize.auto import allocation
from qtool.quantize.calibration import selection as calibration
from qtool.quantize.calibration.selection import Calibration
from qtool.quantize.calibration.sufficiency import check_enough_tokens
from qtool.quantize.estimate import Estimate
from qtool.quantize.loop import BlockLoop, Task, ask_for_help
from qtool.quantize.memory_settings import MemorySettings
from qtool.quantize.methods import scaling
from qtool.quantize.methods.table import METHODS
from qtool.quantize.plan import make_plan, module_owners
from qtool.quantize.resume import Journal
from qtool.quantize.solver import Solver, scaling_recipes
from qtool.quantize.sources.native import operand_dtype
from qtool.spec import QuantSpec, parse_spec
from qtool.spec.constraints import ANY, FormatConstraints
from qtool.spec.keys import AUTO
from qtool.system import memory
from qtool.system.output import MANIFEST
from qtool.system.progress import Progress, silent

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    calibration: Sequence[Path] = ()
    device: str = "cpu"
    batch_size: int = 2
    seed: int = 0
    strict: bool = False
    token: str | None = field(default=None, repr=False)  # the Hub's, for data sets
    limits: FormatConstraints = ANY  # of the format that the result is for
    devices: int = 1
    chosen_tokens: Calibration | None = None  # An earlier job may have read the calibration text already.


class Job:
    """Making one reads no weight, and refuses all that can be refused before the work starts."""

    def __init__(
        self,
        model: Pretrained,
        source: Source,
        spec: QuantSpec,
        options: Options,
        progress: Progress = silent,
    ) -> None:
        if model.checkpoint.quantized:
            raise InputError(
                f"{source.name} is quantized already, and a second rounding would add to its error. "
                "Leave out --quant, or name the float model."
            )
        self.model, self.source, self.options = model, source, options
        self.device = torch.device(options.device)
        self.operands = operand_dtype(model.checkpoint.dtype, self.device)
        self.scales = getattr(torch, name) if (name := options.limits.scales) else model.checkpoint.dtype
        self.spec = spec
        self.plan = make_plan(spec, matrix_shapes(model.config), options.limits, tied=model.config.tied)
        for module, parts in model.stacks.items():
            if len({(recipe := self.plan.recipes.get(part)) and recipe.scheme for part in parts}) > 1:
                raise InputError(
                    f"This model stores {module} as one tensor, so {', '.join(parts)} need one scheme. "
                    "Make the overrides match all of them or none."
                )
        if self.plan.automatic:
            allocation.check(model, spec, options.limits)
        self.calibration = options.chosen_tokens
        if self.plan.calibrated and self.calibration is None:
            self.calibration = self._choose_tokens(progress)
        if options.calibration and not self.plan.calibrated:
            raise InputError(
                "--calibration was given, but nothing in the spec is calibrated. "
                "Use linear:int4-gptq, or leave it out."
            )
        _ = model.tokenizer  # an output without a working tokenizer would be of no use
        check_carried_names(model.tokenizer_files)
        self.memory_settings, self.ranks = (
            MemorySettings.usual(options.batch_size, self.device),
            self._count_ranks(),
        )

    def _count_ranks(self) -> int:
        ranks = self.options.devices
        if not self.calibration:
            if ranks > 1:
                log.info("Nothing is calibrated, so one device does the work.")
            return 1
        check_devices(ranks, self.device, "--devices")
        if (count := len(self.calibration.sequences)) < ranks:
            raise InputError(f"{ranks} devices cannot share {count} calibration sequences. Lower --devices.")
        return ranks

    def _choose_tokens(self, progress: Progress) -> calibration.Calibration:
        model, plan, options = self.model, self.plan, self.options
        length = model.context(
            plan.calibration_seq_length, "calibration_seq_length", calibration.DEFAULT_LENGTH
        )
        shapes = matrix_shapes(model.config)
        limit = plan.calibration_limit or calibration.default_limit(
            max(w for _, w in shapes.values()), length
        )
        hub = plan.calibration_tasks, options.token, progress
        chosen = calibration.choose(options.calibration, model.tokenizer, limit, length, options.seed, *hub)
        check_ids([max(sequence) for sequence in chosen.sequences], model.config.vocab_size)
        widest = max((shapes[m][1] for m, r in plan.recipes.items() if METHODS[r.method].solve), default=0)
        check_enough_tokens(chosen.sequences, plan, widest)
        return chosen

    def shares_head(self) -> bool:
        """Whether a tied pair stays one, as far as can be told without reading it."""
        return self.model.config.tied and self.plan.recipes.get(HEAD) == self.plan.recipes.get(EMBEDDING)

    def recipes(self) -> dict[str, str]:
        """Each quantized module's recipe, in words."""
        owners = module_owners(self.spec, matrix_shapes(self.model.config))
        return {m: "auto" if owners[m] == AUTO else str(recipe) for m, recipe in self.plan.recipes.items()}

    def size(self) -> int:
        """About how many bytes the weights will take."""
        if self.plan.automatic:
            return allocation.budget_bytes(self.model, self.spec, self.options.limits)
        schemes = {module: recipe.scheme for module, recipe in self.plan.recipes.items()}
        return stored_bytes(
            self.model.config, schemes, self.model.checkpoint.dtype.itemsize, [HEAD] * self.shares_head()
        )

    def channel_scales_bytes(self) -> int:
        """The size of the file in which a folder will record the folded channel scales."""
        config = self.model.config
        groups = [group for branch in branch_layouts(config) for group in branch.groups]
        if not self.shares_head():
            groups.append(table_group(config, HEAD))
        folds = {
            group.producer: scaling.fold_record(torch.ones(group.width), group)
            for group in groups
            if scaling_recipes(group, self.plan.recipes)
        }
        return sum(map(len, scales_files(folded_scales(self.model, folds)).values()))

    def _task(
        self, memory_settings: MemorySettings, tied: bool, state: tuple[Path, str] | None = None
    ) -> Task:
        streamed = self.plan.kv_cache or any(recipe.calibrated for recipe in self.plan.recipes.values())
        sequences = self.calibration.sequences if self.calibration and streamed else ()
        rest = self.device, memory_settings, self.operands, self.scales, self.options.strict, tied, state
        return Task(self.plan, sequences, *rest)

    def estimate(self, memory_settings: MemorySettings | None = None) -> Estimate:
        task = self._task(memory_settings or self.memory_settings, self.shares_head())
        if self.calibration and self.plan.automatic:
            task = replace(task, sequences=self.calibration.sequences)
        return Estimate(self.model.config, self.model.checkpoint.dtype, task, self.ranks)

    def _key(self) -> str:
        """Of all that decides the result. A source file counts as changed if its size or time has."""
        checkpoint = self.model.checkpoint
        files = [
            (str(file), (found := file.stat()).st_size, found.st_mtime_ns) for file in checkpoint.files()
        ]
        calibration = self.calibration and self.calibration.record()
        limits = self.options.limits
        options = limits.name, limits.scales, limits.one_static_scale, self.options.strict, self.ranks
        facts = (
            origin(self.model, self.source).data(),
            files,
            checkpoint.config,
            self.plan.spec,
            calibration,
            options,
        )
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()

    def write(
        self, folder: Path, progress: Progress = silent, state: Path | None = None, *, force: bool = False
    ) -> Manifest:
        """Fill an empty folder, and return its manifest.

        With a `state` folder, the run can be resumed. What runs with other inputs have left there is kept,
        unless `force` is set.
        """
        journal = Journal(state, self._key()) if state else None
        if journal and force:
            journal.discard_other_runs()
        elif journal:
            journal.report_other_runs()
        try:
            if self.plan.automatic:
                choose = partial(self._choose, folder, progress)
                self._adopt(journal.remember("auto", choose) if journal else choose())
            return self._write(folder, progress, journal)
        except torch.OutOfMemoryError as error:
            raise UnavailableError(
                f"{self.device} has no room to quantize one block of this model. "
                "Close other programs that use it, lower --max-memory, or pass --device cpu."
            ) from error
        except InputError:
            if journal and not self.calibration:
                journal.discard()  # The source was refused, so no run can finish this rounding of it.
            raise

    def _choose(self, scratch: Path, progress: Progress) -> dict[str, Any]:
        assert self.calibration
        rest = self.device, progress, self.options.seed, self.options.limits, scratch
        return allocation.resolve(self.model, self.spec, self.calibration.sequences, *rest).data(brief=True)

    def _adopt(self, chosen: dict[str, Any]) -> None:
        plan = make_plan(parse_spec(chosen), matrix_shapes(self.model.config), self.options.limits)
        self.plan = replace(plan, label=self.plan.label)
        log.info("%s chose this spec, which --quant takes as it is:\n%s", AUTO, json.dumps(chosen))
        memory.release()

    def _write(self, folder: Path, progress: Progress, journal: Journal | None) -> Manifest:
        tied = self.shares_head() and self.model.tied
        task = self._task(self.memory_settings, tied, (journal.state, journal.key) if journal else None)
        writer = FolderWriter(self.model, folder, own)
        alone = not task.sequences or (journal and journal.reached(writer.shards.count))
        with start_ranks(1 if alone else self.ranks) as team:
            ask_for_help(self.model, task, team)
            loop = BlockLoop(self.model, task, team, journal)
            loop.run(writer, progress)
            team.barrier()
        if raised := loop.solver.raised_damping():
            log.warning(
                "The damping was raised for %d layers; %s records by how much.", len(raised), MANIFEST
            )
        return writer.finish(self._manifest(loop.solver), self.model.tokenizer_files, loop.solver.folds)

    def _manifest(self, solver: Solver) -> Manifest:
        return origin(self.model, self.source).updated(
            label=self.plan.label,
            spec=self.plan.spec,
            calibration=self.calibration and self.calibration.record(),
            calibration_dtype=self.calibration and dtype_name(self.operands),
            fallbacks=sum("fallback" in record for record in solver.records.values()),
            layers=solver.records,
        )


def origin(model: Pretrained, source: Source) -> Manifest:
    """Return the fields that every manifest starts with, which say where the model came from."""
    checkpoint = model.checkpoint
    recorded_tie = checkpoint.manifest.source_tied if checkpoint.manifest else None
    manifest = Manifest(
        source=source.name,
        revision=source.revision,
        dtype=dtype_name(checkpoint.dtype),
        source_tied=model.tied if recorded_tie is None else recorded_tie,
        versions={"qtool": qtool.__version__, "torch": str(torch.__version__)},
    )
    return manifest.updated(adapter=checkpoint.adapter.record()) if checkpoint.adapter else manifest
