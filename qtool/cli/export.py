"""export."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from qtool.cli import options as o
from qtool.cli.console import console
from qtool.cli.quantize import announce, show_plan, show_written
from qtool.cli.request import Request, one_model, refuse_calibration
from qtool.errors import InputError, suggestion
from qtool.output import check_output, staged

_BUILT: dict[str, Literal["so", "pt2", "pte"]] = {"so": "so", "pt2": "pt2", "pte": "pte"}
_SUFFIXES = ("so", "pt2", "pte", "gguf")
_PLANNED = ("gguf", "compressed-tensors", "gptq", "awq", "modelopt", "hf")


def _target(
    output: Path | None, format: str | None, dso: Path | None, package: Path | None, pte: Path | None
) -> tuple[Path | None, Literal["so", "pt2", "pte"]]:
    given = [
        (path, kind) for path, kind in ((output, None), (dso, "so"), (package, "pt2"), (pte, "pte")) if path
    ]
    if len(given) > 1:
        raise InputError("More than one output was named. Export each in a command of its own.")
    path, kind = given[0] if given else (None, None)
    suffix = path.suffix[1:].lower() if path else None
    named = {name for name in (format and format.lower(), kind, suffix in _SUFFIXES and suffix) if name}
    if len(named) > 1:
        raise InputError(f"{path} and --format name different formats. Make them agree.")
    if path and not named:
        raise InputError(f"The name {path} does not tell a format. End it in .so or .pt2, or pass --format.")
    name = named.pop() if named else "so"
    if name not in _BUILT:
        cause = "is not built yet." if name in _PLANNED else f"is unknown.{suggestion(name, _BUILT)}"
        raise InputError(
            f"The format '{name}' {cause} Use so or pt2, or 'qtool quantize' for compressed-tensors."
        )
    return path, _BUILT[name]


def export(
    model: o.Model = None,
    quant: o.Quant = None,
    output: Annotated[
        Path | None, Option("-o", "--output", help="Default: named after the model and scheme.")
    ] = None,
    format: Annotated[str | None, Option(help="so or pt2. Default: the output's suffix, else so.")] = None,
    max_seq_length: Annotated[int | None, Option(min=1, help="The cache's length. Default: 2048.")] = None,
    no_verify: Annotated[
        bool, Option("--no-verify", help="Do not check the artifact in a fresh process.")
    ] = False,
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
    output_dso_path: Annotated[Path | None, Option(hidden=True)] = None,
    output_aoti_package_path: Annotated[Path | None, Option(hidden=True)] = None,
    output_pte_path: Annotated[Path | None, Option(hidden=True)] = None,
) -> None:
    """Compile a model, quantized if asked, into one .so or .pt2 file: for the CPU, or --device cuda."""
    path, kind = _target(output, format, output_dso_path, output_aoti_package_path, output_pte_path)
    model = one_model(model, checkpoint_path)
    request = Request(model, revision, token, tokenizer_path, quant, dtype, device, threads)
    runs_on = "cpu" if request.device in (None, "fast") or kind == "pte" else str(request.device)
    if not runs_on.startswith(("cpu", "cuda")):
        raise InputError(
            f"An artifact for {runs_on} is not built yet. Pass --device cpu or cuda, or use 'qtool quantize'."
        )
    pretrained = request.pretrained

    from qtool.export import pipeline
    from qtool.export.pte.limits import LIMITS
    from qtool.models.placement import choose_device
    from qtool.models.pretrained import Pretrained
    from qtool.quantize.job import origin
    from qtool.spec.limits import ANY

    length = pretrained.context(max_seq_length, "--max-seq-length")
    job, history = None, pretrained.checkpoint.manifest or {}
    if request.quantizes:
        job = request.job(
            calibration or (),
            batch_size=batch_size,
            seed=seed,
            strict=strict,
            limits=LIMITS if kind == "pte" else ANY,
        )
    else:
        refuse_calibration(calibration or ())
        _ = pretrained.tokenizer
    size = job.size() if job else pretrained.checkpoint.size()
    path = path or Path(f"{request.default_name(job.plan.label if job else history.get('label'))}.{kind}")
    check_output(
        path, folder=False, force=force, inputs=request.inputs(calibration or ()), size=size * (1 + bool(job))
    )
    pipeline.check_toolchain(size, target := choose_device(runs_on), kind)
    if job:
        announce(job)
    if dry_run:
        return show_plan(path, size, job)
    with staged(path, folder=False, force=force) as draft:
        if job:
            (folder := draft.with_name(f"{draft.name}.checkpoint")).mkdir()
            history = job.write(folder, console.progress)
            pretrained = Pretrained(folder, pretrained.checkpoint.dtype)
        fresh = origin(pretrained, request.source)
        history = fresh | history | {"dtype": fresh["dtype"]}
        written, distances = pipeline.export(
            pretrained, history, draft, kind, length, not no_verify, console.progress, target
        )
    if distances:
        console.note("Verified in a fresh process.")
    show_written(path, written, format=kind, verification=distances)
