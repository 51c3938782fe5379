"""Whether there are enough calibration tokens to say anything about a model's activations."""

import logging
from collections.abc import Sequence

from qtool.errors import InputError
from qtool.formats.expert_tokens import describe_starved
from qtool.formats.manifest import Manifest
from qtool.quantize.plan import Plan
from qtool.system.output import MANIFEST

log = logging.getLogger(__name__)

_LEAST_TOKENS = 32
_LEAST_DISTINCT_TOKENS = 16
_LEAST_TOKENS_FOR_GPTQ = 8  # Its Hessian is damped, so it does with far fewer than a range needs.
_TOKENS_FOR_RANGES = 128  # Fewer are unlikely to reach the activations' usual extremes.


def calibrates_only_gptq(plan: Plan) -> bool:
    if plan.fp8_cache or plan.automatic:
        return False
    calibrated = [recipe for recipe in plan.recipes.values() if recipe.calibrated]
    return all(recipe.method == "gptq" and not recipe.scheme.static for recipe in calibrated)


def _shortfall(sequences: Sequence[list[int]], plan: Plan) -> str | None:
    """Return what these tokens lack for this plan, as the end of a sentence."""
    tokens = sum(map(len, sequences))
    distinct = len({token for sequence in sequences for token in sequence})
    only_gptq = calibrates_only_gptq(plan)
    least = _LEAST_TOKENS_FOR_GPTQ if only_gptq else _LEAST_TOKENS
    if tokens < least:
        return f"{tokens} in all, where this spec needs at least {least}"
    if not only_gptq and distinct < _LEAST_DISTINCT_TOKENS:
        return f"{distinct} distinct, where this spec needs at least {_LEAST_DISTINCT_TOKENS}"
    if tokens == len(sequences):
        return "each sequence has only one, so none of them has a context"
    return None


def check_enough_tokens(sequences: Sequence[list[int]], plan: Plan, widest: int) -> None:
    """Refuse far too few tokens, and warn of few.

    `widest` is the width of the widest linear that is solved with a Hessian, or 0 if there is none.
    """
    if shortfall := _shortfall(sequences, plan):
        raise InputError(
            f"The calibration tokens are too few: {shortfall}. Give more text, raise calibration_limit and "
            "calibration_seq_length, or leave these out to use the shipped corpus."
        )
    tokens = sum(map(len, sequences))
    if tokens < 2 * widest:
        log.warning(
            "%d calibration tokens are too few for layers %d wide, "
            "and the result may be worse than rounding. Give at least %d.",
            tokens,
            widest,
            2 * widest,
        )
    elif tokens < _TOKENS_FOR_RANGES:
        log.warning(
            "%d calibration tokens are too few to show the range of the activations. Give at least %d.",
            tokens,
            _TOKENS_FOR_RANGES,
        )


def warn_of_starved_experts(manifest: Manifest) -> None:
    if starved := describe_starved(manifest):
        log.warning(
            "%s. They were calibrated mostly on other experts' tokens, and %s records each one's count. "
            "Raise calibration_limit, or give more varied text.",
            starved,
            MANIFEST,
        )
