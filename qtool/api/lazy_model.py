"""A requested model, which is found, opened and downloaded only as far as each step needs."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from qtool import hub
from qtool.api.model_request import ModelRequest
from qtool.api.options import as_typed, optional_path
from qtool.api.sources import find_source
from qtool.errors import InputError, option
from qtool.formats.names import FILES
from qtool.system.output import user_path

if TYPE_CHECKING:
    from qtool.models.pretrained import Pretrained

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _ModelAndAdapter:
    """Where the model is. If the user named an adapter, `model` is its base."""

    model: hub.Source
    adapter: hub.Source | None = None


class LazyModel:
    """A model on the Hub is at first a preview, with only its config and headers, until `fetch_weights`."""

    def __init__(
        self,
        request: ModelRequest,
        *,
        dry_run: bool = False,
        text_only: bool = False,
        for_one_file: bool = False,
    ) -> None:
        """`for_one_file` says that the output is written from qtool's own decoder."""
        self._for_one_file = for_one_file
        self.request = request
        self._text_only = text_only
        self._dry_run = dry_run

    @cached_property
    def _location(self) -> _ModelAndAdapter:
        from qtool.checkpoint.adapter import base_of
        from qtool.models.placement import choose_device
        from qtool.system.threads import use_threads

        request = self.request
        choose_device(request.device)  # A device that is absent is refused before any download.
        use_threads(request.options["threads"])
        name = None if request.model is None else as_typed(request.model)
        named = self._find(name, request.options["revision"])
        base = base_of(named.path)
        if base is None:
            return _ModelAndAdapter(named)
        if request.options["adapter"] is not None:
            raise InputError(
                f"{named.name} is an adapter itself, and only one can be merged at a time. "
                f"Leave out {option('adapter')}, or name the base model."
            )
        log.info("%s is an adapter, so it is merged into its base model, %s.", named.name, base.name)
        return _ModelAndAdapter(self._find(base.name, base.revision), adapter=named)

    def _find(self, name: str | None, revision: str | None) -> hub.Source:
        return find_source(
            name,
            revision,
            token=self.request.options["token"],
            progress=self.request.progress,
            dry_run=self._dry_run,
            trust_remote_code=self.request.options["trust_remote_code"],
        )

    @property
    def source(self) -> hub.Source:
        return self._location.model

    @property
    def name(self) -> str:
        """The name of what the user asked for, which is the adapter's if that is what they named."""
        return (self._location.adapter or self.source).name

    @property
    def tokenizer_path(self) -> Path | None:
        return optional_path(self.request.options["tokenizer_path"])

    @property
    def params_path(self) -> Path | None:
        return optional_path(self.request.options["params_path"])

    @property
    def adapter_path(self) -> Path | None:
        if self._location.adapter:
            return self._location.adapter.path
        return optional_path(self.request.options["adapter"])

    @property
    def is_preview(self) -> bool:
        return isinstance(self.source, hub.Preview)

    def fetch_weights(self) -> None:
        """Download the model if it is a preview."""
        if self.is_preview:
            whole = hub.complete(self.source, self.request.options["token"], self.request.progress)
            self._location = replace(self._location, model=whole)
            self._close_preview()

    def _close_preview(self) -> None:
        """Forget what was opened from the preview, so that its next use opens the real files."""
        vars(self).pop("pretrained", None)

    @cached_property
    def pretrained(self) -> "Pretrained":
        """The model as a whole checkpoint, to quantize or convert."""
        from qtool.formats import artifact
        from qtool.models.opening import open_for_running, open_pretrained
        from qtool.models.placement import choose_device, choose_dtype

        path = self.source.path
        if artifact.read(path):
            raise InputError(f"{path} is compiled already. Name the checkpoint that it was made from.")
        dtype = choose_dtype(self.request.dtype, choose_device(self.request.device))
        opener: Callable[..., Pretrained] = partial(open_pretrained, dequantize=self.request.quantizes)
        if self._for_one_file and not self.request.quantizes:  # This has no need of transformers' modules.
            opener = open_for_running
        model = opener(
            path,
            dtype,
            tokenizer=self.tokenizer_path,
            params=self.params_path,
            adapter=self.adapter_path,
            trust_remote_code=self.request.options["trust_remote_code"],
            text_only=self._text_only,
        )
        model.private_files = self._named_inputs()
        ranks = model.checkpoint.ranks
        if ranks > 1:
            raise InputError(f"{path} is split for {ranks} ranks. Name the model that it was made from.")
        return model

    def _named_inputs(self) -> list[Path]:
        """Return the files and folders that the user named beside the model."""
        from qtool.data import split_column

        named = [split_column(file)[0] for file in self.request.calibration_files]
        named += filter(None, [self.tokenizer_path, self.params_path, self.adapter_path])
        quant = self.request.options["quant"]
        # A spec may be any text, on which pathlib would raise where os.path does not.
        if isinstance(quant, str | os.PathLike) and os.path.isfile(os.path.expanduser(quant)):  # noqa: PTH111, PTH113
            named.append(user_path(quant))
        return named

    def inputs(self) -> list[Path]:
        """Return the files and folders that an output must not replace."""
        path = self.source.path
        named = [path, *self._named_inputs()]
        folders = [each for each in named if each.is_dir()]
        if not path.is_dir() and path.suffix.lower()[1:] not in FILES:
            folders.append(path.parent)  # The config and the tokenizer lie beside a file of weights.
        listed = [entry for folder in folders for entry in folder.absolute().iterdir()]
        return [each.absolute() for each in named] + [entry for entry in listed if not _may_be_output(entry)]


def _may_be_output(entry: Path) -> bool:
    """Earlier outputs may lie in a model's folder. They count as inputs only where they are named."""
    return entry.is_dir() or entry.suffix.lower()[1:] in (*FILES, "html")
