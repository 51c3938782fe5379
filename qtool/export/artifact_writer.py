"""Writing a `.so`, `.pt2` or `.pte`: a builder compiles the checkpoint, and the result is verified."""

import logging
import shutil
import tempfile
from pathlib import Path

from qtool.export.aoti import c_interface
from qtool.export.builders import builder_for
from qtool.export.exporter import Exported, ExportSettings
from qtool.export.verify import logits as verify
from qtool.formats import artifact
from qtool.formats.manifest import Manifest
from qtool.models.native import NativeModel
from qtool.models.structure import all_branches
from qtool.system.output import MANIFEST
from qtool.system.programs import check_executable, is_noexec
from qtool.tokenizers import checks

log = logging.getLogger(__name__)


def write_artifact(
    model: NativeModel, manifest: Manifest, path: Path, *, format: artifact.Format, settings: ExportSettings
) -> Exported:
    """Compile the model in a temporary folder, and move it to `path`.

    `path` is a draft, which the caller publishes. With `settings.verify`, a fresh process checks the file: at
    `path` if it can run there, or else before the move.
    """
    device = settings.device
    moves_first = not settings.verify or _runs_at_destination(path, format)
    builder_class = builder_for(format, device)
    builder = builder_class(model, format, capacity=settings.max_seq_length, device=device, mtp=settings.mtp)
    builder.load(will_verify=settings.verify)
    facts = {
        "format": format,
        "device": device.type,
        "max_seq_length": settings.max_seq_length,
        "vocab_size": model.config.vocab_size,
        "stop_ids": sorted(model.tokenizer.stop_ids),
        **model.describe(),
        **builder.facts,
        "verified": settings.verify,
    }
    # A .pte keeps a convolution's inputs by position, so it goes back for free.
    if format != "pte" and any(branch.mixer.recurrent for branch in all_branches(model.config)):
        facts["recurrent"] = True
    manifest = manifest.updated(artifact=facts)
    files = {MANIFEST: manifest.encode(), **model.tokenizer_files}
    if format == "so":
        files |= _files_for_c_callers(model)
    with tempfile.TemporaryDirectory(prefix="qtool-") as folder:
        built = builder.build(files, Path(folder))
        if format == "so" and device.type == "cpu" and c_interface.needs_libtorch(built):
            log.warning("This .so calls some of torch's own ops, so even its C interface needs libtorch.")
        if moves_first:
            built = Path(shutil.move(built, path))
        distances = None
        if builder.expected is not None:
            distances = verify.check(built, format, builder.expected, Path(folder), device)
        if not moves_first:
            shutil.move(built, path)
    return Exported(manifest, distances)


def _files_for_c_callers(model: NativeModel) -> dict[str, bytes]:
    header = c_interface.HEADER
    return {header.name: header.read_bytes(), checks.FILE: checks.checks_file(model.tokenizer)}


def _runs_at_destination(path: Path, format: artifact.Format) -> bool:
    """Tell whether the artifact can be verified at `path`. Otherwise it is verified where it is built."""
    on_noexec_disk = format == "so" and is_noexec(path.parent)
    if on_noexec_disk or format == "pt2":  # torch unpacks a .pt2 in the temporary folder.
        remedy = "The artifact is run there to verify it, so set TMPDIR to a folder on another disk."
        check_executable(Path(tempfile.gettempdir()), remedy)
    return not on_noexec_disk
