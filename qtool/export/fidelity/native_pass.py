"""The measured pass of a model that qtool's own decoder has."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qtool.export.fidelity.measured_pass import LogitsPart, MeasuredPass
from qtool.export.fidelity.rounding import InputRounding
from qtool.export.fidelity.streamed_experts import StreamedExperts
from qtool.kernels import Backend, reference
from qtool.models.block_inputs import BlockInputs
from qtool.models.branch import Branch
from qtool.models.config import BLOCK_EMBEDDING, EMBEDDING, HEAD
from qtool.models.layers import LoadedBranch, LoadedNorm
from qtool.models.linears import InputGroup
from qtool.models.mixers import Attention, BlockInputGate, Experts, Mixer
from qtool.models.native import NativeModel
from qtool.models.rope import RopeTables
from qtool.models.step import Step
from qtool.models.structure import all_branches, stream_norm
from qtool.numerics.weight import Weight, dense
from qtool.system import memory


class NativePass(MeasuredPass):
    """The sequences' tokens lie end to end in one residual stream."""

    def __init__(
        self,
        model: NativeModel,
        sequences: Sequence[list[int]],
        *,
        device: torch.device,
        rounding: InputRounding | None,
        whole_rows: bool = False,
    ) -> None:
        """With `whole_rows`, the logits come in the parts that a pass on transformers' modules gives."""
        super().__init__(device, rounding)
        self.model = model
        self.config = model.config
        self.whole_rows = whole_rows
        self.branches = all_branches(self.config)
        self.steps = len(self.branches)
        self.backend = Backend(device, torch.float32, own_kernels=False)
        self.lengths = [len(sequence) for sequence in sequences]
        self.ids = torch.tensor([token for sequence in sequences for token in sequence])
        embedded = _Table(model, EMBEDDING, device).rows(self.ids)
        self.stream = self.watch(EMBEDDING, embedded * self.config.embedding_scale)
        self._block_inputs: Tensor | None = None
        # These are the caches of the attentions whose keys and values later blocks read, by their names.
        mixers = [branch.mixer for branch in self.branches]
        self._lent_caches: dict[str, Any] = {
            mixer.borrows_from: None
            for mixer in mixers
            if isinstance(mixer, Attention) and mixer.borrows_from
        }

    def run_blocks(self, step_done: Callable[[], None]) -> None:
        ropes = RopeTables(self.config, max(self.lengths), self.device)
        if self.config.block_input_width:
            table = _Table(self.model, BLOCK_EMBEDDING, self.device)
            block_inputs = BlockInputs(self.config, self.model.checkpoint, self.backend, table=table)
            self._block_inputs = self.watch(BLOCK_EMBEDDING, block_inputs(self.ids, self.stream))
        for branch in self.branches:
            self._run_branch(branch, ropes)
            memory.release()
            step_done()
        self._block_inputs = None
        self._lent_caches.clear()

    def logits(self) -> Iterator[LogitsPart]:
        config = self.config
        norm = LoadedNorm(stream_norm(config, config.final_norm), self.model.checkpoint, self.backend)
        normed = self.watch(config.final_norm, norm(self.stream))
        for first_token, products in self._head_parts(normed):
            yield LogitsPart(
                first_token, reference.rescale(products, config.logit_scale, config.logit_softcap)
            )

    def _head_parts(self, normed: Tensor) -> Iterator[LogitsPart]:
        if self.whole_rows:
            yield from self.head_rows(self.model, normed, partial(_chunks, self.model, HEAD))
            return
        for part in self.partial_products(HEAD, normed, _chunks(self.model, HEAD)):
            yield LogitsPart(0, self.watch(HEAD, part))

    def _run_branch(self, branch: Branch, ropes: RopeTables) -> None:
        checkpoint = self.model.checkpoint
        names = list(branch.small_tensors())
        if self.rounding and checkpoint.fp8_cache:
            names += branch.mixer.cache_scale_names()
        if isinstance(branch.mixer, Experts):
            branch = replace(branch, mixer=StreamedExperts.of(branch.mixer, self._products))
        loaded = LoadedBranch(branch, {name: checkpoint[name] for name in names}, self.backend, ropes)
        step = ropes.whole_sequences(self.lengths)
        linear = partial(self._linear, branch.mixer)
        mixed = loaded.mix(self.stream, step, state=self._state(loaded, step), linear=linear)
        update = loaded.update_from(mixed)
        if branch.post_norm:
            self.watch(branch.post_norm.name, update)
        last_linear = branch.groups[-1].linears[-1]
        self.stream = self.watch(last_linear.name, self.stream + update)
        if loaded.stream_scale != 1:
            self.stream = self.watch(branch.stream_scale, self.stream * loaded.stream_scale)

    def _state(self, loaded: LoadedBranch, step: Step) -> Any:
        match loaded.mixer:
            case BlockInputGate():
                return self._block_inputs
            case Attention(borrows_from=lender) if lender:
                return self._lent_caches[lender]
            case Attention(name=name) if name in self._lent_caches:
                self._lent_caches[name] = loaded.new_state(max(self.lengths), slots=len(self.lengths))
                return self._lent_caches[name]
        return loaded.passing_state(step)

    def _linear(self, mixer: Mixer, group: InputGroup, x: Tensor) -> Tensor:
        """Return the outputs of a group's linears, in the order in which the mixer expects them."""
        outputs = self._products(group, x)
        rows = mixer.product_rows(group)
        if rows == group.whole_rows:
            return outputs
        by_module = group.split(outputs)
        return torch.cat([by_module[module][:, indices or slice(None)] for module, indices in rows], 1)

    def _products(self, group: InputGroup, x: Tensor) -> Tensor:
        """Return the outputs of a group's linears, side by side."""
        self.watch(group.producer if group.producer_is_norm else group.linears[0].name, x)
        outputs = x.new_empty(len(x), sum(group.rows_by_module.values()))
        for module, output in group.split(outputs).items():
            self.multiply(module, x, _chunks(self.model, module), out=output)
            if group.bias:
                output += dense(self.model.checkpoint[f"{module}.bias"]).to(self.device)
            self.watch(module, output)
        return outputs


class _Table:
    """An embedding, which is read some rows at a time for each look-up."""

    def __init__(self, model: NativeModel, module: str, device: torch.device) -> None:
        self.model = model
        self.module = module
        self.device = device

    def rows(self, ids: Tensor) -> Tensor:
        _, width = self.model.outline.tensor_shapes[f"{self.module}.weight"]
        rows = torch.empty(len(ids), width)
        start = 0
        for chunk in _chunks(self.model, self.module):
            inside = (ids >= start) & (ids < start + chunk.shape[0])
            if inside.any():
                rows[inside] = dense(chunk[ids[inside] - start])
            start += chunk.shape[0]
        return rows.to(self.device)


def _chunks(model: NativeModel, module: str) -> Iterator[Weight]:
    return model.checkpoint.chunks(model.stored_name(f"{module}.weight"))
