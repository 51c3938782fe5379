"""AutoAWQ's GEMM format: int4 along the outputs, with each word's eight in an order of its own."""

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

NAME = "awq"


def _obstacle(module: str, scheme: Scheme, shape: Shape) -> str | None:
    if scheme.bits != 4 or shape[0] % 8:
        return "any codes but int4, in a multiple of 8 rows"
    return weights_only(scheme) or in_order(scheme)


_EXAMPLE = '{"linear:int4-awq": {"groupsize": 32}}'
CONSTRAINTS = FormatConstraints(
    "The AWQ format", _obstacle, _EXAMPLE, "float16", kv_cache=False, uniform=True, tables=()
)


def _pack(codes: Tensor) -> Tensor:
    """[N, K] -> [K, N / 8], the even rows of each word first."""
    return pack_bits(codes.T.unflatten(1, (-1, 4, 2)).transpose(2, 3).flatten(1), 4)


def _unpack(words: Tensor) -> Tensor:
    return unpack_bits(words, 4, 8 * words.shape[1]).unflatten(1, (-1, 2, 4)).transpose(2, 3).flatten(1).T


def encode(name: str, weight: Weight) -> dict[str, Tensor]:
    if isinstance(weight, Tensor):
        return {name: weight}
    parts = {
        "qweight": _pack(weight.codes),
        "qzeros": _pack(full_zeros(weight)),
        "scales": weight.scales.T.half(),
    }
    return {name.removesuffix("weight") + part: tensor for part, tensor in parts.items()}


def describe(
    schemes: Mapping[str, Scheme], ignored: Sequence[str], embedding: str, kv_cache: bool = False
) -> dict[str, Any]:
    size = next(iter(schemes.values())).groupsize or -1
    return {"quant_method": NAME, "bits": 4, "group_size": size, "zero_point": True, "version": "gemm"}


def beside(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {}


def find(settings: Any, stored: dict[str, Stored], source: object) -> tuple[dict[str, Quantized], bool]:
    layout, bits = (
        str(settings.get("version") or "gemm").lower(),
        settings.get("bits", settings.get("w_bit", 4)),
    )
    if (layout, bits) != ("gemm", 4) or settings.get("backend") == "llm-awq":
        raise InputError(
            f"{source} describes AWQ's {layout} layout of {bits} bits, and qtool reads only gemm of 4. "
            "Use the float model."
        )
    modules = packed_modules(stored)
    return {f"{module}.weight": _find(module, settings, stored, source) for module in modules}, False


def _find(module: str, settings: Any, stored: Mapping[str, Stored], source: object) -> Quantized:
    codes, zeros, scales = packed_parts(module, stored, source)
    (groups, rows), width = scales.shape, codes.shape[0]
    if (8 * codes.shape[1], zeros.shape) != (rows, (groups, rows // 8)):
        raise misfit(module, source)
    grouping = Grouping.of(plain_g_idx(width, group_size(settings, width, groups)), groups, module)
    scheme = grouping.scheme(4, _unpack(zeros.read()), settings.get("group_size") != width)

    def read() -> QuantizedWeight:
        return grouping.weight(_unpack(codes.read()), scales.read().T, _unpack(zeros.read()), scheme)

    return Quantized((rows, width), scheme, (scales, codes, zeros), read)
