"""Reading a model from a GGUF. One of qtool's own carries its description, and any other's is worked out."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from qtool.errors import InputError
from qtool.formats.artifact import damaged
from qtool.formats.gguf import carried
from qtool.formats.gguf.foreign import rope
from qtool.formats.gguf.foreign.config import read_config
from qtool.formats.gguf.foreign.settings import lacking
from qtool.formats.gguf.foreign.tensors import find_places, unfused
from qtool.formats.gguf.foreign.tokenizer import Vocabulary
from qtool.formats.gguf.header import Header, read_header, reporting_damage
from qtool.formats.gguf.place import Place
from qtool.formats.gguf.tensors import OffGrid, TensorReader
from qtool.formats.gguf.types import FLOAT_KINDS, SCHEMES
from qtool.formats.manifest import Manifest
from qtool.formats.stored import Quantized, Stored
from qtool.system.output import MANIFEST
from qtool.system.text import decode_json

_OTHER_USES = {
    "adapter": "a LoRA adapter. Merge it with llama-export-lora, and name the result",
    "mmproj": "a projector for images or sound (mmproj). Name the language model's file",
    "imatrix": "an importance matrix. Name the model's file",
}


@dataclass
class Contents:
    """The tensors have the names and the layout that a folder has. Each expert's linears are apart."""

    config: dict[str, Any]
    files: dict[str, bytes]
    """The small files, such as the tokenizer's settings."""
    read_vocabulary: Callable[[], dict[str, bytes]]
    """Returns the tokenizer's other files, which may take seconds to make."""
    manifest: Manifest | None = None
    floats: dict[str, Stored] = field(default_factory=dict)
    quantized: dict[str, Quantized] = field(default_factory=dict)
    off_grid: dict[str, OffGrid] = field(default_factory=dict)


def _model_header(path: Path) -> Header:
    """Return the header, unless it shows that the file is no plain model."""
    header = read_header(path)
    metadata = header.metadata
    use = "mmproj" if metadata.get("general.architecture") == "clip" else metadata.get("general.type")
    if use in _OTHER_USES:
        raise InputError(f"{path} is not a language model, but {_OTHER_USES[use]}.")
    if rotation := next((key for key in metadata if key.startswith("prism.")), None):
        raise lacking(header, f"weights that need their inputs rotated ({rotation})")
    return header


def stated_config(path: Path) -> dict[str, Any]:
    """Return the config.json that a file carries, or that its metadata means, where it has no token's id."""
    with reporting_damage(path):
        header = _model_header(path)
        if carried.KEY in header.metadata:
            return decode_json(carried.stored_files(header)["config.json"], path)
        return read_config(header)


def read(path: Path) -> Contents:
    with reporting_damage(path):
        header = _model_header(path)
        if carried.KEY in header.metadata:
            contents, places = _own(header)
        else:
            contents = _foreign(header)
            header = unfused(header, contents.config)
            places = {name: _on_own_grid(each) for name, each in find_places(header, contents.config).items()}
        reader = TensorReader(header)
        for name, place in places.items():
            if place.kind in FLOAT_KINDS.values():
                contents.floats[name] = reader.floats(place)
            elif len(place.shape) != 2:
                raise lacking(header, f"the tensor {place.name} in the type {place.kind}")
            elif place.scheme:
                contents.quantized[name] = reader.quantized(place)
            else:
                contents.off_grid[name] = reader.off_grid(place)
        return contents


def _on_own_grid(place: Place) -> Place:
    """Give a place the scheme that its type means, if there is one."""
    scheme = SCHEMES.get(place.kind)
    if scheme and place.heads_cut_blocks:  # Its columns cannot go back to their places, so it notes those.
        scheme = scheme.model_copy(update={"ordered": True})
    return replace(place, scheme=scheme)


def _foreign(header: Header) -> Contents:
    config = read_config(header)
    vocabulary = Vocabulary(header)
    config |= vocabulary.special_ids()
    files = vocabulary.settings_files() | {"config.json": carried.compact_json(config)}

    def read_vocabulary() -> dict[str, bytes]:
        with reporting_damage(header.path):
            return {"tokenizer.json": Vocabulary(header).tokenizer_json()}

    return Contents(config, files, read_vocabulary)


def _own(header: Header) -> tuple[Contents, dict[str, Place]]:
    """llama.cpp's tools keep our key while they change the tensors under it."""
    path = header.path
    files = carried.stored_files(header)
    manifest = Manifest.decode(files[MANIFEST], path)
    stated = decode_json(files.pop(carried.PLACES), path)
    places = {name: Place.from_json(fields) for name, fields in stated.items()}
    _check_same_tensors(header, places)
    if _was_quantized_again(header, places):
        was_quantized = any(place.scheme for place in places.values())
        manifest = manifest.without("label", "spec", "calibration", "layers", "verification")
        manifest = manifest.updated(quantized_before=True) if was_quantized else manifest
        places = {
            name: _on_own_grid(replace(place, kind=header.entries[place.name].kind))
            for name, place in places.items()
        }
        _check_global_scales_apply(header, places)

    def read_vocabulary() -> dict[str, bytes]:
        with reporting_damage(path):
            return carried.whole_tokenizer(files, header)

    return Contents(decode_json(files["config.json"], path), files, read_vocabulary, manifest), places


def _check_same_tensors(header: Header, places: Mapping[str, Place]) -> None:
    listed = {place.name for place in places.values()}
    listed |= {place.global_scale.name for place in places.values() if place.global_scale}
    if changed := listed ^ (header.entries.keys() - set(rope.TENSORS)):
        raise InputError(
            f"{header.path} is damaged, or another program has added or removed its tensor {min(changed)}. "
            "Name the file as qtool wrote it, or the original model."
        )
    for place in places.values():
        # llama.cpp's tools drop the dimensions of size one that come first.
        shape = header.entries[place.name].shape
        padded = (1,) * (len(place.file_shape) - len(shape)) + shape
        if padded != place.file_shape or place.expert not in range(place.experts or 1):
            raise damaged(header.path)


def _check_global_scales_apply(header: Header, places: Mapping[str, Place]) -> None:
    """llama-quantize keeps NVFP4's global scale beside a weight of any new type, and llama.cpp applies it."""
    for place in places.values():
        scale = f"{place.name.removesuffix('.weight')}.scale"
        if scale in header.entries and not place.global_scale:
            raise lacking(header, f"the tensor {scale} beside a weight in {place.kind}")


def _was_quantized_again(header: Header, places: Mapping[str, Place]) -> bool:
    """llama-quantize moves the file's type behind our key, even if every tensor ends in the type it had."""
    keys = list(header.metadata)
    if "general.file_type" in keys[keys.index(carried.KEY) :]:
        return True
    return any(header.entries[place.name].kind != place.kind for place in places.values())
