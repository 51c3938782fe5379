"""This module turns an order into an output. It makes all the checks first, and then does the work."""

import logging
import math
from collections import Counter
from typing import cast

import torch

from qtool.api import pipeline
from qtool.api.export_request import ExportRequest
from qtool.api.results import Planned, Written
from qtool.errors import InputError
from qtool.export.builders import cache_length
from qtool.export.compiled import Compiled
from qtool.export.delivery import Delivery
from qtool.export.estimate import forecast
from qtool.export.exporter import Exporter, ExportSettings
from qtool.export.exporters import CHECKPOINT, exporter_for
from qtool.export.sizes import OutputDescription
from qtool.formats import artifact
from qtool.formats.consumers import serve_command
from qtool.formats.manifest import DEFAULT_MAX_KL, Manifest
from qtool.formats.names import FILES
from qtool.models.layout import matrix_shapes
from qtool.models.placement import choose_device
from qtool.models.pretrained import Pretrained
from qtool.quantize.job import Job
from qtool.spec.constraints import in_block
from qtool.system.output import check_output, human_size, human_time, size_on_disk, staged, state_folder

log = logging.getLogger(__name__)


class Production:
    """Making one reads no weight, and refuses all that can be refused before the work starts."""

    def __init__(self, order: ExportRequest) -> None:
        self.order = order
        model = order.pretrained
        self.format = order.output_format(quantized=order.quantizes or model.checkpoint.quantized)
        self.target = CHECKPOINT if order.own else exporter_for(self.format)
        device = choose_device(order.runs_on)
        if isinstance(self.target, Compiled):
            length = cache_length(model, cast(artifact.Format, self.format), device, order.max_seq_length)
        else:
            length = model.context(order.max_seq_length, "--max-seq-length")
        self.settings = ExportSettings(
            max_seq_length=length,
            verify=order.verify,
            device=device,
            ranks=order.ranks,
        )
        delivery = Delivery(model, self.target, self.settings, named=order.named_consumer)
        self.limits = delivery.limits
        self.job = self._plan()
        contents = OutputDescription.of(model, self.job, length)
        self.consumer = delivery.consumer(contents)
        self.ahead = forecast(self.job, self.target, contents, self.settings, order.cap)

        label = self.job.plan.label if self.job else (model.checkpoint.manifest or Manifest()).label
        self.path = order.destination(self.format, label)
        check_output(
            self.path,
            folder=self.target.is_folder,
            force=order.force,
            inputs=order.inputs(),
            size=self.ahead.disk,
            temporary=self.ahead.temporary,
        )
        self.target.check(contents, self.settings, self.ahead.size)
        suffix = self.path.suffix.lower()
        if self.target.is_folder and suffix[1:] in FILES:
            log.warning("%s will be a folder. For a %s file, use 'qtool export'.", self.path, suffix)

    def _plan(self) -> Job | None:
        """Return the quantization to run. Without one, the model must suit the format as it is."""
        order = self.order
        if order.quantizes or order.own:
            return order.job(
                batch_size=order.batch_size,
                seed=order.seed,
                strict=order.strict,
                limits=self.limits,
                devices=order.devices or 1,
            )
        order.pretrained.check_within(self.limits)
        _ = order.pretrained.tokenizer
        self._check_measurable()
        return None

    def _check_measurable(self) -> None:
        """Refuse a limit that the user chose and that nothing could be held against."""
        model = self.order.pretrained
        if self.order.max_kl in (None, DEFAULT_MAX_KL):
            return
        if not pipeline.is_original(model) and pipeline.known_kl(model) is None:
            raise InputError(
                f"{self.order.source.name} is quantized already and records no KL, so --max-kl has nothing "
                "to judge. Leave it out, and measure the model with 'qtool eval --reference'."
            )

    def announce(self) -> None:
        job, ahead = self.job, self.ahead
        if job:
            layers = [f"{count} x {name}" for name, count in Counter(job.recipes().values()).items()]
            layers += ["an FP8 cache"] * job.plan.kv_cache
            log.info("Plan for %s: %s; about %s.", job.source.name, ", ".join(layers), human_size(ahead.size))
        if job and (chosen := job.calibration):
            files = ", ".join(chosen.files) or "the shipped corpus"
            log.info(
                "Calibration: %d tokens in %d sequences, from %s.",
                chosen.tokens,
                len(chosen.sequences),
                files,
            )
        gpu = f", {human_size(ahead.device)} on each GPU" if ahead.device else ""
        needs = (
            human_size(ahead.host),
            gpu,
            human_size(ahead.disk + ahead.temporary),
            human_time(ahead.seconds),
        )
        log.info("It needs about %s of memory%s, %s of disk, and roughly %s.", *needs)

    def planned(self, warnings: list[str]) -> Planned:
        job, ahead = self.job, self.ahead
        return Planned(
            path=self.path,
            format=self.format,
            consumer=self.consumer.name if self.consumer else None,
            estimated_bytes=ahead.size,
            host_memory_bytes=ahead.host,
            device_memory_bytes=ahead.device,
            disk_bytes=ahead.disk + ahead.temporary,
            seconds=round(ahead.seconds),
            batch_size=job.memory_settings.batch_size if job else None,
            spec=job.plan.spec if job else None,
            calibration=job.calibration.record() if job and job.calibration else None,
            plan=job.recipes() if job else {},
            warnings=warnings,
        )

    def write(self, warnings: list[str]) -> Written:
        order = self.order
        with staged(self.path, folder=self.target.is_folder, force=order.force) as draft:
            checked = pipeline.quantize_and_check(
                order,
                self.job,
                folder=draft if order.own else draft.with_name(f"{draft.name}.checkpoint"),
                format=self.format,
                limits=self.limits,
                state=state_folder(self.path),
                force=order.force,
            )
            model = checked.model
            exported = self.target.write(
                model, checked.history, draft, settings=self.settings, progress=order.progress
            )
        verification = (exported.distances or {}) | checked.history.data().get("verification", {})
        size = size_on_disk(self.path)
        source = order.pretrained
        return Written(
            path=self.path,
            format=self.format,
            size_bytes=size,
            source_bytes=sum(source.checkpoint.sizes().values()),
            bits_per_weight=8 * size / source.parameters(),
            block_bits_per_weight=_block_bits(model, self.target),
            manifest=exported.manifest.data(),
            verification=verification or None,
            warnings=warnings,
            consumer=self.consumer.name if self.consumer else None,
            serve_command=self._serve_command(),
            is_chat_model=bool(source.tokenizer.chat_template),
        )

    def _serve_command(self) -> str | None:
        if self.consumer is None:
            return None
        is_float16 = self.order.pretrained.checkpoint.dtype == torch.float16
        runs_in_float16 = is_float16 or self.consumer.formats[self.format].always_float16
        return serve_command(self.consumer, self.path, self.order.ranks, bfloat16=not runs_in_float16)


def _block_bits(model: Pretrained, target: Exporter) -> float:
    shapes = {module: shape for module, shape in matrix_shapes(model.config).items() if in_block(module)}
    schemes, stored = {} if target.name == "hf" else model.schemes, model.checkpoint.sizes()

    def size(module: str, shape: tuple[int, int]) -> int:
        if module not in schemes:
            return math.prod(shape) * model.checkpoint.dtype.itemsize
        return schemes[module].bytes(shape, 2) if target.limits.scales else stored[f"{module}.weight"]

    return 8 * sum(map(size, shapes, shapes.values())) / sum(map(math.prod, shapes.values()))
