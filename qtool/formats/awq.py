"""AutoAWQ's GEMM format, which holds only int4. A module has three tensors:

    qweight   int32 [columns, rows / 8]
    qzeros    int32 [groups, rows / 8]
    scales    float16 [groups, rows]

A word holds eight neighbouring rows of one column, in the order 0, 2, 4, 6, 1, 3, 5, 7.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from qtool.errors import InputError
from qtool.formats.group_index import Grouping, full_zeros, plain_g_idx
from qtool.formats.packed import group_size, misfit, packed_modules, packed_parts
from qtool.formats.stored import Quantized, Stored
from qtool.numerics.packing import pack_bits, unpack_bits
from qtool.numerics.weight import QuantizedWeight, Weight
from qtool.spec import Scheme
from qtool.spec.constraints import FormatConstraints, Shape, in_order, weights_only
from qtool.spec.grids import INTEGER

NAME = "awq"
SETTINGS_FILE = "quant_config.json"

_BITS = 4
_ROWS_IN_WORD = 8


def _lacks(module: str, scheme: Scheme, shape: Shape) -> str | None:
    if scheme.type != INTEGER or scheme.bits != _BITS or shape[0] % _ROWS_IN_WORD:
        return "any codes but int4, in a multiple of 8 rows"
    return weights_only(scheme) or in_order(scheme)


CONSTRAINTS = FormatConstraints(
    name="The AWQ format",
    lacks=_lacks,
    grids=None,  # `_lacks` refuses every grid but the integer one, in words that say what would do.
    example='{"linear:int4-awq": {"groupsize": 32}}',
    scale_dtype_name="float16",
    fp8_cache=False,
    uniform=True,
    tables=(),
)


def _pack(codes: Tensor) -> Tensor:
    """Pack uint8 [rows, columns] into int32 [columns, rows / 8]."""
    even_rows_first = codes.T.unflatten(1, (-1, 4, 2)).transpose(2, 3).flatten(1)
    return pack_bits(even_rows_first, _BITS)


def _unpack(words: Tensor) -> Tensor:
    even_rows_first = unpack_bits(words, _BITS, _ROWS_IN_WORD * words.shape[1])
    return even_rows_first.unflatten(1, (-1, 2, 4)).transpose(2, 3).flatten(1).T


def encode(name: str, weight: Weight) -> dict[str, Tensor]:
    if isinstance(weight, Tensor):
        return {name: weight}
    module = name.removesuffix(".weight")
    return {
        f"{module}.qweight": _pack(weight.codes),
        f"{module}.qzeros": _pack(full_zeros(weight)),
        f"{module}.scales": weight.scales.T.half(),
    }


def describe(
    schemes: Mapping[str, Scheme], ignored: Sequence[str], embedding: str, fp8_cache: bool = False
) -> dict[str, Any]:
    size = next(iter(schemes.values())).groupsize or -1
    return {"quant_method": NAME, "bits": _BITS, "group_size": size, "zero_point": True, "version": "gemm"}


def beside(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {}


def find(settings: Any, stored: dict[str, Stored], source: object) -> tuple[dict[str, Quantized], bool]:
    layout = str(settings.get("version") or "gemm").lower()
    bits = settings.get("bits", settings.get("w_bit", _BITS))
    if layout != "gemm" or bits != _BITS or settings.get("backend") == "llm-awq":
        raise InputError(
            f"{source} describes AWQ's {layout} layout of {bits} bits, and qtool reads only gemm of 4. "
            "Use the float model."
        )
    modules = packed_modules(stored)
    return {f"{module}.weight": _find_weight(module, settings, stored, source) for module in modules}, False


def _find_weight(module: str, settings: Any, stored: Mapping[str, Stored], source: object) -> Quantized:
    codes, zeros, scales = packed_parts(module, stored, source)
    groups, rows = scales.shape
    width, words = codes.shape
    if _ROWS_IN_WORD * words != rows or zeros.shape != (groups, words):
        raise misfit(module, source)
    grouping = Grouping.of(plain_g_idx(width, group_size(settings, width, groups)), groups, module)
    scheme = grouping.scheme(_BITS, _unpack(zeros.read()), per_channel=settings.get("group_size") != width)

    def read() -> QuantizedWeight:
        return grouping.weight(_unpack(codes.read()), scales.read().T, _unpack(zeros.read()), scheme)

    return Quantized(shape=(rows, width), scheme=scheme, tensors=(scales, codes, zeros), read=read)
