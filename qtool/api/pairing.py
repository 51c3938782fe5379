"""Opening a model and its reference so that comparing them measures what the user means."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from qtool.api.model import Model, _Loaded, request_for
from qtool.api.model_request import ModelRequest
from qtool.api.options import EvaluateOptions, Name, RunOptions, paths
from qtool.errors import InputError
from qtool.formats.manifest import AdapterRecord, Manifest
from qtool.system.output import MANIFEST, folder_of
from qtool.system.progress import silent

if TYPE_CHECKING:
    from qtool.checkpoint.reader import Checkpoint

log = logging.getLogger(__name__)

Opened = ModelRequest | _Loaded


class Pair:
    """A model and its reference. Making one checks only words; `settle` opens both, and reads no weight."""

    def __init__(
        self, model: Model | Name | None, reference: Model | Name | None, options: EvaluateOptions
    ) -> None:
        self._names = (model, reference)
        self._options = options
        self._adapter = next(iter(paths(options.get("adapter"))), None)
        # A loaded model takes no adapter, but its reference may need the one that is merged into it.
        for_reference = (
            isinstance(model, Model) and _merged_adapter(model._manifest) and reference is not None
        )
        self.model = self._open_model(None if for_reference else self._adapter)
        self.reference = None if reference is None else self._open_reference(None)

    def settle(self, *, gated: bool) -> None:
        """Give the adapter to the right model or models, and refuse a comparison that means nothing."""
        if self.reference is None:
            return
        merged = _merged_adapter(_stored_manifest(self.model))
        if merged:
            self._match_merged_adapter(merged)
        self._share_adapter()
        unnamed = self._names[0] is None
        if (gated or unnamed) and self._is_one_model():
            cause = "No MODEL was given, so the default was used. " if unnamed else ""
            effect = "the gate could not fail" if gated else "there is nothing to compare"
            raise InputError(
                f"{cause}The model and the reference are both {name_of(self.model)}, so {effect}. "
                "Name the quantized model as MODEL, or add --quant."
            )

    def _open_model(self, adapter: Path | None) -> Opened:
        # Loading sets no limit on KL, since a ruined model is one that the user may want to measure.
        return request_for(self._names[0], {**self._options, "adapter": adapter, "max_kl": None})

    def _open_reference(self, adapter: Path | None) -> Opened:
        reference = self._names[1]
        if isinstance(reference, Model):
            return request_for(reference, {})
        options: RunOptions = {
            "token": self._options.get("token"),
            "device": self.model.device if isinstance(self.model, ModelRequest) else None,
            "progress": self._options.get("progress") or silent,
            "adapter": adapter,
        }
        return request_for(reference, options)

    def _match_merged_adapter(self, merged: AdapterRecord) -> None:
        """The model was made with an adapter, so the original that it is judged against has that one too."""
        assert self.reference is not None
        given = _record_of(self._adapter) if self._adapter else None
        # A caller who loaded the reference has chosen its adapter, which a Model does not record.
        has_it = isinstance(self.reference, _Loaded) or merged.sha256 in _adapters_in(self.reference)
        name = self.model.source.name
        if has_it and given and (given.sha256 == merged.sha256 or isinstance(self.model, _Loaded)):
            raise InputError(f"{name} and the reference have their adapter already. Leave out --adapter.")
        if has_it:
            return
        if given is None:
            raise InputError(
                f"{name} was made with the adapter {merged.name}, and the reference lacks it. Name the base "
                "model with --reference, and add --adapter with that adapter's folder, for the reference."
            )
        if given.sha256 != merged.sha256:
            raise InputError(
                f"{self._adapter} is not the adapter that {name} was made with, {merged.name}: its SHA-256 "
                f"starts {given.sha256[:12]}, not {merged.sha256[:12]}. Give --adapter that very one."
            )
        self.model = self._open_model(None)
        self._adapt_reference(self._adapter)

    def _share_adapter(self) -> None:
        """An adapter that the model takes now goes to the model that it was made from as well."""
        checkpoint = _checkpoint(self.model)
        if not (checkpoint and checkpoint.adapter and isinstance(self.reference, ModelRequest)):
            return
        theirs = _checkpoint(self.reference)
        if theirs and theirs.adapter:  # The reference was named by an adapter, so the user has chosen it.
            return
        adapter = checkpoint.adapter.file
        if _record_of(adapter).sha256 in _adapters_in(self.reference):
            return
        if _same_source(self.model, self.reference):
            if self._runs_differently():  # Otherwise the adapter's own effect is what is being measured.
                self._adapt_reference(adapter)
        elif checkpoint.manifest or checkpoint.quantized:
            self._adapt_reference(adapter)
        else:
            log.warning(
                "The reference is another checkpoint, so it runs as it is, without the adapter. "
                "To give it the adapter, name the same model twice."
            )

    def _adapt_reference(self, adapter: Path | None) -> None:
        log.info("The reference gets the adapter %s.", adapter)
        self.reference = self._open_reference(adapter)

    def _runs_differently(self) -> bool:
        """Whether an option other than the adapter sets the model apart from a reference of its source."""
        assert isinstance(self.model, ModelRequest) and self.reference is not None
        if self.model.quantizes:
            return True
        ours = _checkpoint(self.model)
        theirs = _checkpoint(self.reference)
        if ours is None or theirs is None:
            return False
        is_split = (self.model.tensor_parallel or ours.ranks) != theirs.ranks
        return is_split or ours.dtype != theirs.dtype or self.model.params_path is not None

    def _is_one_model(self) -> bool:
        if not (isinstance(self.model, ModelRequest) and isinstance(self.reference, ModelRequest)):
            return self._names[0] is self._names[1]
        if not _same_source(self.model, self.reference) or self._runs_differently():
            return False
        return _adapters_in(self.model) == _adapters_in(self.reference)


def name_of(opened: Opened) -> str:
    return opened.name if isinstance(opened, ModelRequest) else opened.source.name


def _checkpoint(opened: Opened) -> "Checkpoint | None":
    from qtool.runtime.loading import CheckpointModel

    if isinstance(opened, ModelRequest) and isinstance(opened.opened, CheckpointModel):
        return opened.opened.pretrained.checkpoint
    return None


def _same_source(one: Opened, other: Opened) -> bool:
    """Whether two names lead to the same weights, by an alias, a link, or a file in place of its folder."""
    same_commit = one.source.revision is not None and one.source.revision == other.source.revision
    if same_commit and one.source.name == other.source.name:
        return True
    first = _checkpoint(one)
    second = _checkpoint(other)
    if first is None or second is None:
        return one.source.path.samefile(other.source.path)
    return first.config == second.config and _weight_files(first) == _weight_files(second)


def _weight_files(checkpoint: "Checkpoint") -> set[Path]:
    adapter_files = {checkpoint.adapter.file} if checkpoint.adapter else set()
    return {file.resolve() for file in checkpoint.files() if file not in adapter_files}


def _stored_manifest(opened: Opened) -> Manifest | None:
    """Read without opening the model, which may refuse an adapter that is meant for the reference."""
    from qtool.checkpoint.reader import Checkpoint
    from qtool.formats import artifact, gguf
    from qtool.system.text import read_bytes

    if isinstance(opened, _Loaded):
        return opened.model._manifest
    path = opened.source.path
    if found := artifact.read(path):
        return found.manifest
    if gguf.is_gguf(path):
        return Checkpoint(path).manifest
    file = folder_of(path) / MANIFEST
    return Manifest.decode(read_bytes(file), file) if file.is_file() else None


def _merged_adapter(manifest: Manifest | None) -> AdapterRecord | None:
    return manifest.adapter if manifest else None


def _record_of(path: Path) -> AdapterRecord:
    from qtool.checkpoint.adapter import Adapter

    return Adapter(path).record()


def _adapters_in(request: ModelRequest) -> set[str]:
    """The hashes of the adapter that is merged into a model, and of the one that it takes as it is opened."""
    hashes = set()
    if merged := _merged_adapter(request.opened.manifest):
        hashes.add(merged.sha256)
    checkpoint = _checkpoint(request)
    if checkpoint and checkpoint.adapter:
        hashes.add(checkpoint.adapter.record().sha256)
    return hashes
