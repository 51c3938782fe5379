"""Choosing one scheme for each unit, within a number of bytes."""

from collections.abc import Mapping

import numpy as np

from qtool.quantize.auto.units import Unit
from qtool.spec import Scheme

_CELLS = 1 << 16  # The knapsack divides its spare bytes into at most this many steps.

Costs = dict[Unit, dict[Scheme, int]]
"""The bytes of each unit in each scheme that it can have."""
Losses = dict[Unit, dict[Scheme, float]]
Choice = dict[Unit, Scheme]


def allocate(costs: Costs, losses: Losses, budget: int) -> Choice:
    """Return the schemes whose losses add up to the least, and whose costs to at most `budget`.

    Only schemes that have a loss are considered.

    This is a multiple-choice knapsack. Every unit gets the bytes of its cheapest scheme. The rest are divided
    into cells, and cells(u, s) is what scheme s costs unit u beyond that, rounded up. With best[u][c] the
    least loss of the units up to u in c cells,

        best[u][c] = min over s of best[u - 1][c - cells(u, s)] + loss(u, s).
    """
    cheapest = {unit: min(costs[unit][scheme] for scheme in losses[unit]) for unit in costs}
    spare_bytes = budget - sum(cheapest.values())
    cell_bytes = spare_bytes // _CELLS + 1
    room = spare_bytes // cell_bytes

    def cells(unit: Unit, scheme: Scheme) -> int:
        extra_bytes = costs[unit][scheme] - cheapest[unit]
        return (extra_bytes + cell_bytes - 1) // cell_bytes

    best = np.zeros(room + 1)
    best_scheme_index = {}
    for unit in costs:
        totals = np.full((len(losses[unit]), room + 1), np.inf)
        for index, (scheme, loss) in enumerate(losses[unit].items()):
            used = cells(unit, scheme)
            if used <= room:
                totals[index, used:] = best[: room + 1 - used] + loss
        best = totals.min(0)
        best_scheme_index[unit] = totals.argmin(0).astype(np.uint8)

    # The choice is read back from the last unit to the first.
    chosen = {}
    for unit in reversed(costs):
        chosen[unit] = list(losses[unit])[best_scheme_index[unit][room]]
        room -= cells(unit, chosen[unit])
    return {unit: chosen[unit] for unit in costs}


def fill(costs: Costs, weights: Mapping[Unit, int], budget: int, *, lead: Mapping[Unit, float]) -> Choice:
    """Spend the budget without knowing any scheme's loss, by raising the bits of all the units together.

    `weights` counts each unit's weights. A unit stays ahead of the others by the bits of its `lead`.
    """
    chosen = {unit: min(own, key=own.__getitem__) for unit, own in costs.items()}
    spare = budget - sum(costs[unit][scheme] for unit, scheme in chosen.items())
    steps = [
        (8 * cost / weights[unit] - lead.get(unit, 0), unit, scheme)
        for unit, own in costs.items()
        for scheme, cost in own.items()
    ]
    for _, unit, scheme in sorted(steps, key=lambda step: step[0]):
        extra = costs[unit][scheme] - costs[unit][chosen[unit]]
        if 0 < extra <= spare:
            chosen[unit] = scheme
            spare -= extra
    return chosen
