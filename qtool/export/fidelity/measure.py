"""The KL divergence of a model from its original on the held-out text, in flat memory."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from qtool.export.fidelity import held_out
from qtool.export.fidelity.forward import StreamingForward
from qtool.export.fidelity.rounding import InputRounding
from qtool.models.config import DecoderConfig
from qtool.models.layout import branch_layouts, matrix_shapes
from qtool.models.pretrained import Pretrained
from qtool.spec import Scheme
from qtool.system.progress import Progress, counted

_MOST_TOKENS = held_out.PASSAGES * held_out.PASSAGE_TOKENS


@dataclass(frozen=True)
class Measurement:
    """What one pass found. Each KL is a mean over `tokens` predictions, in nats."""

    tokens: int
    kl: float | None  # It is None where the original is not at hand.
    top1_agreement: float | None
    weights_kl: float | None  # The KL from the original if neither activations nor the cache were rounded.
    rounding_kl: float | None  # What rounding the activations and the cache adds to the weights' error.
    finite: bool
    peak: float
    peak_module: str


class Divergence:
    """KL(p || q) for each token, gathered over slices of the vocabulary.

    With logits a and b, KL = E_p[a - b] - logsumexp(a) + logsumexp(b). The expectation is a mean of those
    within the slices, weighted by each slice's share of p.
    """

    def __init__(self) -> None:
        self._slices: list[Tensor] = []

    def add(self, a: Tensor, b: Tensor) -> None:
        """Take the next slice of both models' logits, each [tokens, rows]."""
        expectation = (a.softmax(-1) * (a - b)).sum(-1)
        top_a, place_a = a.max(-1)
        top_b, place_b = b.max(-1)
        summary = [expectation, a.logsumexp(-1), b.logsumexp(-1), top_a, top_b, (place_a == place_b).float()]
        self._slices.append(torch.stack(summary).cpu())

    def kl(self) -> float:
        expectation, log_sum_a, log_sum_b = torch.stack(self._slices, -1)[:3].double()
        per_token = (log_sum_a.softmax(-1) * expectation).sum(-1)
        per_token += log_sum_b.logsumexp(-1) - log_sum_a.logsumexp(-1)
        return float(per_token.mean().clamp(min=0))

    def top1_agreement(self) -> float:
        top_a, top_b, same_place = torch.stack(self._slices, -1)[3:]
        best_slice = top_a.argmax(-1, keepdim=True)
        same_slice = best_slice == top_b.argmax(-1, keepdim=True)
        return float((same_slice * same_place.gather(-1, best_slice)).mean())


@torch.inference_mode()
def measure(
    model: Pretrained,
    original: Pretrained | None,
    *,
    rounding: InputRounding | None,
    device: torch.device,
    progress: Progress,
) -> Measurement:
    """Run the held-out text through `model`, with `rounding` on its inputs, and through its original."""
    sequences = held_out.sequences(model)
    output = StreamingForward(model, sequences, device=device, rounding=rounding)
    passes = {"output": output}
    pairs = {}  # For each KL, the names of the pass that is the reference and of the one that is judged.
    if original:
        # Its weights are not narrowed to the output's dtype, so that what this loses is measured too.
        exact = original.at_dtype(torch.float32)
        passes["original"] = StreamingForward(exact, sequences, device=device, rounding=None)
        pairs["whole"] = ("original", "output")
    if rounding:
        passes["unrounded"] = StreamingForward(model, sequences, device=device, rounding=None)
        pairs["rounding"] = ("unrounded", "output")
    if original and rounding:
        pairs["weights"] = ("original", "unrounded")

    steps = [each.branches() for each in passes.values()]
    for _ in counted(progress, "Measuring", branch_layouts(model.config)):
        for step in steps:
            next(step)

    divergences = {name: Divergence() for name in pairs}
    finite = True
    for slices in zip(*(each.logits() for each in passes.values()), strict=True):
        logits = dict(zip(passes, slices, strict=True))
        finite = finite and bool(logits["output"].isfinite().all())
        for name, (expected, found) in pairs.items():
            divergences[name].add(logits[expected], logits[found])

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


def memory_needed(config: DecoderConfig, schemes: Mapping[str, Scheme]) -> int:
    """Estimate the peak bytes. A quantized matrix is unpacked whole, and a float one is read in chunks."""
    shapes = matrix_shapes(config)
    unpacked = max((2 * math.prod(shapes[module]) for module in schemes), default=0)
    chunks = 10 * min(max(map(math.prod, shapes.values())), 1 << 24)
    activations = 4 * _MOST_TOKENS * (3 * config.intermediate + 6 * config.hidden)
    return unpacked + chunks + activations


def seconds_needed(config: DecoderConfig, device: torch.device) -> float:
    """Estimate the time of two passes, each of which reads every weight and multiplies the text by it."""
    weights = sum(map(math.prod, matrix_shapes(config).values()))
    operations_per_second = 4e10 * torch.get_num_threads() if device.type == "cpu" else 1e13
    return weights * (4 * _MOST_TOKENS / operations_per_second + 6e-9)
