"""Finding which files of a folder hold a model's weights, among all else that trainers leave there."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from qtool.checkpoint import duplicates
from qtool.checkpoint.headers import FETCH_AGAIN, read_header
from qtool.checkpoint.shards import INDEX, read_shards, read_weight_map
from qtool.errors import InputError
from qtool.formats.names import PRIVATE_INDEX
from qtool.formats.stored import Stored
from qtool.system.output import folder_of

_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")
# These are in the order that transformers prefers.
_STANDARD_NAMES = (
    "model.safetensors",
    INDEX,
    PRIVATE_INDEX,
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_META_SLICE = re.compile(r"consolidated\.(\d+)\.pth")
# Files whose names start so hold an adapter, or a trainer's own state.
_NOT_THE_MODEL = (
    "adapter",
    "value_head",
    "recipe_state",
    "training_args",
    "optimizer",
    "scheduler",
    "rng_state",
    "scaler",
)


def weight_files(folder: Path) -> list[Path]:
    """Return all the files of a folder that may hold tensors."""
    files = (file for file in folder.iterdir() if file.suffix in _SUFFIXES)
    return sorted(file for file in files if not file.name.startswith(".") and not file.is_dir())


def model_files(folder: Path) -> list[Path]:
    """Return the files of weights that are not an adapter's or a trainer's own state."""
    return [file for file in weight_files(folder) if not file.name.startswith(_NOT_THE_MODEL)]


def means_whole_folder(path: Path) -> bool:
    """Return whether a path leaves it to qtool to choose among the folder's weights."""
    return path.is_dir() or path.name in ("config.json", "params.json")


def find_slices(path: Path) -> list[dict[str, Stored]]:
    """Return the tensors of each file over which Meta splits every tensor. Other models have one slice."""
    folder = folder_of(path)
    by_number = {}
    for file in weight_files(folder):
        if match := _META_SLICE.fullmatch(file.name):
            by_number[int(match[1])] = file
    names_a_slice = path in by_number.values()
    has_only_slices = bool(by_number) and means_whole_folder(path) and not _standard_files(folder)
    if not (names_a_slice or has_only_slices):
        return [find_tensors(path)]
    for number in range(max(by_number)):
        if number not in by_number:
            raise InputError(f"{folder} lacks consolidated.{number:02}.pth. {FETCH_AGAIN}")
    return [read_header(by_number[number]) for number in sorted(by_number)]


def find_tensors(path: Path) -> dict[str, Stored]:
    """Return every tensor of a checkpoint folder or file, from the headers alone."""
    if path.name.endswith(".index.json"):
        return read_shards(path)
    folder = folder_of(path)
    standard = _standard_files(folder)
    if path.is_file() and not means_whole_folder(path):
        for index in standard:  # One shard of a set stands for the whole set.
            if index.suffix == ".json" and path.name in read_weight_map(index).values():
                return read_shards(index)
        return read_header(path)
    if standard:
        chosen, *others = standard
        tensors = _read_file_or_index(chosen)
        for other in others:
            _check_same_save(chosen, tensors, other)
        return tensors

    files = model_files(folder)
    if not files:
        raise _no_weights(folder)
    safetensors_files = [file for file in files if file.suffix == ".safetensors"]
    if safetensors_files and "-of-" in safetensors_files[0].name:
        raise InputError(f"{folder} has shards but no {INDEX}. Fetch that file, or name the one to use.")
    return _read_together(safetensors_files or files, folder)


def _standard_files(folder: Path) -> list[Path]:
    return [folder / name for name in _STANDARD_NAMES if (folder / name).exists()]


def _read_file_or_index(file: Path) -> dict[str, Stored]:
    return read_shards(file) if file.name.endswith(".index.json") else read_header(file)


def _read_together(files: Sequence[Path], folder: Path) -> dict[str, Stored]:
    """Return the tensors of files that have no index. They are one model only if no name comes twice."""
    tensors: dict[str, Stored] = {}
    for file in files:
        for name, stored in read_header(file).items():
            if name in tensors:
                raise InputError(
                    f"{tensors[name].file.name} and {stored.file.name} in {folder} both hold {name}. "
                    "Name the file to use, or move the others away."
                )
            tensors[name] = stored
    return tensors


def _check_same_save(chosen: Path, tensors: Mapping[str, Stored], other: Path) -> None:
    """Saving into a used folder leaves the older files of another form, and transformers may load those."""
    try:
        if duplicates.same_weights(tensors, _read_file_or_index(other)):
            return
    except InputError:
        # An index may outlive its shards, and a clone may hold only pointers to the pickles.
        shards = read_weight_map(other).values() if other.name == INDEX else ()
        if not any((other.parent / name).exists() for name in shards):
            return
    raise InputError(
        f"{chosen.parent} holds both {chosen.name} and {other.name}, and their weights differ. "
        "Name the file to use, or move the other away."
    )


def _no_weights(folder: Path) -> InputError:
    """Return the error. A trainer may have left the weights in a subfolder, or in a part per process."""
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
    if gguf := min(folder.glob("*.gguf"), default=None):
        return InputError(f"{folder} holds only GGUF weights. Name one file, such as {gguf}.")
    saves = list(folder.glob("checkpoint-[0-9]*"))
    if saves:
        last = max(saves, key=lambda save: (len(save.name), save.name))  # This orders them by step.
        return InputError(f"{folder} holds no weights itself. Name one of its checkpoints, such as {last}.")
    return InputError(
        f"{folder} holds no .safetensors file, nor other weights. Fetch them with 'qtool download'."
    )
