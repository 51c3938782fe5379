"""Mapping one tensor of a safetensors file gives what the library reads."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from qtool.checkpoint import safetensors_file
from qtool.checkpoint.headers import read_header


def as_bytes(tensor):
    return tensor.contiguous().flatten().view(torch.uint8).tolist()


def test_each_dtype_and_each_run_of_rows_is_the_librarys(tmp_path):
    noise = torch.randint(2, (5, 3, 16), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    tensors = {name: noise.clone().view(dtype) for name, dtype in safetensors_file._DTYPES.items()}
    odd = {
        "scalar": torch.tensor(2.5),
        "empty": torch.zeros(0, 4),
        "three": torch.arange(3, dtype=torch.int8),
    }
    save_file(tensors | odd, tmp_path / "model.safetensors")
    expected = load_file(tmp_path / "model.safetensors")
    found = read_header(tmp_path / "model.safetensors")

    assert list(found) == sorted(expected)
    for name, tensor in expected.items():
        whole = found[name].read()
        assert (whole.dtype, whole.shape, as_bytes(whole)) == (tensor.dtype, tensor.shape, as_bytes(tensor))
    for name in tensors:
        for rows in (slice(1, 3), slice(4, 99), slice(-2, None), slice(3, 3), slice(1, 5, 2)):
            assert as_bytes(found[name].read(rows=rows)) == as_bytes(expected[name].view(torch.uint8)[rows])


def test_a_file_that_is_larger_than_the_memory_is_read(tmp_path):
    """transformers writes shards of 50 GB. This one has 1 TiB, of which the disk holds only the ends."""
    size = 1 << 40
    entry = {"dtype": "U8", "shape": [size // 4, 4], "data_offsets": [0, size]}
    header = json.dumps({"huge": entry}).encode()
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        try:
            file.seek(size - 4, 1)
            file.write(bytes([1, 2, 3, 4]))
            file.flush()
        except OSError:
            pytest.skip("this file system has no sparse files of that size")
    try:
        assert read_header(tmp_path / "model.safetensors")["huge"].read(rows=slice(-1, None)).tolist() == [
            [1, 2, 3, 4]
        ]
    finally:
        (tmp_path / "model.safetensors").unlink()
