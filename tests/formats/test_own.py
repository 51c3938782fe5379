"""qtool's own folder holds a weight on any grid."""

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from qtool.errors import InputError
from qtool.formats import own
from qtool.formats.stored import Stored, stored_bytes
from qtool.spec import Scheme
from tests.helpers.matrices import EVERY_GRID, random_weight

MODULE = "model.layers.0.mlp.up_proj"
NAME = f"{MODULE}.weight"
PRIVATE = [scheme for scheme in EVERY_GRID if not own.is_standard({MODULE: scheme}, "embedding")]


def found(tensors, scheme, file, **changes):
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, file)
    with safe_open(file, "pt") as opened:
        dtypes = {name: opened.get_slice(name).get_dtype() for name in tensors}
    stored = {
        name: Stored(file, name, tuple(tensor.shape), dtypes[name], tensor.__getitem__)
        for name, tensor in tensors.items()
    }
    settings = own.describe({MODULE: scheme}, [], "embedding") | {"quant_method": "compressed-tensors"}
    weights, _ = own.find(settings | changes, stored, file)
    return weights[NAME]


@pytest.mark.parametrize("scheme", PRIVATE, ids=str)
def test_every_stored_number_comes_back(scheme, tmp_path):
    weight = random_weight(scheme, 6, 768)
    quantized = found(own.encode(NAME, weight), scheme, tmp_path / "file")
    again = quantized.read().tensors()
    assert again.keys() == weight.tensors().keys()
    for name, tensor in weight.tensors().items():
        assert again[name].dtype == tensor.dtype and torch.equal(again[name].float(), tensor.float())
    assert sum(map(stored_bytes, quantized.tensors)) == scheme.bytes(weight.shape, 2) + 16


@pytest.mark.parametrize("scheme", PRIVATE, ids=str)
def test_a_missing_or_retyped_part_is_refused(scheme, tmp_path):
    tensors = own.encode(NAME, random_weight(scheme, 2, 256))
    for name, tensor in tensors.items():
        missing = {other: value for other, value in tensors.items() if other != name}
        for damaged in (missing, missing | {name: tensor.float().short()}):
            with pytest.raises(InputError, match="do not fit"):
                found(damaged, scheme, tmp_path / "file")


@pytest.mark.parametrize("grid", ["nvfp4", "mxfp4", "fp8_block"])
def test_a_grid_of_compressed_tensors_is_not_read_field_by_field(grid, tmp_path):
    scheme = Scheme.on(grid)
    alike = Scheme(bits=scheme.bits, groupsize=scheme.groupsize, type="affine")
    tensors = own.encode(NAME, random_weight(alike, 2, 256))
    del tensors[f"{NAME}_offsets"]
    with pytest.raises(InputError, match="do not fit"):
        found(tensors, alike, tmp_path / "file", **{own.SCHEMES_KEY: {MODULE: scheme.model_dump()}})
