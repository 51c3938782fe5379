"""What the user asked for in common: a model, a spec, and the options that beat the spec."""

import logging
import math
import os
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qtool import hub
from qtool.api.options import Name, Names, Spec, as_typed, check_counts, paths
from qtool.api.sources import find_source
from qtool.errors import InputError
from qtool.formats.manifest import DEFAULT_MAX_KL, Manifest, describe_kl
from qtool.formats.names import FILES
from qtool.system.output import check_space
from qtool.system.progress import Progress, silent

if TYPE_CHECKING:
    from qtool.models.pretrained import Pretrained
    from qtool.quantize.calibration.selection import Calibration
    from qtool.quantize.job import Job
    from qtool.runtime import loading
    from qtool.runtime.runners.base import Runner
    from qtool.spec.constraints import FormatConstraints
    from qtool.tokenizers import Tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Found:
    """Where the model is. If the user named an adapter, `model` is its base."""

    model: hub.Source
    adapter: hub.Source | None = None


@dataclass
class ModelRequest:
    """Making one checks only words, so that a typing mistake never waits for torch or a download.

    A model on the Hub is first opened from its config and headers. Its weights come with `fetch_weights`.
    """

    model: Name | None
    quant: Spec | None = None
    revision: str | None = None
    token: str | None = field(default=None, repr=False)
    dtype: str | None = None
    device: str | None = None
    threads: int | None = None
    tokenizer_path: Name | None = None
    params_path: Name | None = None
    adapter: Name | None = None
    calibration: Names = None
    tensor_parallel: int | None = None
    max_seq_length: int | None = None
    max_kl: float | None = DEFAULT_MAX_KL
    verify: bool = True
    dry_run: bool = False
    progress: Progress = silent

    def __post_init__(self) -> None:
        from qtool.spec import load_spec, parse_device, parse_dtype, parse_spec

        check_counts(
            threads=self.threads, tensor_parallel=self.tensor_parallel, max_seq_length=self.max_seq_length
        )
        _check_max_kl(self.max_kl, self.verify)
        spec, self.progress = None, silent if self.progress is None else self.progress
        if (quant := self.quant) is not None:
            spec = parse_spec(dict(quant)) if isinstance(quant, Mapping) else load_spec(as_typed(quant))
        self.spec = spec
        dtype, device = (spec.dtype, spec.device) if spec else (None, None)
        self.dtype = dtype if self.dtype is None else parse_dtype(self.dtype)
        self.device = device if self.device is None else parse_device(self.device)
        self.quantizes, self.texts = spec is not None and spec.quantizes, paths(self.calibration)
        if self.texts and not self.quantizes:
            raise InputError(
                "--calibration has no use without a calibrated --quant. Add one, or leave it out."
            )
        self._chosen_tokens: Calibration | None = None

    @cached_property
    def _found(self) -> _Found:
        from qtool.checkpoint.adapter import base_of
        from qtool.models.placement import choose_device
        from qtool.system.threads import use_threads

        choose_device(self.device)
        use_threads(self.threads)
        name = None if self.model is None else as_typed(self.model)
        named = find_source(name, self.revision, self.token, self.progress, dry_run=self.dry_run)
        base = base_of(named.path)
        if base is None:
            return _Found(named)
        if self.adapter is not None:
            raise InputError(
                f"{named.name} is an adapter itself, and only one can be merged at a time. "
                "Leave out --adapter, or name the base model."
            )
        log.info("%s is an adapter, so it is merged into its base model, %s.", named.name, base.name)
        model = find_source(base.name, base.revision, self.token, self.progress, dry_run=self.dry_run)
        return _Found(model, adapter=named)

    @property
    def source(self) -> hub.Source:
        return self._found.model

    @property
    def name(self) -> str:
        """The name of what the user asked for, which is the adapter's if that is what they named."""
        return (self._found.adapter or self.source).name

    @property
    def _beside(self) -> list[Path | None]:
        """The tokenizer, the parameters and the adapter, each where it is given apart from the model."""
        adapter = self._found.adapter.path if self._found.adapter else self.adapter
        return [next(iter(paths(name)), None) for name in (self.tokenizer_path, self.params_path, adapter)]

    @property
    def is_preview(self) -> bool:
        return isinstance(self.source, hub.Preview)

    def fetch_weights(self) -> None:
        """Download a previewed model. What was opened from the preview is opened again on its next use."""
        if not self.is_preview:
            return
        self._found = replace(self._found, model=hub.complete(self.source, self.token, self.progress))
        vars(self).pop("pretrained", None)
        vars(self).pop("opened", None)

    @cached_property
    def pretrained(self) -> "Pretrained":
        """The model as a whole checkpoint, to quantize or convert."""
        from qtool.formats import artifact
        from qtool.models.placement import choose_device, choose_dtype
        from qtool.models.pretrained import Pretrained

        if artifact.read(path := self.source.path):
            raise InputError(f"{path} is compiled already. Name the checkpoint that it was made from.")
        tokenizer, params, adapter = self._beside
        opened = Pretrained(
            path, choose_dtype(self.dtype, choose_device(self.device)), tokenizer, params, adapter
        )
        if (ranks := opened.checkpoint.ranks) > 1:
            raise InputError(f"{path} is split for {ranks} ranks. Name the model that it was made from.")
        return opened

    @cached_property
    def opened(self) -> "loading.Model":
        """The model before any spec, to check the rest of the input against."""
        from qtool.runtime.loading import open_model

        tokenizer, params, adapter = self._beside
        return open_model(
            self.source.path, self.device, self.dtype, tokenizer, params, adapter, self.tensor_parallel
        )

    @property
    def tokenizer(self) -> "Tokenizer":
        return self.opened.tokenizer

    def context(self, default: int = sys.maxsize) -> int:
        """The cache's length: as asked, or else as much of `default` as the model holds."""
        asked, most = self.max_seq_length, self.opened.max_seq_length
        if asked and asked > most:
            raise InputError(f"--max-seq-length is {asked}, but this model holds {most} tokens. Lower it.")
        return asked or min(default, most)

    def inputs(self) -> list[Path]:
        """What an output must not replace."""
        from qtool.data import split_column

        path = self.source.path
        named = [path, *(split_column(text)[0] for text in self.texts), *filter(None, self._beside)]
        # A spec may be any text, on which pathlib would raise where os.path does not.
        if isinstance(self.quant, str | os.PathLike) and os.path.isfile(os.path.expanduser(self.quant)):  # noqa: PTH111, PTH113
            named += paths(self.quant)
        folders = [each for each in named if each.is_dir()]
        if not path.is_dir() and path.suffix.lower()[1:] not in FILES:
            folders.append(path.parent)  # The config and the tokenizer lie beside a file of weights.
        listed = [entry for folder in folders for entry in folder.absolute().iterdir()]
        return [each.absolute() for each in named] + [entry for entry in listed if not _may_be_output(entry)]

    def job(self, **options: Any) -> "Job":
        """Check the spec against the model. The calibration text is read once, since it may be a pipe."""
        from qtool.models.placement import choose_device
        from qtool.quantize.job import Job, Options

        assert self.spec is not None
        settings = Options(
            calibration=self.texts,
            chosen_tokens=self._chosen_tokens,
            device=str(choose_device(self.device)),
            token=self.token,
            **options,
        )
        job = Job(self.pretrained, self.source, self.spec, settings, self.progress)
        self._chosen_tokens = job.calibration
        return job

    def load(self, length: int) -> tuple["Runner", Manifest | None]:
        """The runner and its manifest. A spec is applied first, in a folder that lasts only this long."""
        self._check_load()
        self.fetch_weights()
        if not self.quantizes:
            self._check_range(converted=True)
            return self.opened.load(length, self.progress), self.opened.manifest
        with tempfile.TemporaryDirectory(prefix="qtool-") as folder:
            quantized = self._quantized(Path(folder))
            return quantized.load(length, self.progress), quantized.manifest

    def _check_load(self) -> None:
        """Refuse what `load` would, as far as that needs no weight."""
        _ = self.opened
        if self.quantizes and self.is_preview:
            self.job(limits=self._running_limits())
        if not self.quantizes and self.max_kl not in (None, DEFAULT_MAX_KL):
            raise InputError(
                "--max-kl limits what --quant loses, and there is no --quant here. "
                "Add one, or measure this model with 'qtool eval --reference'."
            )

    def check_dtype(self) -> None:
        """Refuse a checkpoint that is stored as float16 and overflows it. `load` checks every other case."""
        if not self.quantizes:
            self.fetch_weights()
            self._check_range(converted=False)

    def _check_range(self, *, converted: bool) -> None:
        """Refuse activations that overflow float16, which a CPU's float32 arithmetic would hide."""
        import torch

        from qtool.api import pipeline
        from qtool.runtime.loading import CheckpointModel

        if not isinstance(self.opened, CheckpointModel):
            return
        checkpoint = self.opened.pretrained.checkpoint
        is_converted = checkpoint.stored_dtype != checkpoint.dtype
        if checkpoint.dtype == torch.float16 and checkpoint.ranks == 1 and is_converted == converted:
            pipeline.check_dtype(self, self.opened.pretrained)

    def _running_limits(self) -> "FormatConstraints":
        from qtool.models.tensor_parallel import split_limits
        from qtool.spec.constraints import ANY

        return split_limits(ANY, self.pretrained.config, self.tensor_parallel or 1)

    def _quantized(self, folder: Path) -> "loading.Model":
        from qtool.api.pipeline import quantize_and_check
        from qtool.export.estimate import forecast
        from qtool.export.exporter import ExportSettings
        from qtool.export.exporters import CHECKPOINT
        from qtool.export.sizes import OutputDescription
        from qtool.models.saving import update_folder
        from qtool.runtime.loading import open_model

        limits = self._running_limits()
        job = self.job(limits=limits)
        check_space(
            folder, forecast(job, CHECKPOINT, OutputDescription.of(job.model, job), ExportSettings()).disk
        )
        checked = quantize_and_check(self, job, folder=folder, format=CHECKPOINT.name, limits=limits)
        kl = update_folder(folder, checked.history).kl
        if kl is not None:
            log.info("KL from the original: %.3g (%s).", kl, describe_kl(kl))
        return open_model(folder, self.device, self.dtype, ranks=self.tensor_parallel)


def _may_be_output(entry: Path) -> bool:
    """Earlier outputs may lie in a model's folder. They count as inputs only where they are named."""
    return entry.is_dir() or entry.suffix.lower()[1:] in (*FILES, "html")


def _check_max_kl(max_kl: float | None, verify: bool) -> None:
    if max_kl is None or max_kl == DEFAULT_MAX_KL:
        return
    if type(max_kl) not in (int, float) or not 0 <= max_kl < math.inf:
        raise InputError(f"--max-kl is {max_kl!r}. Give a number from 0 up, or none for no limit.")
    if not verify:
        raise InputError("--no-verify skips the measurement that --max-kl needs. Leave one of them out.")
