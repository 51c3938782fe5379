"""Choosing a token from logits: greedily, or by temperature, top-k, top-p and min-p sampling."""

import math
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from qtool.errors import InputError, option
from qtool.kernels.gpu.sampling_ops import Draw

_DEFAULT_TEMPERATURE = 0.8  # This applies where another option asks for sampling.
# Dividing float32 logits by a temperature beyond these bounds could give NaN.
_LOWEST_TEMPERATURE = 1e-30
_HIGHEST_TEMPERATURE = 1e30


@dataclass(frozen=True)
class Sampling:
    """A temperature of 0 always takes the likeliest token. The other defaults cut nothing."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int | None = None
    min_p: float = 0.0

    @classmethod
    def of(
        cls,
        temperature: float | None,
        top_k: int | None,
        top_p: float | None,
        seed: int | None,
        min_p: float | None = None,
        samples: int = 1,
    ) -> "Sampling":
        """Fill in what the user left out. The result is greedy, unless any option asks for sampling."""
        if temperature is None:
            asks_for_sampling = samples != 1 or any(each is not None for each in (top_k, top_p, min_p, seed))
            temperature = _DEFAULT_TEMPERATURE if asks_for_sampling else 0.0
        return cls(
            temperature=temperature,
            top_k=top_k or 0,
            top_p=1.0 if top_p is None else top_p,
            seed=seed,
            min_p=min_p or 0.0,
        )

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise InputError(f"{option('temperature')} is {self.temperature}. Give a number from 0 up.")
        if not 0 < self.top_p <= 1:
            raise InputError(f"{option('top_p')} is {self.top_p}. Give a number above 0, up to 1.")
        if self.top_k < 0:
            raise InputError(f"{option('top_k')} is {self.top_k}. Give a count, or 0 for no limit.")
        if not 0 <= self.min_p <= 1:
            raise InputError(f"{option('min_p')} is {self.min_p}. Give a number from 0 to 1.")


GREEDY = Sampling()


def not_finite() -> InputError:
    return InputError(
        "The model's logits are not finite: its activations have left the range of its dtype. "
        f"Use {option('dtype', 'float32')} (for an artifact, when exporting it), or bfloat16 on a GPU."
    )


class Sampler:
    """Gives each token the weight exp((logit - largest logit) / temperature), and draws one by its weight.

    The draw is the first token at which the cumulative weight passes a uniform share of the total.
    """

    def __init__(self, settings: Sampling, vocab_size: int, stop_ids: Collection[int] = ()) -> None:
        """Only the first `vocab_size` ids and the `stop_ids` are drawn.

        An embedding may have spare rows, which are no token's, and a model may stop on one of those.
        """
        self.settings = settings
        self.vocab_size = vocab_size
        self._spare_stops = sorted(stop for stop in stop_ids if stop >= vocab_size)
        self._candidates = vocab_size + len(self._spare_stops)
        self._temperature = min(max(settings.temperature, _LOWEST_TEMPERATURE), _HIGHEST_TEMPERATURE)
        self._next_uniforms: deque[float] = deque()  # These have been shown to a GPU, and not yet used.
        self._generator = torch.Generator()
        if settings.seed is None:
            self._generator.seed()
        else:
            self._generator.manual_seed(settings.seed % 2**64)

    def __call__(self, logits: Tensor) -> int:
        if not self._spare_stops:
            return self._draw(logits)
        spare_stops = [stop for stop in self._spare_stops if stop < len(logits)]
        index = self._draw(torch.cat([logits[: self.vocab_size], logits[spare_stops]]))
        return index if index < self.vocab_size else spare_stops[index - self.vocab_size]

    def planned_draw(self, vocab_size: int, ahead: int = 0) -> Draw | None:
        """Return the next draw, or a later one, for a GPU to make from `vocab_size` logits, if it can.

        This uses up no random number, so a draw that is planned and then dropped changes no token.
        """
        if any(stop < vocab_size for stop in self._spare_stops):
            return None
        candidates = min(self.vocab_size, vocab_size)
        if self.settings.temperature == 0:
            return Draw(candidates)
        while len(self._next_uniforms) <= ahead:
            self._next_uniforms.append(self._new_uniform())
        return Draw(
            candidates=candidates,
            top_k=self.settings.top_k,
            temperature=self._temperature,
            top_p=self.settings.top_p,
            min_p=self.settings.min_p,
            uniform=self._next_uniforms[ahead],
        )

    def skip(self) -> None:
        """Go past the next draw, which a GPU has made."""
        if self.settings.temperature:
            self._uniform()

    def _draw(self, logits: Tensor) -> int:
        return self.on_host(logits) if logits.is_cpu else self.on_device(logits)

    def _uniform(self) -> float:
        return self._next_uniforms.popleft() if self._next_uniforms else self._new_uniform()

    def _new_uniform(self) -> float:
        return float(torch.rand((), dtype=torch.float64, generator=self._generator))

    def on_host(self, logits: Tensor) -> int:
        """Draw with numpy, since torch would wake its threads for each of these small steps."""
        values = logits.numpy()[: self._candidates]
        best = int(values.argmax())  # If there is a NaN, this finds it.
        largest = values[best]
        if not math.isfinite(largest):
            raise not_finite()
        if self.settings.temperature == 0:
            return best

        ids = None  # None stands for all the ids in their own order.
        if self.settings.top_k:
            ids = top_k(values, self.settings.top_k)
            values = values[ids]
        with np.errstate(over="ignore"):
            weights = np.exp((values - largest) / np.float32(self._temperature))
        if self.settings.top_p < 1:
            nucleus = _nucleus(weights, self.settings.top_p)
            ids = nucleus if ids is None else ids[nucleus]
            weights = weights[nucleus]
        if self.settings.min_p:
            weights[weights < self.settings.min_p] = 0
        cumulative = weights.cumsum(dtype=np.float64)
        index = int(cumulative.searchsorted(self._uniform() * cumulative[-1], "right"))
        return index if ids is None else int(ids[index])

    def on_device(self, logits: Tensor) -> int:
        """Make the same draw with torch, so that only one number comes back from a GPU, after one wait."""
        values = logits[: self._candidates]
        largest, token = values.max(0)
        if self.settings.temperature:
            token = self._draw_on_device(values, largest)
        token_or_failure = int(token.where(largest.isfinite(), -1))
        if token_or_failure < 0:
            raise not_finite()
        return token_or_failure

    def _draw_on_device(self, values: Tensor, largest: Tensor) -> Tensor:
        """This uses `gather`, since indexing by a tensor would wait for that tensor's value."""
        ids = None
        if self.settings.top_k or self.settings.top_p < 1:
            # Logits of 16 bits are often equal, and `topk` would not rank those by id.
            values, ids = values.sort(descending=True, stable=True)
            values = values[: min(self.settings.top_k, len(values)) or None]
        sum_dtype = torch.float64 if values.is_cuda or values.is_cpu else None  # Other GPUs may lack float64.
        weights = ((values - largest) / self._temperature).exp_()
        cumulative = weights.cumsum(0, dtype=sum_dtype)
        nucleus_weight = cumulative.gather(0, _count_true(cumulative < self.settings.top_p * cumulative[-1]))
        if self.settings.min_p:
            is_kept = (weights >= self.settings.min_p) & (cumulative <= nucleus_weight)
            cumulative = (weights * is_kept).cumsum(0, dtype=sum_dtype)
            nucleus_weight = cumulative[-1]
        index = _count_true((cumulative <= self._uniform() * nucleus_weight) & (cumulative < nucleus_weight))
        return index if ids is None else ids.gather(0, index)


def _count_true(mask: Tensor) -> Tensor:
    return mask.sum(0, keepdim=True)


def _sorted_at_least(values: np.ndarray, least: float) -> np.ndarray:
    """Return the indices of the values that reach `least`, from the largest value down."""
    indices = np.flatnonzero(values >= least)
    return indices[np.argsort(-values[indices], kind="stable")]


def top_k(values: np.ndarray, count: int) -> np.ndarray:
    count = min(count, len(values))
    return _sorted_at_least(values, np.partition(values, -count)[-count])[:count]


def _nucleus(weights: np.ndarray, share: float) -> np.ndarray:
    """Return the fewest indices that hold this share of the weight, from the largest weight down."""
    total = float(weights.sum(dtype=np.float64))
    # All the weights below this bound add up to less than may be left out, so they are never sorted.
    indices = _sorted_at_least(weights, (1 - share) * total / len(weights))
    last = weights[indices].cumsum(dtype=np.float64).searchsorted(share * total)
    return indices[: last + 1]
