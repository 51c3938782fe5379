"""Which of the modules that linear:auto governs must get one scheme."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

from qtool.models.config import EMBEDDING, HEAD
from qtool.models.linears import Role
from qtool.models.outline import Outline
from qtool.models.pretrained import Pretrained
from qtool.quantize.fitting import aims
from qtool.spec import Scheme
from qtool.spec.auto import Auto
from qtool.spec.constraints import FormatConstraints, in_block

Unit = tuple[str, ...]
"""Modules that get the same scheme, in the model's order."""


def find_units(
    model: Pretrained, governed: Collection[str], *, auto: Auto, constraints: FormatConstraints, tied: bool
) -> list[Unit]:
    """Divide the governed modules as finely as the output's format and consumer allow."""
    unit_of = {module: [module] for module in model.outline.linears if module in governed}
    for modules in _sets_with_one_scheme(model, auto=auto, constraints=constraints, tied=tied):
        distinct = {unit_of[module][0]: unit_of[module] for module in modules if module in unit_of}
        joined = [module for unit in distinct.values() for module in unit]
        unit_of |= dict.fromkeys(joined, joined)
    in_order: defaultdict[str, list[str]] = defaultdict(list)
    for module, unit in unit_of.items():
        in_order[unit[0]].append(module)
    return list(map(tuple, in_order.values()))


def _sets_with_one_scheme(
    model: Pretrained, *, auto: Auto, constraints: FormatConstraints, tied: bool
) -> Iterator[Iterable[str]]:
    outline = model.outline
    if tied and constraints.ties:
        yield EMBEDDING, HEAD
    yield from model.stacks.values()
    for wanted in (constraints, *aims(constraints)[0]):
        yield from wanted.fused
        if wanted.uniform:
            yield filter(in_block, outline.linears)

    # Kernels stack the gates and ups of all a block's experts, and then their downs.
    yield from _experts_by_block(outline, by_role=True)
    experts_by_block = _experts_by_block(outline, by_role=False)
    if not _may_differ(experts_by_block, constraints):
        yield (module for modules in experts_by_block for module in modules)
    if auto.grids == "int":  # Such a choice converts to every format, so it keeps to what any server fuses.
        yield from (group.rows_by_module for group in outline.groups)
        yield from experts_by_block


def _experts_by_block(outline: Outline, *, by_role: bool) -> list[list[str]]:
    found: defaultdict[tuple[int | None, bool], list[str]] = defaultdict(list)
    for module, linear in outline.linears.items():
        if linear.expert is not None:
            found[linear.block, by_role and linear.role is Role.DOWN].append(module)
    return list(found.values())


def _may_differ(experts_by_block: Sequence[Sequence[str]], constraints: FormatConstraints) -> bool:
    """Tell whether the output's consumers take another scheme for each block's experts."""
    trial = {
        module: Scheme(bits=8 if place else 4, groupsize=None)
        for place, modules in enumerate(experts_by_block)
        for module in modules
    }
    return not any(wanted.lacks_together(trial) for wanted in aims(constraints)[0])
