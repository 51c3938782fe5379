"""GGML's types of tensors, and which of them holds each scheme."""

import math
from collections.abc import Sequence

import torch

from qtool.formats.gguf.library import library
from qtool.spec import Scheme
from qtool.spec.constraints import FormatConstraints, Shape, in_order, weights_only
from qtool.spec.grids import AFFINE, IQ4_NL, IQ4_XS, MXFP4, NVFP4, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K

FLOAT_KINDS = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}

SCHEMES = {
    "Q4_0": Scheme(bits=4, groupsize=32),
    "Q5_0": Scheme(bits=5, groupsize=32),
    "Q8_0": Scheme(bits=8, groupsize=32),
    "Q4_1": Scheme(type=AFFINE, bits=4, groupsize=32),
    "Q5_1": Scheme(type=AFFINE, bits=5, groupsize=32),
    **{
        grid.upper(): Scheme.on(grid) for grid in (Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, MXFP4, NVFP4)
    },
}
"""The scheme that means just what each type means. A type also holds narrower codes and larger groups."""

# These are the weights in a block, and its bytes. A plan needs them without the gguf package.
_BLOCKS = {
    "F32": (1, 4),
    "F16": (1, 2),
    "BF16": (1, 2),
    "Q4_0": (32, 18),
    "Q5_0": (32, 22),
    "Q8_0": (32, 34),
    "Q4_1": (32, 20),
    "Q5_1": (32, 24),
    "Q2_K": (256, 84),
    "Q3_K": (256, 110),
    "Q4_K": (256, 144),
    "Q5_K": (256, 176),
    "Q6_K": (256, 210),
    "IQ4_NL": (32, 18),
    "IQ4_XS": (256, 136),
    "MXFP4": (32, 17),
    "NVFP4": (64, 36),
}
_WIDEST_WITH_OFFSETS = 5


def _block(kind: str) -> tuple[int, int]:
    if kind in _BLOCKS:
        return _BLOCKS[kind]
    gguf = library()
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    return weights, size


def block_weights(kind: str) -> int:
    return _block(kind)[0]


def block_bytes(kind: str) -> int:
    return _block(kind)[1]


def tensor_bytes(kind: str, shape: Sequence[int]) -> int:
    weights, size = _block(kind)
    return math.prod(shape) // weights * size


def _has_offsets(scheme: Scheme) -> bool:
    return scheme.type == AFFINE or not scheme.symmetric


def kind_of(scheme: Scheme) -> str:
    """Return the smallest type that holds a scheme, which must be within `CONSTRAINTS`."""
    if _has_offsets(scheme):
        return "Q4_1" if scheme.bits <= 4 else "Q5_1"
    return next(kind for kind, own in SCHEMES.items() if own.type == scheme.type and own.bits >= scheme.bits)


def _lacks(module: str, scheme: Scheme, shape: Shape) -> str | None:
    if _has_offsets(scheme) and scheme.bits > _WIDEST_WITH_OFFSETS:
        return f"{scheme.grid_title} with zero points"
    kind = kind_of(scheme)
    width = shape[1]
    groupsize = SCHEMES[kind].group(width)
    if scheme.group(width) % groupsize:
        return f"groups that are not a multiple of {groupsize}"
    if width % block_weights(kind):
        return f"{kind} in rows that are not a multiple of {block_weights(kind)}"
    return weights_only(scheme) or in_order(scheme)


CONSTRAINTS = FormatConstraints(
    name="GGUF",
    lacks=_lacks,
    grids=frozenset(scheme.type for scheme in SCHEMES.values()),
    scale_dtype_name="float16",
    fp8_cache=False,
    least_bits=4,
)
