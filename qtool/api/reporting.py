"""What the pipeline tells its caller: the plan before the work, and the result after it."""

import logging
import math
import re
from collections import Counter
from pathlib import Path

import torch

from qtool.api.planning import ExportPlan
from qtool.api.results import Planned, Written
from qtool.errors import option
from qtool.export.estimate import RunEstimate
from qtool.export.exporter import Exported, Exporter
from qtool.formats.consumers import serve_command
from qtool.formats.manifest import describe_left_float
from qtool.models.pretrained import Pretrained
from qtool.quantize.left_float import left_float_records
from qtool.spec.constraints import in_block
from qtool.system.output import human_size, human_time, size_on_disk

log = logging.getLogger(__name__)

_EXPERT_INDEX = re.compile(r"(?<=\.experts\.)\d+")
_NARROW_SCALE_BYTES = 2  # A format that has a dtype of its own for scales uses a 16-bit one.


def announce(export_plan: ExportPlan, needs: RunEstimate) -> None:
    if job := export_plan.job:
        parts = [f"{count} x {recipe}" for recipe, count in Counter(job.recipe_names().values()).items()]
        if job.plan.fp8_cache:
            parts.append("an FP8 cache")
        log.info("Plan for %s: %s; about %s.", job.location.name, ", ".join(parts), human_size(needs.size))
        if job.budget and job.budget.excess and export_plan.exporter.name == "gguf":
            log.warning(
                "With its records, even the smallest file of this model is up to %s larger than llama.cpp's.",
                human_size(job.budget.excess),
            )
        for line in describe_left_float(left_float_records(job.plan.left_float)):
            log.info("Left float: %s.", line)
    _announce_dequantization(export_plan, needs)
    if calibration := export_plan.calibration:
        log.info(
            "Calibration: %d tokens in %d sequences, from %s.",
            calibration.tokens,
            len(calibration.sequences),
            ", ".join(calibration.files) or "the shipped corpus",
        )
    log.info(
        "It needs about %s of memory%s, %s of disk, and roughly %s.",
        human_size(needs.host),
        f", {human_size(needs.device)} on each GPU" if needs.device else "",
        human_size(needs.disk + needs.temporary_disk),
        human_time(needs.seconds),
    )


def _announce_dequantization(export_plan: ExportPlan, needs: RunEstimate) -> None:
    dequantization = export_plan.input_model.checkpoint.dequantization
    if dequantization is None:
        return
    if export_plan.job:
        log.warning(
            "The source is quantized already, as %s. It is read as floats, so its weights will be rounded "
            "twice. If the model has a float release, that one gives a closer result.",
            dequantization.name,
        )
        source_size = sum(export_plan.input_model.checkpoint.sizes().values())
        if needs.size > source_size:
            log.warning(
                "The output will be larger than the source's %s of weights. If your consumer runs %s, "
                "the source itself is both smaller and closer.",
                human_size(source_size),
                dequantization.name,
            )
    else:
        log.warning(
            "The source is quantized as %s, whose codes qtool cannot keep. The output holds their values as "
            "floats, and so is larger. To make it small again, add %s.",
            dequantization.name,
            option("quant"),
        )


def planned(export_plan: ExportPlan, needs: RunEstimate, warnings: list[str]) -> Planned:
    job = export_plan.job
    left_float = left_float_records(job.plan.left_float) if job else {}
    return Planned(
        path=export_plan.path,
        format=export_plan.exporter.name,
        consumer=export_plan.consumer.name if export_plan.consumer else None,
        estimated_bytes=needs.size,
        host_memory_bytes=needs.host,
        device_memory_bytes=needs.device,
        disk_bytes=needs.disk + needs.temporary_disk,
        seconds=round(needs.seconds),
        batch_size=needs.memory_settings.batch_size if needs.memory_settings else None,
        spec=job.plan.spec if job else None,
        calibration=export_plan.calibration.record() if export_plan.calibration else None,
        plan=_with_experts_gathered(job.recipe_names()) if job else {},
        left_float={kind: record.data() for kind, record in left_float.items()},
        warnings=warnings,
    )


def _with_experts_gathered(recipes: dict[str, str]) -> dict[str, str]:
    """Give one entry to the same linear of all of a block's experts, where they share a recipe."""
    recipes_by_glob: dict[str, dict[str, str]] = {}
    for module, recipe in recipes.items():
        recipes_by_glob.setdefault(_EXPERT_INDEX.sub("*", module), {})[module] = recipe
    gathered: dict[str, str] = {}
    for glob, members in recipes_by_glob.items():
        distinct = set(members.values())
        gathered |= {glob: distinct.pop()} if len(distinct) == 1 else members
    return gathered


def written(
    export_plan: ExportPlan,
    checkpoint: Pretrained,
    exported: Exported,
    *,
    header: Path | None,
    warnings: list[str],
) -> Written:
    manifest = exported.manifest.data()
    verification = (exported.distances or {}) | manifest.get("verification", {})
    size = size_on_disk(export_plan.path)
    return Written(
        path=export_plan.path,
        format=export_plan.exporter.name,
        size_bytes=size,
        source_bytes=sum(export_plan.input_model.checkpoint.sizes().values()),
        bits_per_weight=8 * size / export_plan.input_model.parameters(),
        block_bits_per_weight=_block_bits_per_weight(checkpoint, export_plan.exporter),
        manifest=manifest,
        verification=verification or None,
        warnings=warnings,
        consumer=export_plan.consumer.name if export_plan.consumer else None,
        serve_command=_serve_command(export_plan),
        is_chat_model=bool(export_plan.input_model.tokenizer.chat_template),
        runs_own_code=_runs_own_code(export_plan.input_model),
        header=header,
    )


def _runs_own_code(model: Pretrained) -> bool:
    """Tell whether the model was read with code of its own, which its output then names too."""
    return model.address.trust_remote_code and bool(model.checkpoint.config.get("auto_map"))


def _serve_command(export_plan: ExportPlan) -> str | None:
    if export_plan.consumer is None:
        return None
    is_float16 = export_plan.input_model.checkpoint.dtype == torch.float16
    runs_in_float16 = is_float16 or export_plan.consumer.formats[export_plan.exporter.name].always_float16
    return serve_command(
        export_plan.consumer,
        export_plan.path,
        export_plan.settings.ranks,
        bfloat16=not runs_in_float16,
        own_code=_runs_own_code(export_plan.input_model),
    )


def _block_bits_per_weight(model: Pretrained, exporter: Exporter) -> float:
    """Return the mean bits of a weight of the blocks' linears in the output, with its scales and zeros."""
    schemes = {} if exporter.name == "hf" else model.schemes  # The hf format holds only floats.
    stored_bytes = model.checkpoint.sizes()
    total_bytes = 0
    total_weights = 0
    for module, shape in model.outline.matrix_shapes.items():
        if not in_block(module):
            continue
        total_weights += math.prod(shape)
        if module not in schemes:
            total_bytes += math.prod(shape) * model.checkpoint.dtype.itemsize
        elif exporter.constraints.scale_dtype_name:
            total_bytes += schemes[module].bytes(shape, _NARROW_SCALE_BYTES)
        else:
            total_bytes += stored_bytes[f"{module}.weight"]
    return 8 * total_bytes / total_weights
