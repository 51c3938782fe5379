"""Writing a safetensors file some rows at a time, judged by the safetensors library."""

import torch
from safetensors.torch import load_file, save_file

from qtool.checkpoint import streaming
from qtool.checkpoint.headers import read_header


def test_tensors_of_any_shape_and_dtype_read_back_the_same(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(streaming, "_ELEMENTS_AT_ONCE", 16)
    tensors = {
        "mask": torch.rand(3) > 0.5,
        "codes": torch.randn(7, 5).to(torch.float8_e4m3fn),
        "experts": torch.randn(5, 3, 7).bfloat16(),
        "ids": torch.arange(41),
        "scalar": torch.tensor(2.5),
        "empty": torch.zeros(0, 4),
    }
    save_file(tensors, tmp_path / "given")
    size = streaming.write_in_chunks(tmp_path / "written", read_header(tmp_path / "given"))
    assert size == sum(tensor.nbytes for tensor in tensors.values())
    written = load_file(tmp_path / "written")
    assert written.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert written[name].dtype == tensor.dtype
        assert written[name].float().equal(tensor.float())
