"""Files of weights: finding them, reading their headers, and writing a set of shards."""

import errno
import json
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path, PurePath

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from qtool.checkpoint import duplicates, pickles, previews
from qtool.errors import InputError
from qtool.formats.file_version import FileVersion
from qtool.formats.names import PRIVATE_INDEX
from qtool.formats.stored import Stored
from qtool.system.output import folder_of
from qtool.system.text import read_json, refuse_lfs_pointer

INDEX = "model.safetensors.index.json"
_AGAIN = "Download or copy it again."
# These are in the order that transformers prefers.
_USUAL = ("model.safetensors", INDEX, PRIVATE_INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
_SLICE = re.compile(r"consolidated\.(\d+)\.pth")
_NOT_WEIGHTS = (
    *("adapter", "value_head", "recipe_state", "training_args"),
    *("optimizer", "scheduler", "rng_state", "scaler"),
)


def stem_of(rank: int | None) -> str:
    """What a rank's files are called, in a folder that has a set for each."""
    return "model" if rank is None else f"rank{rank}"


def weight_files(folder: Path) -> list[Path]:
    files = (file for file in folder.iterdir() if file.suffix in (".safetensors", ".bin", ".pt", ".pth"))
    return sorted(file for file in files if not file.name.startswith(".") and not file.is_dir())


def model_files(folder: Path) -> list[Path]:
    """The files of weights that are not an adapter's or a trainer's own state."""
    return [file for file in weight_files(folder) if not file.name.startswith(_NOT_WEIGHTS)]


def names_folder(path: Path) -> bool:
    """Whether a path leaves it to qtool to choose among the folder's weights."""
    return path.is_dir() or path.name in ("config.json", "params.json")


def find_tensors(path: Path) -> dict[str, Stored]:
    """Every tensor of a checkpoint folder or file, from the headers alone."""
    folder = folder_of(path)
    usual = [folder / name for name in _USUAL if (folder / name).exists()]
    if path.name.endswith(".index.json"):
        return _indexed(path)
    if path.is_file() and not names_folder(path):
        indexes = (each for each in usual if each.suffix == ".json" and path.name in _listed(each).values())
        return _open(next(indexes, path))
    if usual:
        tensors = _open(usual[0])
        for other in usual[1:]:
            _check_same_save(usual[0], tensors, other)
        return tensors
    files = model_files(folder)
    files = [file for file in files if file.suffix == ".safetensors"] or files
    if not files:
        raise _no_weights(folder)
    if files[0].suffix == ".safetensors" and "-of-" in files[0].name:
        raise InputError(f"{folder} has shards but no {INDEX}. Fetch that file, or name the one to use.")
    found: dict[str, Stored] = {}
    for tensors in map(header, files):
        if twice := next((name for name in tensors if name in found), None):
            both = f"{found[twice].file.name} and {tensors[twice].file.name}"
            raise InputError(
                f"{both} in {folder} both hold {twice}. Name the file to use, or move the others away."
            )
        found |= tensors
    return found


def _no_weights(folder: Path) -> InputError:
    """A trainer may have left them in a folder below, or in a part for each process."""
    if any(folder.glob("*.distcp")) or any(folder.glob("*/*.distcp")):
        return InputError(
            f"{folder} holds FSDP's sharded checkpoint. Gather it with 'accelerate merge-weights', "
            "and put the result beside the model's config.json."
        )
    if any(folder.glob("*/*_model_states.pt")):
        return InputError(
            f"{folder} holds DeepSpeed's sharded checkpoint. Gather it with its zero_to_fp32.py, "
            "and put the result beside the model's config.json."
        )
    saves = list(folder.glob("checkpoint-[0-9]*"))
    if saves:
        last = max(saves, key=lambda each: (len(each.name), each.name))
        return InputError(f"{folder} holds no weights itself. Name one of its checkpoints, such as {last}.")
    return InputError(
        f"{folder} holds no .safetensors file, nor other weights. Fetch them with 'qtool download'."
    )


def _open(file: Path) -> dict[str, Stored]:
    return _indexed(file) if file.name.endswith(".index.json") else header(file)


def _check_same_save(chosen: Path, tensors: Mapping[str, Stored], other: Path) -> None:
    """Saving into a used folder leaves the older files of another form, and transformers may load those."""
    try:
        if duplicates.same_weights(tensors, _open(other)):
            return
    except InputError:
        # An index may outlive its shards, and a clone may hold only pointers to the pickles.
        shards = _listed(other).values() if other.name == INDEX else ()
        if not any((other.parent / name).exists() for name in shards):
            return
    raise InputError(
        f"{chosen.parent} holds both {chosen.name} and {other.name}, and their weights differ. "
        "Name the file to use, or move the other away."
    )


def find_slices(path: Path) -> list[dict[str, Stored]]:
    """The same, for each of the files over which Meta splits every tensor."""
    folder = folder_of(path)
    files = {int(found[1]): file for file in weight_files(folder) if (found := _SLICE.fullmatch(file.name))}
    only_slices = names_folder(path) and not any((folder / name).exists() for name in _USUAL)
    if not files or not (path in files.values() or only_slices):
        return [find_tensors(path)]
    if missing := sorted(set(range(max(files))) - files.keys()):
        raise InputError(f"{folder} lacks consolidated.{missing[0]:02}.pth. {_AGAIN}")
    return [header(files[number]) for number in sorted(files)]


def _indexed(index: Path) -> dict[str, Stored]:
    listed = _listed(index)
    headers = {file: header(index.parent / file) for file in sorted(set(listed.values()))}
    for name, file in listed.items():
        if name not in headers[file]:
            raise InputError(f"{index.parent / file} lacks {name}, which {index.name} places in it. {_AGAIN}")
    unlisted = {name: stored for each in headers.values() for name, stored in each.items()}
    return unlisted | {name: headers[file][name] for name, file in listed.items()}


def _listed(index: Path) -> dict[str, str]:
    files = read_json(index).get("weight_map")
    if not files or not isinstance(files, dict) or not all(isinstance(f, str) for f in files.values()):
        raise InputError(f"{index} has no usable weight_map. {_AGAIN}")
    for file in files.values():
        if PurePath(file).is_absolute() or ".." in PurePath(file).parts or "\0" in file or len(file) > 255:
            raise InputError(f"{index} points outside its folder, at {file}. Use a copy that you trust.")
    return files


def is_pickle(file: Path) -> bool:
    if file.exists() and not file.is_file():
        raise InputError(f"{file} is not a plain file. {_AGAIN}")
    try:
        with file.open("rb") as stream:
            head = stream.read(64)
    except OSError as error:
        raise InputError(f"Cannot read the weights in {file}: {error.strerror}. {_AGAIN}") from None
    refuse_lfs_pointer(head, file)
    return head[8:9] != b"{" and head.startswith((b"PK", b"\x80"))


def header(file: Path) -> dict[str, Stored]:
    if previews.is_placeholder(file):
        return previews.remote_header(file)
    pickled = is_pickle(file)
    version = FileVersion(file)
    with version.unchanged():
        tensors = pickles.header(file) if pickled else _safetensors_header(file)
    return {name: replace(stored, version=version) for name, stored in tensors.items()}


def _safetensors_header(file: Path) -> dict[str, Stored]:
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
        self.folder = folder
        self.count = count
        self.written = 0
        self.size = 0
        self.files: dict[str, str] = {}

    def write(self, tensors: Mapping[str, Tensor]) -> Path:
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
        return file

    def finish(self, index_name: str | None = None) -> None:
        index = {"metadata": {"total_size": self.size}, "weight_map": self.files}
        file = self.folder / (index_name or INDEX)
        file.write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
