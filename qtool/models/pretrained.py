"""A checkpoint that has been checked against its config."""

import copy
import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from qtool import hub, tokenizers
from qtool.checkpoint import weights
from qtool.checkpoint.reader import Checkpoint
from qtool.checkpoint.tensor_names import PAIR
from qtool.errors import InputError
from qtool.formats import gguf
from qtool.hub.files import is_licence
from qtool.hub.names import repo_name
from qtool.models.config import HEAD
from qtool.models.families import check_architecture, read_config
from qtool.models.layout import branch_layouts, matrix_shapes, stacked_rows, stored_bytes, tensor_shapes
from qtool.models.surplus import check_surplus
from qtool.models.tensor_parallel import Cut, rank_config
from qtool.models.tokenizer_files import read_tokenizer_files
from qtool.numerics.weight import Weight, dense
from qtool.spec import Scheme
from qtool.spec.constraints import FormatConstraints
from qtool.system.text import read_bytes
from qtool.tokenizers.portable import portable_files
from qtool.tokenizers.standard import standard_files

log = logging.getLogger(__name__)

DEFAULT_CONTEXT = 2048
_PADDING_ROWS = 8192  # An embedding may have so many rows without tokens, or a quarter of its rows.
_ROUNDING_ROWS = 1024  # It may have only so many if the model's stop tokens are among them.


@dataclass(frozen=True)
class Address:
    """What another process needs to open the same model."""

    path: Path
    dtype: torch.dtype
    params: Path | None
    adapter: Path | None

    def open(self, rank: int = 0) -> "Pretrained":
        """On another machine, a model from the Hub is fetched by its commit."""
        path, repo = self.path, self.path.parent.parent
        if not path.exists() and path.parent.name == "snapshots" and repo.name.startswith("models--"):
            path = hub.resolve(repo_name(repo), path.name).path
        if not path.exists():
            raise InputError(f"{path} does not exist on this rank's machine. Put the model there too.")
        return Pretrained(path, self.dtype, None, self.params, self.adapter, rank)


class Pretrained:
    """Opening one reads no weight."""

    def __init__(
        self,
        path: Path,
        dtype: torch.dtype | None = None,
        tokenizer: Path | None = None,
        params: Path | None = None,
        adapter: Path | None = None,
        rank: int = 0,
    ) -> None:
        """Of a folder that has a part for each rank, it is `rank`'s part, and `config` is that part's."""
        stated = None if gguf.is_gguf(path) else weights.stated_config(path, params)
        if stated is not None:
            check_architecture(stated)
        stored = Checkpoint(path, dtype, params, adapter, rank)
        self.config, self.rank = (
            rank_config(read_config(stored.config), stored.ranks),
            rank * (stored.ranks > 1),
        )
        self.address = Address(
            path.absolute(), stored.dtype, *(each and each.absolute() for each in (params, adapter))
        )
        self.stacks = stacked_rows(self.config)
        self.checkpoint = stored.unstacked(self.stacks)
        self._tokenizer_path = tokenizer
        self._check_tensors()

    def _expected(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """Yield the name and shape of each tensor that the config calls for. Only rank 0 has the tables."""
        if self.rank == 0:
            yield from tensor_shapes(self.config)
        for branch in branch_layouts(self.config):
            if self.rank != 0:
                yield from branch.tensors().items()
            if self.checkpoint.kv_cache:
                yield from ((name, (1,)) for name in branch.mixer.cache_scale_names())

    def _check_tensors(self) -> None:
        found, folder = self.checkpoint.shapes, self.checkpoint.folder
        remedy = "Check that config.json belongs to these weights, or download the model again."
        shared = self.config.tied and any(name in found for name in PAIR)
        known = set()
        for name, shape in self._expected():
            known.add(name)
            if name == PAIR[1] and name not in found and not shared:
                raise InputError(
                    f"{folder} lacks the tensor {name}, and config.json does not tie it to the embedding. "
                    "If it is a classifier or a bare decoder, name the language model that it was made from. "
                    "If its head is the embedding, set tie_word_embeddings to true."
                )
            if name not in found and not (shared and name in PAIR):
                raise InputError(f"{folder} lacks the tensor {name}. {remedy}")
            if len(shape) == 2 and name in found and (len(found[name]) == 1 or 0 in found[name]):
                raise InputError(
                    f"{name} in {folder} is {list(found[name])}, not {list(shape)}, as when FSDP or "
                    "DeepSpeed ZeRO-3 saves without gathering the weights. Gather them with "
                    "'accelerate merge-weights' or zero_to_fp32.py, and name the result."
                )
            if found.get(name, shape) != shape:
                raise InputError(f"{name} in {folder} is {list(found[name])}, not {list(shape)}. {remedy}")
        check_surplus(self.checkpoint, known, self.config.layers)

    @cached_property
    def tied(self) -> bool:
        """Whether the head is the embedding. As in transformers, a stored head that differs wins."""
        if not self.config.tied or not all(name in self.checkpoint for name in PAIR):
            return self.config.tied
        if self.checkpoint.is_preview:  # The real files are opened and compared later.
            return True
        if all(
            torch.equal(dense(a), dense(b)) for a, b in zip(*map(self.checkpoint.chunks, PAIR), strict=True)
        ):
            return True
        if self.checkpoint.adapter:
            log.info("With the adapter, the head differs from the embedding, so the two are not tied.")
        else:
            log.warning(
                "config.json ties the head to the embedding, but the stored ones differ. Both are used."
            )
        return False

    @property
    def schemes(self) -> dict[str, Scheme]:
        """Of each quantized module, a tied head too."""
        names = {module: self.stored_name(f"{module}.weight") for module in matrix_shapes(self.config)}
        return {
            m: self.checkpoint.schemes[name] for m, name in names.items() if name in self.checkpoint.schemes
        }

    def parameters(self) -> int:
        """A pair that the config ties counts once."""
        config = read_config(self.checkpoint.config)
        return stored_bytes(config, {}, 1, [HEAD] * config.tied)

    def describe(self) -> dict[str, Any]:
        """Its family, its parameters, and how many modules have each scheme."""
        schemes = dict(Counter(map(str, self.schemes.values())))
        return {"family": self.config.family, "parameters": self.parameters(), "schemes": schemes}

    def part(self, rank: int, ranks: int) -> "Pretrained":
        """A view of one rank's weights, cut as they are read unless they are stored so."""
        if self.checkpoint.ranks == ranks:
            return self
        view = copy.copy(self)
        view.config = rank_config(self.config, ranks)
        view.checkpoint, view.stacks = (
            self.checkpoint.mapped(Cut(self.config, rank, ranks)),
            stacked_rows(view.config),
        )
        return view

    def at_dtype(self, dtype: torch.dtype) -> "Pretrained":
        """A view whose float weights are read at another dtype."""
        view = copy.copy(self)
        view.checkpoint = copy.copy(self.checkpoint)
        view.checkpoint.dtype = dtype
        return view

    def check_within(self, limits: FormatConstraints) -> None:
        remedy = "Export the float model with" if self.checkpoint.quantized else "Add"
        limits.check(self.schemes, matrix_shapes(self.config), self.checkpoint.kv_cache, remedy)

    def stored_name(self, name: str) -> str:
        """Either half of a tied pair stands for the other."""
        return PAIR[name == PAIR[0]] if name in PAIR and name not in self.checkpoint else name

    def matrix(self, module: str) -> Weight:
        return self.checkpoint[self.stored_name(f"{module}.weight")]

    def context(self, length: int | None, option: str, default: int = DEFAULT_CONTEXT) -> int:
        """A sequence length that the model was made for. `option` is what the user calls it."""
        most = self.config.max_positions
        if length is not None and length > most:
            raise InputError(f"{option} is {length}, but the model was made for {most} tokens. Lower it.")
        return length or min(default, most)

    @cached_property
    def _source_tokenizer_files(self) -> dict[str, bytes]:
        return read_tokenizer_files(self.checkpoint, self._tokenizer_path)

    @cached_property
    def tokenizer_files(self) -> dict[str, bytes]:
        """The tokenizer's files as an output carries them."""
        return portable_files(self._source_tokenizer_files, self.tokenizer)

    @cached_property
    def standard_files(self) -> dict[str, bytes]:
        """The tokenizer as servers expect it."""
        return standard_files(self.tokenizer_files, self.tokenizer)

    @cached_property
    def licences(self) -> dict[str, bytes]:
        files = [] if self.checkpoint.carried else sorted(self.checkpoint.folder.iterdir())
        return {file.name: read_bytes(file) for file in files if is_licence(file.name) and file.is_file()}

    @cached_property
    def tokenizer(self) -> tokenizers.Tokenizer:
        tokenizer = tokenizers.load(self._source_tokenizer_files)
        tokens = tokenizer.vocab_size
        rows = self.config.vocab_size
        remedy = "Name the model's own tokenizer with --tokenizer-path."
        if tokens > 1.01 * rows:  # A few added tokens without rows are refused where they are used.
            raise InputError(
                f"The tokenizer has {tokens} tokens, but the embedding has only {rows} rows. {remedy}"
            )
        spare = rows - tokens
        lacks_stops = bool(tokenizer.stop_ids) and all(tokens <= i < rows for i in tokenizer.stop_ids)
        if spare > max(_PADDING_ROWS, rows // 4) or (lacks_stops and spare > _ROUNDING_ROWS):
            raise InputError(
                f"The tokenizer has only {tokens} tokens, but the embedding has {rows} rows, "
                f"so it is another model's. {remedy}"
            )
        return tokenizer


def check_ids(ids: Iterable[int], rows: int) -> None:
    """Refuse tokens that the tokenizer has and the embedding lacks."""
    for token in ids:
        if not 0 <= token < rows:
            raise InputError(
                f"The text has the token id {token}, but the model's embedding has only {rows} rows. "
                "Remove that token from the text, or name the model's own tokenizer with --tokenizer-path."
            )
