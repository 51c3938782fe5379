"""The GPTQ format of AutoGPTQ and GPTQModel. Version 1 stores each zero point less one."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from qtool.errors import InputError
from qtool.formats.group_index import Grouping, full_zeros, is_scattered, plain_g_idx, runs
from qtool.formats.packed import group_size, misfit, packed_modules, packed_parts
from qtool.formats.stored import Quantized, Stored
from qtool.numerics.packing import pack_bits, unpack_bits
from qtool.numerics.weight import QuantizedWeight, Weight
from qtool.spec import Scheme
from qtool.spec.constraints import FormatConstraints, Shape, weights_only
from qtool.spec.keys import BITS

NAME = "gptq"


def _obstacle(module: str, scheme: Scheme, shape: Shape) -> str | None:
    whole = all(size * scheme.bits % 32 == 0 for size in shape)
    return weights_only(scheme) or (None if whole else "sizes whose codes do not fill whole words")


CONSTRAINTS = FormatConstraints(
    "The GPTQ format", _obstacle, scales="float16", kv_cache=False, uniform=True, tables=()
)


def encode(name: str, weight: Weight) -> dict[str, Tensor]:
    if isinstance(weight, Tensor):
        return {name: weight}
    module, scheme, width = name.removesuffix(".weight"), weight.scheme, weight.shape[1]
    groups, g_idx = slice(None), plain_g_idx(width, scheme.group(width))
    if is_scattered(weight):
        groups, counts = runs(weight)  # type: ignore[assignment]
        g_idx = torch.repeat_interleave(counts).int()
    return {
        f"{module}.qweight": pack_bits(weight.by_input(weight.codes), scheme.bits).T,
        f"{module}.qzeros": pack_bits(full_zeros(weight).T[groups] - int(scheme.symmetric), scheme.bits),
        f"{module}.scales": weight.scales.T[groups].half(),
        f"{module}.g_idx": weight.by_input(g_idx),
    }


def describe(
    schemes: Mapping[str, Scheme], ignored: Sequence[str], embedding: str, kv_cache: bool = False
) -> dict[str, Any]:
    scheme = next(iter(schemes.values()))
    return {
        "quant_method": NAME,
        "bits": scheme.bits,
        "group_size": scheme.groupsize or -1,
        "sym": scheme.symmetric,
        "desc_act": any(each.ordered for each in schemes.values()),
        "lm_head": False,
        "checkpoint_format": "gptq"
        if scheme.symmetric
        else "gptq_v2",  # readers of version 1 disagree on a zero of 0
    }


def beside(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {"quantize_config.json": settings}


def find(settings: Any, stored: dict[str, Stored], source: object) -> tuple[dict[str, Quantized], bool]:
    layout = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    layout = "marlin" if settings.get("is_marlin_format") else layout
    for key, value in {
        "layout": layout not in ("gptq", "gptq_v2") and layout,
        "rotation": settings.get("rotation"),
    }.items():
        if value:
            raise InputError(
                f"{source} describes the {key} {value}, which qtool cannot read. Use the float model."
            )
    modules = packed_modules(stored)
    return {f"{m}.weight": _find(m, settings, layout == "gptq", stored, source) for m in modules}, False


def _find(
    module: str, settings: Any, less_one: bool, stored: Mapping[str, Stored], source: object
) -> Quantized:
    (codes, zeros, scales), g_idx = packed_parts(module, stored, source), stored.get(f"{module}.g_idx")
    groups, rows = scales.shape
    fitting = [bits for bits in BITS if zeros.shape == (groups, -(-rows * bits // 32))]
    said = settings.get("bits", settings.get("w_bit"))
    mixed = settings.get("dynamic") or settings.get("extra_config")
    bits = int(said) if said in fitting else fitting[0] if len(fitting) == 1 and mixed else 0
    if not bits or codes.shape[1] != rows:
        raise misfit(module, source)
    width = codes.shape[0] * 32 // bits
    if (g_idx and g_idx.shape != (width,)) or (settings.get("desc_act") and not g_idx):
        raise misfit(module, source)

    def grouping() -> Grouping:
        return Grouping.of(
            g_idx.read() if g_idx else plain_g_idx(width, group_size(settings, width, groups)), groups, module
        )

    # GPTQModel takes the ones from a whole word, so that a zero of 0 borrows from its neighbour.
    borrows = less_one and "gptqmodel" in str(settings.get("meta")).lower()

    def points() -> Tensor:
        words = zeros.read()
        if borrows and bits != 3:
            return unpack_bits(words + sum(1 << at for at in range(0, 32, bits)), bits, rows).T
        return ((unpack_bits(words, bits, rows) + int(less_one)) & ((1 << bits) - 1)).T

    scheme = grouping().scheme(bits, points(), settings.get("group_size") != width)
    said_symmetric = settings.get("sym") is True and "'sym': False" not in str(mixed)
    if not scheme.symmetric and (said_symmetric or (borrows and bits == 3)):
        raise InputError(
            f"The zero points of {module} are not what {source} says, or their packing is ambiguous. "
            "Check its checkpoint_format (gptq or gptq_v2), or save the model again as gptq_v2."
        )

    def read() -> QuantizedWeight:
        return grouping().weight(unpack_bits(codes.read().T, bits, width), scales.read().T, points(), scheme)

    return Quantized((rows, width), scheme, tuple(filter(None, (scales, codes, zeros, g_idx))), read)
