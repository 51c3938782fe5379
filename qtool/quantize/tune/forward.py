"""A whole model's logits for one sequence, through which gradients can flow.

Either kind of model takes its weights and products from a `ForwardPass`, which is the teacher or the student.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from qtool.kernels import Backend
from qtool.models.config import EMBEDDING, HEAD
from qtool.models.layers import LoadedBranch, LoadedNorm
from qtool.models.linears import InputGroup
from qtool.models.mixers import Mixer
from qtool.models.native import NativeModel
from qtool.models.pretrained import Pretrained
from qtool.models.rope import RopeTables
from qtool.models.structure import all_branches, stream_norm
from qtool.models.transformers.forward_pass import ForwardPass

Forward = Callable[[ForwardPass, list[int]], Tensor]
"""Maps weights and token ids to float32 logits [tokens, vocabulary]."""


def forward_of(model: Pretrained, *, longest: int, device: torch.device) -> Forward:
    """Return the model's forward, for sequences of up to `longest` tokens."""
    if isinstance(model, NativeModel):
        return _NativeForward(model, longest=longest, device=device)

    # These modules import transformers, which qtool's own families do without.
    from qtool.models.transformers import building
    from qtool.models.transformers.model import TransformersModel

    assert isinstance(model, TransformersModel)
    skeleton = model.skeleton(device)

    def forward(weights: ForwardPass, ids: list[int]) -> Tensor:
        with building.refusing(f"tune this {model.family} model"):
            logits = skeleton.run(torch.tensor([ids]), weights, with_gradients=torch.is_grad_enabled())
        assert logits is not None
        return logits[0]

    return forward


class _NativeForward:
    def __init__(self, model: NativeModel, *, longest: int, device: torch.device) -> None:
        self.config = model.config
        self.device = device
        self.branches = all_branches(self.config)
        self.final_norm = stream_norm(self.config, self.config.final_norm)
        self.backend = Backend(device, torch.float32, own_kernels=False)
        self.ropes = RopeTables(self.config, longest, device)

    def __call__(self, weights: ForwardPass, ids: list[int]) -> Tensor:
        config = self.config
        step = self.ropes.whole_sequences([len(ids)])
        embedded = weights.rows(f"{EMBEDDING}.weight", torch.tensor(ids, device=self.device))
        x = embedded * config.embedding_scale
        for branch in self.branches:
            small_tensors = {name: weights.tensor(name) for name in branch.small_tensors()}
            loaded = LoadedBranch(branch, small_tensors, self.backend, self.ropes)
            linear = partial(_product, weights, branch.mixer)
            x = x + loaded.update_from(loaded.mix(x, step, state=loaded.passing_state(step), linear=linear))

        norm_tensors = {name: weights.tensor(name) for name in self.final_norm.tensors()}
        normed = LoadedNorm(self.final_norm, norm_tensors, self.backend)(x)
        logits = weights.linear(f"{HEAD}.weight", normed)
        if config.logit_scale == 1 and not config.logit_softcap:
            return logits
        return self.backend.ops.rescale(logits, config.logit_scale, config.logit_softcap)


def _product(weights: ForwardPass, mixer: Mixer, group: InputGroup, x: Tensor) -> Tensor:
    outputs = {}
    for module in group.rows_by_module:
        output = weights.linear(f"{module}.weight", x)
        outputs[module] = output + weights.tensor(f"{module}.bias") if group.bias else output
    parts = [
        outputs[module] if rows is None else outputs[module][:, rows]
        for module, rows in mixer.product_rows(group)
    ]
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)
