"""Limits: what an output format can hold. A plan keeps within them, and a checkpoint is held to them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from qtool.errors import InputError
from qtool.spec.scheme import Scheme


@dataclass(frozen=True)
class Limits:
    name: str = ""
    obstacle: Callable[[str, Scheme], str | None] = lambda module, scheme: None
    """What the format lacks for a module of this name in this scheme, if anything."""
    example: str = '{"linear:int4-gptq": {"groupsize": 32}}'
    scales: str | None = None  # the dtype that it stores them in, if not the model's
    kv_cache: bool = True
    uniform: bool = False  # whether the blocks' linears must share one scheme

    def check(self, schemes: Mapping[str, Scheme], kv_cache: bool, remedy: str = "Use") -> None:
        for module, scheme in schemes.items():
            if lacking := self.obstacle(module, scheme):
                raise self.refusal(f"{lacking}, which {module} has ({scheme})", remedy)
        if kv_cache and not self.kv_cache:
            raise self.refusal("an FP8 cache", remedy)
        linears = {scheme for module, scheme in schemes.items() if ".layers." in module}
        if self.uniform and len(linears) != 1:
            found = " beside ".join(sorted(map(str, linears))[:2]) or "a model whose blocks are all float"
            raise self.refusal(found, remedy)

    def refusal(self, what: str, remedy: str = "Use") -> InputError:
        return InputError(
            f"{self.name} cannot hold {what}. {remedy} a spec such as --quant '{self.example}'."
        )


ANY = Limits()
