"""What the codecs of packed integer weights share."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from qtool.errors import InputError
from qtool.formats.stored import FLOATS, Stored
from qtool.numerics.grids.integer import symmetric_zero


def flip_sign_bit(codes: Tensor, bits: int) -> Tensor:
    """Convert the codes of a symmetric integer grid to the two's complement of code - zero, or back."""
    return codes ^ symmetric_zero(bits)


def misfit(name: str, source: object) -> InputError:
    return InputError(
        f"The tensors of {name} do not fit together, or do not fit {source}. Download it again."
    )


def group_size(settings: Mapping[str, Any], width: int, groups: int) -> int:
    """Return the config's group size if it gives this many groups. Otherwise the linear has its own."""
    size = settings.get("group_size", settings.get("q_group_size"))
    if type(size) is int and size > 0 and math.ceil(width / size) == groups:
        return size
    return max(width // groups, 1)


def packed_modules(stored: Mapping[str, Stored]) -> list[str]:
    """Return the modules that are stored as the GPTQ and AWQ formats store them."""
    return [name.removesuffix(".qweight") for name in stored if name.endswith(".qweight")]


def packed_parts(module: str, stored: Mapping[str, Stored], source: object) -> tuple[Stored, Stored, Stored]:
    """Return such a module's codes, zero points and scales, which are matrices of words, words and floats."""
    codes = stored.get(f"{module}.qweight")
    zeros = stored.get(f"{module}.qzeros")
    scales = stored.get(f"{module}.scales")
    if codes is None or zeros is None or scales is None:
        raise misfit(module, source)
    are_matrices = all(len(part.shape) == 2 and 0 not in part.shape for part in (codes, zeros, scales))
    if not are_matrices or codes.dtype != "I32" or zeros.dtype != "I32" or scales.dtype not in FLOATS:
        raise misfit(module, source)
    return codes, zeros, scales
