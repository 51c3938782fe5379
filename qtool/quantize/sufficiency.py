"""Whether there are enough calibration tokens to say anything about a model's activations."""

import logging
from collections.abc import Sequence

from qtool.errors import InputError

log = logging.getLogger(__name__)

LEAST_TOKENS = 32
LEAST_DISTINCT_TOKENS = 16
_TOKENS_FOR_RANGES = 128  # Fewer are unlikely to reach the activations' usual extremes.


def check_enough_tokens(sequences: Sequence[list[int]], widest: int) -> None:
    """Refuse far too few tokens, and warn of few.

    `widest` is the width of the widest layer that is solved with a Hessian, or 0 if there is none.
    """
    tokens = sum(map(len, sequences))
    distinct = len({token for sequence in sequences for token in sequence})
    if tokens < LEAST_TOKENS or distinct < LEAST_DISTINCT_TOKENS:
        raise InputError(
            f"The calibration tokens are too few: {tokens} in all and {distinct} distinct, where the least "
            f"are {LEAST_TOKENS} and {LEAST_DISTINCT_TOKENS}. Give more text, raise calibration_limit and "
            "calibration_seq_length, or leave these out to use the shipped corpus."
        )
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
