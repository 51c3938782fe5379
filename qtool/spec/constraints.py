"""What an output format can hold. A plan keeps within that, and a checkpoint is held to it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from qtool.errors import InputError
from qtool.spec.scheme import Scheme

Shape = tuple[int, int]


def in_block(name: str) -> bool:
    """Whether a module or a tensor is one of the blocks'."""
    return ".layers." in name


@dataclass(frozen=True)
class Sizing:
    """How large an output is, for a plan that must meet a size."""

    weight_bytes: Callable[[str, Scheme], int]
    """The bytes of one module's weight in a scheme."""
    output_bytes: Callable[[Mapping[str, Scheme], bool], int]
    """An upper bound on the whole output, given each quantized module's scheme and whether it is tied."""


@dataclass(frozen=True)
class FormatConstraints:
    name: str = ""
    lacks: Callable[[str, Scheme, Shape], str | None] = lambda module, scheme, shape: None
    """What the format lacks for a module of this name in this scheme, if anything."""
    example: str | None = '{"linear:int4-gptq": {"groupsize": 32}}'
    """A spec that is within these limits, or None if the model has none."""
    scales: str | None = None  # the dtype that it stores them in, if not the model's
    kv_cache: bool = True
    uniform: bool = False  # whether the blocks' linears must share one scheme
    floats: bool = False  # and whether some may then stay float
    tables: tuple[str, ...] = ("model.embed_tokens", "lm_head")  # those that it holds quantized
    least_bits: int = 2  # below which codes save no space
    ties: bool = True  # whether it stores a tied pair once
    one_static_scale: bool = False  # whether static FP8 has one scale for a whole weight
    fused: Sequence[Sequence[str]] = ()  # groups of modules that must each share a scheme
    float16: bool = False  # whether the consumer computes in float16, whatever the model's dtype
    verb: str = "hold"  # what a refusal says that it cannot do
    preferred: Sequence["FormatConstraints"] = ()
    """Narrower limits, best first, of which one must be met. Options that were left out suit the earliest."""
    sizing: Sizing | None = None  # without it, the output is qtool's own folder

    def holds(self, module: str) -> bool:
        """If not, the module is written as floats."""
        return in_block(module) or module in self.tables

    def obstacle(self, module: str, scheme: Scheme, shape: Shape) -> str | None:
        return self.lacks(module, scheme, shape) if self.holds(module) else None

    def fault(self, schemes: Mapping[str, Scheme], shapes: Mapping[str, Shape], kv_cache: bool) -> str | None:
        """The first thing about a whole model that is outside these limits."""
        for module, scheme in schemes.items():
            if lacking := self.obstacle(module, scheme, shapes[module]):
                return f"{lacking}, which {module} has ({scheme})"
        if kv_cache and not self.kv_cache:
            return "an FP8 cache"
        kinds = {
            module: str(schemes.get(module, "float")).removesuffix("-ordered")
            for module in shapes
            if in_block(module)
        }
        distinct = set(kinds.values())
        if self.uniform and distinct == {"float"}:
            return "a model whose blocks are all float"
        if self.floats:
            distinct.discard("float")
        if self.uniform and len(distinct) > 1:
            return " beside ".join(sorted(distinct)[:2])
        for modules in self.fused:
            if len({kinds[module] for module in modules}) > 1:
                return f"different schemes among {', '.join(modules)}, which it fuses"
        return None

    def check(
        self, schemes: Mapping[str, Scheme], shapes: Mapping[str, Shape], kv_cache: bool, remedy: str = "Use"
    ) -> None:
        if fault := self.fault(schemes, shapes, kv_cache):
            raise self.refusal(fault, remedy)
        if self.preferred and all(each.fault(schemes, shapes, kv_cache) for each in self.preferred):
            self.preferred[0].check(schemes, shapes, kv_cache, remedy)

    def refusal(self, what: str, remedy: str = "Use") -> InputError:
        cause = f"{self.name} cannot {self.verb} {what}."
        if self.example is None:
            return InputError(f"{cause} No spec fits this model there, so choose another --format or --for.")
        return InputError(f"{cause} {remedy} a spec such as --quant '{self.example}'.")


ANY = FormatConstraints()


def weights_only(scheme: Scheme) -> str | None:
    return "FP8" if scheme.type == "fp" else "rounded activations" if scheme.activations else None


def in_order(scheme: Scheme) -> str | None:
    return "groups in activation order (g_idx)" if scheme.ordered else None
