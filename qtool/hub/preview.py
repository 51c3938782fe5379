"""A Hub model before its weights are downloaded, so that a refusal or a dry run costs none of them.

A preview is a private temporary folder. It holds the model's small files, and an empty placeholder for each
file of weights, which no program can load. What those files hold is known only to this process.
"""

import math
import shutil
import tempfile
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from qtool.errors import InputError
from qtool.hub.names import Source
from qtool.system import input_limits
from qtool.system.text import decode_json

RangeReader = Callable[[int, int], bytes]
"""Gives a file's bytes from a start up to an end."""

_LENGTH_BYTES = 8  # A safetensors file starts with its header's length.


@dataclass(frozen=True)
class RemoteTensor:
    """What a header says of one tensor. The offsets count from the start of the file."""

    dtype: str
    shape: tuple[int, ...]
    start: int = 0
    end: int = 0


@dataclass
class RemoteFile:
    """A file of weights on the Hub. `tensors` is None for a pickle, which has no header."""

    tensors: dict[str, RemoteTensor] | None
    read: RangeReader


@dataclass(frozen=True)
class Preview(Source):
    """A source without its weights. `hub.complete` gives the same commit with them."""

    ref: str = "main"
    """The branch, tag or commit that was asked for."""
    files: dict[str, RemoteFile] = field(default_factory=dict, repr=False, compare=False)


_previews: "weakref.WeakValueDictionary[Path, Preview]" = weakref.WeakValueDictionary()


def new_preview(name: str, commit: str, ref: str) -> Preview:
    """An empty preview, whose folder lasts as long as the object does."""
    scratch = Path(tempfile.mkdtemp(prefix="qtool-preview-")).resolve()
    preview = Preview(scratch / name, name, commit, ref)  # Errors name the folder, and so the model.
    weakref.finalize(preview, shutil.rmtree, scratch, ignore_errors=True)
    preview.path.mkdir(parents=True)
    _previews[preview.path] = preview
    return preview


def remote_file(path: Path) -> RemoteFile | None:
    """What a placeholder stands for, or None if the path is an ordinary file."""
    preview = _previews.get(path.parent)
    return preview.files.get(path.name) if preview else None


def read_header(read: RangeReader, size: int, name: str) -> dict[str, RemoteTensor]:
    """The tensors of a safetensors file of this size, from its header alone."""
    damaged = InputError(f"{name} is cut short or is not a safetensors file. Try another --revision.")
    if size <= _LENGTH_BYTES:
        raise damaged
    data_start = _LENGTH_BYTES + int.from_bytes(read(0, _LENGTH_BYTES), "little")
    if not _LENGTH_BYTES < data_start <= min(size, input_limits.JSON_BYTES):
        raise damaged
    tensors = {}
    for key, entry in decode_json(read(_LENGTH_BYTES, data_start), f"The header of {name}").items():
        match entry:
            case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(start), int(end)]}:
                if not all(type(length) is int and length >= 0 for length in shape):
                    raise damaged
                if not 0 <= start <= end <= size - data_start or math.prod(shape) > 8 * (end - start):
                    raise damaged
                tensors[key] = RemoteTensor(dtype, tuple(shape), data_start + start, data_start + end)
            case _ if key != "__metadata__":
                raise damaged
    return tensors
