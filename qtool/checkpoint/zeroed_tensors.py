"""Refusing tensors that an interrupted download left as zeros.

A download manager may allocate the whole file first, so that its length and its header are right. Real models
have zeros too: biases, Gemma's norms, a LoRA's B, unused rows of the embedding, pruned rows, and the output
projections of blocks that were added for later training. Those are whole rows, while a hole starts and ends
wherever a piece of the file did.
"""

import os
import re
from dataclasses import replace

import torch
from torch import Tensor

from qtool.errors import InputError
from qtool.formats.stored import Stored
from qtool.numerics.weight import row_chunks

_RUN = 8  # So many zeros in a row are no accident in a dense row.
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MATRIX = re.compile(r".*\.(weight|weight_packed|qweight|scales|weight_scale)")
_MAY_BE_ZERO = re.compile(r"\.(o_proj|down_proj|output_proj|wo|w2|lora_[ab]|oft_r)\.", re.IGNORECASE)
_FINAL_NORM = re.compile(r"(.*\.)?norm\.(weight|scale)")


def guarded(tensors: dict[str, Stored], *, zero_centered_norms: bool) -> dict[str, Stored]:
    """The same tensors, each of which raises when a hole in it is read."""
    found = dict(tensors)
    for name, stored in tensors.items():
        if len(stored.shape) == 2 and all(stored.shape) and _MATRIX.fullmatch(name):
            found[name] = replace(stored, fetch=_MatrixGuard(stored).fetch)
        elif len(stored.shape) == 1 and _FINAL_NORM.fullmatch(name):
            found[name] = _guarded_norm(stored, zero_centered_norms)
    return found


def refusal(stored: Stored) -> InputError:
    return InputError(
        f"{stored.name} in {stored.file} has zeros in the place of its values, as a download or copy "
        "that was cut off leaves them. Download or copy the file again."
    )


def _guarded_norm(stored: Stored, zero_centered: bool) -> Stored:
    """The final norm's name sorts last, so it is the end of most files."""

    def fetch(rows: slice) -> Tensor:
        weight = stored.read()
        untrained = zero_centered and not weight.any()
        if not untrained and not weight[-_RUN:].any():
            raise refusal(stored)
        return weight[rows]

    return replace(stored, fetch=fetch)


def _bits(tensor: Tensor) -> Tensor:
    """The tensor as integers, in which only bytes of zero are zero, whatever its dtype."""
    return tensor.view(_BITS[tensor.element_size()])


def _zero_rows(matrix: Tensor) -> Tensor:
    """A mask of them. Only the rows that end in zero are read through."""
    bits = _bits(matrix)
    zero = (bits[:, 0] == 0) & (bits[:, -1] == 0)
    for rows in zero.nonzero().flatten().split(256):
        zero[rows] = bits[rows].count_nonzero(1) == 0
    return zero


class _MatrixGuard:
    """Examines the whole matrix once, when a read first meets a row of zeros."""

    def __init__(self, stored: Stored) -> None:
        self._stored = stored
        self._examined = False

    def fetch(self, rows: slice) -> Tensor:
        values = self._stored.view(rows)
        if not self._examined and _zero_rows(values).any():
            if self._has_hole():
                raise refusal(self._stored)
            self._examined = True
        return values

    def _has_hole(self) -> bool:
        stored = self._stored
        height = stored.shape[0]
        zero = torch.cat([_zero_rows(stored.read(rows=rows)) for rows in row_chunks(stored.shape, 1 << 22)])
        padding = -(-height // 3)  # No vocabulary or width is padded by as much as this.
        if zero[-padding:].all() and not self._may_be_zero():
            return True
        for row in (zero[:-1] != zero[1:]).nonzero().flatten().tolist():
            starts = bool(zero[row + 1])
            if self._is_torn(row, -1) if starts else self._is_torn(row + 1, 1):
                return True
        return False

    def _may_be_zero(self) -> bool:
        if "scale" in self._stored.name:  # Scales may underflow, but then the file does not end in zeros.
            with self._stored.file.open("rb") as stream:
                stream.seek(-4 * _RUN, os.SEEK_END)
                return any(stream.read())
        return _MAY_BE_ZERO.search(self._stored.name) is not None

    def _is_torn(self, row: int, away: int) -> bool:
        """Whether a run of zeros reaches into this row of a dense matrix. `away` is the step from the run."""
        values = self._row(row)
        edge = values[-_RUN:] if away < 0 else values[:_RUN]
        if edge.any():
            return False
        if not 0 <= row + away < self._stored.shape[0]:
            return True
        beyond = self._row(row + away)
        padded = not (beyond[-_RUN:] if away < 0 else beyond[:_RUN]).any()
        return not padded and int(beyond.count_nonzero()) > 0.9 * len(beyond)

    def _row(self, row: int) -> Tensor:
        return _bits(self._stored.read(rows=slice(row, row + 1)))[0]
