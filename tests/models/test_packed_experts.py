"""Experts share one product where they can, and else run one at a time, with a notice."""

import weakref
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from qtool.kernels import Backend, reference
from qtool.kernels.interface import Routing
from qtool.models.mixers import Experts, Router
from qtool.models.packed_experts import ConcatExperts, SeparateExperts, StackedExperts, pack_experts
from qtool.numerics.weight import dense, rounded
from qtool.spec import Scheme

MIXER = Experts(
    name="mlp",
    block=0,
    hidden=64,
    input_norm=None,
    count=5,
    intermediate=24,
    router=Router(name="router", top_k=2),
    bias=True,
)
GROUPS = [in_proj for in_proj, _ in MIXER.expert_groups]
INT4 = Scheme(bits=4, groupsize=32, symmetric=False)
INT8 = Scheme(bits=8, groupsize=32)
ORDER = torch.arange(MIXER.hidden, dtype=torch.int32).roll(5)


def as_int4(name, matrix):
    return rounded(matrix, INT4, torch.float16)


def one_expert_as_int8(name, matrix):
    return rounded(matrix, INT8 if ".3." in name else INT4, torch.float16)


def up_as_floats(name, matrix):
    return matrix if "up_proj" in name else as_int4(name, matrix)


def in_activation_order(name, matrix):
    return replace(as_int4(name, matrix), order=ORDER)


def weights_stored(store):
    generator = torch.Generator().manual_seed(0)
    shapes = {name: shape for group in GROUPS for name, shape in group.tensors().items()}
    tensors = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return {name: store(name, tensor) if tensor.dim() == 2 else tensor for name, tensor in tensors.items()}


def plain_backend():
    return Backend(torch.device("cpu"), torch.float32, own_kernels=False)


@pytest.mark.parametrize(
    ("store", "kind", "notice"),
    [
        (lambda name, matrix: matrix.bfloat16(), StackedExperts, None),
        (as_int4, StackedExperts, None),
        (one_expert_as_int8, SeparateExperts, "differ in how they are quantized"),
        (up_as_floats, ConcatExperts, None),
        (in_activation_order, SeparateExperts, "activation order"),
    ],
)
def test_each_choice_is_multiplied_by_its_own_expert(store, kind, notice):
    weights = weights_stored(store)
    backend = plain_backend()
    experts = pack_experts(GROUPS, weights, backend)
    assert isinstance(experts, kind)
    assert [notice in reason for reason in backend.fallbacks] == ([True] if notice else [])

    generator = torch.Generator().manual_seed(1)
    logits = torch.randn(7, MIXER.count, generator=generator)
    logits[:, 1] = -torch.inf  # No token chooses this expert.
    routes = reference.route(logits, Routing(top_k=2), None)
    x = torch.randn(7, MIXER.hidden, generator=generator)

    def product(expert, row):
        modules = GROUPS[expert].rows_by_module
        return torch.cat(
            [dense(weights[f"{name}.weight"]) @ row + weights[f"{name}.bias"] for name in modules]
        )

    by_choice = x.repeat_interleave(2, 0)
    expected = torch.stack([product(*choice) for choice in zip(routes.ids.flatten(), by_choice, strict=True)])
    assert_close(experts(x, routes), expected, atol=1e-4, rtol=0)
    assert_close(experts(by_choice, routes), expected, atol=1e-4, rtol=0)


def test_only_a_few_experts_are_held_unpacked():
    alive = []
    counts = []

    class Watched(dict):
        def __getitem__(self, name):
            tensor = super().__getitem__(name).clone()
            if tensor.dim() == 2:
                alive.append(weakref.ref(tensor))
                counts.append(sum(reference() is not None for reference in alive))
            return tensor

    pack_experts(GROUPS, Watched(weights_stored(lambda name, matrix: matrix)), plain_backend())
    assert len(counts) == 2 * (MIXER.count + 1)  # The first expert is also read to learn its schemes.
    assert max(counts) <= 4
