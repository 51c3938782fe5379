"""A checkpoint of a family that qtool's own decoder has."""

import copy
import logging
from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch

from qtool.checkpoint import discovery, meta_layout, tensor_names
from qtool.checkpoint.reader import Checkpoint
from qtool.checkpoint.tensor_names import EMBEDDING_AND_HEAD
from qtool.errors import InputError, option
from qtool.formats.stored import Stored
from qtool.models.config import EMBEDDING, HEAD
from qtool.models.config_reader import UnsupportedSettingError
from qtool.models.decoder_view import DecoderView, view_outline
from qtool.models.families import (
    FAMILIES,
    VIEWED_FAMILIES,
    check_architecture,
    is_viewed,
    read_config,
    viewed_family,
)
from qtool.models.gemma3_wrapper import Gemma3Wrapper
from qtool.models.outline import Outline
from qtool.models.pretrained import MISMATCH_REMEDY, Address, Pretrained
from qtool.models.saved_config import config_for, text_config_for
from qtool.models.structure import all_branches, outline_of, stacked_rows, tensor_shapes
from qtool.models.surplus import NOT_FOR_TEXT, Surplus, sort_surplus
from qtool.models.tensor_parallel import Cut, rank_config, rank_constraints
from qtool.models.text_part import TextPart
from qtool.models.whole_checkpoint import open_whole, stated_config
from qtool.numerics.weight import Weight, stack
from qtool.spec import Scheme
from qtool.spec.constraints import FormatConstraints
from qtool.tokenizers.portable import without_local_paths

log = logging.getLogger(__name__)


class NoNativeViewError(InputError):
    """Only transformers' modules can run a model."""

    def __init__(self, lacking: str) -> None:
        super().__init__(f"qtool's own decoder lacks {lacking}. Use another model.")
        self.lacking = lacking


class NativeModel(Pretrained):
    is_view: bool
    """Whether it is only for running and compiling. A `TransformersModel` then makes its folders."""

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
        opened: Checkpoint | None = None,
    ) -> None:
        """If the folder has a part for each rank, this opens `rank`'s part, and `config` describes that.

        With a `text_part`, the checkpoint is of another family, which has this model within it. `opened` is
        the same checkpoint under its stored names, if the caller has read its headers already.
        """
        stated = text_part.config if text_part else stated_config(path, params)
        self.is_view = stated is not None and is_viewed(stated)
        if stated is not None and not self.is_view:
            check_architecture(stated)
        if opened is not None and self.is_view:
            stored = copy.copy(opened)
            stored.dtype = dtype or stored.dtype
        elif self.is_view or text_part:
            stored = open_whole(path, dtype, params=params, adapter=adapter, dequantize=dequantize)
        else:
            stored = Checkpoint(path, dtype, params, adapter, rank, dequantize=dequantize)
        if text_part:
            stored = text_part.view_of(stored)
        self._text_part = text_part
        self.config = rank_config(read_config(stored.config), stored.ranks)
        self._view = DecoderView(stored, self.config, viewed_family(stored.config)) if self.is_view else None
        if self._view:
            stored = self._view.checkpoint
        self.rank = rank if stored.ranks > 1 else 0
        is_gemma3 = stated is not None and stated.get("model_type") == "gemma3"
        if is_gemma3 and not text_only and _adapter_changes_tower(stored):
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
            is_view=self.is_view,
        )
        self.stacks = stacked_rows(self.config)
        self.checkpoint = stored.unstacked(self.stacks)
        self._tokenizer_path = tokenizer

        surplus = self._check_tensors()
        if text_only:
            surplus = replace(surplus, towers=[])
        elif not is_gemma3 and not (self._view and self._view.towers):
            surplus = replace(surplus, towers=[], unused=[*surplus.unused, *surplus.towers])
        self.surplus = surplus
        self._wrapper = (
            Gemma3Wrapper(stated, surplus.towers) if stated and is_gemma3 and surplus.towers else None
        )
        self.outline = self._decoder_outline()
        if not self.is_view:
            self._add_copied()

    def _decoder_outline(self) -> Outline:
        return view_outline(self.config) if self.is_view else outline_of(self.config)

    def _add_copied(self) -> None:
        """Put the tensors in the outline that a folder passes on."""
        checkpoint = self.checkpoint
        copied = {name: checkpoint.shapes[name] for name in [*self.surplus.towers, *self.surplus.drafts]}
        checkpoint.as_stored = frozenset(copied.keys() - checkpoint.schemes.keys())
        matrices = [name.removesuffix(".weight") for name in self.surplus.towers if len(copied[name]) > 1]
        self.outline = replace(self.outline, copied=copied, left_float=dict.fromkeys(matrices, NOT_FOR_TEXT))

    @property
    def takes_images(self) -> bool:
        return bool(self.surplus.towers)

    def open_native(self) -> "NativeModel":
        return self

    def decoder_only(self) -> Self:
        view = copy.copy(self)
        view.address = replace(self.address, decoder_only=True)
        view.surplus = Surplus()
        view._wrapper = None
        view.outline = self._decoder_outline()
        return view

    def outer_name(self, module: str) -> str:
        """Return what plans and manifests call one of the outline's modules."""
        if self._view is None:
            return module
        stored_as = next((stack for stack, parts in self.stacks.items() if module in parts), module)
        return self._view.outer_name(f"{stored_as}.weight").removesuffix(".weight")

    def modules_of(self, outer_name: str) -> tuple[str, ...]:
        """Return the outline's modules that have this `outer_name`. A tower's or a draft head's has none."""
        return self._modules_by_outer_name.get(outer_name, ())

    @cached_property
    def _modules_by_outer_name(self) -> dict[str, tuple[str, ...]]:
        found: dict[str, tuple[str, ...]] = {}
        for module in self.outline.linears:
            outer_name = self.outer_name(module)
            found[outer_name] = (*found.get(outer_name, ()), module)
        return found

    def schemes_from(self, outer_schemes: Mapping[str, Scheme]) -> dict[str, Scheme]:
        """Return a plan's schemes by the names of the outline's modules."""
        return {module: scheme for name, scheme in outer_schemes.items() for module in self.modules_of(name)}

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
        towers = set(self._view.towers) if self._view else ()
        return sort_surplus(self.checkpoint, expected, self.config.layers, towers=towers)

    def _lacking(self, name: str) -> InputError:
        folder = self.checkpoint.location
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
        mismatch = f"{name} in {self.checkpoint.location} is {list(found)}, not {list(expected)}"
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
        copied = {name: self.checkpoint.shapes[name] for name in [*self.surplus.towers, *self.surplus.drafts]}
        return replace(outline_of(read_config(self.checkpoint.config)), copied=copied)

    def saved_config(self, tied: bool) -> dict[str, Any]:
        if self._view:
            return text_config_for(self, self._view.family.architecture, tied)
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
        assert not self.is_view, (
            "A folder is written from the TransformersModel, which keeps the stored names."
        )
        self.restack(weights)
        for name in list(weights):
            weights[self.saved_name(name)] = weights.pop(name)

    def restack(self, weights: MutableMapping[str, Weight]) -> None:
        """Join the linears among `weights` that the family stores as one, such as Phi's q, k and v."""
        for module, parts in self.stacks.items():
            names = [f"{part}.weight" for part in parts]
            if names[0] in weights:
                stored_rows = torch.tensor([row for rows in parts.values() for row in rows])
                stacked = stack([weights.pop(name) for name in names])
                weights[f"{module}.weight"] = stacked[stored_rows.argsort()]


def _adapter_changes_tower(checkpoint: Checkpoint) -> bool:
    if checkpoint.adapter is None:
        return False
    return any(map(tensor_names.is_for_images, discovery.find_tensors(checkpoint.adapter.file)))


def native_view(model: Pretrained) -> NativeModel:
    """Return the same checkpoint as qtool's own decoder runs it. This reads no weight."""
    try:
        return model.open_native()
    except UnsupportedSettingError as error:
        raise NoNativeViewError(error.setting) from error
    except InputError as error:
        reason = str(error).partition(". ")[0].removesuffix(".")
        raise NoNativeViewError(f"a way to run this {model.outline.family} ({reason})") from error


def require_native(model: Pretrained, subject: str, remedy: str = "") -> NativeModel:
    """Return the `native_view`, or else refuse the model. `subject` names what needs qtool's decoder."""
    try:
        return native_view(model)
    except NoNativeViewError as error:
        remedy = remedy or f"That has these families: {', '.join([*FAMILIES, *VIEWED_FAMILIES])}."
        raise InputError(
            f"{subject} needs qtool's own decoder, which lacks {error.lacking}. {remedy}"
        ) from error


def split_constraints(constraints: FormatConstraints, model: Pretrained, ranks: int) -> FormatConstraints:
    """Return what a format can hold when each rank has its own part of the model."""
    if ranks == 1:
        return constraints
    native = require_native(model, "Tensor parallelism", f"Leave out {option('tensor_parallel')}.")
    return rank_constraints(constraints, native.config, ranks)
