"""MLX's quantized weights, as mlx-lm stores them. A module has these tensors:

    weight         uint32 [rows, columns * bits / 32]   each row is one stream of bits, lowest first
    scales         [rows, groups]                       floats in the mode "affine", and otherwise bytes
    biases         [rows, groups]                       only in that mode: a value is scale * code + bias
    global_scale   one number                           only for some experts in the mode "nvfp4"

config.json has the usual `mode`, `bits` and `group_size` under `quantization`, and beside those the settings
of each module that differs. `qtool.checkpoint.mlx_layout` reads the rest of such a folder.
"""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qtool.errors import InputError, option
from qtool.formats.block_floats import MXFP4_WEIGHTS, NVFP4_WEIGHTS, e8m0_values
from qtool.formats.fused_scales import with_global_scale
from qtool.formats.packed import misfit
from qtool.formats.stored import ALL, FLOATS, Quantized, Stored
from qtool.numerics.grids.fp8 import FP8, FP8_MAX
from qtool.numerics.packing import pack_bits, unpack_bits
from qtool.numerics.weight import QuantizedWeight, Weight
from qtool.spec.constraints import FormatConstraints, Shape, in_order, weights_only
from qtool.spec.grids import AFFINE, FLOAT8, INTEGER, MXFP4, NVFP4, WORD_BITS
from qtool.spec.keys import INTEGER_BITS
from qtool.spec.scheme import Scheme

NAME = "mlx"
SETTINGS_KEY = "quantization"
TEXT_PREFIX = "language_model."
"""mlx-lm puts this before the text model's names, in a family that has towers."""

_GROUPS = (128, 64, 32)
_FIXED_MODES = {
    "mxfp4": MXFP4_WEIGHTS,
    "nvfp4": NVFP4_WEIGHTS,
    "mxfp8": Scheme(bits=8, groupsize=32, type=FLOAT8),
}
_PARTS = ("scales", "weight", "biases", "global_scale")
_LARGEST_NVFP4 = 6 * FP8_MAX  # MLX's global scale is the weight that this stands for.


class Mode(NamedTuple):
    """The settings of one module, under MLX's names."""

    group_size: int
    bits: int
    mode: str


def mode_of(scheme: Scheme, width: int) -> Mode | None:
    """Return how MLX stores a scheme, if it can. A larger group than MLX has is stored as several."""
    if scheme.type in (NVFP4, MXFP4):
        return Mode(scheme.group(width), scheme.bits, scheme.type)
    size = next((size for size in _GROUPS if scheme.group(width) % size == 0), None)
    return Mode(size, scheme.bits, AFFINE) if size else None


def _lacks(module: str, scheme: Scheme, shape: Shape) -> str | None:
    if mode_of(scheme, shape[1]) is None:
        return "groups that are not a multiple of 32"
    if shape[1] % _GROUPS[-1]:
        return "a width that is not a multiple of 32"
    return weights_only(scheme) or in_order(scheme)


CONSTRAINTS = FormatConstraints(
    name="MLX",
    lacks=_lacks,
    grids=(AFFINE, INTEGER, MXFP4, NVFP4),
    example='{"linear:int4-gptq": {}}',
    fp8_cache=False,
    free_offsets=True,
    global_scales=False,
)


def encode(name: str, weight: Weight, dtype: torch.dtype) -> dict[str, Tensor]:
    """Return the tensors that store a weight. MLX computes in the dtype of its scales, so that is `dtype`."""
    if isinstance(weight, Tensor):
        return {name: weight}
    parts = {"weight": pack_bits(weight.codes, weight.scheme.bits).view(torch.uint32)}
    if weight.scheme.type == MXFP4:
        parts["scales"] = weight.scales
    elif weight.scheme.type == NVFP4:
        parts["scales"] = _without_global_scale(name, weight).scales.view(torch.uint8)
    else:
        parts["scales"], parts["biases"] = _scales_and_biases(weight, dtype)
    module = name.removesuffix(".weight")
    return {f"{module}.{part}": tensor for part, tensor in parts.items()}


def _without_global_scale(name: str, weight: QuantizedWeight) -> QuantizedWeight:
    rescaled = with_global_scale(weight, 1.0)
    if rescaled is None:
        raise InputError(
            f"MLX's NVFP4 has no global scale, which {name} needs. "
            f"Quantize the model again for MLX, with {option('quant', 'int4-gptq')}."
        )
    return rescaled


def _scales_and_biases(weight: QuantizedWeight, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Where a scale must be rounded, the bias keeps the value of the group's middle code."""
    params = weight.params()
    scales = params.scales.to(dtype)
    if weight.offsets is None:
        biases = -params.zeros * scales.float()
    else:
        middle = (1 << weight.scheme.bits) // 2
        biases = middle * (params.scales - scales.float()) - weight.offsets.float().unsqueeze(-1)
    width = weight.shape[1]
    mode = mode_of(weight.scheme, width)
    assert mode
    copies = weight.scheme.group(width) // mode.group_size
    return scales.repeat(1, 1, copies).flatten(1), biases.to(dtype).repeat(1, 1, copies).flatten(1)


def describe(modes: Mapping[str, Mode]) -> dict[str, Any]:
    """Return config.json's settings for the quantized modules, which go by mlx-lm's names."""
    [(usual, _)] = Counter(modes.values()).most_common(1)
    return usual._asdict() | {module: mode._asdict() for module, mode in modes.items() if mode != usual}


def stated_settings(config: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return MLX's settings, if a config has them."""
    settings = config.get(SETTINGS_KEY)
    if isinstance(settings, dict) and "bits" in settings and "group_size" in settings:
        return settings | {"quant_method": NAME}
    return None


def find(settings: Any, stored: dict[str, Stored], source: object) -> tuple[dict[str, Quantized], bool]:
    by_module = {
        module.removeprefix(TEXT_PREFIX): each for module, each in settings.items() if isinstance(each, dict)
    }
    weights = {}
    for name, scales in stored.items():
        if not name.endswith(".scales"):
            continue
        module = name.removesuffix(".scales")
        parts = {part: stored[f"{module}.{part}"] for part in _PARTS if f"{module}.{part}" in stored}
        # The settings go by the name in the file, which all of a block's experts share.
        own = by_module.get(scales.name.removesuffix(".scales").removeprefix(TEXT_PREFIX), settings)
        scheme = _scheme_of(own, parts, source)
        if scheme is None or not _fit_together(parts, scheme):
            raise misfit(module, source)
        decode = partial(_decode, scheme=scheme, parts=parts)
        rows, groups = scales.shape
        weights[f"{module}.weight"] = Quantized(
            shape=(rows, groups * scheme.group(0)),
            scheme=scheme,
            tensors=tuple(parts.values()),
            read=partial(decode, ALL),
            read_rows=decode,
        )
    return weights, False


def _scheme_of(settings: Mapping[str, Any], parts: Mapping[str, Stored], source: object) -> Scheme | None:
    """As in mlx-lm, a module with biases is affine, whatever mode the settings of the whole model have."""
    mode = AFFINE if "biases" in parts else settings.get("mode", AFFINE)
    if mode == AFFINE:
        bits = settings.get("bits")
        size = settings.get("group_size")
        is_known = bits in INTEGER_BITS and size in _GROUPS
        return Scheme(bits=int(settings["bits"]), groupsize=size, type=AFFINE) if is_known else None
    if not isinstance(mode, str) or mode not in _FIXED_MODES:
        raise InputError(
            f"{source} describes MLX's mode {mode}, which qtool cannot read. Use the float model."
        )
    return _FIXED_MODES[mode]


def _fit_together(parts: Mapping[str, Stored], scheme: Scheme) -> bool:
    scales = parts["scales"]
    codes = parts.get("weight")
    if codes is None or codes.dtype != "U32" or len(scales.shape) != 2 or 0 in scales.shape:
        return False
    rows, groups = scales.shape
    if codes.shape != (rows, groups * scheme.group(0) * scheme.bits / WORD_BITS):
        return False
    if "global_scale" in parts and (scheme.type != NVFP4 or parts["global_scale"].shape != ()):
        return False
    if scheme.type != AFFINE:
        return scales.dtype == "U8"
    biases = parts.get("biases")
    return (
        scales.dtype in FLOATS
        and biases is not None
        and (biases.shape, biases.dtype) == (scales.shape, scales.dtype)
    )


def _decode(rows: slice, *, scheme: Scheme, parts: Mapping[str, Stored]) -> QuantizedWeight:
    scales = parts["scales"].read(rows=rows)
    words = parts["weight"].read(rows=rows).view(torch.int32)
    codes = unpack_bits(words, scheme.bits, scales.shape[1] * scheme.group(0))
    weight = partial(QuantizedWeight, codes=codes, zeros=None, scheme=scheme)
    if scheme.type == AFFINE:
        return weight(scales=scales, offsets=-parts["biases"].read(rows=rows))
    if scheme.type == NVFP4:
        multiplier = torch.ones(len(codes), 1)
        if "global_scale" in parts:
            multiplier *= parts["global_scale"].read(torch.float32) / _LARGEST_NVFP4
        return weight(scales=scales.view(FP8), super_scales=multiplier)
    return weight(scales=scales if scheme.type == MXFP4 else e8m0_values(scales))
