"""A float32 forward pass that holds only some rows of one matrix at a time, and watches the activations."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from qtool.export.fidelity.rounding import InputRounding
from qtool.kernels import Backend, reference
from qtool.models.branch import Branch
from qtool.models.config import EMBEDDING, FINAL_NORM, HEAD
from qtool.models.layers import LoadedBranch, LoadedNorm
from qtool.models.linears import InputGroup
from qtool.models.native import NativeModel
from qtool.models.rope import RopeTables
from qtool.models.structure import all_branches, stream_norm
from qtool.numerics.weight import QuantizedWeight, Weight, dense
from qtool.system import memory

ROWS_AT_ONCE = 512


class StreamingForward:
    """One model's pass over some sequences, whose tokens lie end to end in one residual stream.

    Without `rounding`, neither the activations nor the KV cache is rounded, so only the weights differ from
    the float model's. `peak` is the largest magnitude of any activation so far, and `peak_module` made it.
    """

    def __init__(
        self,
        model: NativeModel,
        sequences: Sequence[list[int]],
        *,
        device: torch.device,
        rounding: InputRounding | None,
    ) -> None:
        self.model = model
        self.config = model.config
        self.device = device
        self.rounding = rounding
        self.backend = Backend(device, torch.float32, own_kernels=False)
        self.lengths = [len(sequence) for sequence in sequences]
        self.peak = 0.0
        self.peak_module = EMBEDDING
        self.stream = self._embed(torch.tensor([token for sequence in sequences for token in sequence]))

    def branches(self) -> Iterator[None]:
        """Move the stream through one residual branch at each step."""
        ropes = RopeTables(self.config, max(self.lengths), self.device)
        for branch in all_branches(self.config):
            self._run_branch(branch, ropes)
            memory.release()
            yield

    def logits(self) -> Iterator[Tensor]:
        """Yield every token's logits for one slice of the vocabulary after another."""
        norm = LoadedNorm(stream_norm(self.config, FINAL_NORM), self.model.checkpoint, self.backend)
        normed = self._watch(FINAL_NORM, norm(self.stream))
        for part in self._partial_products(HEAD, normed):
            self._watch(HEAD, part)
            yield reference.rescale(part, self.config.logit_scale, self.config.logit_softcap)

    def _embed(self, ids: Tensor) -> Tensor:
        rows = torch.empty(len(ids), self.config.hidden)
        start = 0
        for chunk in self._chunks(EMBEDDING):
            inside = (ids >= start) & (ids < start + chunk.shape[0])
            if inside.any():
                rows[inside] = dense(chunk[ids[inside] - start])
            start += chunk.shape[0]
        return self._watch(EMBEDDING, rows.to(self.device) * self.config.embedding_scale)

    def _run_branch(self, branch: Branch, ropes: RopeTables) -> None:
        checkpoint = self.model.checkpoint
        names = list(branch.small_tensors())
        if self.rounding and checkpoint.fp8_cache:
            names += branch.mixer.cache_scale_names()
        loaded = LoadedBranch(branch, {name: checkpoint[name] for name in names}, self.backend, ropes)
        step = ropes.whole_sequences(self.lengths)
        mixed = loaded.mix(self.stream, step, state=loaded.passing_state(step), linear=self._linear)
        update = loaded.update_from(mixed)
        if branch.post_norm:
            self._watch(branch.post_norm.name, update)
        last_linear = branch.groups[-1].linears[-1]
        self.stream = self._watch(last_linear.name, self.stream + update)

    def _linear(self, group: InputGroup, x: Tensor) -> Tensor:
        """Return the outputs of a group's linears, side by side."""
        self._watch(group.producer if group.producer_is_norm else group.linears[0].name, x)
        outputs = x.new_empty(len(x), sum(group.rows_by_module.values()))
        for module, output in group.split(outputs).items():
            start = 0
            for part in self._partial_products(module, x):
                output[:, start : start + part.shape[1]] = part
                start += part.shape[1]
            if group.bias:
                output += dense(self.model.checkpoint[f"{module}.bias"]).to(self.device)
            self._watch(module, output)
        return outputs

    def _partial_products(self, module: str, x: Tensor) -> Iterator[Tensor]:
        """Yield `x` times a few rows of the module's weight at a time."""
        for index, chunk in enumerate(self._chunks(module)):
            if index == 0 and self.rounding and isinstance(chunk, QuantizedWeight):
                x = self.rounding(module, x, chunk)
            for start in range(0, chunk.shape[0], ROWS_AT_ONCE):
                yield x @ dense(chunk[start : start + ROWS_AT_ONCE].to(self.device)).T

    def _chunks(self, module: str) -> Iterator[Weight]:
        return self.model.checkpoint.chunks(self.model.stored_name(f"{module}.weight"))

    def _watch(self, module: str, activations: Tensor) -> Tensor:
        peak = float(torch.linalg.vector_norm(activations, torch.inf))
        if peak > self.peak:
            self.peak = peak
            self.peak_module = module
        return activations
