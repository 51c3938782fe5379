"""What the user asked for in common: a model, a spec, and the options that beat the spec."""

import os
import sys
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qtool import hub
from qtool.api.options import Name, Names, Spec, as_typed, check_counts, paths
from qtool.errors import InputError
from qtool.formats.names import FILES
from qtool.output import check_space
from qtool.progress import Progress, silent

if TYPE_CHECKING:
    from qtool.models.pretrained import Pretrained
    from qtool.quantize.job import Job
    from qtool.runtime import loading
    from qtool.runtime.runner import Runner
    from qtool.tokenizers import Tokenizer


@dataclass
class Request:
    """Making one checks only words, so that a typing mistake never waits for torch or a download."""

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
    progress: Progress = silent

    def __post_init__(self) -> None:
        from qtool.spec import load_spec, parse_device, parse_dtype, parse_spec

        check_counts(
            threads=self.threads, tensor_parallel=self.tensor_parallel, max_seq_length=self.max_seq_length
        )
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
        beside = self.tokenizer_path, self.params_path, self.adapter
        self._beside = [next(iter(paths(name)), None) for name in beside]

    @cached_property
    def source(self) -> hub.Source:
        from qtool.models.placement import choose_device
        from qtool.threads import use_threads

        choose_device(self.device)
        use_threads(self.threads)
        name = None if self.model is None else as_typed(self.model)
        return hub.resolve(name, self.revision, self.token, self.progress)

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
        path = self.source.path
        named = [path, *self.texts, *filter(None, self._beside)]
        if isinstance(self.quant, str | os.PathLike) and os.path.isfile(os.path.expanduser(self.quant)):  # noqa: PTH111, PTH113  (any text)
            named += paths(self.quant)
        alone = (
            path.is_dir() or path.suffix.lower()[1:] in FILES
        )  # else its config and tokenizer lie beside it
        folders = [*filter(Path.is_dir, named), *[path.parent] * (not alone)]
        listed = (file for each in folders for file in each.absolute().iterdir())
        unread = (*FILES, "html")  # outputs, which count only where they are named
        return [
            *map(Path.absolute, named),
            *(f for f in listed if f.suffix.lower()[1:] not in unread or f.is_dir()),
        ]

    def job(self, **options: Any) -> "Job":
        from qtool.models.placement import choose_device
        from qtool.quantize.job import Job, Options

        assert self.spec is not None
        settings = Options(self.texts, str(choose_device(self.device)), token=self.token, **options)
        return Job(self.pretrained, self.source, self.spec, settings, self.progress)

    def load(self, length: int) -> tuple["Runner", dict[str, Any] | None]:
        """The runner and its manifest. A spec is applied first, in a folder that lasts only this long."""
        with ExitStack() as stack:
            final = self.opened
            if self.quantizes:
                final = self._quantized(
                    Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="qtool-")))
                )
            return final.load(length, self.progress), final.manifest

    def _quantized(self, folder: Path) -> "loading.Model":
        from qtool.export.forecast import forecast
        from qtool.export.sizes import Contents
        from qtool.export.target import Settings
        from qtool.export.targets import OWN
        from qtool.models.ranks import split_limits
        from qtool.runtime.loading import open_model
        from qtool.spec.limits import ANY

        job = self.job(limits=split_limits(ANY, self.pretrained.config, self.tensor_parallel or 1))
        check_space(folder, forecast(job, OWN, Contents.of(job.model, job), Settings()).disk)
        job.write(folder, self.progress)
        return open_model(folder, self.device, self.dtype, ranks=self.tensor_parallel)
