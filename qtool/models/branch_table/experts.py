"""Writes a mixture of experts, as csrc/experts_mixer.h reads it."""

from enum import IntEnum

from torch import nn

from qtool.models.branch_table.gated_mlp import add_gated_mlp
from qtool.models.branch_table.writer import TableWriter
from qtool.models.layers import PackedBranch
from qtool.models.mixers import Experts
from qtool.models.mixers.experts_parameters import ExpertsParameters
from qtool.models.packed_experts import SeparateExperts, StackedExperts


class ExpertActivation(IntEnum):
    """csrc/experts_mixer.h numbers these in the same order."""

    SWIGLU = 0
    GEGLU = 1
    CLAMPED = 2


def add_experts(writer: TableWriter, mixer: Experts, branch: PackedBranch) -> None:
    parameters: ExpertsParameters = branch.mixer_parameters
    writer.add_group(branch.product(mixer.router_proj))
    _add_routing(writer, parameters)
    _add_activation(writer, mixer)
    _add_projections(writer, parameters.in_proj)
    _add_projections(writer, parameters.out_proj)

    writer.add_numbers(int(mixer.shared is not None))
    if mixer.shared_in_proj and mixer.shared_out_proj:
        add_gated_mlp(
            writer,
            mixer.activation,
            in_proj=branch.product(mixer.shared_in_proj),
            out_proj=branch.product(mixer.shared_out_proj),
        )
    writer.add_numbers(int(mixer.shared_gate is not None))
    if mixer.shared_gate:
        writer.add_group(branch.product(mixer.shared_gate))


def _add_routing(writer: TableWriter, parameters: ExpertsParameters) -> None:
    routing = parameters.routing
    writer.add_numbers(routing.top_k, int(routing.sigmoid), int(routing.normalize))
    writer.add_numbers(routing.groups, routing.top_groups)
    writer.add_float(routing.scale)
    writer.add_array(parameters.choice_bias)


def _add_activation(writer: TableWriter, mixer: Experts) -> None:
    clamp = mixer.clamp
    writer.add_numbers(ExpertActivation.CLAMPED if clamp else ExpertActivation[mixer.activation.upper()])
    writer.add_float(clamp.alpha if clamp else 0)
    writer.add_float(clamp.limit if clamp else 0)


def _add_projections(writer: TableWriter, experts: nn.Module) -> None:
    parts = [module for module in experts.modules() if isinstance(module, StackedExperts)]
    writer.add_numbers(len(parts))
    for part in parts:
        writer.add_stacked_linear(part)
    if isinstance(experts, SeparateExperts):
        for product in experts.products:
            writer.add_group(product)
