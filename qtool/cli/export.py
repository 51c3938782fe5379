"""export."""

from pathlib import Path
from typing import Annotated

from typer import Option

from qtool.cli import options as o
from qtool.cli.console import console
from qtool.cli.quantize import announce, show_plan, show_written
from qtool.cli.request import Request, memory_cap, one_model, refuse_calibration
from qtool.errors import InputError, suggestion
from qtool.output import check_output, staged, state_folder

COMPILED = ("so", "pt2", "pte")
FILES = (*COMPILED, "gguf")
FORMATS = (*FILES, "compressed-tensors", "gptq", "awq", "modelopt", "hf")


def _target(
    format: str | None, *outputs: tuple[Path | None, str | None], default: str | None
) -> tuple[Path | None, str]:
    """`outputs` are the options that can name one, each with the format that it implies."""
    given = [(path, kind) for path, kind in outputs if path]
    if len(given) > 1:
        raise InputError("More than one output was named. Export each in a command of its own.")
    path, kind = given[0] if given else (None, None)
    suffix = path.suffix[1:].lower() if path else None
    named = {name for name in (format and format.lower(), kind, suffix in FILES and suffix) if name}
    if len(named) > 1:
        raise InputError(f"{path} and --format name different formats. Make them agree.")
    if path and not named and not default:
        raise InputError(
            f"The name {path} does not tell a format. End it in .so, .pt2, .pte or .gguf, or pass --format."
        )
    if (name := named.pop() if named else default or "so") not in FORMATS:
        raise InputError(
            f"The format '{name}' is unknown.{suggestion(name, FORMATS)} Use one of: {', '.join(FORMATS)}."
        )
    return path, name


def export(
    model: o.Model = None,
    quant: o.Quant = None,
    output: Annotated[
        Path | None, Option("-o", "--output", help="Default: named after the model and scheme.")
    ] = None,
    format: Annotated[
        str | None, Option(help=f"{', '.join(FORMATS)}. Default: the output's suffix, else so.")
    ] = None,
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
    params_path: o.ParamsPath = None,
    adapter: o.Adapter = None,
    max_memory: o.MaxMemory = None,
    devices: o.Devices = None,
    tensor_parallel: o.TensorParallel = None,
) -> None:
    """Write a model, quantized if asked, as a compiled file or in a server's format."""
    outputs = (
        (output, None),
        (output_dso_path, "so"),
        (output_aoti_package_path, "pt2"),
        (output_pte_path, "pte"),
    )
    ranks, cap = tensor_parallel or 1, memory_cap(max_memory)
    path, kind = _target(format, *outputs, default="compressed-tensors" if ranks > 1 else None)
    if ranks > 1 and kind in FILES:
        raise InputError(
            f"A .{kind} holds one rank. Leave out --tensor-parallel, or name a folder's --format."
        )
    if max_seq_length and kind not in COMPILED:
        raise InputError(
            f"--max-seq-length sizes a compiled file's cache, and {kind} has none. Leave it out."
        )
    model = one_model(model, checkpoint_path)
    request = Request(
        model, revision, token, tokenizer_path, quant, dtype, device, threads, params_path, adapter
    )
    runs_on = str(request.device) if request.device not in (None, "fast") and kind in ("so", "pt2") else "cpu"
    if not runs_on.startswith(("cpu", "cuda")):
        raise InputError(
            f"An artifact for {runs_on} is not built yet. Pass --device cpu or cuda, or use 'qtool quantize'."
        )
    pretrained = request.pretrained

    from qtool.export.forecast import forecast
    from qtool.export.sizes import Contents
    from qtool.export.targets import TARGETS, Settings
    from qtool.models.placement import choose_device
    from qtool.models.pretrained import Pretrained
    from qtool.models.ranks import split_limits
    from qtool.quantize.job import origin

    target, length = TARGETS[kind], pretrained.context(max_seq_length, "--max-seq-length")
    settings = Settings(length, not no_verify, choose_device(runs_on), ranks)
    job, history = None, pretrained.checkpoint.manifest or {}
    limits = split_limits(target.limits, pretrained.config, ranks)
    if request.quantizes:
        job = request.job(
            calibration or (),
            batch_size=batch_size,
            seed=seed,
            strict=strict,
            limits=limits,
            devices=devices or 1,
        )
    else:
        refuse_calibration(calibration or ())
        pretrained.check_within(limits)
        _ = pretrained.tokenizer
    ahead = forecast(job, target, contents := Contents.of(pretrained, job, length, ranks), settings, cap)
    name = request.default_name(job.plan.label if job else history.get("label"))
    path = path or Path(f"{name}-{kind}" if target.folder else f"{name}.{kind}")
    check_output(
        path,
        folder=target.folder,
        force=force,
        inputs=request.inputs(calibration or ()),
        size=ahead.disk,
        temporary=ahead.temporary,
    )
    target.check(pretrained, contents.tied, ahead.size, settings.device)
    announce(job, ahead)
    if dry_run:
        return show_plan(path, ahead, job)
    with staged(path, folder=target.folder, force=force) as draft:
        if job:
            (folder := draft.with_name(f"{draft.name}.checkpoint")).mkdir()
            history = job.write(folder, console.progress, state_folder(path))
            pretrained = Pretrained(folder, pretrained.checkpoint.dtype)
        fresh = origin(pretrained, request.source)
        history = fresh | history | {key: fresh[key] for key in ("dtype", "adapter") if key in fresh}
        written, distances = target.write(pretrained, history, draft, settings, console.progress)
    if distances and kind in COMPILED:
        console.note("Verified in a fresh process.")
    if ranks > 1:
        console.note(
            "qtool runs these ranks' files. A server splits a plain folder itself, and cannot load them."
        )
    show_written(path, written, format=kind, verification=distances)
