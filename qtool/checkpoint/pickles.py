"""What torch.save wrote, read as tensors only and through a memory map. Nothing in the file runs."""

import logging
import pickle
import warnings
import zipfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qtool.errors import InputError
from qtool.formats.stored import Stored
from qtool.system import input_limits

log = logging.getLogger(__name__)

# These are safetensors' names for the dtypes, which Stored uses for every kind of file.
_DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int8: "I8",
    torch.uint8: "U8",
}
_MOST_CACHED_BYTES = 32 << 20
_MOST_CACHED_FILES = 16
# A trainer's checkpoint keeps the weights under one of these, beside the optimizer's state.
_STATE_KEYS = ("model", "state_dict", "model_state_dict", "module")


def _check_size(file: Path) -> None:
    """torch.save writes a zip archive, with each tensor's bytes under data/. All else is read whole."""
    if not zipfile.is_zipfile(file):
        return
    with zipfile.ZipFile(file) as archive:
        size = sum(member.file_size for member in archive.infolist() if "/data/" not in member.filename)
    if size > input_limits.JSON_BYTES:
        raise input_limits.too_large(f"The pickle in {file}, less its tensors,", input_limits.JSON_BYTES)


def load(file: Path) -> dict[str, Any]:
    """Return the dictionary that the file holds. The tensors are mapped, unless it has the old format."""
    try:
        _check_size(file)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            found = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except pickle.UnpicklingError:
        raise InputError(
            f"{file} is damaged, or holds pickled objects other than tensors, which could run code. "
            "Save only the state dict, with torch.save or as safetensors."
        ) from None
    except (MemoryError, InputError):
        raise
    except Exception:  # A damaged pickle can fail in any way.
        raise InputError(f"{file} is cut short or damaged. Download or copy it again.") from None
    if not isinstance(found, dict):
        raise InputError(f"{file} holds no state dict. Name the model's weights.")
    return found


def _state_dict(file: Path) -> dict[str, Tensor]:
    state = load(file)
    for key in _STATE_KEYS:
        if isinstance(state.get(key), dict):
            state = state[key]
            break
    tensors = {}
    for name, value in state.items():
        if str(name).endswith("._extra_state"):  # A module may save any object under this name.
            continue
        if not (isinstance(name, str) and isinstance(value, Tensor) and value.layout == torch.strided):
            raise InputError(f"{file} holds {name!r}, which is not a tensor. Name the model's weights.")
        tensors[name] = value
    return tensors


def _rows_of(tensors: dict[str, Tensor], name: str, rows: slice) -> Tensor:
    tensor = tensors[name].detach()
    return tensor[rows] if tensor.dim() else tensor


class _StateDictCache:
    """Keeps mapped pickles open for a while.

    Parsing a pickle is slow, so it is not done for each tensor. But the pages that were read stay in memory
    while the file is mapped, so all files are closed again once enough has been read.
    """

    def __init__(self) -> None:
        self._open: dict[object, dict[str, Tensor]] = {}
        self._bytes_read = 0

    def fetch(self, name: str, rows: slice, *, file: Path, key: object) -> Tensor:
        if key not in self._open:
            self._open[key] = _state_dict(file)
        tensor = _rows_of(self._open[key], name, rows)
        self._bytes_read += tensor.nbytes
        if self._bytes_read > _MOST_CACHED_BYTES or len(self._open) > _MOST_CACHED_FILES:
            self._open = {}
            self._bytes_read = 0
        return tensor


_cache = _StateDictCache()


def header(file: Path) -> dict[str, Stored]:
    """Return the file's tensors, each of which is read when it is used."""
    tensors = _state_dict(file)
    if zipfile.is_zipfile(file):
        # Each opening has a key of its own, since another file may have taken the same path.
        fetch = partial(_cache.fetch, file=file, key=object())
    else:
        log.warning("%s has the format of torch before 1.6, so all of it is held in memory.", file)
        fetch = partial(_rows_of, tensors)
    return {
        name: Stored(
            file=file,
            name=name,
            shape=tuple(tensor.shape),
            dtype=_DTYPE_NAMES.get(tensor.dtype, str(tensor.dtype)),
            fetch=partial(fetch, name),
        )
        for name, tensor in tensors.items()
    }
