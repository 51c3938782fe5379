"""The measured pass of a model that only transformers' modules run.

The model's own forward runs once, on all the passages as one batch, so that each weight is read once. It is
stopped at the head, since the logits of all the tokens would take gigabytes.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from qtool.export.fidelity.measured_pass import LogitsPart, MeasuredPass
from qtool.export.fidelity.rounding import InputRounding
from qtool.models.config import HEAD
from qtool.models.transformers import building
from qtool.models.transformers.forward_pass import ForwardPass, ModuleCall, Stop
from qtool.models.transformers.model import TransformersModel
from qtool.models.transformers.nested import map_tensors, tensors_in
from qtool.models.transformers.replay import Replay
from qtool.models.transformers.stored_weights import StoredWeights
from qtool.system import memory

_CPU = torch.device("cpu")
_HEAD_WEIGHT = f"{HEAD}.weight"


class TransformersPass(MeasuredPass):
    def __init__(
        self,
        model: TransformersModel,
        sequences: Sequence[list[int]],
        *,
        device: torch.device,
        rounding: InputRounding | None,
    ) -> None:
        super().__init__(device, rounding)
        self.model = model
        self.steps = len(model.probe.blocks)
        longest = max(map(len, sequences))
        # No token of a causal model sees the padding that follows it. A passage is padded with itself, so
        # that the padding's activations are ordinary where they cannot be told from the text's.
        self.ids = torch.tensor([list(islice(cycle(sequence), longest)) for sequence in sequences])
        lengths = torch.tensor([len(sequence) for sequence in sequences])
        self.is_text = (torch.arange(longest) < lengths[:, None]).to(device)
        self._head_inputs: Tensor | None = None
        self._whole_logits: Tensor | None = None

    def run_blocks(self, step_done: Callable[[], None]) -> None:
        body = _Body(self, step_done)
        with building.refusing(f"run this {self.model.family} model on a batch of texts"):
            logits = self.model.skeleton(self.device).run(self.ids, body)
        self._head_inputs = body.head_inputs
        self._whole_logits = None if logits is None else self.without_padding(logits)

    def logits(self) -> Iterator[LogitsPart]:
        if self._whole_logits is not None:
            yield LogitsPart(0, self._whole_logits)
            return
        assert self._head_inputs is not None
        read_head = partial(StoredWeights(self.model, self.device).chunks, _HEAD_WEIGHT)
        for first_token, products in self.head_rows(self.model, self._head_inputs, read_head):
            yield LogitsPart(first_token, self._logits_from(products))

    def without_padding(self, activations: Tensor) -> Tensor:
        """Return the text's rows of a tensor that has a row for each token. Any other is returned whole."""
        if activations.shape[:2] == self.is_text.shape and activations.dim() > 2:
            return activations[self.is_text]
        if activations.shape[:-1] == (self.is_text.numel(),):
            return activations[self.is_text.flatten()]
        return activations

    def _logits_from(self, products: Tensor) -> Tensor:
        """Have the model's own code add its bias to the head's products, and scale or cap them."""
        probe = self.model.probe
        ending = Replay(_Ending(self.model, products.cpu()), dict(probe.recordings), device=_CPU)
        logits = probe.skeleton.run(probe.ids, ending)
        assert logits is not None
        return logits[0].to(self.device)


class _Body(StoredWeights):
    """The pass up to the head, whose inputs it keeps."""

    model: TransformersModel

    def __init__(self, measured: TransformersPass, step_done: Callable[[], None]) -> None:
        super().__init__(measured.model, measured.device)
        self.measured = measured
        self.step_done = step_done
        self.head_inputs: Tensor | None = None
        self._blocks_left = set(self.model.probe.blocks)
        self._experts = {experts.path for experts in self.model.experts}
        # Where the logits are more than the head's one product, the model has to make them all at once.
        products = [use.name for use in self.model.probe.uses]
        self._stops_at_head = products.count(_HEAD_WEIGHT) == 1 and products[-1] == _HEAD_WEIGHT

    def linear(self, name: str, x: Tensor) -> Tensor:
        module = name.removesuffix(".weight")
        self._watch(module, x)
        if name == _HEAD_WEIGHT and self._stops_at_head:
            self.head_inputs = self.measured.without_padding(x)
            raise Stop
        products = x.new_empty(*x.shape[:-1], len(self.model.naming.blanks[name]))
        self.measured.multiply(module, x, self.chunks(name), out=products)
        self._watch(module, products)
        return products

    def call(self, call: ModuleCall) -> Any:
        output = self._run_experts(call) if call.path in self._experts else call.run()
        # A module may also return masks and scores, whose large values are not activations.
        for tensor in tensors_in(output)[:1]:
            if tensor.is_floating_point() and tensor.shape[-1:] == (self.model.outline.hidden,):
                self._watch(call.path, tensor)
        if call.path in self._blocks_left:
            self._blocks_left.remove(call.path)
            memory.release()
            self.step_done()
        return output

    def _run_experts(self, call: ModuleCall) -> Tensor:
        """Give the experts only the text's tokens, since inside them the padding could not be told apart."""
        is_text = self.measured.is_text.flatten()
        if any(len(tensor) != len(is_text) for tensor in call.tensors()):
            return call.run()
        args, kwargs = map_tensors(lambda tensor: tensor[is_text], (call.args, call.kwargs))
        of_text = replace(call, args=args, kwargs=kwargs).run()
        output = of_text.new_zeros(len(is_text), *of_text.shape[1:])
        output[is_text] = of_text
        return output

    def _watch(self, module: str, activations: Tensor) -> None:
        self.measured.watch(module, self.measured.without_padding(activations))


class _Ending(ForwardPass):
    """A pass whose head gives the products that it is handed, so that the model turns those into logits.

    What comes before the head does not matter, so it runs on the probe's weights, which cost nothing to read.
    """

    def __init__(self, model: TransformersModel, products: Tensor) -> None:
        self.model = model
        self.products = products
        self.weights: ForwardPass = model.probe.weights

    def tensor(self, name: str) -> Tensor:
        return self.weights.tensor(name)

    def rows(self, name: str, ids: Tensor) -> Tensor:
        return self.weights.rows(name, ids)

    def linear(self, name: str, x: Tensor) -> Tensor:
        if name != _HEAD_WEIGHT:
            return self.weights.linear(name, x)
        self.weights = StoredWeights(self.model, _CPU)
        return self.products[None]
