"""A vocabulary's matrix that is packed some rows at a time equals one that is packed whole."""

from types import SimpleNamespace

import pytest
import torch

from qtool.kernels import Backend
from qtool.models.packed_linear import PackedLinear
from qtool.models.packed_table import pack_table
from qtool.numerics.weight import rounded, row_chunks
from qtool.spec import Scheme
from qtool.spec.grids import FLOAT8

SHAPE = (101, 64)


class OneMatrix(SimpleNamespace):
    def __getitem__(self, name):
        return self.weight

    def chunks(self, name):
        return (self.weight[rows] for rows in row_chunks(SHAPE, self.rows_at_once * SHAPE[1]))


@pytest.mark.parametrize("rows_at_once", [7, 37, 200])
@pytest.mark.parametrize(
    "scheme",
    [
        None,
        Scheme(bits=4, groupsize=32, symmetric=False),
        Scheme(bits=8, groupsize=32, type=FLOAT8),  # The CPU kernels leave this one to plain torch.
    ],
    ids=str,
)
def test_chunks_join_into_the_whole(scheme, rows_at_once):
    matrix = torch.randn(SHAPE, generator=torch.Generator().manual_seed(0))
    weight = rounded(matrix, scheme, torch.float16) if scheme else matrix.bfloat16()
    backend = Backend(torch.device("cpu"), torch.float32)
    checkpoint = OneMatrix(weight=weight, shapes={"table": SHAPE}, rows_at_once=rows_at_once)
    table = pack_table(checkpoint, "table", backend)
    assert backend.used.total() == 1

    whole = PackedLinear(weight, None, backend)
    ids = torch.arange(SHAPE[0])[None]
    assert torch.equal(table.rows(ids), whole.rows(ids))
    assert torch.equal(table(matrix[:3]), whole(matrix[:3]))
