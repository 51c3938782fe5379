"""Perplexity, and closeness to a reference model."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qtool.errors import CheckError, InputError, option
from qtool.models.pretrained import check_ids
from qtool.runtime.runners.base import Runner
from qtool.tokenizers import Tokenizer

_QUOTED_TOKENS = 60
_LARGEST_EXPONENT = 700  # exp() overflows a float a little above this.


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
    """Return a document in windows that do not overlap, each after `prefix`."""
    step = length - len(prefix)
    found = (prefix + ids[start : start + step] for start in range(0, len(ids), step))
    return [window for window in found if len(window) > 1]


def spread(found: list[list[int]], limit: int | None) -> list[list[int]]:
    """Return `limit` of the windows, evenly spread, or else all of them."""
    if limit and limit < len(found):
        return [found[index * len(found) // limit] for index in range(limit)]
    return found


def check_comparable(tokenizer: Tokenizer, reference: Tokenizer) -> None:
    if not tokenizer.has_same_tokens(reference):
        raise InputError(
            "The reference has another tokenizer, so its logits cannot be compared with the model's. "
            "Name the model that this one was made from."
        )


def log_probabilities(logits: Tensor, tokens: int, whose: str) -> Tensor:
    """Return the log-softmax over the first `tokens` columns. `whose` names the model in an error."""
    result = logits[:, :tokens].log_softmax(-1)
    if not math.isfinite(result.sum()):
        raise CheckError(
            f"The {whose}'s logits are not finite, so it has no score. Try {option('dtype', 'float32')}."
        )
    return result


def _exp(loss: float) -> float:
    return math.exp(min(loss, _LARGEST_EXPONENT))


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
    """At so many positions, both models had the same top token."""


def score(runner: Runner, ids: list[int], reference: Runner | None = None) -> Window:
    """Score each token of a sequence but the first, given those before it.

    With q the model's distribution at a position, p the reference's, and t the token that really follows:

        loss = -log q[t]        reference_loss = -log p[t]        kl = sum(p * (log p - log q))
    """
    width = min(runner.vocab_size, (reference or runner).vocab_size)  # Either may be padded.
    check_ids(ids, width)
    loss = 0.0
    reference_loss = 0.0
    kl = 0.0
    agreed = 0
    remaining = torch.tensor(ids[1:])[:, None]
    reference_logits = reference.every_logit(ids[:-1]) if reference else iter(())
    for logits in runner.every_logit(ids[:-1]):
        target = remaining[: len(logits)]
        remaining = remaining[len(logits) :]
        log_q = log_probabilities(logits, width, "model")
        loss -= float(log_q.gather(1, target).sum())
        if reference:
            if reference is runner:
                log_p = log_q
            else:
                log_p = log_probabilities(next(reference_logits), width, "reference")
            reference_loss -= float(log_p.gather(1, target).sum())
            agreed += int((log_p.numpy().argmax(1) == log_q.numpy().argmax(1)).sum())
            kl += float((log_p - log_q).mul_(log_p.exp()).sum())
    return Window(
        start=array("i", ids[:_QUOTED_TOKENS]),
        tokens=len(ids) - 1,
        loss=loss,
        reference_loss=reference_loss,
        kl=kl,
        agreed=agreed,
    )


def summarize(scored: Sequence[Window], compared: bool) -> Scores:
    """Return the means over all tokens. A perplexity is exp(mean loss). `compared` means with a reference."""
    tokens = sum(window.tokens for window in scored)
    loss = sum(window.loss for window in scored) / tokens
    if not compared:
        return Scores(sequences=len(scored), tokens=tokens, perplexity=_exp(loss))
    reference_loss = sum(window.reference_loss for window in scored) / tokens
    kl = sum(window.kl for window in scored) / tokens
    return Scores(
        sequences=len(scored),
        tokens=tokens,
        perplexity=_exp(loss),
        reference_perplexity=_exp(reference_loss),
        kl=max(kl, 0),  # Rounding can take a KL of nearly zero below it.
        top1_agreement=sum(window.agreed for window in scored) / tokens,
        perplexity_ratio=_exp(loss - reference_loss),
    )


def kl_standard_error(scored: Sequence[Window]) -> float | None:
    """Return the standard error of the mean KL, or None for a single window.

    The tokens of a window are not independent, so each of the n windows is one observation. With k for a
    window's summed KL, t for its tokens and m for the mean KL of a token, the variance of m is

        n / (n - 1) * sum((k - m t)^2) / sum(t)^2
    """
    count = len(scored)
    if count < 2:
        return None
    tokens = sum(window.tokens for window in scored)
    mean = sum(window.kl for window in scored) / tokens
    squares = sum((window.kl - mean * window.tokens) ** 2 for window in scored)
    return math.sqrt(count / (count - 1) * squares) / tokens


def failed_gates(scores: Scores, max_kl: float | None, max_ppl_ratio: float | None) -> list[str]:
    """Return a sentence for each limit that is not met. A score that is missing or NaN meets none."""
    gates = (
        ("KL", scores.kl, "max_kl", max_kl),
        ("The perplexity ratio", scores.perplexity_ratio, "max_ppl_ratio", max_ppl_ratio),
    )
    failures = []
    for name, measured, keyword, limit in gates:
        value = math.nan if measured is None else measured
        if limit is not None and not value <= limit:  # Every comparison with NaN is false.
            failures.append(f"{name} is {value:.6g}, over {option(keyword)} {limit:g}.")
    return failures
