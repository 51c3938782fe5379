"""The constraints on a native view, under the names of the model that is quantized for it.

A file is written from the view, so its format speaks of the view's modules. The plan is made for
transformers' modules, which may have a wrapper's prefix, and may hold several of the view's linears in one.
"""

from collections.abc import Mapping
from dataclasses import replace

from qtool.models.native import NativeModel
from qtool.spec import Scheme
from qtool.spec.constraints import ROUND_SHAPE, FormatConstraints, Shape, Sizing


def outer_constraints(constraints: FormatConstraints, view: NativeModel) -> FormatConstraints:
    """Return constraints that a plan meets if the view of its result meets `constraints`."""
    shapes = view.outline.matrix_shapes

    def lacks(outer_module: str, scheme: Scheme, shape: Shape) -> str | None:
        for module in view.modules_of(outer_module):
            if lacking := constraints.lacks(
                module, scheme, shape if shape == ROUND_SHAPE else shapes[module]
            ):
                return lacking
        return None

    floats = {**view.outline.left_float, **constraints.float_only}
    return replace(
        constraints,
        lacks=lacks,
        fused=[list(map(view.outer_name, modules)) for modules in constraints.fused],
        float_only={view.outer_name(module): kind for module, kind in floats.items()},
        lacks_together=lambda schemes: constraints.lacks_together(view.schemes_from(schemes)),
        one_of=[outer_constraints(each, view) for each in constraints.one_of],
        also_suit=[outer_constraints(each, view) for each in constraints.also_suit],
        sizing=_outer_sizing(constraints.sizing, view) if constraints.sizing else None,
    )


def _outer_sizing(sizing: Sizing, view: NativeModel) -> Sizing:
    def weight_bytes(outer_module: str, scheme: Scheme) -> int:
        return sum(sizing.weight_bytes(module, scheme) for module in view.modules_of(outer_module))

    def output_bytes(outer_schemes: Mapping[str, Scheme], tied: bool) -> int:
        return sizing.output_bytes(view.schemes_from(outer_schemes), tied)

    return replace(sizing, weight_bytes=weight_bytes, output_bytes=output_bytes)
