"""The schemes that linear:auto may choose among for some linears. This module does not import torch."""

import re
from collections.abc import Mapping, Sequence
from functools import cache

from qtool.quantize.fitting import aims, has_obstacle
from qtool.spec import Scheme
from qtool.spec.auto import Auto
from qtool.spec.constraints import FormatConstraints, Shape, in_block
from qtool.spec.grids import AFFINE, INTEGER, IQ4_NL, IQ4_XS, K_QUANTS, MXFP4, NVFP4
from qtool.spec.keys import BITS, INTEGER_BITS

_GROUP_SIZES = (128, 64, 32)
_GGUF_BLOCK = 32


def candidates(auto: Auto, shapes: Mapping[str, Shape], constraints: FormatConstraints) -> list[Scheme]:
    """Return the schemes that these modules may share: those within the first constraints that allow any."""
    examples = {kind_of(module, shape): (module, shape) for module, shape in shapes.items()}.values()
    widths = [width for _, (_, width) in examples]
    fitting = [
        scheme
        for scheme in _offered(auto.grids, is_named=auto.llama_cpp_name is not None)
        if all(map(scheme.fits, widths)) and not _is_idle(scheme, auto, max(widths), constraints)
    ]
    # A table that suited only some later consumer would take the whole output from the first.
    is_table = not all(map(in_block, shapes))
    for wanted in aims(constraints)[: 1 if is_table else None]:
        allowed = [
            scheme
            for scheme in fitting
            if not any(has_obstacle(wanted, module, scheme, shape) for module, shape in examples)
            and not any(scheme.type in each.doubtful_grids for each in wanted)
        ]
        if allowed:
            return allowed
    return []


def kind_of(module: str, shape: Shape) -> tuple[str, Shape]:
    """Return a key that is equal for modules that differ only in their block or expert, which are many."""
    return re.sub(r"\d+", "", module), shape


def _gguf_schemes() -> list[Scheme]:
    """Return the types that llama.cpp's names choose among. Every build of it reads these."""
    return [
        *(Scheme.on(grid) for grid in (*K_QUANTS, IQ4_XS, IQ4_NL)),
        *(Scheme(bits=bits, groupsize=_GGUF_BLOCK) for bits in (4, 5, 8)),
        *(Scheme(bits=bits, groupsize=_GGUF_BLOCK, type=AFFINE) for bits in (4, 5)),
    ]


@cache
def _offered(grids: str, *, is_named: bool) -> Sequence[Scheme]:
    if grids == "int":
        return _integers(BITS)
    if grids == "fast":  # qtool's CPU kernels take about int4's time for each byte of these.
        integers = [Scheme(bits=bits, groupsize=_GGUF_BLOCK) for bits in (5, 6, 8)]
        return [Scheme.on(IQ4_XS), Scheme.on(IQ4_NL), *integers]
    if is_named:
        return _gguf_schemes()
    return [
        *_integers(INTEGER_BITS),
        *(Scheme(bits=bits, groupsize=size, type=AFFINE) for bits in INTEGER_BITS for size in _GROUP_SIZES),
        *(Scheme.on(grid) for grid in (*K_QUANTS, IQ4_XS, IQ4_NL, NVFP4, MXFP4)),
        *(Scheme(bits=4, groupsize=size, type=IQ4_NL) for size in _GROUP_SIZES if size > _GGUF_BLOCK),
    ]


def _integers(widths: Sequence[int]) -> list[Scheme]:
    """A group size of None gives each row one scale. At 8 bits, zero points gain nothing."""
    return [
        Scheme(bits=bits, groupsize=size, symmetric=symmetric)
        for bits in widths
        for size in (None, *_GROUP_SIZES)
        for symmetric in ([True] if bits == 8 else [True, False])
    ]


def _is_idle(scheme: Scheme, auto: Auto, widest: int, constraints: FormatConstraints) -> bool:
    """Tell whether the user has ruled a scheme out, or whether another does as well in these bytes."""
    if auto.symmetric and (scheme.grid_info.has_offsets or not scheme.symmetric):
        return True
    if scheme.type != INTEGER:
        # NVFP4 is measured with a global scale, and is coarser without one.
        return scheme.type == NVFP4 and not constraints.global_scales
    if constraints.free_offsets and not scheme.symmetric and auto.grids != "int":
        return True
    is_whole_row = auto.grids == "int" and scheme.groupsize == widest
    return is_whole_row or scheme.bits < constraints.least_bits


def without_dominated(costs: Mapping[Scheme, int]) -> dict[Scheme, int]:
    """Drop each scheme that takes no fewer bytes than a finer one, as where a format repeats scales."""

    def is_finer(other: Scheme, scheme: Scheme) -> bool:
        # One more bit gains at least as much as a zero point.
        covers_range = other.symmetric <= scheme.symmetric or other.bits > scheme.bits
        same_kind = other.type == scheme.type and covers_range
        has_offsets_too = (other.type, scheme.type) == (AFFINE, INTEGER)
        smaller_groups = (
            scheme.groupsize is None or (other.groupsize or scheme.groupsize + 1) <= scheme.groupsize
        )
        return (same_kind or has_offsets_too) and smaller_groups and other.bits >= scheme.bits

    return {
        scheme: cost
        for scheme, cost in costs.items()
        if not any(other != scheme and costs[other] <= cost and is_finer(other, scheme) for other in costs)
    }
