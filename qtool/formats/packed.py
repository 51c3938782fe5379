"""What the readers of other tools' packed weights share."""

from collections.abc import Mapping
from typing import Any

from qtool.errors import InputError
from qtool.formats.stored import FLOATS, Stored


def misfit(name: str, source: object) -> InputError:
    return InputError(
        f"The tensors of {name} do not fit together, or do not fit {source}. Download it again."
    )


def group_size(settings: Mapping[str, Any], width: int, groups: int) -> int:
    """The config's, if it gives so many groups; a layer may have its own."""
    size = settings.get("group_size", settings.get("q_group_size"))
    return size if type(size) is int and size > 0 and -(-width // size) == groups else max(width // groups, 1)


def packed_modules(stored: Mapping[str, Stored]) -> list[str]:
    return [name.removesuffix(".qweight") for name in stored if name.endswith(".qweight")]


def packed_parts(module: str, stored: Mapping[str, Stored], source: object) -> tuple[Stored, Stored, Stored]:
    """Its codes, zeros and scales: matrices of words, words and floats."""
    codes, zeros, scales = (stored.get(f"{module}.{part}") for part in ("qweight", "qzeros", "scales"))
    if not (codes and zeros and scales) or any(
        len(t.shape) != 2 or 0 in t.shape for t in (codes, zeros, scales)
    ):
        raise misfit(module, source)
    if (codes.dtype, zeros.dtype) != ("I32", "I32") or scales.dtype not in FLOATS:
        raise misfit(module, source)
    return codes, zeros, scales
