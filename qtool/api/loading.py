"""Loading a requested checkpoint or artifact to run it, after quantizing it if there is a spec."""

import logging
import sys
import tempfile
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from qtool.api.export_request import ExportRequest
from qtool.api.lazy_model import LazyModel
from qtool.errors import InputError, option
from qtool.formats.manifest import Manifest, describe_kl

if TYPE_CHECKING:
    from qtool.checkpoint.reader import Checkpoint
    from qtool.runtime import loading
    from qtool.runtime.runners.base import Runner
    from qtool.tokenizers import Tokenizer

log = logging.getLogger(__name__)


class ModelLoader(LazyModel):
    """A caller checks its input against `tokenizer` and `context`, which need no weight, and then loads."""

    @cached_property
    def opened(self) -> "loading.OpenedModel":
        """The checkpoint or the artifact as it is stored, before any spec."""
        from qtool.runtime.loading import open_model

        return open_model(
            self.source.path,
            device=self.request.device,
            dtype=self.request.dtype,
            tokenizer=self.tokenizer_path,
            params=self.params_path,
            adapter=self.adapter_path,
            ranks=self.request.options["tensor_parallel"],
        )

    def _close_preview(self) -> None:
        super()._close_preview()
        vars(self).pop("opened", None)

    @property
    def checkpoint(self) -> "Checkpoint | None":
        """The stored checkpoint, or None if the model is an artifact."""
        from qtool.runtime.loading import CheckpointModel

        return self.opened.pretrained.checkpoint if isinstance(self.opened, CheckpointModel) else None

    @property
    def tokenizer(self) -> "Tokenizer":
        return self.opened.tokenizer

    def context(self, default: int = sys.maxsize) -> int:
        """Return the cache's length: as asked, or else as much of `default` as the model holds."""
        asked = self.request.options["max_seq_length"]
        most = self.opened.max_seq_length
        if asked and asked > most:
            raise InputError(
                f"{option('max_seq_length')} is {asked}, but this model holds {most} tokens. Lower it."
            )
        return asked or min(default, most)

    def load(self, length: int) -> tuple["Runner", Manifest | None]:
        """Return a runner whose cache holds `length` tokens, and the manifest of what it runs."""
        _ = self.opened  # A model that will be refused is not downloaded.
        if self.request.quantizes:
            return self._load_quantized(length)
        if self.request.has_own_kl_limit:
            raise InputError(
                f"{option('max_kl')} limits what {option('quant')} loses, and there is no "
                f"{option('quant')} here. Add one, or measure this model with 'qtool eval --reference'."
            )
        self.fetch_weights()
        self._check_float16(converted=True)
        return self.opened.load(length, self.request.progress), self.opened.manifest

    def _load_quantized(self, length: int) -> tuple["Runner", Manifest | None]:
        """Quantize the model into a folder that lasts only until its weights have been read."""
        from qtool.api.pipeline import run_export
        from qtool.runtime.loading import open_model

        request = self.request
        with tempfile.TemporaryDirectory(prefix="qtool-") as folder:
            written = run_export(ExportRequest.for_loading(request, Path(folder)), self)
            quantized = open_model(
                written.path,
                device=request.device,
                dtype=request.dtype,
                ranks=request.options["tensor_parallel"],
            )
            manifest = quantized.manifest
            if manifest and manifest.kl is not None:
                log.info("KL from the original: %.3g (%s).", manifest.kl, describe_kl(manifest.kl))
            return quantized.load(length, request.progress), manifest

    def check_dtype(self) -> None:
        """Refuse a checkpoint that is stored as float16 and overflows it. `load` checks every other case."""
        if not self.request.quantizes:
            self.fetch_weights()
            self._check_float16(converted=False)

    def _check_float16(self, *, converted: bool) -> None:
        """Refuse activations that overflow float16, which a CPU's float32 arithmetic would hide.

        `converted` says which kind of model to check: one that is cast to float16, or one that is stored so.
        """
        import torch

        from qtool.api.verification import check_activations
        from qtool.runtime.loading import CheckpointModel

        if not isinstance(self.opened, CheckpointModel):
            return
        checkpoint = self.opened.pretrained.checkpoint
        is_converted = checkpoint.stored_dtype != checkpoint.dtype
        if checkpoint.dtype == torch.float16 and checkpoint.ranks == 1 and is_converted == converted:
            check_activations(self.opened.pretrained, self.request)
