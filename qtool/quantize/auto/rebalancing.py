"""A spec's `rebalance`: its bytes, spent by linear:auto on grids that a CPU runs about as fast as int4."""

import logging
import math

from qtool.models.config import EMBEDDING, HEAD
from qtool.models.pretrained import Pretrained
from qtool.quantize.auto.budget import TooSmallError, make_budget, real_sizing
from qtool.quantize.plan import module_owners, plan_outline
from qtool.spec import QuantSpec
from qtool.spec.auto import Auto
from qtool.spec.constraints import FormatConstraints
from qtool.spec.options import GptqSettings, TuningOptions

log = logging.getLogger(__name__)

_DECIMALS = 4


def rebalanced(spec: QuantSpec, model: Pretrained, constraints: FormatConstraints) -> QuantSpec:
    """Return the spec with linear:auto in the place of its linear key, and of a shared `embedding`."""
    outline = model.outline
    key_of_part = spec.owners()
    linear_rule = spec.rules[key_of_part["blocks"]]
    assert linear_rule
    has_tables = spec.rules.get("embedding") is not None and key_of_part["head"] == "embedding"
    replaced = {linear_rule.key, "embedding"} if has_tables else {linear_rule.key}

    recipes = plan_outline(spec, outline, constraints).recipes
    owners = module_owners(spec, outline.linears)
    modules = [module for module in recipes if owners[module] in replaced]
    if outline.tied and constraints.ties and EMBEDDING in modules and HEAD in modules:
        modules.remove(HEAD)
    shapes = outline.matrix_shapes
    sizing = real_sizing(model, constraints)
    size = sum(sizing.weight_bytes(module, recipes[module].scheme) for module in modules)
    weights = sum(math.prod(shapes[module]) for module in modules)

    settings = linear_rule.options.model_dump(
        include={*GptqSettings.model_fields, *TuningOptions.model_fields}
    )
    auto = Auto(bits=round(8 * size / weights, _DECIMALS), grids="fast", tables=has_tables, **settings)
    rules = {key: rule for key, rule in spec.rules.items() if key not in replaced}
    automatic = spec.model_copy(update={"auto": auto, "rules": rules, "rebalance": False})
    try:
        make_budget(model, automatic, constraints, tied=outline.tied)
    except TooSmallError:
        log.info("The grids of 'rebalance' take more than %g bits, so the spec is used as it is.", auto.bits)
        return spec
    return automatic
