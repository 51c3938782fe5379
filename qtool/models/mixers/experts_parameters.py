"""The routed experts of one block, packed for the kernels, and the settings of their router."""

from collections.abc import Mapping

from torch import Tensor, nn

from qtool.kernels import Backend
from qtool.kernels.interface import Routing
from qtool.models.layers import load_float32
from qtool.models.mixers.experts import Experts
from qtool.models.packed_experts import StackedExperts, pack_experts
from qtool.numerics.weight import Weight


def routing_of(mixer: Experts) -> Routing:
    router = mixer.router
    return Routing(
        top_k=router.top_k,
        sigmoid=router.scoring == "sigmoid",
        normalize=router.normalize,
        groups=router.groups,
        top_groups=router.top_groups,
        scale=router.scale,
    )


class ExpertsParameters(nn.Module):
    def __init__(self, mixer: Experts, weights: Mapping[str, Weight], backend: Backend) -> None:
        super().__init__()
        self.routing = routing_of(mixer)
        self.choice_bias: Tensor | None = None
        if mixer.router.choice_bias:
            self.choice_bias = load_float32(weights[mixer.router.choice_bias], backend)
        in_groups, out_groups = zip(*mixer.expert_groups, strict=True)
        self.in_proj = pack_experts(
            in_groups, weights, backend, gate=None if mixer.clamp else mixer.activation
        )
        self.in_proj_applies_gate = isinstance(self.in_proj, StackedExperts) and self.in_proj.gate is not None
        self.out_proj = pack_experts(out_groups, weights, backend)
