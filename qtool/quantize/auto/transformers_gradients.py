"""The `GradientPass` of a model that only transformers' modules run.

The way forward records what each block hands on. On the way back, each block is run again from the recordings
before it, and autograd carries the gradients of its own recording to theirs. Both ways, all the
sequences pass one block before the next, so that its matrices are read once if they fit in `HELD_BYTES`.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from qtool.models.config import EMBEDDING, HEAD
from qtool.models.transformers import building
from qtool.models.transformers.model import TransformersModel
from qtool.models.transformers.nested import map_tensors, tensors_in
from qtool.models.transformers.replay import Recordings, Replay
from qtool.models.transformers.stored_weights import StoredWeights, in_float32
from qtool.quantize.auto.gradients import HELD_BYTES, TASK, GroupGradients, TableGradients, gradient_at_logits
from qtool.quantize.sources.native import operand_dtype
from qtool.quantize.sources.transformers.experiments import needs_every_output
from qtool.quantize.sources.transformers.passes import Watch
from qtool.quantize.sources.transformers.stash import Stash
from qtool.system import memory
from qtool.system.progress import Progress

# On a CPU, torch compiles a bfloat16 product for each new shape, and experts differ in their tokens.
_ROW_MULTIPLE = 32

_Gradients = dict[tuple[str, int], Tensor]
"""The loss's gradient at each recorded tensor, by its block's path and its place in the recording."""


@dataclass
class _Product:
    """One product x W', with a row for each token."""

    x: Tensor
    gradient: Tensor | None = None
    """This stays None if the loss does not depend on the product."""


class _Multiply(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, anchor: Tensor, weights: "_WatchedWeights", name: str) -> Tensor:
        """`anchor` needs a gradient, so that `backward` is called even where `x` needs none."""
        context.weights = weights
        context.name = name
        context.product = weights.watch(name, x)
        return weights.multiply(name, x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, None, None, None]:
        if context.product is not None:
            context.product.gradient = gradient.reshape(-1, gradient.shape[-1]).clone()
        at_x = None
        start = 0
        for rows in context.weights.operand_chunks(context.name):
            part = _product(gradient[..., start : start + len(rows)], rows)
            at_x = part if at_x is None else at_x.add_(part)
            start += len(rows)
        return at_x, None, None, None


def _product(x: Tensor, matrix: Tensor) -> Tensor:
    """Return x @ matrix in float32, multiplying in the matrix's dtype."""
    if matrix.dtype == torch.float32:
        return x @ matrix
    tokens = x.reshape(-1, x.shape[-1]).to(matrix.dtype)
    padded = F.pad(tokens, (0, 0, 0, -len(tokens) % _ROW_MULTIPLE))
    return (padded @ matrix)[: len(tokens)].float().reshape(*x.shape[:-1], matrix.shape[1])


class _FloatWeights(StoredWeights):
    """The stored weights, whose products are computed in the dtype that is fastest on the device."""

    def __init__(self, model: TransformersModel, device: torch.device) -> None:
        super().__init__(model, device)
        self._dtype = operand_dtype(model.checkpoint.dtype, device)
        self._held: dict[str, list[Tensor]] = {}
        self._room = HELD_BYTES

    def linear(self, name: str, x: Tensor) -> Tensor:
        return self.multiply(name, x)

    def multiply(self, name: str, x: Tensor) -> Tensor:
        parts = [_product(x, rows.T) for rows in self.operand_chunks(name)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def operand_chunks(self, name: str) -> Iterable[Tensor]:
        if name in self._held:
            return self._held[name]
        floats = (rows if isinstance(rows, Tensor) else in_float32(rows) for rows in self.chunks(name))
        chunks = (rows.to(self.device, self._dtype) for rows in floats)
        shape = self.model.outline.matrix_shapes.get(name.removesuffix(".weight"))
        if shape is None or math.prod(shape) * self._dtype.itemsize > self._room:
            return chunks
        self._room -= math.prod(shape) * self._dtype.itemsize
        self._held[name] = list(chunks)
        return self._held[name]


class _WatchedWeights(_FloatWeights):
    """The stored weights, which note the input and the gradient of each product of the `watched` linears."""

    def __init__(self, model: TransformersModel, device: torch.device, watched: Collection[str]) -> None:
        super().__init__(model, device)
        self.watched = watched
        self._anchor = torch.zeros((), requires_grad=True)
        self.start_sequence()

    def start_sequence(self) -> None:
        self.products: dict[str, list[_Product]] = defaultdict(list)
        self.lookups: list[tuple[Tensor, Tensor]] = []
        """The ids that the embedding was given, and their rows, at which autograd leaves a gradient."""

    def linear(self, name: str, x: Tensor) -> Tensor:
        return _Multiply.apply(x, self._anchor, self, name)

    def rows(self, name: str, ids: Tensor) -> Tensor:
        rows = super().rows(name, ids)
        if name != f"{EMBEDDING}.weight":
            return rows
        leaf = rows.detach().requires_grad_()
        self.lookups.append((ids, leaf))
        return leaf.clone()  # The model's code may change it in place.

    def watch(self, name: str, x: Tensor) -> _Product | None:
        module = name.removesuffix(".weight")
        if module not in self.watched:
            return None
        product = _Product(x.detach().reshape(-1, x.shape[-1]).clone())
        self.products[module].append(product)
        return product


class TransformersGradients:
    def __init__(
        self,
        model: TransformersModel,
        sequences: Sequence[list[int]],
        *,
        device: torch.device,
        scratch: Path | None,
    ) -> None:
        """The recordings wait in the folder `scratch` for the way back."""
        self.model = model
        self.blocks = model.probe.blocks
        self.sequences = [torch.tensor([ids]) for ids in sequences]
        self.device = device
        self.skeleton = model.skeleton(device)
        self.stash = Stash(on_disk=True, folder=scratch)
        self.keeps_all = needs_every_output(model.probe)
        self.embedding = TableGradients(model.outline.vocab_size, device)
        self.head = TableGradients(model.outline.matrix_shapes[HEAD][0], device)

    def groups(self, progress: Progress, seed: int) -> Iterator[GroupGradients]:
        total = 2 * len(self.blocks)
        recordings: list[Recordings] = [{} for _ in self.sequences]
        for index in range(len(self.blocks)):
            progress(TASK, index, total)
            self._record(index, recordings)

        generator = torch.Generator().manual_seed(seed % 2**64)
        weights = _WatchedWeights(self.model, self.device, watched=(HEAD,))
        gradients = [
            self._head_gradients(ids, own, weights=weights, generator=generator)
            for ids, own in zip(self.sequences, recordings, strict=True)
        ]

        for index in reversed(range(len(self.blocks))):
            progress(TASK, total - index - 1, total)
            groups = self.model.outline.blocks[index].groups
            watched = {module for group in groups for module in group.rows_by_module}
            weights = _WatchedWeights(self.model, self.device, watched)
            found = [GroupGradients(group, [], []) for group in groups]
            for ids, own_recordings, own_gradients in zip(self.sequences, recordings, gradients, strict=True):
                self._backward(
                    index, ids, weights=weights, recordings=own_recordings, gradients=own_gradients
                )
                for each in found:
                    _add_sequence(each, weights.products)
            while found:
                yield found.pop()
            memory.release()
        progress(TASK, total, total)

    def head_inputs(self) -> Iterator[Tensor]:
        recordings: list[Recordings] = [{} for _ in self.sequences]
        for index in range(len(self.blocks)):
            self._record(index, recordings)
            recordings = [self._read_by(index + 1, own) for own in recordings]
        weights = _FloatWeights(self.model, self.device)
        for ids, own in zip(self.sequences, recordings, strict=True):
            watch = Watch(weights, own, device=self.device)
            self.skeleton.run(ids, watch.aim(f"{HEAD}.weight", None, silenced=False))
            yield watch.arguments[0]

    def _record(self, index: int, recordings: Sequence[Recordings]) -> None:
        """Run each sequence through a block, and add what that hands on to the sequence's recordings."""
        block = self.blocks[index]
        weights = _FloatWeights(self.model, self.device)
        for ids, own in zip(self.sequences, recordings, strict=True):
            played = self._read_by(index, own)
            replay = Replay(
                weights, played, device=self.device, record=[block], until=block, keep=self.stash.put
            )
            self.skeleton.run(ids, replay)
            own[block] = played[block]
            self.stash.release_pages()

    def _head_gradients(
        self, ids: Tensor, recordings: Recordings, *, weights: _WatchedWeights, generator: torch.Generator
    ) -> _Gradients:
        leaves = self._leaves(recordings, len(self.blocks))
        weights.start_sequence()
        with self._refusing():
            logits = self.skeleton.run(ids, Replay(weights, leaves, device=self.device), with_gradients=True)
            assert logits is not None
            logits.backward(gradient_at_logits(logits[0].detach(), generator)[None])
        for product in weights.products[HEAD]:
            if product.gradient is not None:
                self.head.add_product(product.x, product.gradient)
        gradients: _Gradients = {}
        _accumulate(gradients, leaves)
        return gradients

    def _backward(
        self,
        index: int,
        ids: Tensor,
        *,
        weights: _WatchedWeights,
        recordings: Recordings,
        gradients: _Gradients,
    ) -> None:
        """Move one sequence's `gradients` back through a block. `weights` then has the block's products."""
        block = self.blocks[index]
        weights.start_sequence()
        leaves = self._leaves(recordings, index)
        again = dict(leaves)
        with self._refusing():
            replay = Replay(weights, again, device=self.device, record=[block], until=block)
            self.skeleton.run(ids, replay, with_gradients=True)
            results = []
            at_results = []
            for place, result in enumerate(tensors_in(again[block])):
                gradient = gradients.pop((block, place), None)
                if gradient is not None and result.requires_grad:
                    results.append(result)
                    at_results.append(gradient)
            torch.autograd.backward(results, at_results)
        _accumulate(gradients, leaves)
        for looked_up, rows in weights.lookups:
            if rows.grad is not None:
                self.embedding.add_lookup(looked_up.flatten(), rows.grad.flatten(0, -2))

    def _read_by(self, index: int, recordings: Recordings) -> Recordings:
        """Return the recordings before a block, without the outputs that nothing from there on reads."""
        return {
            block: recordings[block]
            if self.keeps_all or earlier == index - 1
            else recordings[block].without_output()
            for earlier, block in enumerate(self.blocks[:index])
        }

    def _leaves(self, recordings: Recordings, index: int) -> Recordings:
        """Return copies of the recordings before a block, at which autograd will leave its gradients."""

        def leaf(tensor: Tensor) -> Tensor:
            if tensor.is_meta:
                return tensor
            return tensor.to(self.device, copy=True).requires_grad_(tensor.is_floating_point())

        leaves = {block: map_tensors(leaf, each) for block, each in self._read_by(index, recordings).items()}
        self.stash.release_pages()
        return leaves

    def _refusing(self) -> AbstractContextManager[None]:
        return building.refusing(f"find the gradients of this {self.model.family} model for linear:auto")


def _accumulate(gradients: _Gradients, leaves: Recordings) -> None:
    """Add what autograd has left at the leaves. Several blocks may read one tensor, such as shared keys."""
    for block, recording in leaves.items():
        for place, leaf in enumerate(tensors_in(recording)):
            if leaf.grad is not None:
                gradients[block, place] = leaf.grad + gradients.get((block, place), 0)


def _add_sequence(found: GroupGradients, products: Mapping[str, list[_Product]]) -> None:
    group = found.group
    first = products.get(group.linears[0].name)
    if not first:  # The router sent this expert none of the sequence's tokens.
        return
    found.inputs.append(torch.cat([product.x for product in first]))
    columns = []
    for module, rows in group.rows_by_module.items():
        gradients = [
            product.x.new_zeros(len(product.x), rows) if product.gradient is None else product.gradient
            for product in products[module]
        ]
        columns.append(torch.cat(gradients))
    found.gradients.append(torch.cat(columns, 1))
