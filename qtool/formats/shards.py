"""Safetensors shards: finding them, reading one tensor, and writing a set."""

import errno
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from qtool.errors import InputError
from qtool.text import read_json, refuse_lfs_pointer

INDEX = "model.safetensors.index.json"
_AGAIN = "Download or copy it again."


@dataclass(frozen=True)
class Stored:
    """Where a tensor lies, and what its header says."""

    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str

    def read(self, dtype: torch.dtype | None = None) -> Tensor:
        # The file is opened for each tensor, because pages of an open mapping stay resident.
        with safe_open(self.file, "pt") as shard:
            tensor = shard.get_tensor(self.name)
            return tensor.to(dtype or tensor.dtype, copy=True)


def find_tensors(path: Path) -> dict[str, Stored]:
    """Every tensor of a checkpoint folder or file, from the headers alone."""
    folder = path if path.is_dir() else path.parent
    listed = _listed(folder / INDEX) if (folder / INDEX).is_file() else {}
    if path.is_file() and path.name not in (INDEX, "config.json", *listed.values()):
        return _header(path)
    single = folder / "model.safetensors"
    if path.is_dir() and single.exists():  # transformers, too, prefers it to an index
        return _header(single)
    if not listed:
        return _header(single if single.exists() else _only_file(folder))
    headers = {file: _header(folder / file) for file in sorted(set(listed.values()))}
    for name, file in listed.items():
        if name not in headers[file]:
            raise InputError(f"{folder / file} lacks {name}, which {INDEX} places in it. {_AGAIN}")
    return {name: headers[file][name] for name, file in listed.items()}


def _listed(index: Path) -> dict[str, str]:
    files = read_json(index).get("weight_map")
    if not files or not isinstance(files, dict) or not all(isinstance(f, str) for f in files.values()):
        raise InputError(f"{index} has no usable weight_map. {_AGAIN}")
    for file in files.values():
        if PurePath(file).is_absolute() or ".." in PurePath(file).parts:
            raise InputError(f"{index} points outside its folder, at {file}. Use a copy that you trust.")
    return files


def _only_file(folder: Path) -> Path:
    files = [file for file in sorted(folder.glob("*.safetensors")) if not file.name.startswith(".")]
    if len(files) == 1 and "-of-" not in files[0].name:
        return files[0]
    if files:
        raise InputError(f"{folder} has shards but no {INDEX}. Fetch that file, or name the one to use.")
    if pickled := [file for pattern in ("*.bin", "*.pt", "*.pth") for file in folder.glob(pattern)]:
        raise _pickled(pickled[0])
    raise InputError(f"{folder} holds no .safetensors file. Fetch the weights with 'qtool download'.")


def _pickled(file: Path) -> InputError:
    return InputError(
        f"{file} is a pickled checkpoint, and qtool reads only safetensors. "
        "Load it with transformers and save it again with save_pretrained."
    )


def _header(file: Path) -> dict[str, Stored]:
    try:
        with file.open("rb") as stream:
            head = stream.read(64)
    except OSError as error:
        raise InputError(f"Cannot read the weights in {file}: {error.strerror}. {_AGAIN}") from None
    refuse_lfs_pointer(head, file)
    if head[8:9] != b"{" and head.startswith((b"PK", b"\x80")):
        raise _pickled(file)
    try:
        with safe_open(file, "pt") as shard:
            slices = {name: shard.get_slice(name) for name in shard.keys()}  # noqa: SIM118
            return {
                name: Stored(file, name, tuple(s.get_shape()), s.get_dtype()) for name, s in slices.items()
            }
    except SafetensorError as error:
        raise InputError(f"{file} is cut short or is not a safetensors file ({error}). {_AGAIN}") from None


class ShardWriter:
    """Writes `count` shards, each as soon as it is given, and then their index."""

    def __init__(self, folder: Path, count: int) -> None:
        self.folder, self.count = folder, count
        self.written = 0
        self.size = 0
        self.files: dict[str, str] = {}

    def write(self, tensors: Mapping[str, Tensor]) -> None:
        self.written += 1
        file = self.folder / f"model-{self.written:05}-of-{self.count:05}.safetensors"
        try:
            save_file({name: t.cpu().contiguous() for name, t in tensors.items()}, file, {"format": "pt"})
        except SafetensorError as error:
            code = next(
                (c for c in (errno.ENOSPC, errno.EDQUOT) if f"os error {c})" in str(error)), errno.EIO
            )
            raise OSError(code, os.strerror(code), str(file)) from error
        file.chmod(self.folder.stat().st_mode & 0o666)  # safetensors lets only the owner read it
        self.size += sum(tensor.nbytes for tensor in tensors.values())
        self.files |= dict.fromkeys(tensors, file.name)

    def finish(self) -> None:
        index = {"metadata": {"total_size": self.size}, "weight_map": self.files}
        (self.folder / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
