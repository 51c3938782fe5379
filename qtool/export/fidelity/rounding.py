"""How the runtime of each format rounds a quantized linear's input."""

from collections.abc import Callable

from torch import Tensor

from qtool.export.executorch import rounding as xnnpack
from qtool.models.config import HEAD
from qtool.models.native import NativeModel, require_native
from qtool.models.pretrained import Pretrained
from qtool.models.structure import all_branches
from qtool.numerics.activations import round_activations
from qtool.numerics.weight import QuantizedWeight

InputRounding = Callable[[str, Tensor, QuantizedWeight], Tensor]
"""It takes a linear's name, its input and its weight, and returns the rounded input."""


def rounding_for(format: str, model: Pretrained) -> InputRounding | None:
    """Return None where neither the schemes nor the format round the activations or the KV cache.

    What qtool's own kernels round for speed (`kernels/cpu/csrc/rounding.h`, and a cache in float16) is left
    out, so it is not in the KL. `export/verify/` catches only a gross fault in it, and only in an artifact.
    """
    if format == "hf":
        return None
    if format == "pte":
        return _xnnpack_rounding(require_native(model, "A .pte")) if model.schemes else None
    if model.checkpoint.fp8_cache or any(scheme.activations for scheme in model.schemes.values()):
        return _scheme_rounding
    return None


def _scheme_rounding(module: str, x: Tensor, weight: QuantizedWeight) -> Tensor:
    input_scale = None if weight.input_scale is None else weight.input_scale.to(x.device)
    return round_activations(x, weight.scheme.activations, input_scale)


def _xnnpack_rounding(model: NativeModel) -> InputRounding:
    """XNNPACK rounds every quantized linear's input to int8, in two parts where the export splits it."""
    # The split inputs are named after the decoder's modules, of which each holds one input group.
    decoder_names = {HEAD: "head"}
    for index, branch in enumerate(all_branches(model.config)):
        for group in branch.groups:
            decoder_names |= dict.fromkeys(group.rows_by_module, f"branches.{index}.{group.name}")
    split_groups = {name.partition(".parts.")[0] for name in xnnpack.choose(model).split}

    def round_input(module: str, x: Tensor, weight: QuantizedWeight) -> Tensor:
        return xnnpack.rounded(x, split=decoder_names[module] in split_groups)

    return round_input
