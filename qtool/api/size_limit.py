"""The most bytes that an output may have, held against its estimate and then against the real thing."""

from pathlib import Path

from qtool.api.export_request import ExportRequest
from qtool.api.planning import ExportPlan
from qtool.errors import CheckError, InputError, option
from qtool.system.output import human_size, size_on_disk


def check_estimated_size(request: ExportRequest, export_plan: ExportPlan, estimated: int) -> None:
    """Refuse a spec that has schemes or a budget of its own, if it is larger than the option `size`."""
    limit = request.size_bytes
    if limit is None or estimated <= limit or _chosen_for(request, export_plan) <= limit:
        return
    asked = option("size", request.options["size"])
    raise InputError(
        f"This spec gives about {human_size(estimated)}, which is over {asked}. "
        f"Leave out {option('quant')}, so that the schemes are chosen to fit."
    )


def check_real_size(request: ExportRequest, export_plan: ExportPlan, draft: Path) -> None:
    limit = min(request.size_bytes or float("inf"), _chosen_for(request, export_plan))
    size = size_on_disk(draft)
    if size > limit:
        raise CheckError(
            f"The output has {size:,} bytes, which is over its limit of {limit:,}. "
            f"Ask for {option('size', 2 * limit - size)}, which leaves room for the difference."
        )


def _chosen_for(request: ExportRequest, export_plan: ExportPlan) -> float:
    """Return the size of this output that linear:auto was to meet, or infinity if there is none."""
    job = export_plan.job
    if job and job.spec.auto and job.budget and not request.is_temporary:
        if job.spec.auto.size_bytes:
            return job.spec.auto.size_bytes
        if job.spec.llama_cpp_name and export_plan.exporter.name == "gguf":
            return job.budget.limit
    return float("inf")
