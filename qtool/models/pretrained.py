"""A checkpoint that has been checked against its config, whichever code computes its forward."""

import copy
import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, MutableMapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch

from qtool import tokenizers
from qtool.checkpoint import weights as stored_weights
from qtool.checkpoint.reader import Checkpoint
from qtool.checkpoint.tensor_names import EMBEDDING_AND_HEAD
from qtool.errors import InputError, option
from qtool.formats.stored import Stored
from qtool.models.config import HEAD
from qtool.models.extra_files import ExtraFiles, find_extra_files
from qtool.models.outline import Outline
from qtool.models.text_part import TextPart
from qtool.models.tokenizer_files import read_tokenizer_files
from qtool.numerics.weight import Weight, dense
from qtool.spec import Scheme
from qtool.spec.constraints import FormatConstraints
from qtool.tokenizers.portable import portable_files
from qtool.tokenizers.standard import standard_files

if TYPE_CHECKING:
    from qtool.models.native import NativeModel

log = logging.getLogger(__name__)

DEFAULT_CONTEXT = 2048  # An artifact's cache has this length, unless the user or the model sets another.
MISMATCH_REMEDY = "Check that config.json belongs to these weights, or download the model again."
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
    trust_remote_code: bool = False
    dequantize: bool = False
    text_only: bool = False
    decoder_only: bool = False  # This is true of what `Pretrained.decoder_only` returns.
    is_view: bool = False  # This is `NativeModel.is_view`.


@dataclass(frozen=True)
class JoinedWeight:
    """A float weight that transformers makes of other tensors as it loads them."""

    parts: tuple[str, ...]
    read: Callable[[], Weight]


class Pretrained(ABC):
    """A model's outline, tensors and tokenizer. Opening one reads no weight.

    A `NativeModel` runs on qtool's own decoder, and a `TransformersModel` on transformers' modules.
    `open_pretrained` chooses between them. Some families are quantized as the latter, and run as the former.
    """

    checkpoint: Checkpoint
    """Its tensors, under the names that the outline has for them."""
    outline: Outline
    address: Address
    stacks: Mapping[str, Mapping[str, list[int]]] = {}
    """For each module in which the stored checkpoint stacks linears, the rows of it that each linear has."""
    private_files: Collection[Path] = ()
    """The user's own inputs, such as calibration text, which no output carries wherever they lie."""
    _tokenizer_path: Path | None
    _text_part: TextPart | None

    @abstractmethod
    def open_native(self) -> "NativeModel":
        """Return the same checkpoint on qtool's own decoder, or raise what stands in the way."""

    @abstractmethod
    def decoder_only(self) -> Self:
        """Return a view with nothing to pass on, for an output that holds only what qtool's decoder runs."""

    @abstractmethod
    def saved_config(self, tied: bool) -> dict[str, Any]:
        """Return the config.json of an output, without any quantization settings."""

    @abstractmethod
    def arrange_for_saving(self, weights: MutableMapping[str, Weight]) -> None:
        """Give a shard's weights the names and the shapes that they must have in a folder."""

    def joined_weights(self) -> Mapping[str, JoinedWeight]:
        """Return the weights that transformers fails to make of their parts beside integer weights."""
        return {}

    def loads_packed(self, modules: Collection[str]) -> bool:
        """Tell whether transformers can load the model with these of a folder's modules packed."""
        return True

    def check_can_be_quantized(self) -> None:  # noqa: B027
        """Refuse a model that can be run, but that would stay mostly float."""

    def loader_names(self) -> Mapping[str, str]:
        """Return the name in transformers of each of its linear modules, by that module's name in a folder.

        A quantization's config must use both, since transformers renames some modules as it loads them.
        """
        return {HEAD: HEAD}

    def saved_name(self, module: str) -> str:
        """Return what a folder calls one of the outline's modules."""
        return module

    def source_tensors(self) -> dict[str, Stored]:
        """Return what the source's headers list, by the names that a folder must have for it.

        Only the towers of a model that was opened for text alone are absent.
        """
        if self.checkpoint.carried:  # A GGUF is read only if it holds just the config's tensors.
            return {}
        address = self.address
        tensors = stored_weights.source_tensors(address.path, address.params, address.adapter)
        return self._as_saved(self._text_part.tensors_among(tensors) if self._text_part else tensors)

    def _as_saved(self, tensors: dict[str, Stored]) -> dict[str, Stored]:
        return tensors

    def unused_tensors(self) -> dict[str, Stored]:
        """Return the tensors that a folder keeps outside its index."""
        return {}

    def confirm_tied(self) -> bool:
        """Return whether the head is the embedding. As in transformers, a stored head that differs wins.

        If the config ties them and both are stored, the first call reads both to compare them.
        """
        return self._is_tied

    @cached_property
    def _is_tied(self) -> bool:
        if not self.outline.tied or not all(name in self.checkpoint for name in EMBEDDING_AND_HEAD):
            return self.outline.tied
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
        names = {module: self.stored_name(f"{module}.weight") for module in self.outline.matrix_shapes}
        return {module: stored[name] for module, name in names.items() if name in stored}

    def parameters(self) -> int:
        """Count the whole model's parameters. A head that the config ties is not counted."""
        outline = self._whole_outline()
        # At one byte each, the bytes are the parameters.
        return outline.stored_bytes(schemes={}, itemsize=1, without=[HEAD] if outline.tied else [])

    def _whole_outline(self) -> Outline:
        """Return the outline of the whole model, where this is only one rank's part."""
        return self.outline

    def describe(self) -> dict[str, Any]:
        """Return the family, the number of parameters, and how many modules have each scheme."""
        schemes = dict(Counter(map(str, self.schemes.values())))
        return {"family": self.outline.family, "parameters": self.parameters(), "schemes": schemes}

    def at_dtype(self, dtype: torch.dtype) -> Self:
        """Return a view whose float weights are read at another dtype."""
        view = copy.copy(self)
        view.checkpoint = copy.copy(self.checkpoint)
        view.checkpoint.dtype = dtype
        return view

    def check_within(self, constraints: FormatConstraints) -> None:
        """Refuse a model whose schemes a format cannot hold."""
        remedy = self.remedy_by_spec if self.checkpoint.quantized else "Add"
        constraints.check(self.schemes, self.outline.matrix_shapes, self.checkpoint.fp8_cache, remedy=remedy)

    @property
    def remedy_by_spec(self) -> str:
        """For a quantized model, the start of a sentence that offers a spec. It may have no original."""
        if self.checkpoint.quantized_elsewhere:
            return "Export the float model, or else quantize this one again, with"
        return "Export the float model with"

    def stored_name(self, name: str) -> str:
        """Return the name under which a tensor is stored. Either half of a tied pair stands for the other."""
        if name in self.checkpoint or name not in EMBEDDING_AND_HEAD:
            return name
        embedding, head = EMBEDDING_AND_HEAD
        return head if name == embedding else embedding

    def weight(self, name: str) -> Weight:
        """Read a tensor by the name that a forward uses."""
        return self.checkpoint[self.stored_name(name)]

    def is_stored_as_floats(self, name: str) -> bool:
        """Return whether a tensor is neither quantized nor converted, and so can be read by rows."""
        stored_name = self.stored_name(name)
        return stored_name in self.checkpoint and stored_name not in self.checkpoint.schemes

    def matrix(self, module: str) -> Weight:
        return self.checkpoint[self.stored_name(f"{module}.weight")]

    def sequence_length(self, length: int | None, called: str, default: int = DEFAULT_CONTEXT) -> int:
        """Return a sequence length that the model was made for. `called` is the user's name for `length`."""
        most = self.outline.max_positions
        if length is not None and length > most:
            raise InputError(f"{called} is {length}, but the model was made for {most} tokens. Lower it.")
        return length or min(default, most)

    @cached_property
    def source_tokenizer_files(self) -> dict[str, bytes]:
        return read_tokenizer_files(self.checkpoint, self._tokenizer_path)

    @cached_property
    def tokenizer_files(self) -> dict[str, bytes]:
        """The tokenizer's files as an output carries them."""
        return portable_files(self.source_tokenizer_files, self.tokenizer)

    @cached_property
    def standard_files(self) -> dict[str, bytes]:
        """The tokenizer as servers expect it."""
        return standard_files(self.tokenizer_files, self.tokenizer)

    @cached_property
    def extra_files(self) -> ExtraFiles:
        """The source's other files, such as its licence, its processor's config and its own code."""
        files = find_extra_files(
            self.checkpoint, text_only=self.address.text_only, private=self.private_files
        )
        return files.licences() if self.address.decoder_only else files

    @cached_property
    def tokenizer(self) -> tokenizers.Tokenizer:
        tokenizer = tokenizers.load(self.source_tokenizer_files)
        tokens = tokenizer.vocab_size
        rows = self.outline.vocab_size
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
