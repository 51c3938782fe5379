"""The one pipeline, which every command that quantizes or converts a model goes through."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from qtool.api import passing_on, reporting
from qtool.api.export_request import ExportRequest
from qtool.api.header_file import check_header, write_header
from qtool.api.lazy_model import LazyModel
from qtool.api.planning import ExportPlan, check_destination, plan_export, warn_if_folder_has_file_suffix
from qtool.api.results import Planned, Written
from qtool.api.size_limit import check_estimated_size, check_real_size
from qtool.api.verification import is_original, verify
from qtool.errors import InputError
from qtool.export.estimate import RunEstimate, estimate
from qtool.export.verify.completeness import check_complete
from qtool.formats.manifest import Manifest
from qtool.models.opening import open_output
from qtool.models.pretrained import Pretrained
from qtool.quantize.calibration.selection import CalibrationSet, public_source
from qtool.quantize.job import Job, origin
from qtool.quantize.resume import Journal
from qtool.quantize.run import run_job
from qtool.system.output import staged, state_folder
from qtool.system.progress import warnings_logged


def run_export(request: ExportRequest, model: LazyModel) -> Written | Planned:
    """Open, plan, estimate, quantize, verify and write."""
    with warnings_logged() as warnings:
        # Opening, planning and estimating need only headers, so a model on the Hub is not downloaded yet.
        export_plan, needs = _prepare(request, model)
        if not request.is_temporary:
            reporting.announce(export_plan, needs)
            passing_on.announce(model.pretrained, export_plan.exporter)
        if request.dry_run:
            return reporting.planned(export_plan, needs, warnings)
        if model.is_preview:
            # The real files are checked again. The calibration text is not read again, as it may be a pipe.
            model.fetch_weights()
            export_plan, needs = _prepare(request, model, export_plan.calibration)

        # The output appears only if every step in this block succeeds.
        with _draft(request, export_plan) as draft:
            quantized = _quantize(request, export_plan, needs, draft=draft)
            manifest = _output_manifest(quantized, model)
            if export_plan.settings.verify:
                verification = verify(
                    quantized, model, format=export_plan.exporter.name, constraints=export_plan.constraints
                )
                manifest = manifest.updated(verification=verification)
            # The exporter also checks what it has written against the checkpoint.
            exported = export_plan.exporter.write(
                quantized,
                manifest,
                draft,
                settings=export_plan.settings,
                progress=request.model_request.progress,
            )
            if export_plan.exporter.holds_whole_model and not request.is_temporary:
                check_complete(export_plan.input_model, draft)
            check_real_size(request, export_plan, draft)
        if request.header:
            write_header(request.header, force=request.options["force"])
        return reporting.written(export_plan, quantized, exported, header=request.header, warnings=warnings)


def _prepare(
    request: ExportRequest, model: LazyModel, calibration: CalibrationSet | None = None
) -> tuple[ExportPlan, RunEstimate]:
    """Open the model, plan the run, and estimate what it needs. Each of them may refuse it."""
    export_plan = plan_export(request, model, calibration)
    needs = estimate(
        export_plan.job,
        export_plan.exporter,
        export_plan.contents,
        settings=export_plan.settings,
        cap=request.memory_cap,
    )
    check_estimated_size(request, export_plan, needs.size)
    check_destination(request, export_plan, needs, inputs=model.inputs())
    if request.header:
        check_header(
            request.header, output=export_plan.path, force=request.options["force"], inputs=model.inputs()
        )
    # This checks the tools too. For a CPU's .so or .pt2, it compiles the kernels unless they are cached.
    export_plan.exporter.check(export_plan.contents, export_plan.settings, needs.size)
    warn_if_folder_has_file_suffix(export_plan)
    return export_plan, needs


def _draft(request: ExportRequest, export_plan: ExportPlan) -> AbstractContextManager[Path]:
    """Return a context that gives the path to write at, and then moves the result to the plan's path."""
    if request.is_temporary:
        return nullcontext(export_plan.path)
    return staged(export_plan.path, folder=export_plan.exporter.is_folder, force=request.options["force"])


def _quantize(
    request: ExportRequest, export_plan: ExportPlan, needs: RunEstimate, *, draft: Path
) -> Pretrained:
    """Return the checkpoint to export: the job's result, or the input itself where there is no job."""
    if export_plan.job is None:
        return export_plan.input_model
    folder = draft if export_plan.exporter.is_checkpoint else draft.with_name(f"{draft.name}.checkpoint")
    folder.mkdir(exist_ok=True)
    with _kept_after_failure(request, export_plan.job, export_plan.path) as journal:
        run_job(
            export_plan.job,
            folder,
            memory_settings=needs.memory_settings,
            journal=journal,
            progress=request.model_request.progress,
        )
    return open_output(folder, export_plan.contents.model)


@contextmanager
def _kept_after_failure(request: ExportRequest, job: Job, output: Path) -> Iterator[Journal | None]:
    """Yield the journal that keeps the job's finished blocks, or None if nothing is to be kept.

    Blocks are kept after a failure of this step or any later one, until a run for the same output succeeds.
    `_work_folder` in system/output/staging.py is what keeps or deletes them. This function discards
    blocks in just two cases. Under `force`, it first discards other runs' blocks. If an `InputError` ends a
    job that has no calibration, as when the input model is refused halfway, it discards this run's.
    """
    if request.is_temporary:  # No later run could find the blocks.
        yield None
        return
    journal = Journal(state_folder(output), job.digest())
    if request.options["force"]:  # The user gives up what runs with other inputs have left.
        journal.discard_other_runs()
    else:
        journal.report_other_runs()
    try:
        yield journal
    except InputError:
        if not job.calibration:  # The input was refused halfway, and rounding it again costs little.
            journal.discard()
        raise


def _output_manifest(quantized: Pretrained, model: LazyModel) -> Manifest:
    """Return the manifest that the output starts from: all that is on record about the model itself."""
    input_model = model.pretrained
    this_run = origin(input_model, model.source)
    recorded = quantized.checkpoint.manifest or Manifest()
    # These describe the folder that the record came from, or a measurement that the output needs afresh.
    recorded = recorded.without("files", "checksums", "tensor_parallel", "verification")

    # A converted model keeps its first origin.
    manifest = this_run.updated(**recorded.data())
    # But the dtype and the adapter are this run's.
    manifest = manifest.updated(dtype=this_run.dtype)
    if this_run.adapter:
        manifest = manifest.updated(adapter=this_run.adapter)
    if calibration := manifest.calibration:  # A stored manifest may name its maker's calibration files.
        manifest = manifest.updated(calibration=calibration.updated(source=public_source(calibration.source)))
    if not is_original(input_model) and not manifest.layers:
        # Floats that another tool's codes gave are no original either.
        manifest = manifest.updated(quantized_before=True)
    return manifest
