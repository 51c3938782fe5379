"""Opening a model and its reference so that comparing them measures what the user means."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from qtool.api.loading import ModelLoader
from qtool.api.model import AlreadyLoaded, Loader, Model, loader_for
from qtool.api.options import LoadOptions, Name, optional_path
from qtool.errors import InputError, option
from qtool.formats.manifest import AdapterRecord, Manifest
from qtool.system.output import MANIFEST, folder_of
from qtool.system.progress import silent

if TYPE_CHECKING:
    from qtool.checkpoint.reader import Checkpoint

log = logging.getLogger(__name__)


class Pair:
    """A model and its reference. Making one checks only words; `settle` opens both, and reads no weight."""

    def __init__(
        self, model: Model | Name | None, reference: Model | Name | None, given: LoadOptions
    ) -> None:
        self._given_model = model
        self._given_reference = reference
        self._options = given
        self._adapter = optional_path(given.get("adapter"))
        # A loaded model takes no adapter, but its reference may need the one that is merged into it.
        has_merged_adapter = isinstance(model, Model) and _merged_adapter(AlreadyLoaded(model)) is not None
        adapter_is_for_reference = has_merged_adapter and reference is not None
        self.model = self._model_loader(None if adapter_is_for_reference else self._adapter)
        self.reference = None if reference is None else self._reference_loader(None)

    @property
    def loaders(self) -> list[Loader]:
        return [self.model, self.reference] if self.reference else [self.model]

    def settle(self, *, gated: bool) -> None:
        """Give the adapter to the right model or models, and refuse a comparison that means nothing."""
        if self.reference is None:
            return
        if merged := _merged_adapter(self.model):
            self._match_merged_adapter(merged)
        self._share_adapter()
        unnamed = self._given_model is None
        if (gated or unnamed) and self._is_one_model():
            cause = "No MODEL was given, so the default was used. " if unnamed else ""
            effect = "the gate could not fail" if gated else "there is nothing to compare"
            raise InputError(
                f"{cause}The model and the reference are both {self.model.name}, so {effect}. "
                f"Name the quantized model as MODEL, or add {option('quant')}."
            )

    def _model_loader(self, adapter: Path | None) -> Loader:
        # Loading sets no limit on KL, since a ruined model is one that the user may want to measure.
        options: LoadOptions = {**self._options, "adapter": adapter, "max_kl": None}
        if isinstance(self._given_model, Model):  # Only its reference is still to be opened.
            options.pop("trust_remote_code", None)
        return loader_for(self._given_model, options)

    def _reference_loader(self, adapter: Path | None) -> Loader:
        if isinstance(self._given_reference, Model):
            return AlreadyLoaded(self._given_reference)
        options: LoadOptions = {
            "token": self._options.get("token"),
            "device": self.model.request.device if isinstance(self.model, ModelLoader) else None,
            "progress": self._options.get("progress", silent),
            "adapter": adapter,
            "trust_remote_code": self._options.get("trust_remote_code", False),
        }
        return loader_for(self._given_reference, options)

    def _match_merged_adapter(self, merged: AdapterRecord) -> None:
        """The model was made with an adapter, so the original that it is judged against has that one too."""
        assert self.reference is not None
        given = _record_of(self._adapter) if self._adapter else None
        name = self.model.source.name
        # A caller who loaded the reference has chosen its adapter, which a Model does not record.
        if isinstance(self.reference, AlreadyLoaded) or merged.sha256 in _adapter_hashes(self.reference):
            if given and (given.sha256 == merged.sha256 or isinstance(self.model, AlreadyLoaded)):
                raise InputError(
                    f"{name} and the reference have their adapter already. Leave out {option('adapter')}."
                )
            return
        if given is None:
            raise InputError(
                f"{name} was made with the adapter {merged.name}, and the reference lacks it. Name the base "
                f"model with {option('reference')}, and add {option('adapter')} with that adapter's folder, "
                "for the reference."
            )
        if given.sha256 != merged.sha256:
            raise InputError(
                f"{self._adapter} is not the adapter that {name} was made with, {merged.name}: its SHA-256 "
                f"starts {given.sha256[:12]}, not {merged.sha256[:12]}. "
                f"Give {option('adapter')} that very one."
            )
        self.model = self._model_loader(None)
        self._adapt_reference(self._adapter)

    def _share_adapter(self) -> None:
        """An adapter that the model takes in this run goes to the model that it was made from as well."""
        if not (isinstance(self.model, ModelLoader) and isinstance(self.reference, ModelLoader)):
            return
        checkpoint = self.model.checkpoint
        if checkpoint is None or checkpoint.adapter is None:
            return
        if self.reference.checkpoint and self.reference.checkpoint.adapter:
            return  # The reference was named by an adapter, so the user has chosen it.
        adapter = checkpoint.adapter.file
        if _record_of(adapter).sha256 in _adapter_hashes(self.reference):
            return
        if _same_source(self.model, self.reference):
            # If nothing else sets them apart, the adapter's own effect is what is being measured.
            if _runs_differently(self.model, self.reference):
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
        self.reference = self._reference_loader(adapter)

    def _is_one_model(self) -> bool:
        if not (isinstance(self.model, ModelLoader) and isinstance(self.reference, ModelLoader)):
            return self._given_model is self._given_reference
        if not _same_source(self.model, self.reference) or _runs_differently(self.model, self.reference):
            return False
        return _adapter_hashes(self.model) == _adapter_hashes(self.reference)


def check_same_adapter(model: ModelLoader, original: ModelLoader) -> None:
    """Refuse a model that was made with an adapter which its original lacks."""
    merged = _merged_adapter(model)
    if merged and merged.sha256 not in _adapter_hashes(original):
        raise InputError(
            f"{model.name} was made with the adapter {merged.name}, and {original.name} lacks it. "
            f"Add {option('adapter')} with that adapter's folder."
        )


def _runs_differently(model: ModelLoader, reference: ModelLoader) -> bool:
    """Tell whether an option other than the adapter sets the model apart from a reference of its source."""
    if model.request.quantizes:
        return True
    if model.checkpoint is None or reference.checkpoint is None:
        return False
    ranks = model.request.options["tensor_parallel"] or model.checkpoint.ranks
    return (
        ranks != reference.checkpoint.ranks
        or model.checkpoint.dtype != reference.checkpoint.dtype
        or model.params_path is not None
    )


def _same_source(one: ModelLoader, other: ModelLoader) -> bool:
    """Tell whether two names lead to the same weights, by an alias, a link, or a file in a folder."""
    same_commit = one.source.revision is not None and one.source.revision == other.source.revision
    if same_commit and one.source.name == other.source.name:
        return True
    first = one.checkpoint
    second = other.checkpoint
    if first is None or second is None:
        return one.source.path.samefile(other.source.path)
    return first.config == second.config and _weight_files(first) == _weight_files(second)


def _weight_files(checkpoint: "Checkpoint") -> set[Path]:
    adapter_files = {checkpoint.adapter.file} if checkpoint.adapter else set()
    return {file.resolve() for file in checkpoint.files() if file not in adapter_files}


def _merged_adapter(loader: Loader) -> AdapterRecord | None:
    """Return the adapter that was merged into the model when it was written, if there is one."""
    manifest = loader.manifest if isinstance(loader, AlreadyLoaded) else _stored_manifest(loader.source.path)
    return manifest.adapter if manifest else None


def _stored_manifest(path: Path) -> Manifest | None:
    """Read a manifest without opening its model, which may refuse an adapter that is for the reference."""
    from qtool.checkpoint.reader import Checkpoint
    from qtool.formats import artifact, gguf
    from qtool.system.text import read_bytes

    if found := artifact.read(path):
        return found.manifest
    if gguf.is_gguf(path):
        return Checkpoint(path).manifest
    file = folder_of(path) / MANIFEST
    return Manifest.decode(read_bytes(file), file) if file.is_file() else None


def _record_of(path: Path) -> AdapterRecord:
    from qtool.checkpoint.adapter import Adapter

    return Adapter(path).record()


def _adapter_hashes(loader: ModelLoader) -> set[str]:
    """Return the hashes of the adapter that is merged into a model, and of the one that it is opened with."""
    hashes = set()
    manifest = loader.opened.manifest
    if manifest and manifest.adapter:
        hashes.add(manifest.adapter.sha256)
    if loader.checkpoint and loader.checkpoint.adapter:
        hashes.add(loader.checkpoint.adapter.record().sha256)
    return hashes
