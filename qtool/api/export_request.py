"""A request to write a model, checked as far as its words go."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from qtool.api.model_request import ModelRequest
from qtool.api.options import (
    ExportOptions,
    LoadOptions,
    Name,
    Spec,
    check_count,
    only,
    optional_path,
    with_defaults,
)
from qtool.errors import InputError, option
from qtool.formats.consumers import Consumer, choose_format, consumer_named
from qtool.formats.names import COMPILED, FILES


@dataclass(frozen=True)
class ExportRequest:
    model_request: ModelRequest
    options: ExportOptions = field(repr=False)  # These hold the user's token.
    output: Path | None
    output_ends_in_slash: bool = False
    consumer: Consumer | None = None
    memory_cap: int | None = None
    size_bytes: int | None = None  # The output may be no larger.
    dry_run: bool = False
    is_checkpoint: bool = False  # This is true if the folder that quantizing fills is itself the output.
    is_temporary: bool = False  # This is true if that folder is only to be loaded, and then deleted.

    @classmethod
    def of(
        cls,
        model: Name | None,
        quant: Spec | None,
        output: Name | None,
        *,
        given: ExportOptions,
        dry_run: bool,
        prefers_checkpoint: bool = False,
    ) -> "ExportRequest":
        """With `prefers_checkpoint`, the output is the checkpoint unless a consumer needs another format."""
        options = with_defaults(ExportOptions, given)
        size, size_bytes = _size(options["size"])
        model_request = ModelRequest.of(model, {**only(LoadOptions, options), "quant": quant}, size)
        if model_request.has_own_kl_limit and not options["verify"]:
            raise InputError(
                f"{option('verify', False)} skips the measurement that {option('max_kl')} needs. "
                "Leave one of them out."
            )
        consumer = consumer_named(options["consumer"])
        request = cls(
            model_request=model_request,
            options=options,
            output=optional_path(output),
            output_ends_in_slash=str(output).endswith("/"),
            consumer=consumer,
            memory_cap=_memory_cap(options["max_memory"]),
            size_bytes=size_bytes,
            dry_run=dry_run,
            is_checkpoint=prefers_checkpoint and consumer is None,
        )
        request._check_format()
        return request

    @classmethod
    def for_loading(cls, model_request: ModelRequest, folder: Path) -> "ExportRequest":
        """Ask for a checkpoint in an empty temporary folder, from which a command will load the model."""
        options = with_defaults(ExportOptions, {"tensor_parallel": model_request.options["tensor_parallel"]})
        return cls(
            model_request=model_request, options=options, output=folder, is_checkpoint=True, is_temporary=True
        )

    def _check_format(self) -> None:
        format = self.output_format(quantized=self.model_request.quantizes)
        if self.ranks > 1 and format in FILES:
            raise InputError(
                f"A .{format} holds one rank. Leave out {option('tensor_parallel')}, "
                f"or name a folder's {option('format')}."
            )
        if self.options["max_seq_length"] and format not in COMPILED:
            raise InputError(
                f"{option('max_seq_length')} sizes a compiled file's cache, and {format} has none. "
                "Leave it out."
            )
        if self.header and format != "so":
            raise InputError(
                f"{option('header')} describes the C interface of a .so, and the format {format} has none. "
                "Leave it out."
            )
        device = self.artifact_device(format)
        if not device.startswith(("cpu", "cuda")):
            raise InputError(
                f"An artifact for {device} is not built yet. "
                f"Pass {option('device', 'cpu')} or cuda, or use 'qtool quantize'."
            )

    @property
    def header(self) -> Path | None:
        return optional_path(self.options["header"])

    @property
    def ranks(self) -> int:
        return self.options["tensor_parallel"] or 1

    @property
    def is_one_file(self) -> bool:
        return self.output_format(quantized=self.model_request.quantizes) in FILES

    def artifact_device(self, format: str) -> str:
        """Return the device that the output is compiled for, which is the CPU unless the user named one."""
        device = self.model_request.device
        if device is None or device == "fast" or format not in ("so", "pt2"):
            return "cpu"
        return device

    def output_format(self, *, quantized: bool) -> str:
        """Return the format to write. A server's depends on whether any weight is `quantized`."""
        if self.is_checkpoint:
            return "compressed-tensors"
        format = self.options["format"]
        if format is None and self._is_gguf_by_name:
            format = "gguf"
        return choose_format(
            format, self.output, consumer=self.consumer, ranks=self.ranks, quantized=quantized
        )

    @property
    def _is_gguf_by_name(self) -> bool:
        """Whether the spec is one of llama.cpp's mixes, and nothing else tells a format."""
        spec = self.model_request.spec
        is_mix = spec is not None and spec.auto is not None and spec.llama_cpp_name is not None
        suffix = self.output.suffix.lower()[1:] if self.output else None
        return is_mix and suffix not in FILES and self.consumer is None and self.ranks == 1

    def destination(self, format: str, model_name: str, label: str | None) -> Path:
        """Return the output's path. Without a name from the user, it is named after the model and `label`."""
        if self.output and not self._names_folder_for_file(format):
            return self.output
        stem = re.sub(r"\.(safetensors|pth?|bin|gguf)$", "", model_name.rpartition("/")[2])
        name = _plain(stem) or "model"
        label = _plain(label or "")
        if label and not name.endswith(f"-{label}"):
            name += f"-{label}"
        if not self.is_checkpoint:
            name += f".{format}" if format in FILES else f"-{format}"
        return (self.output or Path()) / name

    def _names_folder_for_file(self, format: str) -> bool:
        """Tell whether the output is a folder to put a file in. A name with the file's suffix never is."""
        assert self.output
        is_folder = self.output.is_dir() or self.output_ends_in_slash
        return format in FILES and is_folder and self.output.suffix.lower() != f".{format}"


def _plain(text: str) -> str:
    """Return the text as a part of a file name that needs no quoting."""
    return re.sub(r"[^\w.-]+", "-", text).strip(".-")


def _size(given: int | str | None) -> tuple[int | str | None, int | None]:
    """Return the option `size` as a spec would spell it, and its bytes."""
    from qtool.spec.options import parse_size

    if not isinstance(given, str):
        check_count("size", given, least=1)
        return given, given
    spelled_out = re.sub(r"(?<=[\dkmgti])$", "B", given.strip(), flags=re.IGNORECASE)  # It may be 900M.
    with suppress(ValueError):
        if size := parse_size(spelled_out):
            return spelled_out, size
    raise InputError(f"{option('size')} is '{given}'. Give a size with its unit, such as 900MB or 5GiB.")


def _memory_cap(given: int | str | None) -> int | None:
    from qtool.spec.options import parse_size

    if not isinstance(given, str):
        check_count("max_memory", given, least=1)
        return given
    # Docker and Slurm write 20g or 20Gi for 20GiB.
    spelled_out = re.sub(r"(?<=[kmgt])i?$", "ib", given.strip().lower())
    with suppress(ValueError):
        if size := parse_size(spelled_out):
            return size
    raise InputError(
        f"{option('max_memory')} is '{given}'. Give a size with its unit, such as 20GiB or 800MB."
    )
