"""quantize."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from qtool.cli import options as o
from qtool.cli.console import console
from qtool.cli.request import Request, one_model
from qtool.models.config import EMBEDDING
from qtool.output import check_output, human_size, size_on_disk, staged

if TYPE_CHECKING:
    from qtool.quantize.job import Job


def announce(job: "Job") -> None:
    counts = Counter(job.recipes().values())
    layers = ", ".join(
        [*(f"{count} x {name}" for name, count in counts.items()), *["an FP8 cache"] * job.plan.kv_cache]
    )
    console.note(f"Plan for {job.source.name}: {layers}; about {human_size(job.size())}.")
    if chosen := job.calibration:
        origin = ", ".join(chosen.files) or "the shipped corpus"
        console.note(
            f"Calibration: {chosen.tokens} tokens in {len(chosen.sequences)} sequences, from {origin}."
        )


def show_plan(path: Path, size: int, job: "Job | None") -> None:
    fields = {
        "dry_run": True,
        "path": str(path.absolute()),
        "estimated_bytes": size,
        "spec": job and job.plan.spec,
        "calibration": job and job.calibration and job.calibration.record(),
        "plan": job.recipes() if job else {},
    }
    console.result(fields, f"Would write {path}, about {human_size(size)}.")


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
) -> None:
    """Quantize a model into a compressed-tensors folder."""
    model = one_model(model, checkpoint_path)
    request = Request(
        model, revision, token, tokenizer_path, quant, dtype, device, threads, params_path, adapter
    )
    job = request.job(calibration or (), batch_size=batch_size, seed=seed, strict=strict)
    path = output or Path(request.default_name(job.plan.label))
    check_output(path, folder=True, force=force, inputs=request.inputs(calibration or ()), size=job.size())
    announce(job)
    if dry_run:
        return show_plan(path, job.size(), job)
    with staged(path, folder=True, force=force) as draft:
        manifest = job.write(draft, console.progress)
    if EMBEDDING in job.plan.recipes:
        console.note(
            "Its embedding is quantized, so transformers may not load it. 'qtool export --format' mends that."
        )
    show_written(path, manifest)
