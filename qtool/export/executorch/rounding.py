"""Which linears get their input in two parts.

XNNPACK rounds each token's input to int8 on one scale, so a few large channels leave the others almost no
bits. That can ruin a model. Such an input is split into what lies within SPAN times its mean magnitude, and
the rest. Each part is rounded on its own scale and goes through the same weights, and the products are added.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from qtool.export.verify.reference import divergence
from qtool.models.decoder import Decoder, backend_for
from qtool.models.layers import Branch, PackedLinear
from qtool.models.pretrained import Pretrained
from qtool.numerics.activations import round_activations
from qtool.quantize.calibration.selection import CORPUS
from qtool.runtime.sampling import not_finite

SPAN = 4.0
ENOUGH = 0.1  # of KL, which is about what int4 weights add
_SEQUENCES, _LENGTH = 8, 16  # many and short, since a text's first token has the largest channels


@dataclass(frozen=True)
class Choice:
    split: frozenset[str]  # by their names in the decoder
    kl: float  # which the rounding adds to that of the weights, on the probe
    kl_unsplit: float


def rounded(x: Tensor, split: bool) -> Tensor:
    if not split:
        return round_activations(x, "int8-asym")
    bound = SPAN * x.abs().mean(-1, keepdim=True)
    return rounded(near := x.clamp(-bound, bound), False) + rounded(x - near, False)


class Simulation:
    """Makes a decoder's quantized linears round as XNNPACK does."""

    def __init__(self, decoder: Decoder, split: frozenset[str] = frozenset()) -> None:
        self.names = {
            each: name
            for name, each in decoder.named_modules()
            if isinstance(each, PackedLinear) and each.packed.scheme and name != "embedding"
        }
        self.rounding, self.split = set(self.names.values()), split
        for matrix in self.names:
            scheme = matrix.packed.scheme
            matrix.packed.scheme = scheme and scheme.model_copy(update={"activations": None})
            matrix.register_forward_pre_hook(self._round)

    def _round(self, matrix: PackedLinear, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        name = self.names[matrix]
        return (rounded(inputs[0], name in self.split), *inputs[1:]) if name in self.rounding else inputs


def _probe(model: Pretrained, length: int) -> list[Tensor]:
    tokenizer, files = model.tokenizer, sorted(CORPUS.glob("*.jsonl"))
    rows = zip(*(file.read_text(encoding="utf-8").splitlines() for file in files), strict=False)
    texts = [text for each in rows for row in each if (text := json.loads(row).get("text"))][:_SEQUENCES]
    found = [tokenizer.encode(text[:400]) for text in texts]
    if tokenizer.chat_template:
        found[0] = tokenizer.encode_chat([{"role": "user", "content": texts[0][:400]}])
    return [torch.tensor([[i for i in ids if i < model.config.vocab_size][:length] or [0]]) for ids in found]


def _harm(decoder: Decoder, simulation: Simulation, probe: list[Tensor]) -> Iterator[tuple[float, set[str]]]:
    """For each input group: how far its rounding alone moves a token's stream, and its linears."""
    streams, branches = [decoder.embed(ids) for ids in probe], cast(list[Branch], decoder.branches)
    tables = decoder.rope.split(decoder.capacity)

    def through(branch: Branch, rounding: set[str]) -> list[Tensor]:
        simulation.rounding = rounding
        return [branch(x, torch.arange(len(x)), tables[branch.table]) for x in streams]

    for branch in branches:
        exact = through(branch, set())
        for group in (branch.in_proj, branch.out_proj):
            if names := {simulation.names[each] for each in group.modules() if each in simulation.names}:
                yield _worst(torch.cat(through(branch, names)), torch.cat(exact)), names
        streams = exact
    if decoder.head in simulation.names:
        simulation.rounding = set()
        logits = decoder.logits(torch.cat(streams))
        simulation.rounding = {simulation.names[decoder.head]}
        yield _worst(decoder.logits(torch.cat(streams)), logits), simulation.rounding


def _worst(found: Tensor, exact: Tensor) -> float:
    return float(((found - exact).norm(dim=-1) / exact.norm(dim=-1).clamp(min=1e-20)).max())


_choices: WeakKeyDictionary[Pretrained, Choice] = WeakKeyDictionary()


def choose(model: Pretrained) -> Choice:
    """Return the inputs to split. The KL check and the export both ask, and the search runs once."""
    if model not in _choices:
        _choices[model] = _search(model)
    return _choices[model]


@torch.no_grad()
def _search(model: Pretrained) -> Choice:
    """Split the most harmful groups, in doubling numbers, until the rounding adds little enough."""
    if not model.schemes:
        return Choice(frozenset(), 0.0, 0.0)
    probe = _probe(model, min(_LENGTH, model.config.max_positions))
    decoder = Decoder(model, backend_for(model, torch.device("cpu")), _LENGTH)
    simulation = Simulation(decoder)
    every = set(simulation.names.values())

    def predictions(rounding: set[str], split: frozenset[str]) -> Tensor:
        simulation.rounding, simulation.split = rounding, split
        hidden = torch.cat([decoder.hidden(ids, torch.arange(ids.shape[1])) for ids in probe])
        return decoder.logits(hidden)

    exact = predictions(set(), frozenset())

    def kl(split: frozenset[str]) -> float:
        return divergence(exact, predictions(every, split))

    split, count = frozenset[str](), 1
    if not math.isfinite(left := (unsplit := kl(split))):
        raise not_finite()
    if unsplit > ENOUGH:
        ranked = [names for _, names in sorted(_harm(decoder, simulation, probe), key=lambda each: -each[0])]
        while left > ENOUGH and split != every:
            split = frozenset().union(*ranked[:count])
            left, count = kl(split), 2 * count
    return Choice(split, left, unsplit)
