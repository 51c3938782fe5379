"""Reading and writing a set of shards: files of weights, and an index that says which holds each tensor."""

import errno
import json
import os
from collections.abc import Mapping
from pathlib import Path, PurePath

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from qtool.checkpoint.headers import FETCH_AGAIN, read_header
from qtool.checkpoint.streaming import write_in_chunks
from qtool.errors import InputError
from qtool.formats.stored import Stored
from qtool.system.text import read_json

INDEX = "model.safetensors.index.json"

_LONGEST_FILE_NAME = 255


def stem_of(rank: int | None) -> str:
    """Return how the names of a rank's files start, in a folder that has a set of shards for each rank."""
    return "model" if rank is None else f"rank{rank}"


def read_shards(index: Path) -> dict[str, Stored]:
    """Return the tensors of all the shards that an index names, even those tensors that it leaves out."""
    weight_map = read_weight_map(index)
    headers = {file: read_header(index.parent / file) for file in sorted(set(weight_map.values()))}
    tensors: dict[str, Stored] = {}
    for header in headers.values():
        tensors |= header
    for name, file in weight_map.items():
        if name not in headers[file]:
            raise InputError(
                f"{index.parent / file} lacks {name}, which {index.name} places in it. {FETCH_AGAIN}"
            )
        tensors[name] = headers[file][name]  # If two shards have the name, the index decides.
    return tensors


def read_weight_map(index: Path) -> dict[str, str]:
    """Return the name of each tensor's file."""
    weight_map = read_json(index).get("weight_map")
    is_usable = isinstance(weight_map, dict) and all(isinstance(file, str) for file in weight_map.values())
    if not weight_map or not is_usable:
        raise InputError(f"{index} has no usable weight_map. {FETCH_AGAIN}")
    for file in weight_map.values():
        leaves_folder = PurePath(file).is_absolute() or ".." in PurePath(file).parts
        if leaves_folder or "\0" in file or len(file) > _LONGEST_FILE_NAME:
            raise InputError(f"{index} points outside its folder, at {file}. Use a copy that you trust.")
    return weight_map


class ShardWriter:
    """Writes `count` shards, each as soon as it is given, and then their index."""

    def __init__(self, folder: Path, count: int) -> None:
        self.folder = folder
        self.count = count
        self.written = 0  # So many shards are on disk.
        self.size = 0  # Their tensors have so many bytes.
        self.files: dict[str, str] = {}  # This is the index's weight_map.

    def write(self, tensors: Mapping[str, Tensor]) -> Path:
        """Write the next shard, and return its file."""
        file = self._next_file()
        try:
            save_file(
                {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, file, {"format": "pt"}
            )
        except SafetensorError as error:
            code = _error_number(error)
            raise OSError(code, os.strerror(code), str(file)) from error
        # safetensors lets only the owner read the file. It gets the folder's read and write bits instead.
        file.chmod(self.folder.stat().st_mode & 0o666)
        self.size += sum(tensor.nbytes for tensor in tensors.values())
        self.files |= dict.fromkeys(tensors, file.name)
        return file

    def copy(self, tensors: Mapping[str, Stored]) -> Path:
        """Write the next shard from tensors that are never held whole, and return its file."""
        file = self._next_file()
        self.size += write_in_chunks(file, tensors)
        self.files |= dict.fromkeys(tensors, file.name)
        return file

    def _next_file(self) -> Path:
        self.written += 1
        return self.folder / f"model-{self.written:05}-of-{self.count:05}.safetensors"

    def finish(self, index_name: str | None = None) -> None:
        index = {"metadata": {"total_size": self.size}, "weight_map": self.files}
        file = self.folder / (index_name or INDEX)
        file.write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")


def _error_number(error: SafetensorError) -> int:
    """safetensors gives the system's error number only in its message. A full disk has its own remedy."""
    for code in (errno.ENOSPC, errno.EDQUOT):
        if f"os error {code})" in str(error):
            return code
    return errno.EIO
