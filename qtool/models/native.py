"""A checkpoint of a family that qtool's own decoder has."""

import copy
from collections.abc import Iterator, MutableMapping
from pathlib import Path
from typing import Any

import torch

from qtool.checkpoint import weights
from qtool.checkpoint.reader import Checkpoint
from qtool.checkpoint.tensor_names import EMBEDDING_AND_HEAD
from qtool.errors import InputError
from qtool.formats import gguf
from qtool.models.config import HEAD
from qtool.models.families import FAMILIES, check_architecture, read_config
from qtool.models.outline import Outline
from qtool.models.pretrained import MISMATCH_REMEDY, Address, Pretrained
from qtool.models.saved_config import config_for
from qtool.models.structure import all_branches, outline_of, stacked_rows, tensor_shapes
from qtool.models.surplus import check_surplus
from qtool.models.tensor_parallel import Cut, rank_config, rank_constraints
from qtool.numerics.weight import Weight, stack
from qtool.spec.constraints import FormatConstraints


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
    ) -> None:
        """If the folder has a part for each rank, this opens `rank`'s part, and `config` describes that."""
        stated = None if gguf.is_gguf(path) else weights.stated_config(path, params)
        if stated is not None:
            check_architecture(stated)
        stored = Checkpoint(path, dtype, params, adapter, rank, dequantize=dequantize)
        self.config = rank_config(read_config(stored.config), stored.ranks)
        self.rank = rank if stored.ranks > 1 else 0
        self.address = Address(
            path=path.absolute(),
            dtype=stored.dtype,
            params=params.absolute() if params else None,
            adapter=adapter.absolute() if adapter else None,
            dequantize=dequantize,
        )
        self.stacks = stacked_rows(self.config)
        self.checkpoint = stored.unstacked(self.stacks)
        self._tokenizer_path = tokenizer
        self._check_tensors()
        self.outline = outline_of(self.config)

    def _expected(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """Yield the name and shape of each tensor that the config calls for. Other ranks have only blocks."""
        if self.rank == 0:
            yield from tensor_shapes(self.config)
        for branch in all_branches(self.config):
            if self.rank != 0:
                yield from branch.tensors().items()
            if self.checkpoint.fp8_cache:
                yield from ((name, (1,)) for name in branch.mixer.cache_scale_names())

    def _check_tensors(self) -> None:
        found = self.checkpoint.shapes
        has_tied_pair = self.config.tied and any(name in found for name in EMBEDDING_AND_HEAD)
        expected = set()
        for name, shape in self._expected():
            expected.add(name)
            if name in found:
                self._check_shape(name, found[name], expected=shape)
            elif not (has_tied_pair and name in EMBEDDING_AND_HEAD):
                raise self._lacking(name)
        check_surplus(self.checkpoint, expected, self.config.layers)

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
        return outline_of(read_config(self.checkpoint.config))

    def saved_config(self, tied: bool) -> dict[str, Any]:
        return config_for(self, tied)

    def arrange_for_saving(self, weights: MutableMapping[str, Weight]) -> None:
        """Join the linears that this family stores as one module. This undoes `Checkpoint.unstacked`."""
        for module, parts in self.stacks.items():
            names = [f"{part}.weight" for part in parts]
            if names[0] in weights:
                stored_rows = torch.tensor([row for rows in parts.values() for row in rows])
                stacked = stack([weights.pop(name) for name in names])
                weights[f"{module}.weight"] = stacked[stored_rows.argsort()]


def require_native(model: Pretrained, subject: str, remedy: str = "") -> NativeModel:
    """Refuse a model that only transformers' modules run. `subject` names what needs qtool's decoder."""
    if isinstance(model, NativeModel):
        return model
    remedy = remedy or f"That has these families: {', '.join(FAMILIES)}."
    raise InputError(f"{subject} needs qtool's own decoder, which lacks {model.outline.family}. {remedy}")


def split_constraints(constraints: FormatConstraints, model: Pretrained, ranks: int) -> FormatConstraints:
    """Return what a format can hold when each rank has its own part of the model."""
    if ranks == 1:
        return constraints
    return rank_constraints(constraints, require_native(model, "Tensor parallelism").config, ranks)
