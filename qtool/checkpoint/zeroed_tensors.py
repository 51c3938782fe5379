"""Refusing tensors that an interrupted download left as zeros.

A download manager may allocate the whole file first, so that its length and its header are right. Real models
have zeros too: biases, Gemma's norms, a LoRA's B, unused rows of the embedding, pruned rows, and the output
projections of blocks that were added for later training. Those are whole rows. A hole, which is a stretch
of the file that was never written, starts and ends wherever a piece of the download did.

A *foreign* model is of a family that qtool's own decoder lacks. There it is not known which matrices may be
zero, since routers, gates and output projections have many names, so only the few that never are must not be.
"""

import math
import os
import re
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from qtool.errors import InputError
from qtool.formats.stored import Stored
from qtool.numerics.weight import row_chunks

_RUN = 8  # So many consecutive zeros are no accident in a dense row.
_DENSE_SHARE = 0.9  # A row is dense if more than this share of it is not zero.
_CHUNK_ROWS = 256
_CHUNK_ELEMENTS = 1 << 22
_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MATRIX = re.compile(r".*\.(weight|weight_packed|qweight|scales|weight_scale|weight_scale_inv)")
_FUSED_EXPERTS = re.compile(r".*(_proj|_proj_blocks|_linear\.weight)")
_NEVER_ZERO = re.compile(r"(.*\.)?(embed_tokens|lm_head|[qkv]_proj|mlp\.up_proj)\.weight")
_MAY_BE_ZERO = re.compile(r"\.(o_proj|down_proj|output_proj|wo|w2|lora_[ab]|oft_r)\.", re.IGNORECASE)
_SCALES = re.compile(r"scale\w*$")
_FINAL_NORM = re.compile(r"(.*\.)?norm\.(weight|scale)")


def guarded(
    tensors: dict[str, Stored], *, zero_centered_norms: bool, is_foreign: bool = False
) -> dict[str, Stored]:
    """Return the same tensors, each of which raises an error when a hole in it is read.

    With `zero_centered_norms`, as in Gemma, a norm's weight is stored less one, so it may be all zeros.
    """
    found = dict(tensors)
    for name, stored in tensors.items():
        if _has_rows(name, stored.shape):
            found[name] = guarded_matrix(stored, is_foreign=is_foreign)
        elif len(stored.shape) == 1 and _FINAL_NORM.fullmatch(name):
            found[name] = _guarded_norm(stored, zero_centered_norms)
    return found


def guarded_matrix(stored: Stored, *, is_foreign: bool) -> Stored:
    return replace(stored, fetch=_MatrixGuard(stored, is_foreign).fetch)


def _has_rows(name: str, shape: tuple[int, ...]) -> bool:
    if not all(shape):
        return False
    if len(shape) > 2:
        return _FUSED_EXPERTS.fullmatch(name) is not None
    is_flattened = name.endswith(".weight") and shape[1:] == (1,)  # bitsandbytes stores its codes so.
    return len(shape) == 2 and not is_flattened and _MATRIX.fullmatch(name) is not None


def refusal(stored: Stored) -> InputError:
    return InputError(
        f"{stored.name} in {stored.file} has zeros in the place of its values, as a download or copy "
        "that was cut off leaves them. Download or copy the file again."
    )


def _guarded_norm(stored: Stored, zero_centered: bool) -> Stored:
    """The final norm's name sorts last, so most files end with it, and a cut download leaves it zero."""

    def fetch(rows: slice) -> Tensor:
        weight = stored.read()
        untrained = zero_centered and not weight.any()
        if not untrained and not weight[-_RUN:].any():
            raise refusal(stored)
        return weight[rows]

    return replace(stored, fetch=fetch)


def _bits(tensor: Tensor) -> Tensor:
    """Return the tensor as integers, in which only bytes of zero are zero, whatever its dtype."""
    return tensor.view(_INTEGER_OF_SIZE[tensor.element_size()])


def _as_matrix(tensor: Tensor) -> Tensor:
    """Return fused experts as one matrix, which has the rows of one expert after another."""
    return tensor if tensor.dim() == 2 else tensor.flatten(2).flatten(0, 1)


def _ends_in_zeros(file: Path, length: int) -> bool:
    with file.open("rb") as stream:
        stream.seek(-length, os.SEEK_END)
        while data := stream.read(_CHUNK_ELEMENTS):
            if data.count(0) < len(data):
                return False
    return True


def _zero_rows(tensor: Tensor) -> Tensor:
    """Return a mask of the rows that are all zeros. Only those with zeros at both ends are read through."""
    bits = _bits(_as_matrix(tensor))
    zero = (bits[:, 0] == 0) & (bits[:, -1] == 0)
    for rows in zero.nonzero().flatten().split(_CHUNK_ROWS):
        zero[rows] = bits[rows].count_nonzero(1) == 0
    return zero


class _MatrixGuard:
    """Examines the whole matrix once, when a read first meets a row of zeros."""

    def __init__(self, stored: Stored, is_foreign: bool) -> None:
        self._stored = stored
        self._is_foreign = is_foreign
        self._rows_per_slice = 1 if len(stored.shape) == 2 else stored.shape[1]
        self._examined = False

    def fetch(self, rows: slice) -> Tensor:
        values = self._stored.fetch(rows)
        if not self._examined and _zero_rows(values).any():
            if self._has_hole():
                raise refusal(self._stored)
            self._examined = True
        return values

    def _has_hole(self) -> bool:
        stored = self._stored
        chunks = row_chunks((stored.shape[0], math.prod(stored.shape[1:])), _CHUNK_ELEMENTS)
        is_zero = torch.cat([_zero_rows(stored.read(rows=rows)) for rows in chunks])

        last_third = math.ceil(len(is_zero) / 3)  # No vocabulary or width is padded by as much as this.
        if is_zero[-last_third:].all() and not self._may_end_in_zeros():
            return True

        boundaries = (is_zero[:-1] != is_zero[1:]).nonzero().flatten().tolist()
        for row in boundaries:
            if is_zero[row + 1]:
                is_torn = self._is_torn(row, zeros_follow=True)
            else:
                is_torn = self._is_torn(row + 1, zeros_follow=False)
            if is_torn:
                return True
        return False

    def _may_end_in_zeros(self) -> bool:
        name = self._stored.name
        file = self._stored.file
        if _SCALES.search(name):  # Scales may underflow, but then the file does not end in zeros.
            return not _ends_in_zeros(file, _RUN * torch.float32.itemsize)
        if _MAY_BE_ZERO.search(name):
            return True
        if not self._is_foreign or _NEVER_ZERO.fullmatch(name):
            return False
        return not _ends_in_zeros(file, file.stat().st_size // 3)

    def _is_torn(self, row: int, *, zeros_follow: bool) -> bool:
        """Return whether the rows of zeros that follow or precede this row reach into it, as a hole would."""
        edge = slice(-_RUN, None) if zeros_follow else slice(_RUN)
        if self._row(row)[edge].any():
            return False
        # The row's other neighbor shows whether such zeros are usual, as in a padded or a sparse matrix.
        neighbor_row = row - 1 if zeros_follow else row + 1
        if not 0 <= neighbor_row < self._stored.shape[0] * self._rows_per_slice:
            return True
        neighbor = self._row(neighbor_row)
        is_padded = not neighbor[edge].any()
        is_dense = int(neighbor.count_nonzero()) > _DENSE_SHARE * len(neighbor)
        return is_dense and not is_padded

    def _row(self, row: int) -> Tensor:
        index, row_in_slice = divmod(row, self._rows_per_slice)
        return _bits(_as_matrix(self._stored.read(rows=slice(index, index + 1))))[row_in_slice]
