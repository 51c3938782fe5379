"""The weights that a codec has found, as floats, so that they can be quantized again.

Some models, such as Kimi, are published only in such a format, and have no float original to start from.
"""

from collections import Counter
from collections.abc import Mapping

from qtool.checkpoint.dequantized.tensor import Decode, Encoded, Found
from qtool.formats import fp8
from qtool.formats.stored import Quantized, Stored


def find(format: str, weights: Mapping[str, Quantized], others: Mapping[str, Stored]) -> Found:
    """`others` are the checkpoint's tensors that are no part of those weights."""
    schemes = Counter(str(weight.scheme) for weight in weights.values())
    commonest_scheme = max(schemes, key=schemes.__getitem__)
    return Found(
        name=f"{format} {commonest_scheme}",
        method=format,
        weights={name: _encoded(weight) for name, weight in weights.items()},
        dropped=tuple(stored for name, stored in others.items() if fp8.is_for_attention(name)),
        may_be_rescaled=True,
    )


def _encoded(weight: Quantized) -> Encoded:
    def decoder() -> Decode:
        whole = weight.read()
        return lambda start, stop: whole[start:stop].dequantize()

    return Encoded(weight.shape, weight.tensors, decoder)
