"""From an order to an output: all the checks, and then the work."""

import logging
import math
from collections import Counter

from qtool.api.order import Order
from qtool.api.results import Planned, Written
from qtool.errors import CheckError
from qtool.export.forecast import forecast
from qtool.export.sizes import Contents
from qtool.export.target import Settings, Target
from qtool.export.targets import OWN, TARGETS
from qtool.formats.names import FILES
from qtool.models.config import EMBEDDING
from qtool.models.layout import matrix_shapes
from qtool.models.placement import choose_device
from qtool.models.pretrained import Pretrained
from qtool.models.ranks import split_limits
from qtool.output import check_output, human_size, human_time, size_on_disk, staged, state_folder
from qtool.quantize.job import origin
from qtool.spec.limits import in_block

log = logging.getLogger(__name__)


class Production:
    """Making one reads no weight, and refuses all that can be refused before the work starts."""

    def __init__(self, order: Order) -> None:
        self.order, model = order, order.pretrained
        self.target = target = OWN if order.own else TARGETS[order.kind]
        length = model.context(order.max_seq_length, "--max-seq-length")
        self.settings = Settings(length, order.verify, choose_device(order.runs_on), order.ranks)
        limits, self.job = split_limits(target.limits, model.config, order.ranks), None
        if order.quantizes or order.own:
            options = {"batch_size": order.batch_size, "seed": order.seed, "strict": order.strict}
            self.job = order.job(**options, limits=limits, devices=order.devices or 1)
        else:
            model.check_within(limits)
            _ = model.tokenizer
        contents = Contents.of(model, self.job, length, order.ranks)
        self.ahead = ahead = forecast(self.job, target, contents, self.settings, order.cap)
        self.history = model.checkpoint.manifest or {}
        self.path = order.destination(self.job.plan.label if self.job else self.history.get("label"))
        room = {"size": ahead.disk, "temporary": ahead.temporary}
        check_output(self.path, folder=target.folder, force=order.force, inputs=order.inputs(), **room)
        target.check(model, contents.tied, ahead.size, self.settings.device)
        if target.folder and (suffix := self.path.suffix.lower())[1:] in FILES:
            log.warning("%s will be a folder. For a %s file, use 'qtool export'.", self.path, suffix)
        self._announce()

    def _announce(self) -> None:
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
            estimated_bytes=ahead.size,
            host_memory_bytes=ahead.host,
            device_memory_bytes=ahead.device,
            disk_bytes=ahead.disk + ahead.temporary,
            seconds=round(ahead.seconds),
            batch_size=job.thrift.batch_size if job else None,
            spec=job.plan.spec if job else None,
            calibration=job.calibration.record() if job and job.calibration else None,
            plan=job.recipes() if job else {},
            warnings=warnings,
        )

    def write(self, warnings: list[str]) -> Written:
        order, model, history = self.order, self.order.pretrained, self.history
        fresh = origin(model, order.source)
        with staged(self.path, folder=self.target.folder, force=order.force) as draft:
            if self.job:
                folder = draft if order.own else draft.with_name(f"{draft.name}.checkpoint")
                folder.mkdir(exist_ok=True)
                history = self.job.write(folder, order.progress, state_folder(self.path))
                model = Pretrained(folder, model.checkpoint.dtype)
            history = fresh | history | {key: fresh[key] for key in ("dtype", "adapter") if key in fresh}
            try:
                written, distances = self.target.write(model, history, draft, self.settings, order.progress)
            except CheckError as error:
                if self.job and self.job.calibration:  # which may have taken hours
                    error.resumable = True
                    log.info(
                        "The quantized blocks are kept in %s for another try.", state_folder(self.path).parent
                    )
                raise
        if order.own and EMBEDDING in model.schemes:
            log.info("transformers may not load its quantized embedding. 'qtool export --format' mends that.")
        if order.ranks > 1:
            log.info(
                "qtool runs these ranks' files. A server splits a plain folder itself, and cannot load them."
            )
        size, source = size_on_disk(self.path), order.pretrained
        bits = 8 * size / source.parameters(), _block_bits(model, self.target)
        return Written(
            self.path,
            order.kind,
            size,
            sum(source.checkpoint.sizes().values()),
            *bits,
            written,
            distances,
            warnings,
        )


def _block_bits(model: Pretrained, target: Target) -> float:
    shapes = {module: shape for module, shape in matrix_shapes(model.config).items() if in_block(module)}
    schemes, stored = {} if target.name == "hf" else model.schemes, model.checkpoint.sizes()

    def size(module: str, shape: tuple[int, int]) -> int:
        if module not in schemes:
            return math.prod(shape) * model.checkpoint.dtype.itemsize
        return schemes[module].bytes(shape, 2) if target.limits.scales else stored[f"{module}.weight"]

    return 8 * sum(map(size, shapes, shapes.values())) / sum(map(math.prod, shapes.values()))
