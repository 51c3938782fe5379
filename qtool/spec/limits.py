"""Limits: what an output format can hold. A plan keeps within them, and a checkpoint is held to them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from qtool.errors import InputError
from qtool.spec.scheme import Scheme

Shape = tuple[int, int]


def in_block(name: str) -> bool:
    """Whether a module or a tensor is one of the blocks'."""
    return ".layers." in name


@dataclass(frozen=True)
class Limits:
    name: str = ""
    lacks: Callable[[str, Scheme, Shape], str | None] = lambda module, scheme, shape: None
    """What the format lacks for a module of this name in this scheme, if anything."""
    example: str = '{"linear:int4-gptq": {"groupsize": 32}}'
    scales: str | None = None  # the dtype that it stores them in, if not the model's
    kv_cache: bool = True
    uniform: bool = False  # whether the blocks' linears must share one scheme
    floats: bool = False  # and whether some may then stay float
    tables: tuple[str, ...] = ("model.embed_tokens", "lm_head")  # those that it holds quantized
    least_bits: int = 2  # below which codes save no space
    ties: bool = True  # whether it stores a tied pair once
    one_static_scale: bool = False  # whether static FP8 has one scale for a whole weight

    def holds(self, module: str) -> bool:
        """If not, the module is written as floats."""
        return in_block(module) or module in self.tables

    def obstacle(self, module: str, scheme: Scheme, shape: Shape) -> str | None:
        return self.lacks(module, scheme, shape) if self.holds(module) else None

    def check(
        self, schemes: Mapping[str, Scheme], shapes: Mapping[str, Shape], kv_cache: bool, remedy: str = "Use"
    ) -> None:
        for module, scheme in schemes.items():
            if lacking := self.obstacle(module, scheme, shapes[module]):
                raise self.refusal(f"{lacking}, which {module} has ({scheme})", remedy)
        if kv_cache and not self.kv_cache:
            raise self.refusal("an FP8 cache", remedy)
        kinds = {str(schemes.get(m, "float")).removesuffix("-ordered") for m in shapes if in_block(m)}
        if self.uniform and kinds == {"float"}:
            raise self.refusal("a model whose blocks are all float", remedy)
        if self.uniform and len(kinds := kinds - ({"float"} if self.floats else set())) > 1:
            raise self.refusal(" beside ".join(sorted(kinds)[:2]), remedy)

    def refusal(self, what: str, remedy: str = "Use") -> InputError:
        spec = f"--quant '{self.example}'"
        return InputError(f"{self.name} cannot hold {what}. {remedy} a spec such as {spec}.")


ANY = Limits()


def weights_only(scheme: Scheme) -> str | None:
    return "FP8" if scheme.type == "fp" else "rounded activations" if scheme.activations else None


def in_order(scheme: Scheme) -> str | None:
    return "groups in activation order (g_idx)" if scheme.ordered else None
