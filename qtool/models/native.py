"""A checkpoint of a family that qtool's own decoder has."""

import copy
import logging
from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from qtool.checkpoint import discovery, meta_layout, tensor_names, weights
from qtool.checkpoint.reader import Checkpoint
from qtool.checkpoint.tensor_names import EMBEDDING_AND_HEAD
from qtool.errors import InputError, option
from qtool.formats import gguf
from qtool.formats.stored import Stored
from qtool.models.config import EMBEDDING, HEAD
from qtool.models.families import FAMILIES, check_architecture, is_native, read_config
from qtool.models.gemma3_wrapper import Gemma3Wrapper
from qtool.models.outline import Outline
from qtool.models.pretrained import MISMATCH_REMEDY, Address, Pretrained
from qtool.models.saved_config import config_for
from qtool.models.structure import all_branches, outline_of, stacked_rows, tensor_shapes
from qtool.models.surplus import Surplus, sort_surplus
from qtool.models.tensor_parallel import Cut, rank_config, rank_constraints
from qtool.models.text_part import TextPart
from qtool.numerics.weight import Weight, stack
from qtool.spec.constraints import FormatConstraints
from qtool.tokenizers.portable import without_local_paths

log = logging.getLogger(__name__)


class NativeModel(Pretrained):
    def __init__(
        self,
        path: Path,
        dtype: torch.dtype | None = None,
        tokenizer: Path | None = None,
        params: Path | None = None,
        adapter: Path | None = None,
        rank: int = 0,
        *,
        dequantize: bool = False,
        text_only: bool = False,
        text_part: TextPart | None = None,
    ) -> None:
        """If the folder has a part for each rank, this opens `rank`'s part, and `config` describes that.

        With a `text_part`, the checkpoint is of another family, which has this model within it.
        """
        stated = None if gguf.is_gguf(path) else weights.stated_config(path, params)
        if text_part:
            stated = text_part.config
        if stated is not None:
            check_architecture(stated)
        stored = Checkpoint(
            path, dtype, params, adapter, rank, keep_names=text_part is not None, dequantize=dequantize
        )
        if text_part:
            stored = text_part.view_of(stored)
        self._text_part = text_part
        self.config = rank_config(read_config(stored.config), stored.ranks)
        self.rank = rank if stored.ranks > 1 else 0
        is_wrapped = stated is not None and stated.get("model_type") == "gemma3"
        if is_wrapped and not text_only and _adapter_changes_tower(stored):
            log.warning(
                "The adapter changes this Gemma 3's vision tower, which qtool cannot merge. So the tower is "
                "left out, and the result takes no images. To keep it, merge with PEFT's merge_and_unload."
            )
            text_only = True
        self.address = Address(
            path=path.absolute(),
            dtype=stored.dtype,
            params=params.absolute() if params else None,
            adapter=adapter.absolute() if adapter else None,
            dequantize=dequantize,
            text_only=text_only,
        )
        self.stacks = stacked_rows(self.config)
        self.checkpoint = stored.unstacked(self.stacks)
        self._tokenizer_path = tokenizer

        surplus = self._check_tensors()
        if text_only:
            surplus = replace(surplus, towers=[])
        elif not is_wrapped:
            surplus = replace(surplus, towers=[], unused=[*surplus.unused, *surplus.towers])
        self.surplus = surplus
        self._wrapper = Gemma3Wrapper(stated, surplus.towers) if stated and surplus.towers else None
        copied = {name: self.checkpoint.shapes[name] for name in [*surplus.towers, *surplus.drafts]}
        self.checkpoint.as_stored = frozenset(copied.keys() - self.checkpoint.schemes.keys())
        self.outline = replace(outline_of(self.config), copied=copied)

    @property
    def takes_images(self) -> bool:
        return self._wrapper is not None

    def decoder_only(self) -> "NativeModel":
        """Return a view with nothing to pass on, for an output that holds only what qtool's decoder runs."""
        view = copy.copy(self)
        view.address = replace(self.address, decoder_only=True)
        view.surplus = Surplus()
        view._wrapper = None
        view.outline = outline_of(self.config)
        return view

    def _expected(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """Yield the name and shape of each tensor that the config calls for. Other ranks have only blocks."""
        if self.rank == 0:
            yield from tensor_shapes(self.config)
        for branch in all_branches(self.config):
            if self.rank != 0:
                yield from branch.tensors().items()
            if self.checkpoint.fp8_cache:
                yield from ((name, (1,)) for name in branch.mixer.cache_scale_names())

    def _check_tensors(self) -> Surplus:
        found = self.checkpoint.shapes
        has_tied_pair = self.config.tied and any(name in found for name in EMBEDDING_AND_HEAD)
        expected = set()
        for name, shape in self._expected():
            expected.add(name)
            if name in found:
                self._check_shape(name, found[name], expected=shape)
            elif not (has_tied_pair and name in EMBEDDING_AND_HEAD):
                raise self._lacking(name)
        return sort_surplus(self.checkpoint, expected, self.config.layers)

    def _lacking(self, name: str) -> InputError:
        folder = self.checkpoint.folder
        if name == f"{HEAD}.weight":
            return InputError(
                f"{folder} lacks the tensor {name}, and config.json does not tie it to the embedding. "
                "If it is a classifier or a bare decoder, name the language model that it was made from. "
                "If its head is the embedding, set tie_word_embeddings to true."
            )
        return InputError(f"{folder} lacks the tensor {name}. {MISMATCH_REMEDY}")

    def _check_shape(self, name: str, found: tuple[int, ...], expected: tuple[int, ...]) -> None:
        if found == expected:
            return
        mismatch = f"{name} in {self.checkpoint.folder} is {list(found)}, not {list(expected)}"
        if len(expected) == 2 and (len(found) == 1 or 0 in found):
            raise InputError(
                f"{mismatch}, as when FSDP or DeepSpeed ZeRO-3 saves without gathering the weights. "
                "Gather them with 'accelerate merge-weights' or zero_to_fp32.py, and name the result."
            )
        raise InputError(f"{mismatch}. {MISMATCH_REMEDY}")

    def part(self, rank: int, ranks: int) -> "NativeModel":
        """Return a view of one rank's weights, which are cut as they are read unless they are stored so."""
        if self.checkpoint.ranks == ranks:
            return self
        view = copy.copy(self)
        view.config = rank_config(self.config, ranks)
        view.checkpoint = self.checkpoint.mapped(Cut(self.config, rank, ranks))
        view.outline = outline_of(view.config)
        view.stacks = stacked_rows(view.config)
        return view

    def _whole_outline(self) -> Outline:
        return replace(outline_of(read_config(self.checkpoint.config)), copied=self.outline.copied)

    def saved_config(self, tied: bool) -> dict[str, Any]:
        config = config_for(self, tied)
        return without_local_paths(self._wrapper.config(config)) if self._wrapper else config

    def saved_name(self, module: str) -> str:
        return self._wrapper.saved_name(module) if self._wrapper else module

    def loader_names(self) -> Mapping[str, str]:
        if self._wrapper is None:
            return super().loader_names()
        linears = [module for module in self.outline.linears if module != EMBEDDING]
        tower_linears = [
            name.removesuffix(".weight")
            for name in self.surplus.towers
            if name.endswith(".weight") and len(self.checkpoint.shapes[name]) == 2
        ]
        return self._wrapper.loader_names(linears, tower_linears)

    def _as_saved(self, tensors: dict[str, Stored]) -> dict[str, Stored]:
        if self.checkpoint.format == "meta":
            tensors = meta_layout.reordered(meta_layout.renamed(tensors), self.checkpoint.config)
        else:
            tensors = tensor_names.standard(tensors)
        return {
            self.saved_name(name): stored
            for name, stored in tensors.items()
            if not (self.address.text_only and tensor_names.is_for_images(name))
        }

    def unused_tensors(self) -> dict[str, Stored]:
        names = set(map(self.saved_name, [*self.surplus.unused, *self.surplus.idle]))
        if not names:
            return {}
        # The second condition finds the parts of a weight that is quantized.
        return {
            name: stored
            for name, stored in self.source_tensors().items()
            if name in names or f"{name.rpartition('.')[0]}.weight" in names
        }

    def arrange_for_saving(self, weights: MutableMapping[str, Weight]) -> None:
        """Undo `Checkpoint.unstacked`, and give the tensors the names that they have beside a tower."""
        for module, parts in self.stacks.items():
            names = [f"{part}.weight" for part in parts]
            if names[0] in weights:
                stored_rows = torch.tensor([row for rows in parts.values() for row in rows])
                stacked = stack([weights.pop(name) for name in names])
                weights[f"{module}.weight"] = stacked[stored_rows.argsort()]
        for name in list(weights):
            weights[self.saved_name(name)] = weights.pop(name)


def _adapter_changes_tower(checkpoint: Checkpoint) -> bool:
    if checkpoint.adapter is None:
        return False
    return any(map(tensor_names.is_for_images, discovery.find_tensors(checkpoint.adapter.file)))


def require_native(model: Pretrained, subject: str, remedy: str = "") -> NativeModel:
    """Refuse a model that only transformers' modules run. `subject` names what needs qtool's decoder."""
    if isinstance(model, NativeModel):
        return model
    remedy = remedy or f"That has these families: {', '.join(FAMILIES)}."
    lacking = model.outline.family
    if is_native(model.checkpoint.config):
        lacking = f"this {lacking}'s activation, RoPE type or own code"
    raise InputError(f"{subject} needs qtool's own decoder, which lacks {lacking}. {remedy}")


def split_constraints(constraints: FormatConstraints, model: Pretrained, ranks: int) -> FormatConstraints:
    """Return what a format can hold when each rank has its own part of the model."""
    if ranks == 1:
        return constraints
    native = require_native(model, "Tensor parallelism", f"Leave out {option('tensor_parallel')}.")
    return rank_constraints(constraints, native.config, ranks)
