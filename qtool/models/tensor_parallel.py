"""Tensor parallelism: which part of each weight a rank holds.

A rank has a share of the heads and of the MLP's channels. So a mixer's output linear is cut by columns, and
the ranks add their products. Its other linears are cut by rows. Only rank 0 has the embedding and the head.
Every rank has a share of each expert's channels and the whole router, so all ranks choose the same experts.
"""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor

from qtool.errors import InputError, option
from qtool.models.branch import Branch
from qtool.models.column_cuts import part_scheme, quantized_columns
from qtool.models.config import DecoderConfig
from qtool.models.linears import Role
from qtool.models.mixers import Attention, Experts, GatedMlp, Mixer
from qtool.models.mixers.experts import SharedExpert
from qtool.models.standard import Target, first_unsupported
from qtool.models.structure import all_branches, block_branches, matrix_shapes
from qtool.numerics.weight import Weight
from qtool.spec import Scheme
from qtool.spec.constraints import FormatConstraints, Shape
from qtool.spec.options import SMALLEST_GROUP

log = logging.getLogger(__name__)

_EXAMPLE_GROUP = 32  # A format's example of a spec has groups of this size.


def _feed_forward_widths(mixer: Mixer) -> list[int]:
    match mixer:
        case Experts(shared=SharedExpert() as shared):
            return [mixer.intermediate, shared.intermediate]
        case Experts() | GatedMlp():
            return [mixer.intermediate]
    return []


def _can_split(mixer: Mixer, ranks: int) -> bool:
    if isinstance(mixer, Attention):
        splits_kv_heads = mixer.kv_heads % ranks == 0 or ranks % mixer.kv_heads == 0
        return splits_kv_heads and mixer.heads % ranks == 0
    return all(width % ranks == 0 for width in _feed_forward_widths(mixer))


def _check_can_split(config: DecoderConfig, ranks: int) -> None:
    if unsupported := first_unsupported(config, Target.TENSOR_PARALLELISM):
        raise InputError(
            f"Tensor parallelism does not support {unsupported}, which this model has. "
            f"Leave out {option('tensor_parallel')}."
        )
    mixers = [branch.mixer for branch in all_branches(config)]
    counts = [
        count for count in range(1, config.heads + 1) if all(_can_split(mixer, count) for mixer in mixers)
    ]
    if ranks not in counts:
        widths = sorted({width for mixer in mixers for width in _feed_forward_widths(mixer)})
        raise InputError(
            f"This model's {config.heads} heads, {config.kv_heads} KV heads and "
            f"{' or '.join(map(str, widths))} feed-forward channels cannot be split among {ranks} ranks. "
            f"Give {option('tensor_parallel')} one of: {', '.join(map(str, counts))}."
        )


def _rank_mixer(mixer: Mixer, ranks: int) -> Mixer:
    if isinstance(mixer, Attention):
        return replace(mixer, heads=mixer.heads // ranks, kv_heads=max(mixer.kv_heads // ranks, 1))
    if isinstance(mixer, Experts) and mixer.shared:
        mixer = replace(mixer, shared=replace(mixer.shared, intermediate=mixer.shared.intermediate // ranks))
    assert isinstance(mixer, Experts | GatedMlp)
    return replace(mixer, intermediate=mixer.intermediate // ranks)


def rank_config(config: DecoderConfig, ranks: int) -> DecoderConfig:
    """Return the config of one rank's part. Ranks that outnumber the KV heads each have a copy of one."""
    if ranks == 1:
        return config
    _check_can_split(config, ranks)

    def rank_block(_: DecoderConfig, index: int) -> list[Branch]:
        branches = block_branches(config, index)
        return [replace(branch, mixer=_rank_mixer(branch.mixer, ranks)) for branch in branches]

    return replace(
        config,
        heads=config.heads // ranks,
        kv_heads=max(config.kv_heads // ranks, 1),
        intermediate=config.intermediate // ranks,
        block=rank_block if config.block else None,  # The usual block follows from the sizes above.
    )


def rank_constraints(constraints: FormatConstraints, config: DecoderConfig, ranks: int) -> FormatConstraints:
    """Return what a format can hold when each rank has its own part."""
    shapes = matrix_shapes(rank_config(config, ranks))

    def lacks(module: str, scheme: Scheme, shape: Shape) -> str | None:
        _, width = shapes[module]
        if width % scheme.group(width):
            return f"groups that do not divide a rank's {width} columns"
        if not scheme.fits(width):
            return f"{scheme.grid_title} in a rank's {width} columns, which are not whole blocks of it"
        return constraints.lacks(module, scheme, shapes[module])

    groupsize = math.gcd(_EXAMPLE_GROUP, *(width for _, width in shapes.values()))
    if groupsize < SMALLEST_GROUP:
        groupsize = 0  # This asks for one scale for each row.
    example = constraints.example and constraints.example.replace(str(_EXAMPLE_GROUP), str(groupsize))
    return replace(
        constraints, name=f"{constraints.name or 'A model'} on {ranks} ranks", lacks=lacks, example=example
    )


def check_cuts(config: DecoderConfig, schemes: Mapping[str, Scheme], ranks: int) -> None:
    """Refuse stored weights that cannot be cut for this many ranks, and warn of any that would grow."""
    shapes = matrix_shapes(rank_config(config, ranks))
    grown = set()
    for module, scheme in schemes.items():
        _, width = shapes[module]
        of_part = part_scheme(scheme, width)
        if of_part is None:
            raise InputError(
                f"On {ranks} ranks, each would have {width} columns of {module}, which are not whole groups "
                f"of {scheme.grid_title}. Give {option('tensor_parallel')} fewer ranks, or leave it out."
            )
        if of_part.type != scheme.type:
            grown.add(scheme.grid_title)
    if grown:
        log.warning(
            "%d ranks cut blocks of %s apart. Those weights keep their values, but take more memory.",
            ranks,
            " and ".join(sorted(grown)),
        )


class Cut:
    """A function from a tensor of the whole model to one rank's part of it."""

    def __init__(self, config: DecoderConfig, rank: int, ranks: int) -> None:
        self.rank = rank
        self._rows: dict[str, slice] = {}
        self._columns: dict[str, slice] = {}
        whole_shapes = matrix_shapes(config)
        for branch in all_branches(rank_config(config, ranks)):
            mixer = branch.mixer
            groups = chain(branch.groups, *mixer.expert_groups)
            for linear in chain.from_iterable(group.linears for group in groups):
                rows, width = linear.shape
                if linear.role in (Role.ATTENTION_OUTPUT, Role.DOWN):
                    self._columns[linear.name] = slice(rank * width, (rank + 1) * width)
                else:
                    # There are fewer parts than ranks where the ranks share KV heads, or a router.
                    parts = whole_shapes[linear.name][0] // rows
                    part = rank * parts // ranks
                    self._rows[linear.name] = slice(part * rows, (part + 1) * rows)
            # The mixer's own tensor, if it has one, is a sink for each head.
            if isinstance(mixer, Attention):
                self._rows[mixer.name] = slice(rank * mixer.heads, (rank + 1) * mixer.heads)

    def __call__(self, name: str, weight: Weight) -> Weight:
        module, _, parameter = name.rpartition(".")
        if rows := self._rows.get(module):
            return weight[torch.arange(rows.start, rows.stop)]  # This copies, so the rest can be freed.
        columns = self._columns.get(module)
        if columns is None:
            return weight
        if not isinstance(weight, Tensor):
            return quantized_columns(weight, columns, name)
        if parameter == "bias":  # The sum of the ranks' products must hold it only once.
            return weight if self.rank == 0 else torch.zeros_like(weight)
        return weight[:, columns].clone(memory_format=torch.contiguous_format)
