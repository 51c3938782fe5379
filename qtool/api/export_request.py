"""A request to write a model, checked as far as its words go."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from qtool.api.model_request import ModelRequest
from qtool.api.options import Name, check_counts
from qtool.errors import InputError
from qtool.formats.consumers import choose_format, consumer_named
from qtool.formats.names import CODECS, COMPILED, FILES
from qtool.system.output import user_path


@dataclass
class ExportRequest(ModelRequest):
    output: Name | None = None
    format: str | None = None
    consumer: str | None = None
    own: bool = False  # whether it is for `quantize`'s folder
    batch_size: int = 2
    seed: int = 0
    strict: bool = False
    force: bool = False
    max_memory: int | str | None = None
    devices: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_counts(batch_size=self.batch_size, devices=self.devices)
        self.ranks, self.cap = self.tensor_parallel or 1, _memory_cap(self.max_memory)
        self.path = None if self.output is None else user_path(self.output)
        self.named_consumer = consumer_named(self.consumer)
        self.own = self.own and self.named_consumer is None
        kind = self.output_format(quantized=self.quantizes)
        if self.ranks > 1 and kind in FILES:
            raise InputError(
                f"A .{kind} holds one rank. Leave out --tensor-parallel, or name a folder's --format."
            )
        if self.max_seq_length and kind not in COMPILED:
            raise InputError(
                f"--max-seq-length sizes a compiled file's cache, and {kind} has none. Leave it out."
            )
        self.runs_on = (
            str(self.device) if self.device not in (None, "fast") and kind in ("so", "pt2") else "cpu"
        )
        if not self.runs_on.startswith(("cpu", "cuda")):
            raise InputError(
                f"An artifact for {self.runs_on} is not built yet. "
                "Pass --device cpu or cuda, or use 'qtool quantize'."
            )

    def output_format(self, *, quantized: bool) -> str:
        """The format to write. A server's depends on whether any weight is `quantized`."""
        if self.own:
            return CODECS[0]
        return choose_format(
            self.format, self.path, consumer=self.named_consumer, ranks=self.ranks, quantized=quantized
        )

    def destination(self, format: str, label: str | None) -> Path:
        """The output, or else a name in the current folder, after the model and the scheme."""
        if self.path and not (format in FILES and self._names_folder(format)):
            return self.path
        name = _plain(re.sub(r"\.(safetensors|pth?|bin|gguf)$", "", self.name.rpartition("/")[2])) or "model"
        label = _plain(label or "")
        if label and not name.endswith(f"-{label}"):
            name += f"-{label}"
        if not self.own:
            name += f".{format}" if format in FILES else f"-{format}"
        return (self.path or Path()) / name

    def _names_folder(self, format: str) -> bool:
        """Tell whether the output is a folder to put the file in. A name with the file's suffix never is."""
        assert self.path
        is_folder = self.path.is_dir() or str(self.output).endswith("/")
        return is_folder and self.path.suffix.lower() != f".{format}"


def _plain(text: str) -> str:
    return re.sub(r"[^\w.-]+", "-", text).strip(".-")


def _memory_cap(given: int | str | None) -> int | None:
    from qtool.spec.options import parse_size

    if not isinstance(given, str):
        check_counts(max_memory=given)
        return given
    with suppress(ValueError):
        if size := parse_size(re.sub(r"(?<=[kmgt])i?$", "ib", given.strip().lower())):  # as Docker and Slurm
            return size
    raise InputError(f"--max-memory is '{given}'. Give a size with its unit, such as 20GiB or 800MB.")
