"""The `GradientPass` on qtool's own decoder. Only one branch's weights are in memory."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qtool.kernels import Backend
from qtool.models.branch import Branch
from qtool.models.config import EMBEDDING, HEAD
from qtool.models.layers import LoadedBranch, LoadedNorm
from qtool.models.linears import InputGroup
from qtool.models.native import NativeModel
from qtool.models.rope import RopeTables
from qtool.models.structure import all_branches, stream_norm
from qtool.numerics.weight import dense, row_chunks
from qtool.quantize.auto.gradients import TASK, GroupGradients, TableGradients, gradient_at_logits
from qtool.quantize.sources.native import operand_dtype
from qtool.quantize.sources.partial_forward import FloatProduct
from qtool.system.memory import Spill, release
from qtool.system.progress import Progress

_HEAD_CHUNK = 1 << 22  # So many of the head's weights are converted at a time.


class _GradientOnly(torch.autograd.Function):
    """The product x W' where nothing reads its value, so that only the way back is computed."""

    @staticmethod
    def forward(context: Any, x: Tensor, matrix: Tensor) -> Tensor:
        context.matrix = matrix
        return x.new_zeros(len(x), len(matrix))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return (gradient.to(context.matrix.dtype) @ context.matrix).float(), None


class NativeGradients:
    def __init__(
        self,
        model: NativeModel,
        sequences: Sequence[list[int]],
        *,
        device: torch.device,
        scratch: Path | None,
    ) -> None:
        """Each branch's input waits in the folder `scratch` for the way back."""
        self.model = model
        self.config = model.config
        self.sequences = sequences
        self.device = device
        self.scratch = scratch
        self.lengths = [len(sequence) for sequence in sequences]
        self.backend = Backend(device, torch.float32, own_kernels=False)
        self.ropes = RopeTables(self.config, max(self.lengths), device)
        self.steps = [self.ropes.whole_sequences([length]) for length in self.lengths]
        self.operand_dtype = operand_dtype(model.checkpoint.dtype, device)
        self.embedding = TableGradients(self.config.vocab_size, device)
        self.head = TableGradients(self.config.vocab_size, device)

    def groups(self, progress: Progress, seed: int) -> Iterator[GroupGradients]:
        branches = all_branches(self.config)
        total = 2 * len(branches)
        spill_bytes = torch.bfloat16.itemsize * len(branches) * sum(self.lengths) * self.config.hidden
        spill = Spill(spill_bytes, self.scratch)
        streams = self._embed()
        branch_inputs = []
        for done, branch in enumerate(branches):
            progress(TASK, done, total)
            branch_inputs.append([spill.put(x.to("cpu", torch.bfloat16)) for x in streams])
            streams = self._forward(branch, streams)

        gradients = self._head_gradients(streams, seed)
        for done, branch in enumerate(reversed(branches), len(branches)):
            progress(TASK, done, total)
            found, gradients = self._backward(branch, branch_inputs.pop(), gradients)
            while found:
                yield found.pop()
            spill.evict()
            release()
        for ids, gradient in zip(self.sequences, gradients, strict=True):
            self.embedding.add_lookup(torch.tensor(ids), gradient * self.config.embedding_scale)
        progress(TASK, total, total)

    def head_inputs(self) -> Iterator[Tensor]:
        streams = self._embed()
        for branch in all_branches(self.config):
            streams = self._forward(branch, streams)
        return map(self._last_norm(), streams)

    def _last_norm(self) -> LoadedNorm:
        norm = stream_norm(self.config, self.config.final_norm)
        return LoadedNorm(norm, self.model.checkpoint, self.backend)

    def _embed(self) -> list[Tensor]:
        embedding = self.model.matrix(EMBEDDING)
        scale = self.config.embedding_scale
        return [dense(embedding[torch.tensor(ids)]).to(self.device) * scale for ids in self.sequences]

    def _load(self, branch: Branch) -> tuple[LoadedBranch, dict[str, FloatProduct]]:
        """Return the branch, and the product of each of its groups by the group's name."""
        weights = {name: self.model.checkpoint.tensor(name).to(self.device) for name in branch.tensors()}
        products = {group.name: FloatProduct(group, weights, self.operand_dtype) for group in branch.groups}
        return LoadedBranch(branch, weights, self.backend, self.ropes), products

    def _forward(self, branch: Branch, streams: Sequence[Tensor]) -> list[Tensor]:
        loaded, products = self._load(branch)
        mix = partial(loaded.mix, linear=lambda group, x: products[group.name](x))
        return [
            x + loaded.update_from(mix(x, step, state=loaded.passing_state(step)))
            for x, step in zip(streams, self.steps, strict=True)
        ]

    def _head_gradients(self, streams: Sequence[Tensor], seed: int) -> list[Tensor]:
        """Return the loss's gradient at the last residual stream.

        The head's backward is written out, since autograd would hold a float32 copy of its whole weight.
        """
        generator = torch.Generator().manual_seed(seed % 2**64)
        norm = self._last_norm()
        weight = self.model.checkpoint.tensor(self.model.stored_name(f"{HEAD}.weight")).to(self.device)
        dtype = self.operand_dtype
        chunks = list(row_chunks(weight.shape, _HEAD_CHUNK))
        scale = self.config.logit_scale
        softcap = self.config.logit_softcap
        gradients: list[Tensor] = []
        for x in streams:
            normed = norm(x.requires_grad_())
            operand = normed.detach().to(dtype)
            logits = torch.cat([operand @ weight[rows].to(dtype).T for rows in chunks], 1).float()
            logits = self.backend.ops.rescale(logits, scale, softcap)
            at_head = gradient_at_logits(logits, generator)
            # The derivative of softcap * tanh(scale * y / softcap) is scale * (1 - (logits / softcap)²).
            at_head *= scale * (1 - logits.div_(softcap).square_()) if softcap else scale
            self.head.add_product(normed.detach(), at_head)
            at_normed = torch.zeros_like(x)
            for rows in chunks:
                at_normed += at_head[:, rows].to(dtype) @ weight[rows].to(dtype)
            gradients += torch.autograd.grad(normed, x, at_normed)
        return gradients

    def _backward(
        self, branch: Branch, streams: Sequence[Tensor], gradients: Sequence[Tensor]
    ) -> tuple[list[GroupGradients], list[Tensor]]:
        """From a branch's inputs and the gradients after it, return its groups and those before it."""
        loaded, products = self._load(branch)
        found = {group.name: GroupGradients(group, [], []) for group in branch.groups}
        outputs: list[Tensor] = []

        # Unless a norm follows it, the gradients do not depend on the value of the last product.
        unread = None if branch.post_norm else branch.mixer.output_group

        def linear(group: InputGroup, x: Tensor) -> Tensor:
            product = products[group.name]
            output = _GradientOnly.apply(x, product.matrix) if group == unread else product(x)
            found[group.name].inputs.append(x.detach())
            outputs.append(output)
            return output

        earlier_gradients = []
        for stream, gradient, step in zip(streams, gradients, self.steps, strict=True):
            x = stream.to(self.device).float().requires_grad_()
            update = loaded.update_from(loaded.mix(x, step, state=loaded.passing_state(step), linear=linear))
            *at_outputs, at_x = torch.autograd.grad(update, (*outputs, x), gradient)
            outputs.clear()
            for group, at_output in zip(branch.groups, at_outputs, strict=True):
                found[group.name].gradients.append(at_output)
            earlier_gradients.append(gradient + at_x)
        return list(found.values()), earlier_gradients
