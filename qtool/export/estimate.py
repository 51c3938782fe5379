"""What a whole run will take, estimated without reading a weight, and held against what the machine has."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import torch

from qtool.distributed.launch import local_size
from qtool.errors import UnavailableError, option
from qtool.export.exporter import ExportCost, Exporter, ExportSettings
from qtool.export.fidelity import measure
from qtool.export.sizes import OutputDescription
from qtool.models.native import NativeModel
from qtool.quantize.calibration.activation_store import free_bytes
from qtool.quantize.estimate import ResourceEstimate
from qtool.quantize.job import Job
from qtool.quantize.memory_settings import MemorySettings
from qtool.quantize.tune.estimate import TuningEstimate
from qtool.system import memory
from qtool.system.output import human_size

log = logging.getLogger(__name__)

# An estimate may be off by this factor. That counts against a cap, and in favour of a run that has none.
_MARGIN = 1.1
_NEXT_START = 1.02  # A cap that a message offers allows for a next process that starts this much larger.

_Place = Literal["host", "device"]


@dataclass(frozen=True)
class RunEstimate:
    """What a run needs, in bytes and seconds, if its job has these memory settings."""

    size: int  # This is the output's.
    host: int  # This is for all of this machine's processes together.
    device: int  # This is for each GPU.
    disk: int  # This is on the output's disk, and includes the output.
    temporary_disk: int
    seconds: float
    memory_settings: MemorySettings | None  # They are None where there is no job.


@dataclass(frozen=True)
class _Candidate:
    """One way to run, and its peak memory in each place."""

    memory_settings: MemorySettings | None
    peak: dict[_Place, int]


def estimate(
    job: Job | None,
    exporter: Exporter,
    contents: OutputDescription,
    *,
    settings: ExportSettings,
    cap: int | None = None,
) -> RunEstimate:
    """Estimate the run with the fastest memory settings that fit, or refuse it if none do.

    `cap` limits the GPU's memory if one does the work, and else the host's.
    """
    outline = contents.model.outline
    size = _output_bytes(job, exporter, contents)
    gpu = _gpu_in_use(job, settings)
    export_cost = exporter.estimate(contents, settings, size)
    seconds = export_cost.seconds
    if settings.verify:
        on_transformers = not isinstance(job.model if job else contents.model, NativeModel)
        measuring_memory = measure.memory_needed(outline, contents.schemes, on_transformers=on_transformers)
        export_cost = replace(export_cost, host=max(export_cost.host, measuring_memory))
        seconds += measure.seconds_needed(outline, gpu or settings.device)
    tuning = ResourceEstimate()
    if job and job.plan.tunes:  # Like the export, tuning runs alone and has no leaner way.
        tuning_estimate = TuningEstimate(job)
        tuning = tuning_estimate.needs()
        export_cost = replace(
            export_cost,
            host=max(export_cost.host, tuning.host),
            device=max(export_cost.device, tuning.device),
        )
        seconds += tuning_estimate.seconds()

    chosen = _choose(list(_candidates(job, export_cost)), gpu, cap)
    disk = size
    if job and chosen.memory_settings:
        if chosen.memory_settings != job.usual_memory_settings:
            batch_size = chosen.memory_settings.batch_size
            log.info("To fit, activations are offloaded and the batch size is %d.", batch_size)
        job_estimate = job.estimate(chosen.memory_settings)
        while_quantizing = job.size() + local_size(job.ranks) * job_estimate.needs().disk
        while_exporting = size if exporter.is_checkpoint else size + job.size()
        disk = max(while_quantizing, job.size() + tuning.disk, while_exporting)
        seconds += job_estimate.seconds()
    return RunEstimate(
        size=size,
        host=chosen.peak["host"],
        device=chosen.peak["device"],
        disk=disk,
        temporary_disk=export_cost.temporary_disk,
        seconds=seconds,
        memory_settings=_with_reuse_in_bounds(job, chosen.memory_settings, host_cap=None if gpu else cap),
    )


def _with_reuse_in_bounds(
    job: Job | None, memory_settings: MemorySettings | None, *, host_cap: int | None
) -> MemorySettings | None:
    """Let a job keep only as much freed memory as the machine and the cap leave beside its own needs."""
    if job is None or memory_settings is None:
        return None
    resident = memory.resident()
    room = min(memory.available() + resident, host_cap or math.inf)
    spare = room / _MARGIN / local_size(job.ranks) - resident - job.estimate(memory_settings).needs().host
    return replace(memory_settings, reused=int(max(0, min(spare, memory_settings.reused))))


def _output_bytes(job: Job | None, exporter: Exporter, contents: OutputDescription) -> int:
    if job and exporter.holds_whole_model:
        return exporter.size(contents) + job.channel_scales_bytes()
    return exporter.size(contents)


def _gpu_in_use(job: Job | None, settings: ExportSettings) -> torch.device | None:
    if job and job.device.type != "cpu":
        return job.device
    return None if settings.device.type == "cpu" else settings.device


def _candidates(job: Job | None, export_cost: ExportCost) -> Iterator[_Candidate]:
    """Yield the ways to run, from the usual one to the leanest."""
    resident = memory.resident()
    exporting_host = resident + export_cost.host
    if job is None:
        yield _Candidate(None, {"host": exporting_host, "device": export_cost.device})
        return
    for memory_settings in job.usual_memory_settings.leaner():
        rank = job.estimate(memory_settings).needs()
        quantizing_host = local_size(job.ranks) * (resident + rank.host)
        yield _Candidate(
            memory_settings,
            {"host": max(quantizing_host, exporting_host), "device": max(rank.device, export_cost.device)},
        )


def _choose(candidates: list[_Candidate], gpu: torch.device | None, cap: int | None) -> _Candidate:
    """Return the first candidate that is within the cap, and within what the machine has."""
    capped: _Place = "device" if gpu else "host"
    least_cap = _NEXT_START * _MARGIN * min(each.peak[capped] for each in candidates)
    if cap:
        candidates = [each for each in candidates if _MARGIN * each.peak[capped] <= cap]
        if not candidates:
            raise UnavailableError(
                f"This cannot run in {human_size(cap)}. The least that would do is {_cap_option(least_cap)}."
            )

    # Leaner settings change the last bits of the result, so on a CPU the user must ask for them with a cap.
    may_go_leaner = bool(cap or gpu)
    rooms: dict[_Place, float] = {
        "host": memory.available() + memory.resident(),
        "device": free_bytes(gpu) if gpu else math.inf,
    }
    for place, room in rooms.items():
        fitting = [each for each in candidates if each.peak[place] <= _MARGIN * room]
        if fitting and (may_go_leaner or fitting[0] is candidates[0]):
            candidates = fitting
            continue
        if fitting:
            remedy = f"Quantize with {_cap_option(max(room, least_cap))}, which is slower."
        else:
            least = min(each.peak[place] for each in candidates)
            remedy = (
                f"The least that would do is {human_size(least)}. Close other programs, raise the "
                f"container's limit, or use fewer {option('devices')} or a larger machine."
            )
        raise UnavailableError(
            f"This needs about {human_size(candidates[0].peak[place])} of {place} memory, "
            f"and {human_size(room)} can be had. {remedy}"
        )
    return candidates[0]


def _cap_option(size: float) -> str:
    return option("max_memory", f"{math.ceil(size / 2**20)}MiB")
