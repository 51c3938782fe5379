"""Branches with their weights loaded. They order the work, and the backend does the arithmetic."""

from collections.abc import Iterable, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from qtool.kernels import Backend
from qtool.kernels.interface import InputNorm
from qtool.models.branch import Branch, Norm
from qtool.models.cache import RecurrentState
from qtool.models.linears import InputGroup
from qtool.models.mixers import Attention, BlockInputGate
from qtool.models.mixers.interface import FusingMultiply, Multiply
from qtool.models.packed_linear import PackedLinear, pack_rows
from qtool.models.rope import RopeTables
from qtool.models.standard import has_unknown_mixer
from qtool.models.step import Step
from qtool.numerics.weight import Weight, dense

Weights = Mapping[str, Weight]


def load_floats(weight: Weight, backend: Backend) -> Tensor:
    return dense(weight).to(backend.device, backend.activation_dtype)


def load_float32(weight: Weight, backend: Backend) -> Tensor:
    return dense(weight).to(backend.device, torch.float32)


def load_taps(weight: Weight, backend: Backend) -> Tensor:
    """Turn the weight [channels, 1, taps] of a convolution into the ops' float32 [taps, channels]."""
    return load_float32(weight, backend).flatten(1).T.contiguous()


def load_norm_weight(norm: Norm, weights: Weights, backend: Backend) -> Tensor:
    return load_floats(dense(weights[f"{norm.name}.weight"]) + norm.offset, backend)


class LoadedNorm(nn.Module):
    def __init__(self, norm: Norm, weights: Weights, backend: Backend) -> None:
        super().__init__()
        self.ops = backend.ops
        self.weight = load_norm_weight(norm, weights, backend)
        self.eps = norm.eps

    def forward(self, x: Tensor) -> Tensor:
        return self.ops.rms_norm(x, self.weight, self.eps)

    def for_product(self) -> InputNorm:
        return InputNorm(self.weight, self.eps)


class LoadedBranch(nn.Module):
    """A branch with all of its weights but those of its linears, whose products the caller provides."""

    def __init__(self, branch: Branch, weights: Weights, backend: Backend, ropes: RopeTables) -> None:
        super().__init__()
        self.backend = backend
        self.mixer = branch.mixer
        self.residual_scale = branch.residual_scale
        self.stream_scale = float(dense(weights[branch.stream_scale])) if branch.stream_scale else 1.0
        self.norm = LoadedNorm(branch.norm, weights, backend) if branch.norm else None
        self.post_norm = LoadedNorm(branch.post_norm, weights, backend) if branch.post_norm else None
        self.mixer_parameters = branch.mixer.load(weights, backend, ropes)

    def new_state(self, capacity: int, slots: int) -> Any:
        state = self.mixer.state(self.mixer_parameters, self.backend, capacity=capacity, slots=slots)
        # A cache resets only a `RecurrentState`, so any other would carry one sequence into the next.
        if isinstance(state, RecurrentState) != self.mixer.recurrent:
            raise TypeError(
                f"the state of {type(self.mixer).__name__} must be a RecurrentState "
                "if and only if the mixer is `recurrent`"
            )
        return state

    def passing_state(self, step: Step) -> Any:
        """Return the state for a step of whole sequences, of which nothing is kept afterwards."""
        if not self.mixer.recurrent:
            return None
        return self.new_state(max(len(span.ids) for span in step.spans), slots=len(step.spans))

    def mixer_input(self, x: Tensor) -> Tensor:
        return self.norm(x) if self.norm else x

    def mix(self, x: Tensor, step: Step, *, state: Any, linear: Multiply) -> Tensor:
        """Return the mixer's output for the residual stream x."""
        return self.mixer.forward(
            self.mixer_input(x),
            step,
            state=state,
            parameters=self.mixer_parameters,
            linear=linear,
            ops=self.backend.ops,
        )

    def update_from(self, mixed: Tensor) -> Tensor:
        """Turn the mixer's output into what the residual stream gains."""
        if self.post_norm:
            mixed = self.post_norm(mixed)
        if self.residual_scale != 1:
            mixed = self.backend.ops.rescale(mixed, self.residual_scale, 0.0)
        return mixed


class _PackedProducts(FusingMultiply):
    """The products of one call of a branch, on the residual stream `stream`."""

    def __init__(self, branch: "PackedBranch", stream: Tensor) -> None:
        self._branch = branch
        self._stream = stream
        self.new_stream: Tensor | None = None
        """The result of the product that has added the stream, if one has."""

    def __call__(self, group: InputGroup, inputs: Tensor) -> Tensor:
        product = self._branch.product(group)
        if group.name == self._branch.adding_group:
            self.new_stream = product(inputs, self._stream)
            return self.new_stream
        if self._branch.norm and inputs is self._stream:  # `mixer_input` has left the norm to this product.
            return product(inputs, None, norm=self._branch.norm.for_product())
        return product(inputs, None)

    def applies_gate(self, group: InputGroup) -> bool:
        product = self._branch.product(group)
        return isinstance(product, PackedLinear) and product.gate is not None


class PackedBranch(LoadedBranch):
    """A branch that runs. Each of its input groups is a submodule, under the group's name."""

    def __init__(self, branch: Branch, weights: Weights, backend: Backend, ropes: RopeTables) -> None:
        super().__init__(branch, weights, backend, ropes)
        # A subclass inherits what its mixer says of itself, though its own forward may do otherwise.
        is_known = not has_unknown_mixer(branch)
        self._norm_reader = self.mixer.sole_reader if is_known and self.norm else None
        gates = self.mixer.gated_groups if is_known else {}
        for group in branch.groups:
            product = pack_rows(
                self.mixer.product_rows(group),
                weights,
                backend,
                bias=group.bias and not self.mixer.adds_bias_of(group, backend),
                after_norm=group == self._norm_reader,
                gate=gates.get(group.name),
            )
            self.add_module(group.name, product)
        # Where nothing comes between the last product and the stream, that product's kernel adds the stream.
        self.adding_group: str | None = None
        is_direct = not self.post_norm and self.residual_scale == 1
        if self.mixer.output_group and is_direct and backend.fuses_residual():
            self.adding_group = self.mixer.output_group.name

    def product(self, group: InputGroup) -> nn.Module:
        return getattr(self, group.name)

    def mixer_input(self, x: Tensor) -> Tensor:
        """Return the stream itself, if the one product that reads it will apply the norm."""
        reader = self.product(self._norm_reader) if self._norm_reader else None
        if isinstance(reader, PackedLinear) and reader.fuses_norm(x):
            return x
        return super().mixer_input(x)

    def forward(self, x: Tensor, step: Step, state: Any) -> Tensor:
        """Return the residual stream after this branch."""
        products = _PackedProducts(self, x)
        mixed = self.mix(x, step, state=state, linear=products)
        if not self.adding_group:
            new_stream = self.backend.ops.add(x, self.update_from(mixed))
        elif mixed is products.new_stream:
            new_stream = mixed
        else:
            raise TypeError(
                f"{type(self.mixer).__name__} changes its last product, so its `output_group` must be None"
            )
        if self.stream_scale == 1:
            return new_stream
        return self.backend.ops.rescale(new_stream, self.stream_scale, 0.0)


class BranchList(nn.ModuleList):
    """A decoder's branches, each of which runs by its mixer's Python forward."""

    def new_states(self, capacity: int, slots: int) -> list[Any]:
        return [branch.new_state(capacity, slots) for branch in cast(Iterable[PackedBranch], self)]

    def forward(
        self, x: Tensor, step: Step, states: Iterable[Any], block_inputs: Tensor | None = None
    ) -> Tensor:
        """Return the residual stream after the branches, at the rows whose logits are wanted."""
        kv_caches: dict[str, Any] = {}
        for branch, own_state in zip(self, states, strict=True):
            state = own_state
            match branch.mixer:
                case Attention(name=name, borrows_from=""):
                    kv_caches[name] = own_state
                case Attention(borrows_from=lender):
                    state = kv_caches[lender]
                case BlockInputGate():
                    state = block_inputs
            x = branch(x, step, state)
        return step.select(x)
