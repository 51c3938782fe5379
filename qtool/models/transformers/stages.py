"""A block's linears, gathered by the inputs that the probe saw them read."""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass

import torch

from qtool.models.linears import InputGroup, LinearInfo, Role
from qtool.models.transformers.experts import Experts
from qtool.models.transformers.probe import Probe, Use

_GATE_OF_UP = {"up_proj": "gate_proj", "w3": "w1"}


@dataclass(frozen=True)
class Stage:
    """All that reads one input in a block. Calibration takes a block's stages in order."""

    group: InputGroup
    """The linears that every token reaches. There may be none beside the experts."""
    experts: Experts | None
    entry: str
    """Where a pass meets the input: the path of the experts, or else the first linear's weight."""
    branches: frozenset[str]
    """The paths of the block's outermost modules that hold these linears, such as its attention."""


def find_stages(
    probe: Probe,
    index: int,
    *,
    quantizable: Collection[str],
    stored: Collection[str],
    experts: Mapping[str, Experts],
) -> list[Stage]:
    """Return the stages of a block, in the order in which their inputs are first read.

    `stored` names the weights that are stored as they are used, and `quantizable` some of those.
    """
    block = probe.blocks[index]
    readers_by_input: list[list[Use]] = []
    seen = set()
    for use in probe.uses:
        is_an_experts_own = use.name not in experts and any(caller in experts for caller in use.callers)
        is_in_a_list = probe.is_in_listed_expert(use.callers[-1]) if use.callers else False
        if block not in use.callers or is_an_experts_own or is_in_a_list or use.name in seen:
            continue
        seen.add(use.name)
        for readers in readers_by_input:
            has_two_experts = use.name in experts and any(reader.name in experts for reader in readers)
            if _is_same_input(readers[0], use) and not has_two_experts:
                readers.append(use)
                break
        else:
            readers_by_input.append([use])

    stages = []
    for readers in readers_by_input:
        linears = [use for use in readers if use.name in quantizable]
        routed = [use for use in readers if use.name in experts]
        if not linears and not routed:
            continue
        entry = (routed or linears)[0].name
        group = InputGroup(
            entry,
            tuple(_linear_info(use.name, probe, index) for use in linears),
            float_readers=tuple(
                use.name for use in readers if use.name in stored and use.name not in quantizable
            ),
        )
        # A linear that the block calls directly is in no branch. Its callers end with the block and itself.
        branches = {
            use.callers[use.callers.index(block) + 1] for use in linears if block not in use.callers[-2:]
        }
        branches |= {use.callers[use.callers.index(block) + 1] for use in routed}
        stages.append(Stage(group, experts.get(entry), entry=entry, branches=frozenset(branches)))
    return stages


def listed_expert_groups(
    probe: Probe, index: int, *, quantizable: Collection[str], owners: Mapping[str, list[str]]
) -> list[InputGroup]:
    """Return the groups of the experts that a block has as modules. They are in no stage.

    The probe misses most experts, so a gate and an up projection are paired by name, as servers fuse them.
    """
    prefix = f"{probe.blocks[index]}."
    groups: dict[Hashable, list[LinearInfo]] = {}
    for name, (path, *_) in owners.items():
        if name in quantizable and path.startswith(prefix) and probe.is_in_listed_expert(path):
            expert, _, leaf = name.removesuffix(".weight").rpartition(".")
            linear = _linear_info(name, probe, index)
            groups.setdefault((expert, _GATE_OF_UP.get(leaf, leaf), linear.shape), []).append(linear)
    return [InputGroup(f"{linears[0].name}.weight", tuple(linears)) for linears in groups.values()]


def _is_same_input(first: Use, second: Use) -> bool:
    """The weights are random, so inputs with the same values were computed in the same way."""
    return first.x.shape[-1] == second.x.shape[-1] and torch.equal(first.x.flatten(), second.x.flatten())


def _linear_info(name: str, probe: Probe, block: int) -> LinearInfo:
    rows, width = probe.weights.blanks[name].shape
    return LinearInfo(name.removesuffix(".weight"), (rows, width), Role.OTHER, block=block)
