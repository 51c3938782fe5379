"""The tensors of a Hub model whose weights have not been downloaded."""

import json
from functools import partial
from pathlib import Path

import safetensors.torch
from torch import Tensor

from qtool.errors import InputError, option
from qtool.formats.stored import Stored
from qtool.hub.headers import LENGTH_BYTES
from qtool.hub.preview import RemoteFile, RemoteTensor, remote_file


def is_placeholder(file: Path) -> bool:
    """Return whether the file only stands for one on the Hub, so that reading a tensor would download it."""
    return remote_file(file) is not None


def remote_header(file: Path) -> dict[str, Stored]:
    """Return the tensors that a placeholder stands for.

    Some quantized formats keep shapes and group indices in tensors, which opening a checkpoint has to read.
    Reading one fetches its own bytes and no others.
    """
    remote = remote_file(file)
    assert remote is not None
    if remote.tensors is None:
        raise _not_downloaded(file)
    return {
        name: Stored(file, name, tensor.shape, tensor.dtype, partial(_fetch, file, remote, tensor))
        for name, tensor in remote.tensors.items()
    }


def _fetch(file: Path, remote: RemoteFile, tensor: RemoteTensor, rows: slice) -> Tensor:
    if file.suffix != ".safetensors":
        raise _not_downloaded(file)
    data = remote.read(tensor.start, tensor.end)
    entry = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [0, len(data)]}
    # The bytes are wrapped as a file of one tensor, so that the safetensors library decodes them.
    header = json.dumps({"tensor": entry}).encode()
    one_tensor_file = len(header).to_bytes(LENGTH_BYTES, "little") + header + data
    try:
        whole = safetensors.torch.load(one_tensor_file)["tensor"]
    except safetensors.SafetensorError as error:
        raise InputError(
            f"{file} is not a safetensors file ({error}). Try another {option('revision')}."
        ) from None
    return whole[rows] if tensor.shape else whole


def _not_downloaded(file: Path) -> InputError:
    return InputError(f"{file.name} is a pickle, which cannot be read in parts. Run 'qtool download' first.")
