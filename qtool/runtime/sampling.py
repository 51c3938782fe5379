"""From logits to a token."""

import math
from dataclasses import dataclass

import numpy as np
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

    @classmethod
    def of(
        cls,
        temperature: float | None,
        top_k: int | None,
        top_p: float | None,
        seed: int | None,
        samples: int = 1,
    ) -> "Sampling":
        """From what the user gave: greedy, unless any of it asks for sampling."""
        if temperature is None:
            temperature = 0.0 if (top_k, top_p, seed, samples) == (None, None, None, 1) else 0.8
        return cls(temperature, top_k or 0, 1.0 if top_p is None else top_p, seed)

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
        return self.on_host(logits) if logits.is_cpu else self.on_device(logits)

    def _draw(self) -> float:
        return float(torch.rand((), dtype=torch.float64, generator=self.generator))

    def _temperature(self) -> float:
        return min(max(self.settings.temperature, 1e-30), 1e30)

    def on_device(self, logits: Tensor) -> int:
        """The same draw in torch, so that one number comes back from a GPU and it is waited for once."""
        values, settings = logits[: self.tokens], self.settings
        top, token = values.max(0)
        if settings.temperature:
            ids = None
            if settings.top_k:
                values, ids = values.topk(min(settings.top_k, len(values)))
            elif settings.top_p < 1:
                values, ids = values.sort(descending=True, stable=True)
            wide = torch.float64 if logits.is_cuda or logits.is_cpu else None  # which other GPUs may lack
            running = ((values - top) / self._temperature()).exp_().cumsum(0, dtype=wide)
            # gather, because indexing by a tensor would wait for its value.
            total = running.gather(0, _count(running < settings.top_p * running[-1]))
            token = _count((running <= self._draw() * total) & (running < total))
            token = token if ids is None else ids.gather(0, token)
        if (found := int(token.where(top.isfinite(), -1))) < 0:
            raise not_finite()
        return found

    def on_host(self, logits: Tensor) -> int:
        # numpy, because torch would wake its threads for each of these small steps.
        values, settings = logits.numpy()[: self.tokens], self.settings
        best = int(values.argmax())  # it stops at a NaN
        if not math.isfinite(top := values[best]):
            raise not_finite()
        if settings.temperature == 0:
            return best
        ids = _likeliest(values, settings.top_k) if settings.top_k else None
        with np.errstate(over="ignore"):
            below = (values if ids is None else values[ids]) - top
            weights = np.exp(below / np.float32(self._temperature()))
        if settings.top_p < 1:
            kept = _nucleus(weights, settings.top_p)
            ids, weights = kept if ids is None else ids[kept], weights[kept]
        running = weights.cumsum(dtype=np.float64)
        index = int(running.searchsorted(self._draw() * running[-1], "right"))
        return index if ids is None else int(ids[index])


def _count(holds: Tensor) -> Tensor:
    return holds.sum(0, keepdim=True)


def _at_least(values: np.ndarray, least: float) -> np.ndarray:
    """The places of such values, largest first."""
    places = np.flatnonzero(values >= least)
    return places[np.argsort(-values[places], kind="stable")]


def _likeliest(values: np.ndarray, count: int) -> np.ndarray:
    count = min(count, len(values))
    return _at_least(values, np.partition(values, -count)[-count])[:count]


def _nucleus(weights: np.ndarray, share: float) -> np.ndarray:
    """The fewest places that hold this share of the weight, largest first."""
    total = float(weights.sum(dtype=np.float64))
    # All that are lighter than this weigh too little together to be needed, so they are never sorted.
    places = _at_least(weights, (1 - share) * total / len(weights))
    return places[: weights[places].cumsum(dtype=np.float64).searchsorted(share * total) + 1]
