"""The memory that holds packed weights and caches."""

from pathlib import Path

import pytest
import torch

from qtool.kernels.cpu import arena


@pytest.mark.parametrize("resizes", [True, False])
def test_an_arena_keeps_its_tensors_as_it_grows(monkeypatch, resizes):
    class FixedMapping(arena.mmap.mmap):
        def resize(self, size):
            raise SystemError("no mremap()")

    if not resizes:
        monkeypatch.setattr(arena.mmap, "mmap", FixedMapping)
    tensors = [torch.randn(count).bfloat16() for count in (1, 3_000_001, 7, 2_000_000)]
    block = arena.Arena()
    offsets = [block.add(tensor) for tensor in tensors]
    memory = block.tensor()
    for offset, tensor in zip(offsets, tensors, strict=True):
        assert offset % 64 == 0
        assert torch.equal(memory[offset : offset + tensor.nbytes].view(tensor.dtype), tensor)


def test_a_cache_larger_than_memory_costs_only_what_is_used():
    if Path("/proc/sys/vm/overcommit_memory").read_text().strip() == "2":
        pytest.skip("this system counts every mapping")
    cache = arena.zeros(1 << 40)
    cache[-1] = 7
    assert cache[[0, -1]].tolist() == [0, 7]
