"""From logits to a token."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from qtool.errors import InputError


@dataclass(frozen=True)
class Sampling:
    """A temperature of 0 always takes the likeliest token. A top_k of 0 and a top_p of 1 cut nothing."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise InputError(f"--temperature is {self.temperature}. Give a number from 0 up.")
        if not 0 < self.top_p <= 1:
            raise InputError(f"--top-p is {self.top_p}. Give a number above 0, up to 1.")
        if self.top_k < 0:
            raise InputError(f"--top-k is {self.top_k}. Give a count, or 0 for no limit.")


def not_finite() -> InputError:
    return InputError(
        "The model's logits are not finite: its activations have left the range of its dtype. "
        "Use --dtype float32 (for an artifact, when exporting it), or bfloat16 on a GPU."
    )


class Sampler:
    def __init__(self, settings: Sampling, tokens: int) -> None:
        """Only the first `tokens` ids are drawn. An embedding may be padded with rows that have no token."""
        self.settings, self.tokens = settings, tokens
        self.generator = torch.Generator()
        if settings.seed is None:
            self.generator.seed()
        else:
            self.generator.manual_seed(settings.seed % 2**64)

    def __call__(self, logits: Tensor) -> int:
        logits, settings = logits[: self.tokens], self.settings
        best = int(logits.numpy().argmax())  # numpy's is vectorised, and it stops at a NaN
        top = float(logits[best])
        if not math.isfinite(top):
            raise not_finite()
        if settings.temperature == 0:
            return best
        ids = None
        if settings.top_k or settings.top_p < 1:
            logits, ids = logits.topk(min(settings.top_k or len(logits), len(logits)))
        running = ((logits.double() - top) / settings.temperature).exp_().cumsum_(0)
        if settings.top_p < 1:
            running = running[: int(torch.searchsorted(running, running[-1] * settings.top_p)) + 1]
        draw = torch.rand((), dtype=torch.float64, generator=self.generator) * running[-1]
        index = int(torch.searchsorted(running, draw, right=True))
        return index if ids is None else int(ids[index])
