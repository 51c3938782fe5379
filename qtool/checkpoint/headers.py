"""The names, shapes and dtypes of the tensors in one file of weights, found without reading their values."""

from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError

from qtool.checkpoint import pickles, previews, safetensors_file
from qtool.errors import InputError
from qtool.formats.file_version import FileVersion
from qtool.formats.stored import Stored
from qtool.system.text import refuse_lfs_pointer

FETCH_AGAIN = "Download or copy it again."

_ZIP_START = b"PK"
_PICKLE_START = b"\x80"


def read_header(file: Path) -> dict[str, Stored]:
    """Return the tensors of a safetensors file or a pickle. Reading one fails if the file has changed."""
    if previews.is_placeholder(file):
        return previews.remote_header(file)
    read = pickles.header if is_pickle(file) else _safetensors_header
    version = FileVersion(file)
    with version.unchanged():
        tensors = read(file)
    return {name: replace(stored, version=version) for name, stored in tensors.items()}


def is_pickle(file: Path) -> bool:
    """Return whether torch.save wrote the file. Its first bytes tell, and its name does not."""
    if file.exists() and not file.is_file():
        raise InputError(f"{file} is not a plain file. {FETCH_AGAIN}")
    try:
        with file.open("rb") as stream:
            start = stream.read(64)
    except OSError as error:
        raise InputError(f"Cannot read the weights in {file}: {error.strerror}. {FETCH_AGAIN}") from None
    refuse_lfs_pointer(start, file)
    # A safetensors file starts with a length of 8 bytes, which could look like either mark, and then JSON.
    is_safetensors = start[8:9] == b"{"
    return not is_safetensors and start.startswith((_ZIP_START, _PICKLE_START))


def _safetensors_header(file: Path) -> dict[str, Stored]:
    try:
        return safetensors_file.header(file)
    except SafetensorError as error:
        raise InputError(
            f"{file} is cut short or is not a safetensors file ({error}). {FETCH_AGAIN}"
        ) from None
