"""The sizes of an output, for a plan that must meet a size."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch

from qtool.export.exporter import Exporter
from qtool.export.gguf import llama_cpp_sizes
from qtool.export.sizes import OutputDescription
from qtool.models.pretrained import Pretrained
from qtool.spec import Scheme
from qtool.spec.constraints import Sizing

# What a size budget sets aside for what the estimate cannot know: the manifest's record of each linear and of
# the chosen spec.
_RESERVE = 4096
_RESERVE_PER_MATRIX = 768
_ZIPPED_RESERVE_PER_MATRIX = 16  # One file's manifest is compressed, and its estimate counts the records.


def output_sizing(model: Pretrained, exporter: Exporter, length: int) -> Sizing:
    """`length` is that of a compiled file's cache."""
    dtype = model.checkpoint.dtype
    shapes = model.outline.matrix_shapes
    scale_dtype_name = exporter.constraints.scale_dtype_name
    scale_dtype = getattr(torch, scale_dtype_name) if scale_dtype_name else dtype
    blank = OutputDescription(model, {}, tied=False, scale_dtype=scale_dtype, length=length)
    tensor_bytes = blank.tensor_sizer(partial(exporter.stored_bytes, dtype=dtype))
    per_matrix = _RESERVE_PER_MATRIX if exporter.is_folder else _ZIPPED_RESERVE_PER_MATRIX
    reserve = _RESERVE + per_matrix * len(shapes) + exporter.reserve_for_code(shapes.values())
    if exporter.holds_whole_model:  # It records the channel scales that GPTQ folds, one for each input.
        groups = [*model.outline.groups, model.outline.head]
        reserve += sum(torch.float32.itemsize * group.width for group in groups)

    def output_bytes(schemes: Mapping[str, Scheme], tied: bool) -> int:
        return exporter.size(replace(blank, schemes=schemes, tied=tied)) + reserve

    def weight_bytes(module: str, scheme: Scheme) -> int:
        rows, width = shapes[module]
        padding = -rows % exporter.row_multiple
        return tensor_bytes(module, scheme, (rows + padding, width))

    def llama_cpp_bytes(name: str, tied: bool) -> int:
        return llama_cpp_sizes.file_bytes(blank.native_model, name, tied=tied)

    return Sizing(weight_bytes, output_bytes, llama_cpp_bytes if exporter.name == "gguf" else None)
