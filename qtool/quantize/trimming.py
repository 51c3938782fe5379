"""Makes q4_0 and q8_0 as small as llama.cpp's files, which have the same tensors but no manifest."""

import logging

from qtool.models.linears import LinearInfo, Role
from qtool.models.outline import Outline
from qtool.quantize.plan import plan_outline
from qtool.spec import QuantSpec, Scheme
from qtool.spec.constraints import FormatConstraints
from qtool.spec.grids import IQ4_XS, Q6_K
from qtool.spec.quantspec import Override
from qtool.spec.rule import rule_for
from qtool.system.output import human_size

log = logging.getLogger(__name__)

_NEXT_GRID = {"q4_0": IQ4_XS, "q8_0": Q6_K}  # Each is a little smaller, and nearly as close.
_LEAST_SENSITIVE_FIRST = (Role.GATE, Role.UP, Role.QUERY, Role.DOWN, Role.OTHER)


def trimmed(spec: QuantSpec, outline: Outline, constraints: FormatConstraints) -> QuantSpec:
    """Return a GGUF's spec with overrides that move as few linears as will do to the next smaller type."""
    sizing = constraints.sizing
    if spec.name not in _NEXT_GRID or sizing is None or sizing.llama_cpp_bytes is None:
        return spec
    recipes = plan_outline(spec, outline, constraints).recipes
    schemes = {module: recipe.scheme for module, recipe in recipes.items()}
    limit = sizing.llama_cpp_bytes(spec.name, outline.tied)
    excess = sizing.output_bytes(schemes, outline.tied and constraints.ties) - limit
    smaller = Scheme.on(_NEXT_GRID[spec.name])
    bound_together = {module for modules in constraints.fused for module in modules}

    def can_move(linear: LinearInfo) -> bool:
        is_free = linear.name in recipes and linear.name not in bound_together and linear.expert is None
        fits = smaller.fits(linear.shape[1]) and not constraints.obstacle(linear.name, smaller, linear.shape)
        return is_free and fits and linear.role in _LEAST_SENSITIVE_FIRST

    def likely_harm(linear: LinearInfo) -> tuple[int, int, int]:
        from_middle = abs((linear.block or 0) - len(outline.blocks) // 2)
        return _LEAST_SENSITIVE_FIRST.index(linear.role), -linear.shape[0], from_middle

    unstacked = (linear for group in outline.groups if not group.stacked_as for linear in group.linears)
    overrides = []
    saved = 0
    for linear in sorted(filter(can_move, unstacked), key=likely_harm):
        if saved >= excess:
            break
        module = linear.name
        saved += sizing.weight_bytes(module, schemes[module]) - sizing.weight_bytes(module, smaller)
        overrides.append(Override(module, rule_for(smaller, recipes[module].method)))
    if saved < excess:
        log.info("The file's records make it up to %s larger than llama.cpp's.", human_size(excess))
        return spec
    return spec.model_copy(update={"overrides": tuple(overrides)})
