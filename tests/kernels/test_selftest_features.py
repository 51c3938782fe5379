"""Ops that lack what a model needs, or get it wrong, are passed over with a notice."""

import types

import pytest
import torch

from qtool.kernels import Backend, dispatch, reference
from qtool.kernels.interface import PLAIN_ATTENTION, Routing
from qtool.kernels.selftest import AttentionForm
from qtool.kernels.selftest_features import (
    ClampedGateForm,
    ConvolutionForm,
    DeltaNetForm,
    ExtrasForm,
    RoutingForm,
)

CPU = torch.device("cpu")
ROUTING = RoutingForm(
    experts=12,
    routing=Routing(top_k=3, sigmoid=True, groups=4, top_groups=2, scale=2.5),
    choice_bias=True,
    shared=True,
    shared_gate=True,
)


def reference_but(**changes):
    module = types.ModuleType("changed")
    vars(module).update(vars(reference) | {"NAME": "changed"} | changes)
    return module


def without_extra(field):
    def attention(*arguments, extras=PLAIN_ATTENTION, **keywords):
        extras = extras._replace(**{field: getattr(PLAIN_ATTENTION, field)})
        return reference.attention(*arguments, extras=extras, **keywords)

    return {"attention": attention}


def misrouting(**changes):
    return {"route": lambda logits, routing, bias: reference.route(logits, routing._replace(**changes), bias)}


def forgetful(name):
    def op(*arguments, state, **keywords):
        return getattr(reference, name)(*arguments, state=[tensor.clone() for tensor in state], **keywords)

    return {name: op}


def one_sequence_only(name):
    def op(*arguments, sequence_starts, slots, **keywords):
        return getattr(reference, name)(*arguments, sequence_starts=None, slots=None, **keywords)

    return {name: op}


def ungated_shared_expert(y, routes, shared, shared_gate):
    return reference.combine(y, routes, shared, None)


@pytest.mark.parametrize(
    ("form", "fault"),
    [
        (ExtrasForm(gated=True), without_extra("gated")),
        (ExtrasForm(sinks=True, window=True), without_extra("sinks")),
        (ExtrasForm(norms=True, value_norm=True, borrows=True), without_extra("value_norm")),
        (ExtrasForm(query_growth=True), without_extra("query_growth")),
        (ROUTING, misrouting(groups=1, top_groups=1)),
        (ROUTING, misrouting(scale=1.0)),
        (ROUTING, {"route": lambda logits, routing, bias: reference.route(logits, routing, None)}),
        (ROUTING, {"combine": ungated_shared_expert}),
        (
            ClampedGateForm(1.702, 7.0),
            {"clamped_swiglu": lambda x, alpha, _: reference.clamped_swiglu(x, alpha, 99)},
        ),
        (DeltaNetForm(), forgetful("gated_delta_net")),
        (DeltaNetForm(), one_sequence_only("gated_delta_net")),
        (ConvolutionForm(), forgetful("short_convolution")),
        (ConvolutionForm(bias=True), one_sequence_only("short_convolution")),
    ],
)
def test_a_wrong_op_is_passed_over(monkeypatch, form, fault):
    def backend_with(ops):
        monkeypatch.setattr(dispatch, "ops_for", lambda kind, device: (ops, None))
        return Backend(CPU, torch.float32, forms=[form])

    assert not backend_with(reference_but()).fallbacks
    backend = backend_with(reference_but(**fault))
    assert backend.ops is reference
    [reason] = backend.fallbacks
    assert "is wrong here" in reason


def ring_attention(qkv, positions, rope, cache, **settings):
    """Unroll a ring that has wrapped at most once, attend, and roll the new rows back in."""
    unrolled = torch.cat([cache, cache], 2)
    y = reference.attention(qkv, positions, rope, unrolled, **settings)
    cache[:, :, positions % cache.shape[2]] = unrolled[:, :, positions]
    return y


def ring_that_stores_nothing_past_its_end(qkv, positions, rope, cache, **settings):
    before = cache[:, :, :100].clone()
    y = ring_attention(qkv, positions, rope, cache, **settings)
    if positions[0] > 200:
        cache[:, :, :100] = before
    return y


@pytest.mark.parametrize("attention", [ring_attention, ring_that_stores_nothing_past_its_end])
def test_a_ring_is_tested_where_it_wraps(monkeypatch, attention):
    ops = reference_but(attention=attention, FEATURES={"ring"})
    monkeypatch.setattr(dispatch, "ops_for", lambda kind, device: (ops, None))
    windowed = AttentionForm(window=True)
    assert Backend(CPU, torch.float32, attention=windowed, rings=False).ops is ops
    assert Backend(CPU, torch.float32, attention=windowed).has_rings == (attention is ring_attention)


def test_a_lacking_feature_is_named(monkeypatch):
    ops = reference_but(FEATURES=reference.FEATURES - {"delta net"})
    monkeypatch.setattr(dispatch, "ops_for", lambda kind, device: (ops, None))
    assert Backend(CPU, torch.float32, forms=[ConvolutionForm()]).ops is ops
    backend = Backend(CPU, torch.float32, forms=[ConvolutionForm(), DeltaNetForm()])
    assert backend.ops is reference
    assert backend.fallbacks == ["The changed kernel lacks what this model needs: delta net."]


def next_experts(x, w, bias, routes):
    return reference.matmul_experts(x, w, bias, routes._replace(ids=(routes.ids + 1) % w.count))


@pytest.mark.parametrize(
    ("product", "reason"),
    [(reference.matmul_experts, None), (next_experts, "is wrong here"), (None, "multiplies by experts")],
)
def test_a_kernel_gets_experts_only_if_it_multiplies_them_rightly(monkeypatch, product, reason):
    kernel = reference_but(matmul_experts=product)
    if product is None:
        del kernel.matmul_experts
    monkeypatch.setattr(dispatch, "ops_for", lambda kind, device: (reference, None))
    monkeypatch.setitem(dispatch.OWN_KERNELS, "cpu", [kernel])
    backend = Backend(CPU, torch.float32)
    chosen, _ = backend.pack_experts(iter(torch.ones(3, 8, 32)), count=3)
    assert chosen is (reference if reason else kernel)
    assert backend.routes_on_host == bool(reason)
    assert [reason in found for found in backend.fallbacks] == ([True] if reason else [])
