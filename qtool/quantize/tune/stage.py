"""Tuning the folder that the block loop has written, and replacing its shards if that made it closer."""

import logging
import math
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from qtool.checkpoint.channel_scales import read as read_channel_scales
from qtool.checkpoint.headers import read_header
from qtool.formats import own
from qtool.formats.manifest import Manifest, TuningRecord
from qtool.models.native import NativeModel
from qtool.models.opening import open_output
from qtool.models.pretrained import Pretrained
from qtool.models.saving import FolderWriter, shard_names, update_folder
from qtool.quantize.job import Job
from qtool.quantize.resume import Journal
from qtool.quantize.tune.distillation import Distillation
from qtool.quantize.tune.forward import forward_of
from qtool.quantize.tune.text import TuningText, count_tokens
from qtool.quantize.tune.weights import StreamedWeights, Student
from qtool.system import memory
from qtool.system.progress import Progress

log = logging.getLogger(__name__)

TASK = "Tuning"
_SECONDS_BETWEEN_SAVES = 120


@torch.inference_mode(False)
def tune(job: Job, folder: Path, *, journal: Journal | None, progress: Progress) -> None:
    """Tune the job's finished checkpoint in `folder`, and add the record of that to its manifest."""
    assert job.calibration
    text = TuningText.of(job.calibration)
    if job.ranks > 1:
        log.info("Tuning runs on one device.")
    quantized = open_output(folder, job.model)
    student = Student(
        quantized,
        norm_offsets=_norm_offsets(quantized),
        frozen=[f"{module}.weight" for module, recipe in job.plan.recipes.items() if recipe.one_scale],
        device=job.device,
        operand_dtype=job.operand_dtype,
    )
    distillation = Distillation(
        StreamedWeights(job.model, device=job.device, operand_dtype=job.operand_dtype),
        student,
        forward_of(job.model, longest=text.longest, device=job.device),
        steps=len(text.steps),
    )

    progress(TASK, 0, len(text.steps))
    before = distillation.kl(text.held_back)
    _learn(distillation, text, journal=journal, progress=progress)
    after = distillation.kl(text.held_back)
    del distillation
    memory.release()

    is_closer = after < before
    finding = f"the KL on held-back calibration text from {before:.3g} to {after:.3g}"
    if is_closer:
        log.info("Tuning lowered %s.", finding)
        _replace_shards(folder, student)
    else:
        log.warning("Tuning took %s, so the model is left untuned.", finding)
    record = TuningRecord(
        tokens=count_tokens(text.learnt),
        sha256=text.sha256,
        steps=len(text.steps),
        held_back_tokens=count_tokens(text.held_back),
        kl_before=_for_manifest(before),
        kl_after=_for_manifest(after),
        kept=is_closer,
    )
    update_folder(folder, Manifest(tuning=record))


def _learn(
    distillation: Distillation, text: TuningText, *, journal: Journal | None, progress: Progress
) -> None:
    """Take all the steps that the journal does not hold already."""
    name = f"tuning-{text.sha256[:16]}"  # The journal's own key leaves out the spare sequences.
    total = len(text.steps)
    if journal and (file := journal.kept(name)):
        distillation.load(file)
        log.info("Tuning goes on from an unfinished run, after %d of %d steps.", distillation.done, total)
    saved_at = time.monotonic()
    for step in text.steps[distillation.done :]:
        distillation.step(step)
        is_due = distillation.done == total or time.monotonic() - saved_at >= _SECONDS_BETWEEN_SAVES
        if journal and is_due:
            journal.keep(name, distillation.save)
            saved_at = time.monotonic()
        progress(TASK, distillation.done, total)


def _norm_offsets(model: Pretrained) -> dict[str, float]:
    """Return the names of the norms' weights, each with the number that its norm adds to it.

    transformers' modules do not tell that number, but folding channel scales into a norm has found it. Where
    it stays unknown, a gain merely moves the weight by another amount.
    """
    outline = model.outline
    scales = read_channel_scales(model.checkpoint.folder, model.checkpoint.manifest)
    folds = scales.folds if scales else {}
    usual = model.config.norm_offset if isinstance(model, NativeModel) else 0.0
    offsets = {}
    for name, shape in outline.tensor_shapes.items():
        module = name.removesuffix(".weight")
        is_norm = len(shape) == 1 and module != name
        if is_norm and name not in outline.copied and model.is_stored_as_floats(name):
            offsets[name] = folds[module].offset if module in folds else usual
    return offsets


def _replace_shards(folder: Path, student: Student) -> None:
    """New files take the place of the old ones, which must not change, since the journal shares them."""
    model = student.model
    with TemporaryDirectory(dir=folder) as scratch:
        writer = FolderWriter(model, Path(scratch), own)
        written = []
        for names in shard_names(model):
            written.append(writer.write({name: student.current(name) for name in names}))
        for new, old in zip(written, sorted(folder.glob("model-*.safetensors")), strict=False):
            if read_header(new).keys() != read_header(old).keys():
                raise AssertionError(f"Tuning would change which tensors {old.name} holds.")
            new.chmod(old.stat().st_mode)
            new.replace(old)


def _for_manifest(kl: float) -> float | None:
    return float(f"{kl:.4g}") if math.isfinite(kl) else None
