"""A float32 forward pass that holds only some rows of one matrix at a time, and watches the activations."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from qtool.export.fidelity.rounding import InputRounding
from qtool.kernels import Backend, reference
from qtool.models.config import EMBEDDING, FINAL_NORM, HEAD
from qtool.models.layers import kv_scale_names, mixer, read_norm
from qtool.models.layout import BranchLayout, InputGroup, branch_layouts
from qtool.models.pretrained import Pretrained
from qtool.models.rope import SequenceRopes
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
        model: Pretrained,
        sequences: Sequence[list[int]],
        *,
        device: torch.device,
        rounding: InputRounding | None,
    ) -> None:
        self.model = model
        self.config = model.config
        self.device = device
        self.rounding = rounding
        self.backend = Backend(device, torch.float32, fused=False)
        self.lengths = [len(sequence) for sequence in sequences]
        self.peak = 0.0
        self.peak_module = EMBEDDING
        self.stream = self._embed(torch.tensor([token for sequence in sequences for token in sequence]))

    def branches(self) -> Iterator[None]:
        """Move the stream through one residual branch at each step."""
        ropes = SequenceRopes(self.config, max(self.lengths), self.device)
        for layout in branch_layouts(self.config):
            self._run_branch(layout, ropes)
            memory.release()
            yield

    def logits(self) -> Iterator[Tensor]:
        """Yield every token's logits for one slice of the vocabulary after another."""
        normed = self._norm(FINAL_NORM, self.stream)
        for part in self._partial_products(HEAD, normed):
            self._watch(HEAD, part)
            yield reference.rescale(part, self.config.logit_gain, self.config.logit_cap)

    def _embed(self, ids: Tensor) -> Tensor:
        rows = torch.empty(len(ids), self.config.hidden)
        start = 0
        for chunk in self._chunks(EMBEDDING):
            inside = (ids >= start) & (ids < start + chunk.shape[0])
            if inside.any():
                rows[inside] = dense(chunk[ids[inside] - start])
            start += chunk.shape[0]
        return self._watch(EMBEDDING, rows.to(self.device) * self.config.embedding_gain)

    def _run_branch(self, layout: BranchLayout, ropes: SequenceRopes) -> None:
        projected = self._project(layout.in_proj, self._norm(layout.norm, self.stream))
        mix = mixer(self.config, layout, self._mixer_weights(layout), self.backend, max(self.lengths))
        mixed = [
            mix(rows, torch.arange(len(rows), device=self.device), ropes.table(layout.rope, len(rows)))
            for rows in projected.split(self.lengths)
        ]
        del projected
        [last_module] = layout.out_proj.rows
        update = self._project(layout.out_proj, self._watch(last_module, torch.cat(mixed)))
        if layout.post_norm:
            update = self._norm(layout.post_norm, update)
        self.stream = self._watch(last_module, self.stream + update)

    def _mixer_weights(self, layout: BranchLayout) -> dict[str, Weight]:
        checkpoint = self.model.checkpoint
        names = [f"{norm}.weight" for norm in layout.head_norms]
        if self.rounding and checkpoint.kv_cache and layout.mixer == "attention":
            names += kv_scale_names(layout)
        return {name: checkpoint[name] for name in names}

    def _norm(self, module: str, x: Tensor) -> Tensor:
        return self._watch(module, read_norm(self.config, module, self.model.checkpoint, self.backend)(x))

    def _project(self, group: InputGroup, x: Tensor) -> Tensor:
        """Return the outputs of a group's linears, side by side."""
        outputs = x.new_empty(len(x), sum(group.rows.values()))
        for module, output in zip(group.rows, outputs.split(list(group.rows.values()), 1), strict=True):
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
