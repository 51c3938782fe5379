"""The `verification` of a manifest, from a measurement and from what the source's own manifest records.

The original is at hand only for the first quantization. Later steps add their loss to the recorded one, since
the KLs of small independent errors add up. Such a figure is marked `estimated`.
"""

import math
from collections.abc import Mapping
from typing import Any

from qtool.export.fidelity.measure import Measurement

_FIGURES = ("kl", "top1_agreement", "weights_kl", "rounding_kl")
_SAME_ROUNDING = 0.1  # Two measurements of one rounding differ by less than this share.


def of_measurement(measured: Measurement) -> dict[str, Any]:
    """Return the record of what was measured. Its `kl` is None where the original was not at hand."""
    figures = {name: getattr(measured, name) for name in _FIGURES}
    known = {name: _shortened(value) for name, value in figures.items() if value is not None}
    if measured.kl is None:
        return {"kl": None, **known}
    return {**known, "tokens": measured.tokens}


def of_conversion(measured: Measurement, earlier: Mapping[str, Any]) -> dict[str, Any]:
    """Return the record for the same weights in another format, whose runtime may round otherwise."""
    rounding_kl = measured.rounding_kl or 0.0
    if math.isclose(rounding_kl, _figure(earlier, "rounding_kl"), rel_tol=_SAME_ROUNDING):
        names = (*_FIGURES, "tokens", "estimated")
        return {name: earlier[name] for name in names if isinstance(earlier.get(name), int | float)}
    weights_kl = _weights_kl(earlier)
    if measured.rounding_kl is None:
        return {"kl": weights_kl, "estimated": True} if earlier.get("estimated") else {"kl": weights_kl}
    return {
        "kl": _shortened(weights_kl + rounding_kl),
        "weights_kl": weights_kl,
        "rounding_kl": _shortened(rounding_kl),
        "estimated": True,
    }


def of_second_quantization(measured: Measurement, earlier: Mapping[str, Any]) -> dict[str, Any]:
    """Return the record for a model that was quantized, exported as floats, and quantized again."""
    record = of_measurement(measured)
    del record["top1_agreement"]
    for name in record.keys() & {"kl", "weights_kl"}:
        record[name] = _shortened(record[name] + _weights_kl(earlier))
    return {**record, "estimated": True}


def _weights_kl(record: Mapping[str, Any]) -> float:
    return _figure(record, "weights_kl" if "weights_kl" in record else "kl")


def _figure(record: Mapping[str, Any], name: str) -> float:
    value = record.get(name)
    return float(value) if isinstance(value, int | float) else 0.0


def _shortened(value: float) -> float:
    """Keep four digits. The text is too short to support more, and later ones vary with the thread count."""
    return float(f"{value:.4g}")
