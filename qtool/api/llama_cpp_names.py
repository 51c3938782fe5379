"""What one of llama.cpp's names, such as q4_k_m, means for an output that is not a GGUF.

It gives the weights that the GGUF would have. So a folder that was made under a name converts to that file.
"""

from collections.abc import Mapping
from dataclasses import replace

from qtool.errors import InputError, UnavailableError, option
from qtool.export.delivery import Delivery
from qtool.export.exporter import Exporter, ExportSettings
from qtool.export.exporters import exporter_for
from qtool.export.gguf import llama_cpp_sizes
from qtool.export.outer_constraints import outer_constraints
from qtool.models.config import HEAD
from qtool.models.native import native_view
from qtool.models.pretrained import Pretrained
from qtool.spec import Scheme
from qtool.spec.constraints import ANY, FormatConstraints, Shape, Sizing
from qtool.spec.grids import Q4_K

_FLOAT16_BYTES = 2


def constraints_under_name(
    name: str, model: Pretrained, exporter: Exporter, own: FormatConstraints
) -> FormatConstraints:
    """Return the constraints of a plan for `model`. `own` are the output's, under the same names."""
    if own.grids is not None and Q4_K not in own.grids:
        raise InputError(
            f"{name} is a mix of GGUF's types, which the {exporter.name} format cannot hold. "
            f"Write a .gguf or a .so, or let {option('size')} choose among this format's types."
        )
    of_gguf = _gguf_constraints(name, model) or replace(ANY, sizing=_sizing_without_gguf(model))

    def lacks(module: str, scheme: Scheme, shape: Shape) -> str | None:
        return own.lacks(module, scheme, shape) or of_gguf.obstacle(module, scheme, shape)

    return replace(
        own,
        lacks=lacks,
        scale_dtype_name="float16",
        ties=of_gguf.ties,
        fused=[*own.fused, *of_gguf.fused],
        one_of=(),
        also_suit=(),
        sizing=of_gguf.sizing,
    )


def _gguf_constraints(name: str, model: Pretrained) -> FormatConstraints | None:
    """Return None for a model that cannot become a GGUF, or where the gguf package is missing."""
    try:
        view = native_view(model).decoder_only()
        constraints = Delivery(view, exporter_for("gguf"), ExportSettings()).constraints
        assert constraints.sizing and constraints.sizing.llama_cpp_bytes
        constraints.sizing.output_bytes({}, view.outline.tied)
        constraints.sizing.llama_cpp_bytes(name, view.outline.tied)
    except (InputError, UnavailableError):
        return None
    return outer_constraints(constraints, view) if view.is_view else constraints


def _sizing_without_gguf(model: Pretrained) -> Sizing:
    """Count only the linears, as a GGUF would store them."""
    shapes = model.outline.matrix_shapes

    def weight_bytes(module: str, scheme: Scheme) -> int:
        return scheme.bytes(shapes[module], _FLOAT16_BYTES)

    def output_bytes(schemes: Mapping[str, Scheme], tied: bool) -> int:
        return sum(
            weight_bytes(module, schemes[module]) if module in schemes else _FLOAT16_BYTES * rows * width
            for module, (rows, width) in shapes.items()
            if not (tied and module == HEAD)
        )

    def llama_cpp_bytes(name: str, tied: bool) -> int:
        return llama_cpp_sizes.linear_bytes(model.outline, name, tied=tied)

    return Sizing(weight_bytes, output_bytes, llama_cpp_bytes)
