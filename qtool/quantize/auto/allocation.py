"""linear:auto's choice: a scheme for each unit, with the bits where they lower the KL divergence most."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from qtool.models.outline import Outline
from qtool.models.pretrained import Pretrained
from qtool.quantize.auto import sensitivity
from qtool.quantize.auto.budget import Costs, make_budget
from qtool.quantize.auto.chosen_spec import chosen_spec
from qtool.quantize.auto.sensitivity import Losses, Unit
from qtool.quantize.plan import Plan, plan_outline
from qtool.spec import QuantSpec, Scheme
from qtool.spec.constraints import ANY, FormatConstraints
from qtool.system.progress import Progress, silent

_CELLS = 1 << 16  # The knapsack divides its spare bytes into at most this many steps.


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
) -> dict[Unit, Scheme]:
    """Measure what each unit loses in each scheme, and return the best choice within the spec's budget."""
    assert spec.auto
    budget = make_budget(model, spec, constraints, tied=model.confirm_tied())
    candidates = {unit: list(costs) for unit, costs in budget.costs.items()}
    losses = sensitivity.measure(
        model,
        candidates,
        sequences,
        gptq=spec.auto.method == "gptq",
        device=device,
        progress=progress,
        seed=seed,
        scratch=scratch,
    )
    return allocate(budget.costs, losses, budget.free)


def allocate(costs: Costs, losses: Losses, budget: int) -> dict[Unit, Scheme]:
    """Return the schemes whose losses add up to the least, and whose costs to at most `budget`.

    This is a multiple-choice knapsack. Every unit gets the bytes of its cheapest scheme. The rest are divided
    into cells, and cells(u, s) is what scheme s costs unit u beyond that, rounded up. With best[u][c] the
    least loss of the units up to u in c cells,

        best[u][c] = min over s of best[u - 1][c - cells(u, s)] + loss(u, s).
    """
    cheapest = {unit: min(unit_costs.values()) for unit, unit_costs in costs.items()}
    spare_bytes = budget - sum(cheapest.values())
    cell_bytes = spare_bytes // _CELLS + 1
    room = spare_bytes // cell_bytes

    def cells(unit: Unit, scheme: Scheme) -> int:
        extra_bytes = costs[unit][scheme] - cheapest[unit]
        return (extra_bytes + cell_bytes - 1) // cell_bytes

    best = np.zeros(room + 1)
    best_scheme_index = {}
    for unit, schemes in costs.items():
        totals = np.full((len(schemes), room + 1), np.inf)
        for index, scheme in enumerate(schemes):
            used = cells(unit, scheme)
            if used <= room:
                totals[index, used:] = best[: room + 1 - used] + losses[unit][scheme]
        best = totals.min(0)
        best_scheme_index[unit] = totals.argmin(0).astype(np.uint8)

    # The choice is read back from the last unit to the first.
    chosen = {}
    for unit in reversed(costs):
        chosen[unit] = list(costs[unit])[best_scheme_index[unit][room]]
        room -= cells(unit, chosen[unit])
    return {unit: chosen[unit] for unit in costs}


def plan_with(
    chosen: Mapping[Unit, Scheme],
    *,
    plan: Plan,
    spec: QuantSpec,
    outline: Outline,
    constraints: FormatConstraints = ANY,
) -> Plan:
    """Return the plan of `spec` with the chosen schemes in the place of its placeholders."""
    recipes = dict(plan.recipes)
    for unit, scheme in chosen.items():
        for module in unit:
            recipes[module] = replace(recipes[module], scheme=scheme)
    schemes = {module: recipe.scheme for module, recipe in recipes.items()}
    constraints.check(schemes, outline.matrix_shapes, plan.fp8_cache)
    # The manifest records an ordinary spec that gives the same recipes, with its defaults filled in.
    recorded_spec = plan_outline(chosen_spec(spec, chosen, outline), outline, constraints).spec
    return replace(plan, recipes=recipes, spec=recorded_spec, automatic=False)
