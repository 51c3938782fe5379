"""linear:auto's choice: a scheme for each unit, with the bits where they lower the KL divergence most."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from qtool.models.outline import Outline
from qtool.models.pretrained import Pretrained
from qtool.quantize.auto import sensitivity
from qtool.quantize.auto.budget import Budget, make_budget
from qtool.quantize.auto.chosen_spec import chosen_spec
from qtool.quantize.auto.knapsack import Choice, Losses, allocate, fill
from qtool.quantize.auto.units import Unit
from qtool.quantize.plan import Plan, plan_outline, with_schemes
from qtool.quantize.task import scale_dtype
from qtool.spec import QuantSpec, Scheme
from qtool.spec.constraints import ANY, FormatConstraints
from qtool.spec.grids import AFFINE, IQ4_XS, MXFP4, NVFP4, Q3_K
from qtool.system.progress import Progress, silent

_NEAR_BITS = 0.6  # A unit's schemes are tried if they lie within so many bits a weight of its choice.
_TINY = 1e-30
# llama.cpp has no repacked CPU kernels for the first three, and few programs run FP4. So each of these is
# chosen only where its loss is less by this factor.
_HANDICAPS = {Q3_K: 1.02, IQ4_XS: 1.02, AFFINE: 1.02, MXFP4: 1.1, NVFP4: 1.1}


def choose_schemes(
    model: Pretrained,
    spec: QuantSpec,
    sequences: Sequence[list[int]],
    *,
    device: torch.device,
    constraints: FormatConstraints = ANY,
    seed: int = 0,
    scratch: Path | None = None,
    progress: Progress = silent,
) -> Choice:
    """Measure what each unit loses in each scheme, and return the best choice within the spec's budget."""
    assert spec.auto
    plan = plan_outline(spec, model.outline, constraints)
    budget = make_budget(model, spec, constraints, tied=model.confirm_tied())
    if budget.free >= budget.most:
        return budget.even_choice()
    samples = sensitivity.measure(
        model,
        budget.costs,
        sequences,
        gptq=spec.auto.method == "gptq",
        device=device,
        progress=progress,
        seed=seed,
        scratch=scratch,
    )
    dtype = scale_dtype(model.checkpoint.dtype, constraints)

    def loss(unit: Unit, scheme: Scheme) -> float:
        recipe = replace(plan.recipes[unit[0]], scheme=scheme)
        return _HANDICAPS.get(scheme.type, 1) * sum(sample.loss(recipe, dtype) for sample in samples[unit])

    levels = {unit: sum(sample.loss_of_zeros() for sample in own) for unit, own in samples.items()}
    return best_choice(budget, loss, levels)


def best_choice(
    budget: Budget, loss: Callable[[Unit, Scheme], float], levels: Mapping[Unit, float]
) -> Choice:
    """Return the choice of least loss. `loss` is slow, so it is asked only about the likely schemes.

    The first choice supposes that a unit with b bits a weight loses its level times 4^-b. Each round tries
    the schemes near the last choice, and chooses again among all that have been tried.
    """
    lead = {unit: math.log(level / budget.weights[unit] + _TINY, 4) for unit, level in levels.items()}
    chosen = fill(budget.costs, budget.weights, budget.free, lead=lead)
    losses: Losses = {unit: {} for unit in chosen}
    while untried := [
        (unit, scheme)
        for unit in chosen
        for scheme in _near(chosen[unit], budget.costs[unit], budget.weights[unit])
        if scheme not in losses[unit]
    ]:
        for unit, scheme in untried:
            losses[unit][scheme] = loss(unit, scheme)
        chosen = allocate(budget.costs, losses, budget.free)
    return chosen


def _near(chosen: Scheme, costs: Mapping[Scheme, int], weights: int) -> list[Scheme]:
    """Return the schemes of about the chosen one's size, and those of the next size on either side."""
    reach = _NEAR_BITS * weights / 8
    low = max((cost for cost in costs.values() if cost < costs[chosen] - reach), default=0)
    high = min((cost for cost in costs.values() if cost > costs[chosen] + reach), default=math.inf)
    return [scheme for scheme, cost in costs.items() if low <= cost <= high]


def plan_with(
    chosen: Choice, *, plan: Plan, spec: QuantSpec, outline: Outline, constraints: FormatConstraints = ANY
) -> Plan:
    """Return the plan of `spec` with the chosen schemes in the place of its placeholders."""
    plan = with_schemes(plan, chosen, outline, constraints)
    # The manifest records an ordinary spec that gives the same recipes, with its defaults filled in.
    recorded_spec = plan_outline(
        chosen_spec(spec, chosen, outline, plan.left_float), outline, constraints
    ).spec
    return replace(plan, spec=recorded_spec, automatic=False)
