"""The measured pass of a model that qtool's own decoder has."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from qtool.export.fidelity.measured_pass import LogitsPart, MeasuredPass
from qtool.export.fidelity.rounding import InputRounding
from qtool.kernels import Backend, reference
from qtool.models.branch import Branch
from qtool.models.config import EMBEDDING, FINAL_NORM, HEAD
from qtool.models.layers import LoadedBranch, LoadedNorm
from qtool.models.linears import InputGroup
from qtool.models.native import NativeModel
from qtool.models.rope import RopeTables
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
    ) -> None:
        super().__init__(device, rounding)
        self.model = model
        self.config = model.config
        self.steps = len(all_branches(self.config))
        self.backend = Backend(device, torch.float32, own_kernels=False)
        self.lengths = [len(sequence) for sequence in sequences]
        self.stream = self._embed(torch.tensor([token for sequence in sequences for token in sequence]))

    def run_blocks(self, step_done: Callable[[], None]) -> None:
        ropes = RopeTables(self.config, max(self.lengths), self.device)
        for branch in all_branches(self.config):
            self._run_branch(branch, ropes)
            memory.release()
            step_done()

    def logits(self) -> Iterator[LogitsPart]:
        norm = LoadedNorm(stream_norm(self.config, FINAL_NORM), self.model.checkpoint, self.backend)
        normed = self.watch(FINAL_NORM, norm(self.stream))
        for part in self.partial_products(HEAD, normed, self._chunks(HEAD)):
            self.watch(HEAD, part)
            yield LogitsPart(0, reference.rescale(part, self.config.logit_scale, self.config.logit_softcap))

    def _embed(self, ids: Tensor) -> Tensor:
        rows = torch.empty(len(ids), self.config.hidden)
        start = 0
        for chunk in self._chunks(EMBEDDING):
            inside = (ids >= start) & (ids < start + chunk.shape[0])
            if inside.any():
                rows[inside] = dense(chunk[ids[inside] - start])
            start += chunk.shape[0]
        return self.watch(EMBEDDING, rows.to(self.device) * self.config.embedding_scale)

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
            self.watch(branch.post_norm.name, update)
        last_linear = branch.groups[-1].linears[-1]
        self.stream = self.watch(last_linear.name, self.stream + update)

    def _linear(self, group: InputGroup, x: Tensor) -> Tensor:
        """Return the outputs of a group's linears, side by side."""
        self.watch(group.producer if group.producer_is_norm else group.linears[0].name, x)
        outputs = x.new_empty(len(x), sum(group.rows_by_module.values()))
        for module, output in group.split(outputs).items():
            self.multiply(module, x, self._chunks(module), out=output)
            if group.bias:
                output += dense(self.model.checkpoint[f"{module}.bias"]).to(self.device)
            self.watch(module, output)
        return outputs

    def _chunks(self, module: str) -> Iterator[Weight]:
        return self.model.checkpoint.chunks(self.model.stored_name(f"{module}.weight"))
