"""The most bytes that an output may have, held against its estimate and then against the real thing."""

from pathlib import Path

from qtool.api.export_request import ExportRequest
from qtool.api.planning import ExportPlan
from qtool.errors import CheckError, InputError, option
from qtool.system.output import human_size, size_on_disk


def check_estimated_size(request: ExportRequest, export_plan: ExportPlan, estimated: int) -> None:
    """Refuse a spec that has schemes or a budget of its own, if it may be larger than the option `size`."""
    limit = request.size_bytes
    if limit is None:
        return
    # The estimate is that of one choice, and the measured choice may come nearer to its budget.
    size = _most_that_auto_takes(request, export_plan) or estimated
    if size > limit:
        raise InputError(
            f"This spec gives about {human_size(size)}, which is over "
            f"{option('size', request.options['size'])}. "
            f"Leave out {option('quant')}, so that the schemes are chosen to fit."
        )


def check_real_size(request: ExportRequest, export_plan: ExportPlan, draft: Path) -> None:
    budgeted = _budgeted_size(request, export_plan)
    limit = min(filter(None, [budgeted, request.size_bytes]), default=None)
    if limit is None:
        return
    size = size_on_disk(draft)
    if size <= limit:
        return
    if limit == budgeted:
        remedy = f"Choose for {2 * limit - size} bytes, with {option('size')} as the only budget."
    else:
        remedy = (
            f"Raise it to {option('size', size)}, which keeps the finished blocks, "
            f"or leave out {option('quant')}."
        )
    raise CheckError(f"The output has {size:,} bytes, which is over its limit of {limit:,}. {remedy}")


def _budgeted_size(request: ExportRequest, export_plan: ExportPlan) -> int | None:
    """Return the size of this very output that linear:auto is to meet, if there is one."""
    job = export_plan.job
    if job is None or job.budget is None or job.spec.auto is None or request.is_temporary:
        return None
    is_named_file = job.spec.llama_cpp_name is not None and export_plan.exporter.name == "gguf"
    return job.budget.limit if job.spec.auto.size_bytes or is_named_file else None


def _most_that_auto_takes(request: ExportRequest, export_plan: ExportPlan) -> int | None:
    budgeted = _budgeted_size(request, export_plan)
    if budgeted is None:
        return None
    assert export_plan.job and export_plan.job.budget
    budget = export_plan.job.budget
    return min(budgeted, budget.fixed + budget.most)
