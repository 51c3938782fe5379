"""A vocabulary's matrix that is packed some rows at a time equals one that is packed whole."""

from types import SimpleNamespace

import pytest
import torch

from qtool import api
from qtool.checkpoint import reader
from qtool.kernels import Backend
from qtool.models.native import NativeModel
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


@pytest.mark.parametrize("symmetric", [True, False])
def test_a_quantized_table_is_read_some_rows_at_a_time(model, tmp_path, monkeypatch, symmetric):
    spec = {"linear:int4": {"groupsize": 32, "symmetric": symmetric}, "embedding": {"bitwidth": 8}}
    checkpoint = NativeModel(api.quantize(model, spec, tmp_path / "quantized", verify=False).path).checkpoint
    names = ("model.embed_tokens.weight", "model.layers.0.self_attn.q_proj.weight")
    wholes = {name: checkpoint[name].dequantize() for name in names}
    monkeypatch.setattr(reader, "_ELEMENTS_AT_ONCE", 1000)
    monkeypatch.setattr(reader.Checkpoint, "__getitem__", lambda *_: pytest.fail("it was read whole"))
    for name, whole in wholes.items():
        chunks = [chunk.dequantize() for chunk in checkpoint.chunks(name)]
        assert len(chunks) > 1
        assert torch.equal(torch.cat(chunks), whole)
