"""What torch.save wrote, read as tensors only and through a mapping. Nothing in the file runs."""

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

_NAMES = {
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
_TOUCHED = 32 << 20
# A trainer's checkpoint keeps the weights under one of these, beside the optimizer's state.
_STATE_KEYS = ("model", "state_dict", "model_state_dict", "module")


def _check_size(file: Path) -> None:
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            if (
                sum(m.file_size for m in archive.infolist() if "/data/" not in m.filename)
                > input_limits.JSON_BYTES
            ):
                raise input_limits.too_large(
                    f"The pickle in {file}, less its tensors,", input_limits.JSON_BYTES
                )


def load(file: Path) -> dict[str, Any]:
    try:
        _check_size(file)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            found = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except pickle.UnpicklingError:
        raise InputError(
            f"{file} is damaged, or holds pickled objects other than tensors, which could run code. "
            "Save only the state dict, with torch.save or as safetensors."
        ) from None
    except (MemoryError, InputError):
        raise
    except Exception:  # a damaged pickle can fail in any way
        raise InputError(f"{file} is cut short or damaged. Download or copy it again.") from None
    if not isinstance(found, dict):
        raise InputError(f"{file} holds no state dict. Name the model's weights.")
    return found


def _tensors(file: Path) -> dict[str, Tensor]:
    found = load(file)
    found = next((found[key] for key in _STATE_KEYS if isinstance(found.get(key), dict)), found)
    found = {name: value for name, value in found.items() if not str(name).endswith("._extra_state")}
    for name, value in found.items():
        if not (isinstance(name, str) and isinstance(value, Tensor) and value.layout == torch.strided):
            raise InputError(f"{file} holds {name!r}, which is not a tensor. Name the model's weights.")
    return found


class _Mappings:
    """Parsing a pickle is slow, and pages stay resident while it is mapped. So each is kept for a while."""

    def __init__(self) -> None:
        self._open: dict[object, dict[str, Tensor]] = {}
        self._touched = 0

    def fetch(self, key: object, file: Path, name: str, rows: slice) -> Tensor:
        if key not in self._open:
            self._open[key] = _tensors(file)
        tensor = _rows(self._open[key], name, rows)
        self._touched += tensor.nbytes
        if self._touched > _TOUCHED or len(self._open) > 16:
            self._open, self._touched = {}, 0
        return tensor


_mappings = _Mappings()


def _rows(tensors: dict[str, Tensor], name: str, rows: slice) -> Tensor:
    tensor = tensors[name].detach()
    return tensor[rows] if tensor.dim() else tensor


def header(file: Path) -> dict[str, Stored]:
    tensors, fetch = _tensors(file), partial(_mappings.fetch, object(), file)
    if not zipfile.is_zipfile(file):
        log.warning("%s has the format of torch before 1.6, so all of it is held in memory.", file)
        fetch = partial(_rows, tensors)
    return {
        name: Stored(file, name, tuple(t.shape), _NAMES.get(t.dtype, str(t.dtype)), partial(fetch, name))
        for name, t in tensors.items()
    }
