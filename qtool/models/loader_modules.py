"""The modules that a folder's quantization_config speaks of, under every name that a loader may use."""

from collections.abc import Mapping
from typing import NamedTuple

from qtool.formats import compressed_tensors
from qtool.formats.consumers import CONSUMERS
from qtool.formats.module_patterns import ignore_list
from qtool.models.config import EMBEDDING
from qtool.models.outline import Outline
from qtool.models.pretrained import Pretrained
from qtool.spec import Scheme
from qtool.spec.grids import NVFP4


class LoaderModules(NamedTuple):
    quantized: dict[str, Scheme]
    ignored: list[str]


def loader_modules(
    model: Pretrained, written: Mapping[str, Scheme | None], *, patterns: bool
) -> LoaderModules:
    """`written` has each matrix of the folder. With `patterns`, one entry may ignore many modules."""
    outline = model.outline
    quantized = {module: scheme for module, scheme in written.items() if scheme}
    loader_names = model.loader_names()
    # A tied head is not written, and float experts may be fused, but loaders ask about both.
    in_experts = [linear for experts in outline.experts for linear in experts.linears]
    matrices = dict.fromkeys([*written, *loader_names, *in_experts])
    ignored = [module for module in matrices if module not in quantized and module != EMBEDDING]
    for module, loader_name in loader_names.items():
        if module in quantized and quantized[module].type in compressed_tensors.GRIDS:
            quantized[loader_name] = quantized[module]
        elif loader_name not in matrices:  # Only qtool reads any other grid, by the name in the folder.
            ignored.append(loader_name)
    if patterns:
        # Experts that are only passed on may be fused too, as an MTP head's are.
        ignored += [
            module for module in outline.left_float if ".experts." in module and module not in matrices
        ]
        ignored = ignore_list(ignored, quantized, by_role=outline.left_float)
    return LoaderModules(quantized, ignored)


def private_experts(outline: Outline) -> frozenset[str]:
    """Return the linears of the experts that no program but qtool is known to load quantized."""
    if any(outline.family in consumer.splits_experts_of for consumer in CONSUMERS.values()):
        return frozenset()
    return frozenset(linear for each in outline.experts if not each.loads_apart for linear in each.linears)


def has_misread_nvfp4(outline: Outline, schemes: Mapping[str, Scheme]) -> bool:
    """Tell whether transformers would load experts in NVFP4, whose global scales it silently leaves out."""
    first_linears = [each.linears[0] for each in outline.experts if each.loads_apart]
    return any(schemes[linear].type == NVFP4 for linear in first_linears if linear in schemes)
