"""What one consumer can do with one model's routed experts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from qtool.formats.consumers import CONSUMERS, Consumer
from qtool.formats.consumers.support import Support
from qtool.models.outline import ExpertsOutline, Outline
from qtool.spec import Scheme
from qtool.spec.constraints import Shape
from qtool.spec.grids import FLOAT8, FP8_BLOCK


def has_packed_weights(schemes: Mapping[str, Scheme]) -> bool:
    """Tell whether any weight is not FP8, which alone transformers reads without its decompressor."""
    return any(scheme.type not in (FLOAT8, FP8_BLOCK) for scheme in schemes.values())


def mix_of_schemes(modules: Sequence[ExpertsOutline], schemes: Mapping[str, Scheme]) -> str | None:
    """Name two different schemes of experts, if there are any. transformers reads all experts by one."""
    distinct = sorted({str(schemes[each.linears[0]]) for each in modules if each.linears[0] in schemes})
    return f"experts in {distinct[0]} beside experts in {distinct[1]}" if len(distinct) > 1 else None


@dataclass(frozen=True)
class ServedExperts:
    modules: Sequence[ExpertsOutline]
    family: str
    consumer: Consumer
    support: Support | None
    """What the consumer runs of experts in the output's format."""

    @cached_property
    def float_only(self) -> dict[str, str]:
        """The linears of the experts that the consumer is known to load only fused, and so as floats."""
        if self.family in self.consumer.splits_experts_of:
            return {}
        kind = f"linear of experts that stay fused for {self.consumer.title}"
        fused = [experts for experts in self.modules if not experts.loads_apart]
        return {linear: kind for experts in fused for linear in experts.linears}

    def obstacle(self, scheme: Scheme, shape: Shape) -> str | None:
        """Return what the consumer lacks for experts of this scheme."""
        if self.support is None:
            return "quantized experts"
        lacking = self.support.obstacle(scheme, shape)
        return f"experts with {lacking}" if lacking else None

    def lacks_together(self, schemes: Mapping[str, Scheme]) -> str | None:
        """Return what keeps the consumer from loading the experts beside the rest of these schemes."""
        mix = mix_of_schemes(self.modules, schemes)
        if mix and self.support and self.support.mixes == "none":
            return mix
        # transformers hands every expert that is stored apart to its decompressor. Only the one for FP8
        # lets float ones through.
        has_floats_apart = any(each.float_apart and each.linears[0] not in schemes for each in self.modules)
        if self.consumer.converts_experts and has_floats_apart and has_packed_weights(schemes):
            return "float experts that are stored apart, in a model with integer or FP4 weights"
        return None


def transformers_loads_experts(outline: Outline, schemes: Mapping[str, Scheme]) -> bool:
    """Tell whether transformers rightly loads the experts of a compressed-tensors folder, if it has any."""
    consumer = CONSUMERS["transformers"]
    support = consumer.formats["compressed-tensors"].experts
    served = ServedExperts(outline.experts, outline.family, consumer=consumer, support=support)
    for experts in outline.experts:
        linear = experts.linears[0]
        if linear not in schemes:
            continue
        if linear in served.float_only or served.obstacle(schemes[linear], experts.shape):
            return False
    return served.lacks_together(schemes) is None
