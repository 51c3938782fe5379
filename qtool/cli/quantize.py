"""quantize."""

import math
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from qtool.cli import options as o
from qtool.cli.console import console
from qtool.cli.request import Request, memory_cap, one_model
from qtool.models.config import EMBEDDING
from qtool.output import check_output, human_size, size_on_disk, staged, state_folder

if TYPE_CHECKING:
    from qtool.export.forecast import Forecast
    from qtool.quantize.job import Job


def announce(job: "Job | None", ahead: "Forecast") -> None:
    if job:
        counts = Counter(job.recipes().values())
        layers = ", ".join(
            [*(f"{count} x {name}" for name, count in counts.items()), *["an FP8 cache"] * job.plan.kv_cache]
        )
        console.note(f"Plan for {job.source.name}: {layers}; about {human_size(ahead.size)}.")
    if job and (chosen := job.calibration):
        origin = ", ".join(chosen.files) or "the shipped corpus"
        console.note(
            f"Calibration: {chosen.tokens} tokens in {len(chosen.sequences)} sequences, from {origin}."
        )
    gpu = f", {human_size(ahead.device)} on each GPU" if ahead.device else ""
    time = f"{ahead.seconds / 3600:.1f} h" if ahead.seconds > 5400 else f"{math.ceil(ahead.seconds / 60)} min"
    disk = human_size(ahead.disk + ahead.temporary)
    console.note(
        f"It needs about {human_size(ahead.host)} of memory{gpu}, {disk} of disk, and roughly {time}."
    )


def show_plan(path: Path, ahead: "Forecast", job: "Job | None") -> None:
    fields = {
        "dry_run": True,
        "path": str(path.absolute()),
        "estimated_bytes": ahead.size,
        "host_memory_bytes": ahead.host,
        "device_memory_bytes": ahead.device,
        "disk_bytes": ahead.disk + ahead.temporary,
        "seconds": round(ahead.seconds),
        "batch_size": job and job.thrift.batch_size,
        "spec": job and job.plan.spec,
        "calibration": job and job.calibration and job.calibration.record(),
        "plan": job.recipes() if job else {},
    }
    console.result(fields, f"Would write {path}, about {human_size(ahead.size)}.")


def show_written(path: Path, manifest: Mapping[str, Any], **more: object) -> None:
    size = size_on_disk(path)
    fallbacks = manifest.get("fallbacks")
    rounded = (
        f" {fallbacks} layers were rounded because their method could not solve them." if fallbacks else ""
    )
    console.note(f"Wrote {human_size(size)}.{rounded}")
    console.result(
        {"path": str(path.absolute()), "size_bytes": size, **more, "manifest": manifest}, str(path)
    )


def quantize(
    quant: o.RequiredQuant,
    model: o.Model = None,
    output: Annotated[
        Path | None, Option("-o", "--output", help="Default: named after the model and scheme.")
    ] = None,
    calibration: o.Calibration = None,
    dtype: o.Dtype = None,
    device: o.Device = None,
    batch_size: o.BatchSize = 2,
    seed: o.CalibrationSeed = 0,
    dry_run: o.DryRun = False,
    strict: o.Strict = False,
    force: o.Force = False,
    threads: o.Threads = None,
    revision: o.Revision = None,
    token: o.Token = None,
    tokenizer_path: o.TokenizerPath = None,
    checkpoint_path: o.CheckpointPath = None,
    params_path: o.ParamsPath = None,
    adapter: o.Adapter = None,
    max_memory: o.MaxMemory = None,
    devices: o.Devices = None,
) -> None:
    """Quantize a model into a compressed-tensors folder."""
    model, cap = one_model(model, checkpoint_path), memory_cap(max_memory)
    request = Request(
        model, revision, token, tokenizer_path, quant, dtype, device, threads, params_path, adapter
    )
    job = request.job(
        calibration or (), batch_size=batch_size, seed=seed, strict=strict, devices=devices or 1
    )

    from qtool.export.forecast import forecast
    from qtool.export.sizes import Contents
    from qtool.export.targets import OWN, Settings

    ahead = forecast(job, OWN, Contents.of(job.model, job), Settings(0), cap)
    path = output or Path(request.default_name(job.plan.label))
    check_output(path, folder=True, force=force, inputs=request.inputs(calibration or ()), size=ahead.disk)
    announce(job, ahead)
    if dry_run:
        return show_plan(path, ahead, job)
    with staged(path, folder=True, force=force) as draft:
        manifest = job.write(draft, console.progress, state_folder(path))
    if EMBEDDING in job.plan.recipes:
        console.note(
            "Its embedding is quantized, so transformers may not load it. 'qtool export --format' mends that."
        )
    show_written(path, manifest)
