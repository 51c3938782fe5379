"""The `verification` of a manifest, from a measurement and from what the source's own manifest records.

The original is at hand only for the first quantization. Later steps add their loss to the recorded one, since
the KLs of small independent errors add up. Such a figure is marked `estimated`.
"""

import math

from qtool.export.fidelity.measure import Measurement
from qtool.formats.manifest import Verification

_SAME_ROUNDING = 0.1  # Two measurements of one rounding differ by less than this share.


def of_measurement(measured: Measurement) -> Verification:
    """Return the record of what was measured. Its `kl` is None where the original was not at hand."""
    figures = {
        "kl": measured.kl,
        "top1_agreement": measured.top1_agreement,
        "weights_kl": measured.weights_kl,
        "rounding_kl": measured.rounding_kl,
    }
    known = {name: _shortened(value) for name, value in figures.items() if value is not None}
    record = Verification(kl=None).updated(**known)
    return record if measured.kl is None else record.updated(tokens=measured.tokens)


def of_conversion(measured: Measurement, earlier: Verification) -> Verification:
    """Return the record for the same weights in another format, whose runtime may round otherwise."""
    if math.isclose(measured.rounding_kl or 0.0, earlier.rounding_kl or 0.0, rel_tol=_SAME_ROUNDING):
        return earlier
    weights_kl = _weights_kl(earlier)
    if measured.rounding_kl is None:
        record = Verification(kl=weights_kl)
        return record.updated(estimated=True) if earlier.estimated else record
    return Verification(
        kl=_shortened(weights_kl + measured.rounding_kl),
        weights_kl=weights_kl,
        rounding_kl=_shortened(measured.rounding_kl),
        estimated=True,
    )


def of_second_quantization(measured: Measurement, earlier: Verification) -> Verification:
    """Return the record for a model that was quantized, exported as floats, and quantized again."""
    record = of_measurement(measured).without("top1_agreement").updated(estimated=True)
    earlier_loss = _weights_kl(earlier)
    if record.kl is not None:
        record = record.updated(kl=_shortened(record.kl + earlier_loss))
    if record.weights_kl is not None:
        record = record.updated(weights_kl=_shortened(record.weights_kl + earlier_loss))
    return record


def _weights_kl(record: Verification) -> float:
    """Return what the weights alone lose, which is the whole KL where nothing else was rounded."""
    if record.weights_kl is not None:
        return record.weights_kl
    return record.kl or 0.0


def _shortened(value: float) -> float:
    """Keep four digits. The text is too short to support more, and later ones vary with the thread count."""
    return float(f"{value:.4g}")
