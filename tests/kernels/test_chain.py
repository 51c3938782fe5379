"""All of a decoder's branches in one call, against the same kernels called one at a time."""

from pathlib import Path

import pytest
import torch

from qtool.kernels import Backend
from qtool.kernels.cpu import arena, cpu_kernel
from qtool.models.chain import FusedCpuDecoder
from qtool.models.layers import BranchList, PackedBranch
from qtool.models.layout import branch_layouts
from qtool.models.pretrained import Pretrained
from qtool.models.rope import RopeTables
from qtool.models.step import ALL_ROWS, Step
from tests.helpers import tiny
from tests.helpers.kernel_cases import CPU, make_weight, threads

pytestmark = pytest.mark.usefixtures("seed")

LENGTH = 400  # more than two of the op's own chunks
MODELS = {
    "int4": ("llama", {"attention_bias": True, "mlp_bias": True}, {"": "int4"}),
    "float": ("qwen3", {"intermediate_size": 72}, {}),  # not whole panels, so the gate is not fused
    "mixed": ("mistral", {"sliding_window": 9}, {"": "int8-asym", "k_proj": "fp8", "up_proj": "int3"}),
}


def chains(folder, name):
    family, changes, forms = MODELS[name]
    model, backend = Pretrained(tiny.write(folder / "m", family, **changes)), Backend(CPU, torch.float16)
    config, weights = model.config, dict(model.checkpoint)
    for key, weight in weights.items():
        if "proj.weight" in key and forms:
            form = [form for part, form in forms.items() if part in key][-1]
            weights[key] = make_weight(form, *weight.shape, 32)
    if name == "mixed":
        weights |= {f"model.layers.0.self_attn.{each}_scale": torch.tensor([0.1]) for each in "kv"}
    ropes = RopeTables(config, LENGTH, CPU)
    branches = [PackedBranch(branch, weights, backend, ropes) for branch in branch_layouts(config)]
    return FusedCpuDecoder(branches, ropes, config.eps), BranchList(branches)


@pytest.mark.parametrize("name", MODELS)
def test_one_call_gives_the_bits_of_many(path, tmp_path, name):
    fused, stepwise = chains(tmp_path, name)
    x, positions = torch.randn(LENGTH, 96), torch.arange(LENGTH)
    step = Step(torch.empty(0), positions, logit_rows=ALL_ROWS)
    expected = stepwise(x, step, stepwise.new_states(LENGTH, 1))
    states = fused.new_states(LENGTH, 1)
    assert expected.isfinite().all() and torch.equal(fused(x, step, states), expected)
    states = [[cpu_kernel.cache_stub(states[0][0])]]
    with threads(3):
        for span in positions.split([1, 390, 1, 7, 1]):
            assert torch.equal(fused(x[span], Step(torch.empty(0), span), states), expected[span[-1:]])


def test_a_damaged_layout_is_refused_before_anything_is_written(tmp_path):
    fused, _ = chains(tmp_path, "mixed")
    states = fused.new_states(LENGTH, 1)
    call = torch.randn(3, 96), Step(torch.empty(0), torch.arange(3)), states
    layout, weights = fused.layout, fused.weights
    for fused.layout, fused.weights in [
        (layout[:-1], weights),
        (layout, weights[:-64]),
        (layout + 1, weights),
    ]:
        with pytest.raises(ValueError, match="qtool"):
            fused(*call)
    assert not states[0][0].any()


@pytest.mark.parametrize("resizes", [True, False])
def test_an_arena_keeps_its_tensors_as_it_grows(monkeypatch, resizes):
    class Fixed(arena.mmap.mmap):
        def resize(self, size):
            raise SystemError("no mremap()")

    if not resizes:
        monkeypatch.setattr(arena.mmap, "mmap", Fixed)
    block, tensors = arena.Arena(), [torch.randn(count).bfloat16() for count in (1, 3_000_001, 7, 2_000_000)]
    offsets, memory = [block.add(tensor) for tensor in tensors], block.tensor()
    for offset, tensor in zip(offsets, tensors, strict=True):
        assert offset % 64 == 0 and torch.equal(memory[offset:][: tensor.nbytes].view(tensor.dtype), tensor)


def test_a_cache_larger_than_memory_costs_only_what_is_used():
    if Path("/proc/sys/vm/overcommit_memory").read_text().strip() == "2":
        pytest.skip("this system counts every mapping")
    cache = arena.zeros(1 << 40)
    cache[-1] = 7
    assert cache[[0, -1]].tolist() == [0, 7]
