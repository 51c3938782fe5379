"""What the user asked for in common: a model, a spec, and the flags that beat the spec."""

import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qtool import hub
from qtool.cli.console import console
from qtool.errors import InputError
from qtool.output import check_space, user_path

if TYPE_CHECKING:
    from qtool.models.pretrained import Pretrained
    from qtool.quantize.job import Job
    from qtool.runtime.loading import Model


def one_model(model: str | None, *paths: str | None) -> str | None:
    """torchchat names a model and then its file. The file says all that is needed."""
    given = [path for path in paths if path]
    if given and not user_path(given[-1]).exists():
        raise InputError(f"{given[-1]} does not exist. Check the path.")
    return given[-1] if given else model


@dataclass
class Request:
    model: str | None
    revision: str | None = None
    token: str | None = None
    tokenizer: Path | None = None
    quant: str | None = None
    dtype: str | None = None
    device: str | None = None
    threads: int | None = None
    params: Path | None = None
    adapter: Path | None = None
    ranks: int | None = None  # of tensor parallelism

    def __post_init__(self) -> None:
        """Words are checked first, so that a typing mistake never waits for a download."""
        from qtool.spec import load_spec, parse_device, parse_dtype

        spec = None if self.quant is None else load_spec(self.quant)
        dtype, device = (spec.dtype, spec.device) if spec else (None, None)
        self.dtype = dtype if self.dtype is None else parse_dtype(self.dtype)
        self.device = device if self.device is None else parse_device(self.device)
        self.spec = spec
        self.quantizes = spec is not None and spec.quantizes

    @cached_property
    def source(self) -> hub.Source:
        from qtool.models.placement import choose_device
        from qtool.threads import use_threads

        choose_device(self.device)
        use_threads(self.threads)
        return hub.resolve(self.model, self.revision, self.token, console.progress)

    @cached_property
    def pretrained(self) -> "Pretrained":
        from qtool.formats import artifact
        from qtool.models.placement import choose_device, choose_dtype
        from qtool.models.pretrained import Pretrained

        if artifact.read(self.source.path):
            raise InputError(
                f"{self.source.path} is compiled already. Name the checkpoint that it was made from."
            )
        opened = Pretrained(
            self.source.path,
            choose_dtype(self.dtype, choose_device(self.device)),
            self.tokenizer,
            self.params,
            self.adapter,
        )
        if (ranks := opened.checkpoint.ranks) > 1:
            raise InputError(
                f"{self.source.path} is split for {ranks} ranks. Name the model that it was made from."
            )
        return opened

    def job(self, calibration: Sequence[Path] = (), **options: Any) -> "Job":
        from qtool.models.placement import choose_device
        from qtool.quantize.job import Job, Options

        assert self.spec is not None
        device = str(choose_device(self.device))
        settings = Options(calibration, device, token=self.token, **options)
        return Job(self.pretrained, self.source, self.spec, settings, console.progress)

    def inputs(self, calibration: Sequence[Path]) -> list[Path]:
        """What an output must not replace."""
        files = [self.source.path, *self.pretrained.checkpoint.folder.iterdir(), *calibration]
        if self.quant and os.path.isfile(os.path.expanduser(self.quant)):  # noqa: PTH111, PTH113  (any text)
            files.append(user_path(self.quant))
        for named in filter(None, (self.tokenizer, self.params, self.adapter)):
            files += named.iterdir() if named.is_dir() else [named]
        return files

    def default_name(self, label: str | None) -> str:
        name = re.sub(r"\.(safetensors|pth?|bin|gguf)$", "", self.source.name.rpartition("/")[2])
        name = re.sub(r"[^\w.-]+", "-", name).strip(".-") or "model"
        return name if not label or name.endswith(f"-{label}") else f"{name}-{label}"

    def open(self) -> "Model":
        """The model before any --quant, to check the rest of the input against."""
        from qtool.runtime.loading import open_model

        return open_model(
            self.source.path, self.device, self.dtype, self.tokenizer, self.params, self.adapter, self.ranks
        )

    @contextmanager
    def quantized(self, model: "Model", calibration: Sequence[Path] = ()) -> Iterator["Model"]:
        """`model` after --quant, from a folder that lasts as long as the block."""
        if not self.quantizes:
            refuse_calibration(calibration)
            yield model
            return

        from qtool.export.forecast import forecast
        from qtool.export.sizes import Contents
        from qtool.export.targets import OWN, Settings
        from qtool.models.ranks import split_limits
        from qtool.runtime.loading import open_model
        from qtool.spec.limits import ANY

        job = self.job(calibration, limits=split_limits(ANY, self.pretrained.config, self.ranks or 1))
        with tempfile.TemporaryDirectory(prefix="qtool-") as folder:
            check_space(Path(folder), forecast(job, OWN, Contents.of(job.model, job), Settings(0)).disk)
            job.write(Path(folder), console.progress)
            yield open_model(Path(folder), self.device, self.dtype, ranks=self.ranks)


def memory_cap(text: str | None) -> int | None:
    from qtool.spec.options import parse_size

    if text is None:
        return None
    with suppress(ValueError):
        if size := parse_size(re.sub(r"(?<=[kmgt])i?$", "ib", text.strip().lower())):  # as Docker and Slurm
            return size
    raise InputError(f"--max-memory is '{text}'. Give a size with its unit, such as 20GiB or 800MB.")


def refuse_calibration(files: Sequence[Path]) -> None:
    if files:
        raise InputError("--calibration has no use without a calibrated --quant. Add one, or leave it out.")
