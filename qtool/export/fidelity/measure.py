"""The KL divergence of a model from its original on the held-out text, in flat memory."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from qtool.export.fidelity import held_out
from qtool.export.fidelity.measured_pass import HEAD_PRODUCTS_AT_ONCE, MeasuredPass
from qtool.export.fidelity.native_pass import NativePass
from qtool.export.fidelity.rounding import InputRounding
from qtool.models.native import NativeModel
from qtool.models.outline import Outline
from qtool.models.pretrained import Pretrained
from qtool.spec import Scheme
from qtool.system.progress import Progress

_MOST_TOKENS = held_out.PASSAGES * held_out.PASSAGE_TOKENS
_READING_SECONDS_PER_WEIGHT = 6e-9


@dataclass(frozen=True)
class Measurement:
    """What one pass found. Each KL is a mean over `tokens` predictions, in nats."""

    tokens: int
    kl: float | None  # It is None where the original is not at hand.
    top1_agreement: float | None
    weights_kl: float | None  # This is the KL if neither activations nor the cache were rounded.
    rounding_kl: float | None  # This is what rounding the activations and the cache adds.
    finite: bool
    peak: float  # This is the largest activation, and `peak_module` is where it was found.
    peak_module: str


class _Slice(NamedTuple):
    """What one slice of the vocabulary adds, for each token. `a` and `b` are the two models' logits in it."""

    expectation: Tensor  # This is the mean of a - b under softmax(a).
    log_sum_a: Tensor
    log_sum_b: Tensor
    top_a: Tensor
    top_b: Tensor
    same_top: Tensor  # This is 1 where both have their largest logit at the same token.


class Divergence:
    """KL(p || q) for each token, gathered over slices of the vocabulary.

    With logits a and b, KL = E_p[a - b] - logsumexp(a) + logsumexp(b). The expectation is a mean of those
    within the slices, weighted by each slice's share of p.
    """

    def __init__(self) -> None:
        self._slices: dict[int, list[Tensor]] = defaultdict(list)

    def add(self, a: Tensor, b: Tensor, first_token: int = 0) -> None:
        """Take both models' logits, each [tokens, rows], for the next slice of one run of tokens."""
        expectation = (a.softmax(-1) * (a - b)).sum(-1)
        top_a, place_a = a.max(-1)
        top_b, place_b = b.max(-1)
        summary = _Slice(
            expectation=expectation,
            log_sum_a=a.logsumexp(-1),
            log_sum_b=b.logsumexp(-1),
            top_a=top_a,
            top_b=top_b,
            same_top=(place_a == place_b).float(),
        )
        self._slices[first_token].append(torch.stack(summary).cpu())

    def kl(self) -> float:
        slices = self._gathered()
        log_sum_a = slices.log_sum_a.double()
        log_sum_b = slices.log_sum_b.double()
        per_token = (log_sum_a.softmax(-1) * slices.expectation.double()).sum(-1)
        per_token += log_sum_b.logsumexp(-1) - log_sum_a.logsumexp(-1)
        return float(per_token.mean().clamp(min=0))

    def top1_agreement(self) -> float:
        slices = self._gathered()
        best_slice = slices.top_a.argmax(-1, keepdim=True)
        same_slice = best_slice == slices.top_b.argmax(-1, keepdim=True)
        return float((same_slice * slices.same_top.gather(-1, best_slice)).mean())

    def _gathered(self) -> _Slice:
        """Return all the slices as one, whose fields are [tokens, slices]."""
        runs = [torch.stack(slices, -1) for slices in self._slices.values()]
        return _Slice(*torch.cat(runs, 1))


@torch.inference_mode()
def measure(
    model: Pretrained,
    original: Pretrained | None,
    *,
    rounding: InputRounding | None,
    device: torch.device,
    progress: Progress,
) -> Measurement:
    """Run the held-out text through `model`, with `rounding` on its inputs, and through its original.

    If `model` is a native view, its original may be on transformers' modules. The KL then also shows any way
    in which qtool's decoder strays from those.
    """
    sequences = held_out.sequences(model)
    whole_rows = original is not None and not isinstance(original, NativeModel)
    pass_of = partial(_pass_of, sequences=sequences, device=device, whole_rows=whole_rows)
    output = pass_of(model, rounding=rounding)
    passes = {"output": output}
    pairs = {}  # Each KL is between a pass that is the reference and one that is judged.
    if original:
        # Its weights are not narrowed to the output's dtype, so that what this loses is measured too.
        exact = original.at_dtype(torch.float32)
        passes["original"] = pass_of(exact, rounding=None)
        pairs["whole"] = ("original", "output")
    if rounding:
        passes["unrounded"] = pass_of(model, rounding=None)
        pairs["rounding"] = ("unrounded", "output")
    if original and rounding:
        pairs["weights"] = ("original", "unrounded")

    steps = sum(each.steps for each in passes.values())
    steps_done = count(1)
    progress("Measuring", 0, steps)
    for each in passes.values():
        each.run_blocks(lambda: progress("Measuring", next(steps_done), steps))

    divergences = {name: Divergence() for name in pairs}
    finite = True
    for parts in zip(*(each.logits() for each in passes.values()), strict=True):
        logits = {name: part.values for name, part in zip(passes, parts, strict=True)}
        finite = finite and bool(logits["output"].isfinite().all())
        for name, (expected, found) in pairs.items():
            divergences[name].add(logits[expected], logits[found], parts[0].first_token)

    kls = {name: divergence.kl() for name, divergence in divergences.items()}
    return Measurement(
        tokens=sum(map(len, sequences)),
        kl=kls.get("whole"),
        top1_agreement=divergences["whole"].top1_agreement() if original else None,
        weights_kl=kls.get("weights"),
        rounding_kl=kls.get("rounding"),
        finite=finite,
        peak=output.peak,
        peak_module=output.peak_module,
    )


def _pass_of(
    model: Pretrained,
    sequences: Sequence[list[int]],
    *,
    device: torch.device,
    rounding: InputRounding | None,
    whole_rows: bool,
) -> MeasuredPass:
    if isinstance(model, NativeModel):
        return NativePass(model, sequences, device=device, rounding=rounding, whole_rows=whole_rows)
    # These modules import transformers, which qtool's own families do without.
    from qtool.export.fidelity.transformers_pass import TransformersPass
    from qtool.models.transformers.model import TransformersModel

    assert isinstance(model, TransformersModel)
    return TransformersPass(model, sequences, device=device, rounding=rounding)


def memory_needed(outline: Outline, schemes: Mapping[str, Scheme], *, on_transformers: bool) -> int:
    """Estimate the peak bytes. A quantized matrix is unpacked whole, and a float one is read in chunks."""
    shapes = outline.matrix_shapes
    # Unpacking takes two bytes a weight, and a chunk of floats about ten, with its float32 copies.
    unpacked = max((2 * math.prod(shapes[module]) for module in schemes), default=0)
    chunks = 10 * min(max(map(math.prod, shapes.values())), 1 << 24)
    widest_input = max(group.width for group in outline.groups)
    activations = 4 * _MOST_TOKENS * (3 * widest_input + 6 * outline.hidden)
    if not on_transformers:
        return unpacked + chunks + activations
    passes = 3 if any(scheme.activations for scheme in schemes.values()) else 2
    head_products = 4 * passes * min(_MOST_TOKENS * outline.vocab_size, HEAD_PRODUCTS_AT_ONCE)
    # transformers' modules make more copies than qtool's decoder, and the blocks are done before the head.
    return unpacked + chunks + max(2 * activations, head_products)


def seconds_needed(outline: Outline, device: torch.device) -> float:
    """Estimate the time of two passes, each of which reads every weight and multiplies the text by it."""
    weights = sum(map(math.prod, outline.matrix_shapes.values()))
    operations_per_second = 4e10 * torch.get_num_threads() if device.type == "cpu" else 1e13
    operations_per_weight = 4 * _MOST_TOKENS  # Each pass does a multiply and an add for each token.
    return weights * (operations_per_weight / operations_per_second + _READING_SECONDS_PER_WEIGHT)
