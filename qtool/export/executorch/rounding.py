"""Chooses the linears of a .pte that get their input in two parts.

XNNPACK rounds each token's input to int8 on one scale, so a few large channels leave the others almost no
bits. That can ruin a model. Such an input is split into what lies within SPAN times its mean magnitude, and
the rest. Each part is rounded on its own scale and goes through the same weights, and the products are added.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from qtool.export.verify.plain_torch import divergence
from qtool.models.decoder import Decoder, backend_for
from qtool.models.layers import PackedBranch
from qtool.models.native import NativeModel
from qtool.models.packed_linear import PackedLinear
from qtool.models.step import Span, Step
from qtool.numerics.activations import round_activations
from qtool.quantize.calibration.selection import CORPUS
from qtool.runtime.sampling import not_finite

SPAN = 4.0
ENOUGH = 0.1  # Rounding may add this much KL, which is about what int4 weights add.
# The probe's texts are many and short, since a text's first token has the largest channels.
_PROBE_TEXTS = 8
_PROBE_TOKENS = 16
_PROBE_CHARACTERS = 400
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Choice:
    split: frozenset[str]
    """The linears whose input is split, by their names in the decoder."""
    kl: float
    """The KL that rounding the inputs adds to that of the weights, on the probe."""
    kl_unsplit: float


def rounded(x: Tensor, split: bool) -> Tensor:
    """Return x as XNNPACK rounds it, whole or in two parts."""
    if not split:
        return round_activations(x, "int8-asym")
    bound = SPAN * x.abs().mean(-1, keepdim=True)
    inliers = x.clamp(-bound, bound)
    return rounded(inliers, split=False) + rounded(x - inliers, split=False)


class Simulation:
    """Makes a decoder's quantized linears round their inputs as XNNPACK does, and not as their schemes say.

    Only the linears that `rounding` names do so, and those that `split` names do so in two parts.
    """

    def __init__(self, decoder: Decoder, split: frozenset[str] = frozenset()) -> None:
        self.names = {
            module: name
            for name, module in decoder.named_modules()
            if isinstance(module, PackedLinear) and module.packed.scheme and name != "embedding"
        }
        self.rounding = set(self.names.values())
        self.split = split
        for linear in self.names:
            assert linear.packed.scheme
            linear.packed.scheme = linear.packed.scheme.model_copy(update={"activations": None})
            linear.register_forward_pre_hook(self._round)

    def _round(self, linear: PackedLinear, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        name = self.names[linear]
        if name not in self.rounding:
            return inputs
        return rounded(inputs[0], split=name in self.split), *inputs[1:]


def _probe(model: NativeModel) -> list[Step]:
    """Return a step for each of a few texts, which the files of the shipped corpus give in turn.

    Each has a slot of its own, since a block may read the keys that an earlier one has left there.
    """
    files = [file.read_text(encoding="utf-8").splitlines() for file in sorted(CORPUS.glob("*.jsonl"))]
    rows = [json.loads(line) for lines in zip(*files, strict=False) for line in lines]
    texts = [row["text"][:_PROBE_CHARACTERS] for row in rows if row.get("text")][:_PROBE_TEXTS]
    sequences = [model.tokenizer.encode(text) for text in texts]
    if model.tokenizer.chat_template:
        sequences[0] = model.tokenizer.encode_chat([{"role": "user", "content": texts[0]}])
    length = min(_PROBE_TOKENS, model.config.max_positions)
    steps = []
    for slot, sequence in enumerate(sequences):
        ids = [token for token in sequence if token < model.config.vocab_size][:length]
        steps.append(Step.of([Span(slot, ids=ids or [0])], _CPU))
    return steps


class _Search:
    """Measures what XNNPACK's rounding does to one model on the probe."""

    def __init__(self, model: NativeModel) -> None:
        self.steps = _probe(model)
        self.decoder = Decoder(model, backend_for(model, _CPU, rings=False), _PROBE_TOKENS)
        self.cache = self.decoder.new_cache(slots=len(self.steps))
        self.simulation = Simulation(self.decoder)
        self.linears = set(self.simulation.names.values())
        self.exact_logits = self._logits(rounding=set(), split=frozenset())

    def kl(self, split: frozenset[str]) -> float:
        return divergence(self.exact_logits, self._logits(rounding=self.linears, split=split))

    def _logits(self, rounding: set[str], split: frozenset[str]) -> Tensor:
        self.simulation.rounding = rounding
        self.simulation.split = split
        self.cache.clear()
        return self.decoder.logits(torch.cat([self.decoder.hidden(step, self.cache) for step in self.steps]))

    def ranked_groups(self) -> list[set[str]]:
        """Return the quantized linears of each input group, from the most harmful group to the least."""
        self.simulation.split = frozenset()
        return [names for _, names in sorted(self._harms(), key=lambda pair: -pair[0])]

    def _harms(self) -> Iterator[tuple[float, set[str]]]:
        """For each input group, yield how far its rounding alone moves a token's stream, and its linears."""
        names_of = self.simulation.names
        calls = self._branch_calls()

        def run(branch: PackedBranch, rounding: set[str]) -> Tensor:
            self.simulation.rounding = rounding
            self.cache.clear()
            return torch.cat([branch(*arguments) for arguments in calls[branch]])

        for branch in self.decoder.branches:
            exact = run(branch, rounding=set())
            for group in branch.mixer.input_groups:
                names = {names_of[module] for module in branch.product(group).modules() if module in names_of}
                if names:
                    yield _worst_error(run(branch, rounding=names), exact), names
        if self.decoder.head in names_of:
            self.simulation.rounding = {names_of[self.decoder.head]}
            logits = self.decoder.logits(exact)
            yield _worst_error(logits, self.exact_logits), self.simulation.rounding

    def _branch_calls(self) -> dict[nn.Module, list[tuple[Any, ...]]]:
        """Run the texts without rounding, and return the arguments that each branch got for each text."""
        calls: dict[nn.Module, list[tuple[Any, ...]]] = defaultdict(list)
        with ExitStack() as hooks:
            for branch in self.decoder.branches:
                hooks.enter_context(
                    branch.register_forward_pre_hook(
                        lambda module, arguments: calls[module].append(arguments)
                    )
                )
            self._logits(rounding=set(), split=frozenset())
        return calls


def _worst_error(found: Tensor, exact: Tensor) -> float:
    """Return the largest relative error of any row."""
    return float(((found - exact).norm(dim=-1) / exact.norm(dim=-1).clamp(min=1e-20)).max())


_choices: WeakKeyDictionary[NativeModel, Choice] = WeakKeyDictionary()


def choose(model: NativeModel) -> Choice:
    """Return the inputs to split. The KL check and the export both ask, and the search runs once."""
    if model not in _choices:
        _choices[model] = _choose(model)
    return _choices[model]


@torch.no_grad()
def _choose(model: NativeModel) -> Choice:
    """Split the most harmful groups, in doubling numbers, until the rounding adds little enough."""
    split = frozenset[str]()
    if not model.schemes:
        return Choice(split, kl=0.0, kl_unsplit=0.0)
    search = _Search(model)
    kl_unsplit = search.kl(split)
    if not math.isfinite(kl_unsplit):
        raise not_finite()
    kl = kl_unsplit
    ranked = search.ranked_groups() if kl > ENOUGH else []
    count = 1
    while kl > ENOUGH and split != frozenset().union(*ranked):
        split = frozenset().union(*ranked[:count])
        kl = search.kl(split)
        count *= 2
    return Choice(split, kl=kl, kl_unsplit=kl_unsplit)
