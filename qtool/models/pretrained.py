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
from qtool.checkpoint.tensor_names import EMBEDDING_AND_HEAD
from qtool.errors import InputError, option
from qtool.formats import gguf
from qtool.hub.files import is_licence
from qtool.hub.names import repo_name
from qtool.models.config import HEAD
from qtool.models.families import check_architecture, read_config
from qtool.models.structure import all_branches, matrix_shapes, stacked_rows, stored_bytes, tensor_shapes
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

DEFAULT_CONTEXT = 2048  # An artifact's cache has this length, unless the user or the model sets another.
_MISMATCH_REMEDY = "Check that config.json belongs to these weights, or download the model again."
_MOST_TOKENS_PER_ROW = 1.01  # A few added tokens without rows are refused only where they are used.
_PADDING_ROWS = 8192  # An embedding may have so many rows without tokens, or a quarter of its rows.
_PADDING_ROWS_IF_STOPS_ARE_SPARE = 1024  # It may have only so many if all its stop ids are among them.


@dataclass(frozen=True)
class Address:
    """What another process needs to open the same model."""

    path: Path
    dtype: torch.dtype
    params: Path | None
    adapter: Path | None

    def open(self, rank: int = 0) -> "Pretrained":
        """Open the model. On a machine that lacks it, a model from the Hub is fetched by its commit."""
        path = self.path
        repo = path.parent.parent
        if not path.exists() and path.parent.name == "snapshots" and repo.name.startswith("models--"):
            path = hub.resolve(repo_name(repo), path.name).path
        if not path.exists():
            raise InputError(f"{path} does not exist on this rank's machine. Put the model there too.")
        return Pretrained(path, self.dtype, params=self.params, adapter=self.adapter, rank=rank)


class Pretrained:
    """A model's config, tensors and tokenizer. Opening one reads no weight."""

    def __init__(
        self,
        path: Path,
        dtype: torch.dtype | None = None,
        tokenizer: Path | None = None,
        params: Path | None = None,
        adapter: Path | None = None,
        rank: int = 0,
    ) -> None:
        """If the folder has a part for each rank, this opens `rank`'s part, and `config` describes that."""
        stated = None if gguf.is_gguf(path) else weights.stated_config(path, params)
        if stated is not None:
            check_architecture(stated)
        stored = Checkpoint(path, dtype, params, adapter, rank)
        self.config = rank_config(read_config(stored.config), stored.ranks)
        self.rank = rank if stored.ranks > 1 else 0
        self.address = Address(
            path=path.absolute(),
            dtype=stored.dtype,
            params=params.absolute() if params else None,
            adapter=adapter.absolute() if adapter else None,
        )
        self.stacks = stacked_rows(self.config)
        self.checkpoint = stored.unstacked(self.stacks)
        self._tokenizer_path = tokenizer
        self._check_tensors()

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
        return InputError(f"{folder} lacks the tensor {name}. {_MISMATCH_REMEDY}")

    def _check_shape(self, name: str, found: tuple[int, ...], expected: tuple[int, ...]) -> None:
        if found == expected:
            return
        mismatch = f"{name} in {self.checkpoint.folder} is {list(found)}, not {list(expected)}"
        if len(expected) == 2 and (len(found) == 1 or 0 in found):
            raise InputError(
                f"{mismatch}, as when FSDP or DeepSpeed ZeRO-3 saves without gathering the weights. "
                "Gather them with 'accelerate merge-weights' or zero_to_fp32.py, and name the result."
            )
        raise InputError(f"{mismatch}. {_MISMATCH_REMEDY}")

    def confirm_tied(self) -> bool:
        """Return whether the head is the embedding. As in transformers, a stored head that differs wins.

        If the config ties them and both are stored, the first call reads both to compare them.
        """
        return self._is_tied

    @cached_property
    def _is_tied(self) -> bool:
        if not self.config.tied or not all(name in self.checkpoint for name in EMBEDDING_AND_HEAD):
            return self.config.tied
        if self.checkpoint.is_preview:  # The real files are opened and compared later.
            return True
        embedding_chunks, head_chunks = map(self.checkpoint.chunks, EMBEDDING_AND_HEAD)
        chunk_pairs = zip(embedding_chunks, head_chunks, strict=True)
        if all(torch.equal(dense(embedding), dense(head)) for embedding, head in chunk_pairs):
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
        """Each quantized module's scheme, by its name without `.weight`. A tied head has the embedding's."""
        stored = self.checkpoint.schemes
        names = {module: self.stored_name(f"{module}.weight") for module in matrix_shapes(self.config)}
        return {module: stored[name] for module, name in names.items() if name in stored}

    def parameters(self) -> int:
        """Count the whole model's parameters, on all ranks. A head that the config ties is not counted."""
        config = read_config(self.checkpoint.config)
        # At one byte each, the bytes are the parameters.
        return stored_bytes(config, schemes={}, itemsize=1, without=[HEAD] if config.tied else [])

    def describe(self) -> dict[str, Any]:
        """Return the family, the number of parameters, and how many modules have each scheme."""
        schemes = dict(Counter(map(str, self.schemes.values())))
        return {"family": self.config.family, "parameters": self.parameters(), "schemes": schemes}

    def part(self, rank: int, ranks: int) -> "Pretrained":
        """Return a view of one rank's weights, which are cut as they are read unless they are stored so."""
        if self.checkpoint.ranks == ranks:
            return self
        view = copy.copy(self)
        view.config = rank_config(self.config, ranks)
        view.checkpoint = self.checkpoint.mapped(Cut(self.config, rank, ranks))
        view.stacks = stacked_rows(view.config)
        return view

    def at_dtype(self, dtype: torch.dtype) -> "Pretrained":
        """Return a view whose float weights are read at another dtype."""
        view = copy.copy(self)
        view.checkpoint = copy.copy(self.checkpoint)
        view.checkpoint.dtype = dtype
        return view

    def check_within(self, constraints: FormatConstraints) -> None:
        """Refuse a model whose schemes a format cannot hold."""
        remedy = "Export the float model with" if self.checkpoint.quantized else "Add"
        constraints.check(self.schemes, matrix_shapes(self.config), self.checkpoint.fp8_cache, remedy=remedy)

    def stored_name(self, name: str) -> str:
        """Return the name under which a tensor is stored. Either half of a tied pair stands for the other."""
        if name in self.checkpoint or name not in EMBEDDING_AND_HEAD:
            return name
        embedding, head = EMBEDDING_AND_HEAD
        return head if name == embedding else embedding

    def matrix(self, module: str) -> Weight:
        return self.checkpoint[self.stored_name(f"{module}.weight")]

    def sequence_length(self, length: int | None, called: str, default: int = DEFAULT_CONTEXT) -> int:
        """Return a sequence length that the model was made for. `called` is the user's name for `length`."""
        most = self.config.max_positions
        if length is not None and length > most:
            raise InputError(f"{called} is {length}, but the model was made for {most} tokens. Lower it.")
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
        remedy = f"Name the model's own tokenizer with {option('tokenizer_path')}."
        if tokens > _MOST_TOKENS_PER_ROW * rows:
            raise InputError(
                f"The tokenizer has {tokens} tokens, but the embedding has only {rows} rows. {remedy}"
            )
        spare = rows - tokens
        lacks_stops = bool(tokenizer.stop_ids) and all(tokens <= stop < rows for stop in tokenizer.stop_ids)
        most_spare = _PADDING_ROWS_IF_STOPS_ARE_SPARE if lacks_stops else max(_PADDING_ROWS, rows // 4)
        if spare > most_spare:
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
                "Remove that token from the text, "
                f"or name the model's own tokenizer with {option('tokenizer_path')}."
            )
