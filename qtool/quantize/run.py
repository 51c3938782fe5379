"""Carrying out a job: from a float model to a checkpoint folder, one block at a time."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from qtool.checkpoint.reader import dtype_name
from qtool.distributed.launch import start_ranks
from qtool.errors import UnavailableError, option
from qtool.formats import own
from qtool.formats.manifest import Manifest
from qtool.models.saving import FolderWriter
from qtool.numerics.precision import has_tf32
from qtool.quantize.auto import allocation
from qtool.quantize.auto.announcement import announce_choice
from qtool.quantize.calibration.sufficiency import warn_of_starved_experts
from qtool.quantize.job import Job, origin
from qtool.quantize.left_float import left_float_records
from qtool.quantize.loop import BlockLoop, start_other_ranks
from qtool.quantize.memory_settings import MemorySettings
from qtool.quantize.methods.table import METHODS
from qtool.quantize.resume import Journal
from qtool.quantize.solver import Solver
from qtool.quantize.tune.stage import tune
from qtool.spec import Scheme
from qtool.system import memory
from qtool.system.output import MANIFEST
from qtool.system.progress import Progress, silent

log = logging.getLogger(__name__)


def run_job(
    job: Job,
    folder: Path,
    *,
    memory_settings: MemorySettings | None = None,
    journal: Journal | None = None,
    progress: Progress = silent,
) -> None:
    """Fill an empty folder with the checkpoint. With a journal, the run goes on from where one stopped."""
    try:
        if job.plan.automatic:
            job = _with_chosen_schemes(job, scratch=folder, journal=journal, progress=progress)
        _quantize_blocks(
            job,
            folder,
            memory_settings=memory_settings or job.usual_memory_settings,
            journal=journal,
            progress=progress,
        )
    except torch.OutOfMemoryError as error:
        raise UnavailableError(
            f"{job.device} has no room to quantize one block of this model. Close other programs that use "
            f"it, lower {option('max_memory')}, or pass {option('device', 'cpu')}."
        ) from error
    if job.plan.tunes:
        _tune(job, folder, journal=journal, progress=progress)


def _tune(job: Job, folder: Path, *, journal: Journal | None, progress: Progress) -> None:
    memory.release()
    try:
        tune(job, folder, journal=journal, progress=progress)
    except torch.OutOfMemoryError as error:
        raise UnavailableError(
            f"{job.device} has no room to tune this model. Close other programs that use it, or pass "
            f"{option('device', 'cpu')}."
        ) from error


def _with_chosen_schemes(job: Job, *, scratch: Path, journal: Journal | None, progress: Progress) -> Job:
    """Return the job with a recipe for each linear that the spec leaves to linear:auto."""
    model = job.model

    def choose() -> list[Any]:
        """Return the choice as JSON data, which the journal can keep."""
        assert job.calibration
        chosen = allocation.choose_schemes(
            model,
            job.spec,
            job.calibration.sequences,
            device=job.device,
            constraints=job.options.constraints,
            seed=job.options.seed,
            scratch=scratch,
            progress=progress,
        )
        return [(unit, scheme.model_dump()) for unit, scheme in chosen.items()]

    entries = journal.remember("auto", choose) if journal else choose()
    chosen = {tuple(unit): Scheme(**fields) for unit, fields in entries}
    plan = allocation.plan_with(
        chosen, plan=job.plan, spec=job.spec, outline=model.outline, constraints=job.options.constraints
    )
    announce_choice(job.spec, chosen, model.outline, plan.left_float)
    memory.release()
    return replace(job, plan=plan)


def _quantize_blocks(
    job: Job, folder: Path, *, memory_settings: MemorySettings, journal: Journal | None, progress: Progress
) -> None:
    model = job.model
    task = job.task(memory_settings, tied=job.shares_head() and model.confirm_tied(), journal=journal)
    writer = FolderWriter(model, folder, own)
    is_finished = journal is not None and journal.reached(writer.shards.count)
    ranks = job.ranks if task.sequences and not is_finished else 1
    with start_ranks(ranks) as process_group:
        start_other_ranks(model, task, process_group)
        loop = BlockLoop(model, task, process_group, writer=writer)
        loop.run(progress)
        process_group.barrier()
    if raised := loop.solver.raised_damping():
        log.warning("The damping was raised for %d layers; %s records by how much.", len(raised), MANIFEST)
    manifest = _manifest(job, loop.solver)
    warn_of_starved_experts(manifest)
    _warn_of_unscaled(job, manifest)
    writer.finish(manifest, model.tokenizer_files, loop.solver.folds)


def _warn_of_unscaled(job: Job, manifest: Manifest) -> None:
    """AWQ and SmoothQuant rest on channel scales, and some blocks have nothing that could absorb them."""
    scaling = []
    for module, recipe in job.plan.recipes.items():
        method = METHODS[recipe.method]
        is_in_block = job.model.outline.linears[module].block is not None
        if is_in_block and method.choose_channel_scales and method.needs_channel_scales:
            scaling.append(module)
    records = manifest.layers
    unscaled = [module for module in scaling if not records[module].scaled and not records[module].fallback]
    if unscaled:
        log.warning(
            "%d of %d layers, such as %s, got no channel scales, since nothing before them can absorb any. "
            "%s records which. GPTQ does not depend on such scales.",
            len(unscaled),
            len(scaling),
            unscaled[0],
            MANIFEST,
        )


def _manifest(job: Job, solver: Solver) -> Manifest:
    calibration_dtype = "tf32" if has_tf32(job.device) else dtype_name(job.operand_dtype)
    manifest = origin(job.model, job.location).updated(
        label=job.plan.label,
        spec=job.plan.spec,
        calibration=job.calibration.record() if job.calibration else None,
        calibration_dtype=calibration_dtype if job.calibration else None,
        fallbacks=sum("fallback" in record for record in solver.records.values()),
        layers=solver.records,
    )
    source = job.model.checkpoint.manifest
    if source and source.is_tuned:
        manifest = manifest.updated(tuned_before=True)
    left_float = left_float_records(job.plan.left_float)
    return manifest.updated(left_float=left_float) if left_float else manifest
