"""Perplexity, and closeness to a reference model."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qtool.errors import CheckError, InputError
from qtool.models.pretrained import check_ids
from qtool.runtime.runners.base import Runner
from qtool.tokenizers import Tokenizer

_QUOTED = 60


@dataclass(frozen=True)
class Scores:
    """Means over every predicted token. `kl` is KL(reference || model), in nats."""

    sequences: int
    tokens: int
    perplexity: float
    reference_perplexity: float | None = None
    kl: float | None = None
    top1_agreement: float | None = None
    perplexity_ratio: float | None = None


def windows(ids: list[int], prefix: list[int], length: int) -> list[list[int]]:
    """A document in windows that do not overlap, each after `prefix`."""
    step = length - len(prefix)
    found = (prefix + ids[start : start + step] for start in range(0, len(ids), step))
    return [window for window in found if len(window) > 1]


def spread(found: list[list[int]], limit: int | None) -> list[list[int]]:
    if limit and limit < len(found):
        return [found[index * len(found) // limit] for index in range(limit)]
    return found


def check_comparable(tokenizer: Tokenizer, reference: Tokenizer) -> None:
    if tokenizer.fingerprint != reference.fingerprint:
        raise InputError(
            "The reference has another tokenizer, so its logits cannot be compared with the model's. "
            "Name the model that this one was made from."
        )


def log_probabilities(logits: Tensor, tokens: int, whose: str) -> Tensor:
    result = logits[:, :tokens].log_softmax(-1)
    if not math.isfinite(result.sum()):
        raise CheckError(f"The {whose}'s logits are not finite, so it has no score. Try --dtype float32.")
    return result


def _exp(loss: float) -> float:
    return math.exp(min(loss, 700))


@dataclass(frozen=True)
class Window:
    """The sums over one sequence's predicted tokens. All but `loss` need a reference."""

    start: Sequence[int]
    """Its first ids, for a report to quote."""
    tokens: int
    loss: float
    reference_loss: float
    kl: float
    agreed: int


def score(runner: Runner, ids: list[int], reference: Runner | None = None) -> Window:
    width = min(runner.vocab_size, (reference or runner).vocab_size)  # either may be padded
    check_ids(ids, width)
    loss, reference_loss, kl, agreed = 0.0, 0.0, 0.0, 0
    targets = torch.tensor(ids[1:])[:, None]
    theirs = reference.every_logit(ids[:-1]) if reference else iter(())
    for logits in runner.every_logit(ids[:-1]):
        target, targets = targets[: len(logits)], targets[len(logits) :]
        q = log_probabilities(logits, width, "model")
        loss -= float(q.gather(1, target).sum())
        if reference:
            p = q if reference is runner else log_probabilities(next(theirs), width, "reference")
            reference_loss -= float(p.gather(1, target).sum())
            agreed += int((p.numpy().argmax(1) == q.numpy().argmax(1)).sum())
            kl += float((p - q).mul_(p.exp()).sum())
    return Window(
        start=array("i", ids[:_QUOTED]),
        tokens=len(ids) - 1,
        loss=loss,
        reference_loss=reference_loss,
        kl=kl,
        agreed=agreed,
    )


def summarize(scored: Sequence[Window], compared: bool) -> Scores:
    count = sum(window.tokens for window in scored)
    loss, reference_loss, kl, agreed = (
        sum(getattr(window, name) for window in scored) / count
        for name in ("loss", "reference_loss", "kl", "agreed")
    )
    more = (_exp(reference_loss), max(kl, 0), agreed, _exp(loss - reference_loss)) if compared else ()
    return Scores(len(scored), count, _exp(loss), *more)


def failed_gates(scores: Scores, max_kl: float | None, max_ppl_ratio: float | None) -> list[str]:
    """A sentence for each limit that is not met. A score that is missing or NaN meets none."""
    gates = (
        ("KL", scores.kl, "--max-kl", max_kl),
        ("The perplexity ratio", scores.perplexity_ratio, "--max-ppl-ratio", max_ppl_ratio),
    )
    return [
        f"{name} is {math.nan if value is None else value:.6g}, over {flag} {limit:g}."
        for name, value, flag, limit in gates
        if limit is not None and not (value is not None and value <= limit)
    ]
