"""What the families with routed experts share."""

from dataclasses import dataclass, replace

from qtool.errors import InputError
from qtool.models.branch import Branch, Norm
from qtool.models.config import DecoderConfig
from qtool.models.config_reader import ConfigReader
from qtool.models.mixers import Experts, Mixer
from qtool.models.mixers.experts import Clamp, Router, SharedExpert
from qtool.models.structure import attention_of, mlp_of, stream_norm

_MOST_EXPERTS = 4096


@dataclass(frozen=True, kw_only=True)
class ExpertsLayout:
    """An `Experts` mixer as each block has it. Its router and shared expert are named within `module`."""

    module: str = "mlp"
    count: int
    intermediate: int
    router: Router
    shared: SharedExpert | None = None
    clamp: Clamp | None = None
    bias: bool = False
    linear_names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")

    def __post_init__(self) -> None:
        router = self.router
        in_group, remainder = divmod(self.count, router.groups)
        if remainder or router.top_groups > router.groups or (router.groups > 1 and in_group < 2):
            raise InputError(
                "In config.json, n_group must divide the experts into groups of two or more, "
                "and topk_group must not exceed it."
            )
        if router.top_k > in_group * router.top_groups:
            raise InputError(
                f"num_experts_per_tok in config.json is {router.top_k}, but the router has only "
                f"{in_group * router.top_groups} experts to choose from. Set it to the model's own."
            )

    def mixer(self, config: DecoderConfig, index: int, norm: Norm) -> Experts:
        module = f"model.layers.{index}.{self.module}"

        def within(name: str) -> str:
            return f"{module}.{name}" if name else ""

        router = self.router
        shared = self.shared
        return Experts(
            name=module,
            block=index,
            hidden=config.hidden,
            input_norm=norm,
            count=self.count,
            intermediate=self.intermediate,
            router=replace(router, name=within(router.name), choice_bias=within(router.choice_bias)),
            shared=replace(shared, name=within(shared.name), gate=within(shared.gate)) if shared else None,
            clamp=self.clamp,
            bias=self.bias,
            linear_names=self.linear_names,
        )


@dataclass(frozen=True)
class ExpertsBlock:
    """A Llama's block, with experts in the place of its MLP unless it is among `dense_blocks`."""

    experts: ExpertsLayout
    dense_blocks: frozenset[int] = frozenset()
    sinks: bool = False

    def __call__(self, config: DecoderConfig, index: int) -> list[Branch]:
        norm = stream_norm(config, f"model.layers.{index}.input_layernorm")
        attention = attention_of(config, index, norm, sinks=self.sinks)
        experts = None if index in self.dense_blocks else self.experts
        return [Branch(norm, attention), feed_forward(config, index, experts)]


def feed_forward(config: DecoderConfig, index: int, experts: ExpertsLayout | None) -> Branch:
    """Return the second branch of a block: these experts, or else the config's MLP."""
    norm = stream_norm(config, f"model.layers.{index}.post_attention_layernorm")
    mixer: Mixer = experts.mixer(config, index, norm) if experts else mlp_of(config, index, norm)
    return Branch(norm, mixer)


def expert_count(settings: ConfigReader, *keys: str, default: int) -> int:
    """Return the number of routed experts, from the first of these keys that the config has."""
    key = next((key for key in keys if key in settings.values), keys[0])
    return settings.count(key, default, most=_MOST_EXPERTS)
