"""The GPTQ format of AutoGPTQ and GPTQModel. A module has four tensors:

    qweight   int32 [columns * bits / 32, rows]
    qzeros    int32 [groups, rows * bits / 32]
    scales    float16 [groups, rows]
    g_idx     int32 [columns], the group of each column

Version 1 ("gptq") stores each zero point minus one, and version 2 ("gptq_v2") stores it as it is. Readers of
version 1 disagree on a zero point of 0, so qtool writes it only for symmetric weights.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from qtool.errors import InputError
from qtool.formats.group_index import Grouping, full_zeros, is_scattered, plain_g_idx, uneven_groups
from qtool.formats.packed import group_size, misfit, packed_modules, packed_parts
from qtool.formats.stored import Quantized, Stored
from qtool.numerics.packing import pack_bits, unpack_bits
from qtool.numerics.weight import QuantizedWeight, Weight
from qtool.spec import Scheme
from qtool.spec.constraints import FormatConstraints, Shape, weights_only
from qtool.spec.grids import INTEGER, WORD_BITS, packed_words

NAME = "gptq"
SETTINGS_FILE = "quantize_config.json"

_VERSION_1 = "gptq"
_VERSION_2 = "gptq_v2"

_BITS = (2, 3, 4, 8)


def _lacks(module: str, scheme: Scheme, shape: Shape) -> str | None:
    if lacking := weights_only(scheme):
        return lacking
    if scheme.bits not in _BITS:
        return scheme.grid_title
    if any(size * scheme.bits % WORD_BITS for size in shape):
        return "sizes whose codes do not fill whole words"
    return None


CONSTRAINTS = FormatConstraints(
    name="The GPTQ format",
    lacks=_lacks,
    grids=(INTEGER,),
    scale_dtype_name="float16",
    fp8_cache=False,
    uniform=True,
    tables=(),
)


def encode(name: str, weight: Weight) -> dict[str, Tensor]:
    if isinstance(weight, Tensor):
        return {name: weight}
    scheme = weight.scheme
    width = weight.shape[1]
    scales = weight.scales.T
    zeros = full_zeros(weight).T
    g_idx = plain_g_idx(width, scheme.group(width))
    if is_scattered(weight):
        first_groups, sizes = uneven_groups(weight)
        scales = scales[first_groups]
        zeros = zeros[first_groups]
        g_idx = torch.repeat_interleave(sizes).int()
    if scheme.symmetric:
        zeros = zeros - 1
    module = name.removesuffix(".weight")
    return {
        f"{module}.qweight": pack_bits(weight.by_input(weight.codes), scheme.bits).T,
        f"{module}.qzeros": pack_bits(zeros, scheme.bits),
        f"{module}.scales": scales.half(),
        f"{module}.g_idx": weight.by_input(g_idx),
    }


def describe(
    schemes: Mapping[str, Scheme], ignored: Sequence[str], embedding: str, fp8_cache: bool = False
) -> dict[str, Any]:
    scheme = next(iter(schemes.values()))
    return {
        "quant_method": NAME,
        "bits": scheme.bits,
        "group_size": scheme.groupsize or -1,
        "sym": scheme.symmetric,
        "desc_act": any(each.ordered for each in schemes.values()),
        "lm_head": False,
        "checkpoint_format": _VERSION_1 if scheme.symmetric else _VERSION_2,
    }


def beside(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {SETTINGS_FILE: settings}


def find(settings: Any, stored: dict[str, Stored], source: object) -> tuple[dict[str, Quantized], bool]:
    unreadable = None
    if _layout(settings) not in (_VERSION_1, _VERSION_2):
        unreadable = f"the layout {_layout(settings)}"
    elif settings.get("rotation"):
        unreadable = f"the rotation {settings['rotation']}"
    if unreadable:
        raise InputError(f"{source} describes {unreadable}, which qtool cannot read. Use the float model.")
    modules = packed_modules(stored)
    return {f"{module}.weight": _find_weight(module, settings, stored, source) for module in modules}, False


def _layout(settings: Mapping[str, Any]) -> str:
    if settings.get("is_marlin_format"):
        return "marlin"
    return str(settings.get("checkpoint_format") or settings.get("format") or _VERSION_1).lower()


def _per_layer_settings(settings: Mapping[str, Any]) -> object:
    """Return GPTQModel's or auto-round's table of linears that differ from the rest, if there is one."""
    return settings.get("dynamic") or settings.get("extra_config")


def _bits_of(zeros: Stored, scales: Stored, settings: Mapping[str, Any]) -> int | None:
    """Return the width of a linear's codes. In a mixed model, only the shapes may tell."""
    groups, rows = scales.shape
    fitting = [bits for bits in _BITS if zeros.shape == (groups, packed_words(rows, bits))]
    stated = settings.get("bits", settings.get("w_bit"))
    if stated in fitting:
        return int(stated)
    return fitting[0] if len(fitting) == 1 and _per_layer_settings(settings) else None


def _subtracts_from_words(settings: Mapping[str, Any]) -> bool:
    """GPTQModel subtracts version 1's ones from a whole word, so a zero point of 0 borrows from the next."""
    return _layout(settings) == _VERSION_1 and "gptqmodel" in str(settings.get("meta")).lower()


def _read_zeros(words: Tensor, bits: int, rows: int, settings: Mapping[str, Any]) -> Tensor:
    """Return the zero points as uint8 [rows, groups]."""
    if _subtracts_from_words(settings) and WORD_BITS % bits == 0:
        one_in_each_field = sum(1 << shift for shift in range(0, WORD_BITS, bits))
        return unpack_bits(words + one_in_each_field, bits, rows).T
    zeros = unpack_bits(words, bits, rows)
    if _layout(settings) == _VERSION_1:
        zeros = (zeros + 1) & ((1 << bits) - 1)
    return zeros.T


def _find_weight(module: str, settings: Any, stored: Mapping[str, Stored], source: object) -> Quantized:
    codes, zeros, scales = packed_parts(module, stored, source)
    g_idx = stored.get(f"{module}.g_idx")
    groups, rows = scales.shape
    bits = _bits_of(zeros, scales, settings)
    if bits is None or codes.shape[1] != rows:
        raise misfit(module, source)
    width = codes.shape[0] * WORD_BITS // bits
    if (g_idx and g_idx.shape != (width,)) or (settings.get("desc_act") and not g_idx):
        raise misfit(module, source)

    def read_grouping() -> Grouping:
        indices = g_idx.read() if g_idx else plain_g_idx(width, group_size(settings, width, groups))
        return Grouping.of(indices, groups, module)

    def read_zeros() -> Tensor:
        return _read_zeros(zeros.read(), bits, rows, settings)

    scheme = read_grouping().scheme(bits, read_zeros(), per_channel=settings.get("group_size") != width)
    stated_symmetric = settings.get("sym") is True and "'sym': False" not in str(
        _per_layer_settings(settings)
    )
    is_ambiguous = _subtracts_from_words(settings) and WORD_BITS % bits != 0
    if not scheme.symmetric and (stated_symmetric or is_ambiguous):
        raise InputError(
            f"The zero points of {module} are not what {source} says, or their packing is ambiguous. "
            "Check its checkpoint_format (gptq or gptq_v2), or save the model again as gptq_v2."
        )

    def read() -> QuantizedWeight:
        unpacked = unpack_bits(codes.read().T, bits, width)
        return read_grouping().weight(unpacked, scales.read().T, read_zeros(), scheme)

    tensors = tuple(part for part in (scales, codes, zeros, g_idx) if part)
    return Quantized(shape=(rows, width), scheme=scheme, tensors=tensors, read=read)
