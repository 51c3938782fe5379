"""The bytes that a model remembers of one sequence, from its config. This module does not import torch."""

from qtool.models.config import DecoderConfig
from qtool.models.mixers import Attention, GatedDeltaNet, Mixer, ShortConvolution
from qtool.models.ring import ring_positions
from qtool.models.structure import all_branches

_FLOAT32_BYTES = 4  # A recurrent state is float32, whatever the model's dtype.


def state_bytes(config: DecoderConfig, length: int, *, kv_itemsize: int, rings: bool) -> int:
    """Return the bytes of the KV caches and the recurrent states at `length` tokens, without any snapshot.

    With `rings`, a layer that has a sliding window holds only its ring.
    """
    mixers = [branch.mixer for branch in all_branches(config)]
    kv_numbers = sum(_kv_numbers(mixer, length, rings) for mixer in mixers if isinstance(mixer, Attention))
    return kv_itemsize * kv_numbers + _FLOAT32_BYTES * sum(map(_recurrent_numbers, mixers))


def _kv_numbers(mixer: Attention, length: int, rings: bool) -> int:
    if mixer.borrows_from:
        return 0
    positions = ring_positions(mixer.window, length) if rings else length
    return 2 * positions * mixer.kv_heads * mixer.head_dim


def _recurrent_numbers(mixer: Mixer) -> int:
    """A convolution keeps its inputs for all but one of its taps."""
    match mixer:
        case GatedDeltaNet():
            return (mixer.taps - 1) * mixer.channels + mixer.value_heads * mixer.key_dim * mixer.value_dim
        case ShortConvolution():
            return (mixer.taps - 1) * mixer.hidden
    return 0
