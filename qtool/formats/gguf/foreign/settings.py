"""The settings of a GGUF's architecture, with a record of those that have been read.

A setting that nothing has read might change what the model computes, so the file is then refused.
"""

from typing import Annotated, Any

import numpy as np
from pydantic import Field, TypeAdapter, ValidationError

from qtool.errors import InputError
from qtool.formats.gguf.header import Header
from qtool.system import input_limits

_REQUIRED: Any = object()
_Count = Annotated[int, Field(ge=0, le=input_limits.POSITIONS)]
_Number = Annotated[float, Field(ge=0, allow_inf_nan=False)]
# These describe the file, or repeat what its tensors show, or serve only other uses of the model.
_IDLE = (
    "vocab_size",
    "tensor_data_layout",
    "pooling_type",
    "attention.layer_norm_epsilon",
    "rope.scaling.finetuned",
)


def lacking(header: Header, what: str) -> InputError:
    return InputError(
        f"{header.path} has {what}, which qtool cannot run. Name the model that it was converted from."
    )


def malformed(header: Header, key: str) -> InputError:
    return InputError(f"{key} in {header.path} is missing or malformed. Download or convert the file again.")


def checked(header: Header, key: str, annotation: Any, default: Any = _REQUIRED) -> Any:
    """Return a value of the metadata, which must have the type `annotation`."""
    if key not in header.metadata and default is not _REQUIRED:
        return default
    try:
        return TypeAdapter(annotation).validate_python(header.metadata.get(key), strict=True)
    except ValidationError:
        raise malformed(header, key) from None


class Settings:
    """Each key is given without the architecture's name, with which it starts in the file."""

    def __init__(self, header: Header) -> None:
        self.header = header
        self.architecture: str = checked(header, "general.architecture", str)
        self._read = set(_IDLE)

    def _full(self, key: str) -> str:
        return f"{self.architecture}.{key}"

    def __contains__(self, key: str) -> bool:
        return self._full(key) in self.header.metadata

    def get(self, key: str, annotation: Any, default: Any = _REQUIRED) -> Any:
        self._read.add(key)
        return checked(self.header, self._full(key), annotation, default)

    def count(self, key: str, default: Any = _REQUIRED) -> int:
        return int(self.get(key, _Count, default))

    def number(self, key: str, default: Any = _REQUIRED) -> float:
        """Return the shortest decimal that has the stored float32's value, as config.json had it."""
        return shortest(self.get(key, _Number, default))

    def flag(self, key: str, default: bool) -> bool:
        return bool(self.get(key, bool, default))

    @property
    def layers(self) -> int:
        """The number of blocks, without those that only draft further tokens."""
        layers = self.count("block_count") - self.count("nextn_predict_layers", 0)
        if not 0 < layers <= input_limits.LAYERS:
            raise malformed(self.header, self._full("block_count"))
        return layers

    def by_block(self, key: str, default: Any = _REQUIRED) -> list[int]:
        """Return a count for each block. The file may give one for all of them."""
        each = Annotated[list[_Count | bool], Field(min_length=self.layers)]
        value = self.get(key, _Count | each, default)
        return list(map(int, value[: self.layers])) if isinstance(value, list) else [value] * self.layers

    def shared(self, key: str, default: Any = _REQUIRED) -> int:
        """Return the count that all the blocks share, apart from those that have none."""
        counts = set(self.by_block(key, default)) - {0}
        if len(counts) > 1:
            raise self.refusal(key)
        return max(counts, default=0)

    def ignore(self, *keys: str) -> None:
        self._read.update(keys)

    def require(self, key: str, value: object) -> None:
        """Refuse the file if it has this key with any other value."""
        if self.get(key, Any, value) != value:
            raise self.refusal(key)

    def refusal(self, key: str) -> InputError:
        return lacking(self.header, f"the setting {self._full(key)}")

    def refuse_unread(self) -> None:
        for key in self.header.metadata:
            start, _, rest = key.partition(".")
            if start == self.architecture and rest not in self._read:
                raise self.refusal(rest)


def shortest(value: float) -> float:
    return float(str(np.float32(value)))
