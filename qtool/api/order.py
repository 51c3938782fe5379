"""A request to write a model, checked as far as its words go."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from qtool.api.options import Name, check_counts
from qtool.api.request import Request
from qtool.errors import InputError, suggestion
from qtool.formats.names import CODECS, COMPILED, FILES, FORMATS
from qtool.output import user_path


@dataclass
class Order(Request):
    output: Name | None = None
    format: str | None = None
    own: bool = False  # whether it is for `quantize`'s folder
    batch_size: int = 2
    seed: int = 0
    strict: bool = False
    force: bool = False
    verify: bool = True
    max_memory: int | str | None = None
    devices: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_counts(batch_size=self.batch_size, devices=self.devices)
        self.ranks, self.cap = self.tensor_parallel or 1, _memory_cap(self.max_memory)
        self.path = None if self.output is None else user_path(self.output)
        self.kind = kind = CODECS[0] if self.own else _format(self.format, self.path, self.ranks)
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

    def destination(self, label: str | None) -> Path:
        """The output, or else a name in the current folder, after the model and the scheme."""
        name = re.sub(r"\.(safetensors|pth?|bin|gguf)$", "", self.source.name.rpartition("/")[2])
        name, label = (re.sub(r"[^\w.-]+", "-", text or "").strip(".-") for text in (name, label))
        name = (name or "model") + (f"-{label}" if label and not name.endswith(f"-{label}") else "")
        return self.path or Path(
            name if self.own else f"{name}{'.' if self.kind in FILES else '-'}{self.kind}"
        )


def _format(given: str | None, path: Path | None, ranks: int) -> str:
    suffix = path.suffix[1:].lower() if path else None
    named = {name for name in (given and given.lower(), suffix in FILES and suffix) if name}
    if len(named) > 1:
        raise InputError(
            f"The name {path} and the request for {given} give different formats. Make them agree."
        )
    if path and not named and ranks == 1:
        raise InputError(
            f"The name {path} does not tell a format. End it in .so, .pt2, .pte or .gguf, or pass --format."
        )
    if (name := named.pop() if named else "so" if ranks == 1 else CODECS[0]) not in FORMATS:
        raise InputError(
            f"The format '{name}' is unknown.{suggestion(name, FORMATS)} Use one of: {', '.join(FORMATS)}."
        )
    return name


def _memory_cap(given: int | str | None) -> int | None:
    from qtool.spec.options import parse_size

    if not isinstance(given, str):
        check_counts(max_memory=given)
        return given
    with suppress(ValueError):
        if size := parse_size(re.sub(r"(?<=[kmgt])i?$", "ib", given.strip().lower())):  # as Docker and Slurm
            return size
    raise InputError(f"--max-memory is '{given}'. Give a size with its unit, such as 20GiB or 800MB.")
