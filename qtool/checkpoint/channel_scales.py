"""The file that records which channel scales were folded into a folder's weights.

AWQ, SmoothQuant and GPTQ multiply the columns of a group of linears by scales, and divide the outputs of the
norm or linear before them by the same. The model's outputs stay, but its tensors are no longer the original
ones, so an adapter that was trained on those must be scaled in the same way before it is merged.

The file is in the safetensors format, under a name that servers do not take for weights. It has a float32
tensor for each fold, named after the producing module, and its metadata says which linears read that module.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from qtool.errors import InputError
from qtool.formats.manifest import Manifest

FILE_NAME = "qtool.scales"


@dataclass(frozen=True)
class Factors:
    """How one tensor relates to the original: stored + offset = rows * (original + offset) * columns.

    A norm's weight or a bias has only `rows`. None stands for ones.
    """

    rows: Tensor | None = None
    columns: Tensor | None = None
    offset: float = 0.0

    def scale_update(self, update: Tensor, rows: slice = slice(None)) -> Tensor:
        """Turn a change to these rows of the original tensor into the same change to the stored one."""
        scaled = update.float()
        if self.rows is not None:
            row_factors = self.rows[rows]
            if update.dim() == 2:
                row_factors = row_factors[:, None]
            scaled = scaled * row_factors
        if self.columns is not None:
            scaled = scaled * self.columns
        return scaled

    def scale_tensor(self, original: Tensor, rows: slice = slice(None)) -> Tensor:
        """Turn these rows of a tensor that replaces the original into those that replace the stored one."""
        return self.scale_update(original.float() + self.offset, rows) - self.offset


@dataclass(frozen=True)
class Fold:
    """The scales between one producer and the linears that read it.

    `scales` has the shape [runs, repeats, run length], since under grouped-query attention each run of
    v_proj's rows feeds several runs of o_proj's columns. `offset` is what a norm adds to its stored weight.
    """

    scales: Tensor
    consumers: tuple[str, ...]
    offset: float = 0.0


class _Metadata(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True)

    consumers: dict[str, tuple[str, ...]]
    offsets: dict[str, float]
    stacks: dict[str, dict[str, PositiveInt]]


@dataclass(frozen=True)
class ChannelScales:
    """All of a model's folds, by the producer's module name.

    `stacks` gives the parts of each module that the family stores as one, with their numbers of rows.
    """

    folds: Mapping[str, Fold] = field(default_factory=dict)
    stacks: Mapping[str, Mapping[str, int]] = field(default_factory=dict)

    def factors(self) -> dict[str, Factors]:
        """Return the factors by tensor name. A tensor that is absent is as it was in the original.

        Stacked modules appear both whole and as their parts. A producer's bias appears even if it has none.
        """
        found: dict[str, Factors] = {}
        for producer, fold in self.folds.items():
            # The producer's outputs were divided by the scales, which are the same in every repeat.
            rows = 1 / fold.scales[:, 0].flatten()
            found[f"{producer}.weight"] = Factors(rows=rows, offset=fold.offset)
            found[f"{producer}.bias"] = Factors(rows=rows)
        for fold in self.folds.values():
            for consumer in fold.consumers:
                name = f"{consumer}.weight"
                found[name] = replace(found.get(name, Factors()), columns=fold.scales.flatten())
        for module, parts in self.stacks.items():
            # The parts of a stack read the same input, so they have the same column factors.
            of_parts = [found.get(f"{part}.weight", Factors()) for part in parts]
            pieces = [
                torch.ones(count) if factors.rows is None else factors.rows
                for factors, count in zip(of_parts, parts.values(), strict=True)
            ]
            found[f"{module}.weight"] = Factors(rows=torch.cat(pieces), columns=of_parts[0].columns)
        return found

    def followed_by(self, later: "ChannelScales") -> "ChannelScales":
        """Return the scales of a model that had these, and then had `later` folded in too."""
        folds = dict(self.folds)
        for producer, fold in later.folds.items():
            earlier = folds.get(producer)
            folds[producer] = replace(fold, scales=earlier.scales * fold.scales) if earlier else fold
        return ChannelScales(folds, {**self.stacks, **later.stacks})

    def encode(self) -> bytes:
        folds = dict(sorted(self.folds.items()))
        metadata = {
            "consumers": {producer: fold.consumers for producer, fold in folds.items()},
            "offsets": {producer: fold.offset for producer, fold in folds.items() if fold.offset},
            "stacks": self.stacks,
        }
        tensors = {producer: fold.scales.contiguous() for producer, fold in folds.items()}
        return save(tensors, {"qtool": json.dumps(metadata)})


def read(folder: Path | None, manifest: Manifest | None) -> ChannelScales | None:
    """Return the scales of the model in a folder, which are empty if none were folded.

    `folder` is None for a GGUF. The result is None if the manifest says that scales were folded, but their
    record is missing.
    """
    if folder and (folder / FILE_NAME).is_file():
        return read_file(folder / FILE_NAME)
    if manifest and (manifest.folded_scales or any(layer.scaled for layer in manifest.layers.values())):
        return None
    return ChannelScales()


def read_file(file: Path) -> ChannelScales:
    try:
        with safe_open(file, "pt") as stored:
            metadata = _Metadata.model_validate_json((stored.metadata() or {}).get("qtool", ""))
            folds = {
                producer: Fold(stored.get_tensor(producer).clone(), names, metadata.offsets.get(producer, 0))
                for producer, names in metadata.consumers.items()
            }
    except (SafetensorError, ValidationError):
        raise _damaged(file) from None
    if not all(_are_scales(fold.scales) for fold in folds.values()) or not all(metadata.stacks.values()):
        raise _damaged(file)
    return ChannelScales(folds, metadata.stacks)


def _are_scales(tensor: Tensor) -> bool:
    if tensor.dtype != torch.float32 or tensor.dim() != 3 or not tensor.numel():
        return False
    return bool(tensor.isfinite().all() and tensor.count_nonzero() == tensor.numel())


def _damaged(file: Path) -> InputError:
    return InputError(f"{file} is damaged. Download or copy it again, or start from the original model.")
