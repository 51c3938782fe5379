"""What a run will take, known from headers alone, and held against what there is."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from qtool.distributed.process_group import local_size
from qtool.errors import UnavailableError
from qtool.export.exporter import ExportCost, Exporter, ExportSettings
from qtool.export.fidelity import measure
from qtool.export.sizes import OutputDescription
from qtool.quantize.calibration.activation_store import free_bytes
from qtool.quantize.job import Job
from qtool.quantize.memory_settings import MemorySettings
from qtool.system import memory
from qtool.system.output import human_size

log = logging.getLogger(__name__)

_DOUBT = 1.1  # the estimate's error, which counts against a cap and in favour of a run that has none


@dataclass(frozen=True)
class Forecast:
    """In bytes. `host` is for all this machine's processes, and `device` for each GPU."""

    size: int
    host: int
    device: int
    disk: int  # beside the output, and with it
    temporary: int  # more, in TMPDIR
    seconds: float


class _Way(NamedTuple):
    """One way to run, and its peaks."""

    memory_settings: MemorySettings | None
    host: int
    device: int


def _ways(job: Job | None, writing: ExportCost) -> Iterator[_Way]:
    """From the usual to the leanest."""
    base = memory.resident()
    if job is None:
        yield _Way(None, base + writing.host, writing.device)
        return
    for memory_settings in job.memory_settings.leaner():
        needs = job.estimate(memory_settings).needs()
        host = max(local_size(job.ranks) * (base + needs.host), base + writing.host)
        yield _Way(memory_settings, host, max(needs.device, writing.device))


def _flag(count: float) -> str:
    return f"--max-memory {math.ceil(count / 2**20)}MiB"


def _choose(ways: list[_Way], gpu: torch.device | None, cap: int | None) -> _Way:
    """The cap is on the GPU's memory if one does the work, else on the host's."""
    capped = "device" if gpu else "host"
    least = 1.02 * _DOUBT * min(getattr(way, capped) for way in ways)  # the next process may start larger
    if cap and not (ways := [way for way in ways if _DOUBT * getattr(way, capped) <= cap]):
        raise UnavailableError(
            f"This cannot run in {human_size(cap)}. The least that would do is {_flag(least)}."
        )
    rooms = {"host": memory.available() + memory.resident(), "device": free_bytes(gpu) if gpu else math.inf}
    for kind, room in rooms.items():
        fitting = [way for way in ways if getattr(way, kind) <= _DOUBT * room]
        if fitting and (cap or gpu or fitting[0] is ways[0]):  # a leaner way changes the bytes, so a CPU asks
            ways = fitting
            continue
        remedy = (
            f"Quantize with {_flag(max(room, least))}, which is slower."
            if fitting
            else f"The least that would do is {human_size(min(getattr(way, kind) for way in ways))}. "
            "Close other programs, raise the container's limit, or use fewer --devices or a larger machine."
        )
        raise UnavailableError(
            f"This needs about {human_size(getattr(ways[0], kind))} of {kind} memory, "
            f"and {human_size(room)} can be had. {remedy}"
        )
    return ways[0]


def forecast(
    job: Job | None,
    target: Exporter,
    contents: OutputDescription,
    settings: ExportSettings,
    cap: int | None = None,
) -> Forecast:
    """Refuses a run that would not fit, and makes the job fit under `cap`."""
    size = job.size() if job and job.plan.automatic else target.size(contents)
    if job and target.is_folder and not job.plan.automatic:
        size += job.channel_scales_bytes()
    devices = [*([job.device] if job else []), settings.device]
    gpu = next((device for device in devices if device.type != "cpu"), None)
    writing = target.estimate(contents, settings, size)
    config = contents.model.config
    if settings.verify:
        writing = replace(writing, host=max(writing.host, measure.memory_needed(config, contents.schemes)))
    memory_settings, host, device = _choose(list(_ways(job, writing)), gpu, cap)
    if job and memory_settings and memory_settings != job.memory_settings:
        log.info("To fit, activations are offloaded and the batch size is %d.", memory_settings.batch_size)
        job.memory_settings = memory_settings
    disk, seconds = size, writing.seconds
    if settings.verify:
        seconds += measure.seconds_needed(config, gpu or settings.device)
    if job:
        estimate, checkpoint = job.estimate(), 0 if target.is_checkpoint else job.size()
        disk = max(size + checkpoint, job.size() + local_size(job.ranks) * estimate.needs().disk)
        seconds += estimate.seconds()
    return Forecast(size, host, device, disk, writing.temporary_disk, seconds)
