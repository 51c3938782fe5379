"""What an output format can hold. A plan keeps within that, and a checkpoint is checked against it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from qtool.errors import InputError, option
from qtool.spec.grids import INTEGER
from qtool.spec.scheme import Scheme

Shape = tuple[int, int]

ROUND_SHAPE = (1 << 20, 1 << 20)
"""Every kernel and packing takes this shape. So what a format lacks for it, it lacks for any matrix."""

_FUSED_LISTED = 3
_TABLES = ("model.embed_tokens", "lm_head")


def in_block(module: str) -> bool:
    """Return whether a module that can be quantized is a block's, and not the embedding or the head."""
    return module not in _TABLES


@dataclass(frozen=True)
class Sizing:
    """How large an output is, for a plan that must meet a size."""

    weight_bytes: Callable[[str, Scheme], int]
    """The bytes of one module's weight in a scheme."""
    output_bytes: Callable[[Mapping[str, Scheme], bool], int]
    """An upper bound on the whole output, given each quantized module's scheme and whether it is tied."""
    llama_cpp_bytes: Callable[[str, bool], int] | None = None
    """What `output_bytes` may reach under one of llama.cpp's names, given whether the model is tied."""


@dataclass(frozen=True)
class FormatConstraints:
    """The constraints of a format, or of a format as one consumer runs it."""

    name: str = ""
    """The subject of a refusal, as in "GGUF cannot hold FP8"."""
    lacks: Callable[[str, Scheme, Shape], str | None] = lambda module, scheme, shape: None
    """What the format lacks for a module of this name, scheme and shape, if anything."""
    grids: Collection[str] | None = (INTEGER,)
    """The grids that it takes, or None for any. `lacks` is never asked about another."""
    example: str | None = '{"linear:int4-gptq": {"groupsize": 32}}'
    """A spec that is within these constraints, or None if the model has none."""
    scale_dtype_name: str | None = None
    """The name of the dtype in which it stores its groups' scales, if that is not the model's."""
    fp8_cache: bool = True
    """Whether it holds the scales of an FP8 cache."""
    uniform: bool = False
    """Whether the blocks' linears must share one scheme."""
    floats: bool = False
    """Under `uniform`, whether some linears may stay float."""
    tables: tuple[str, ...] = _TABLES
    """Which of the embedding and the head it holds quantized."""
    least_bits: int = 2
    """Narrower codes are widened to this, so they save no space."""
    ties: bool = True
    """Whether it stores a tied embedding and head once."""
    one_static_scale: bool = False
    """Whether static FP8 has one scale for a whole weight."""
    global_scales: bool = True
    """Whether NVFP4 has a scale for the whole weight. Otherwise that is 1."""
    free_offsets: bool = False
    """Whether it stores a float offset for each group anyway, so that the affine grid costs no more."""
    signed_scales: bool = True
    """Whether its groups' scales may be negative."""
    doubtful_grids: Collection[str] = ()
    """The grids that the consumer may run worse than qtool measures. linear:auto does not choose them."""
    fused: Sequence[Sequence[str]] = ()
    """Groups of modules that the consumer multiplies as one, and that must each share a scheme."""
    float_only: Mapping[str, str] = field(default_factory=dict)
    """The modules that the consumer takes only as floats, each with what it is. A plan leaves them float."""
    lacks_together: Callable[[Mapping[str, Scheme]], str | None] = lambda schemes: None
    """What it lacks for these modules' schemes in one model, although it takes each of them."""
    float16: bool = False
    """Whether the consumer computes in float16, whatever the model's dtype."""
    verb: str = "hold"
    """What a refusal says that it cannot do."""
    one_of: Sequence["FormatConstraints"] = ()
    """Narrower constraints, best first, of which one must be met. Omitted options suit the earliest."""
    also_suit: Sequence["FormatConstraints"] = ()
    """Constraints that omitted options meet together with the first of `one_of`, where they can."""
    sizing: Sizing | None = None
    """Without this, the output is as large as qtool's own folder."""

    def holds(self, module: str) -> bool:
        """Return whether this module stays quantized. Otherwise it is written as floats."""
        return module not in _TABLES or module in self.tables

    def obstacle(self, module: str, scheme: Scheme, shape: Shape) -> str | None:
        """Return what keeps one module from being written in this scheme, if anything."""
        if not self.holds(module):
            return None
        if module in self.float_only:
            return f"a quantized {self.float_only[module]}"
        if self.grids is not None and scheme.type not in self.grids:
            return scheme.grid_title
        return self.lacks(module, scheme, shape)

    def fault(
        self, schemes: Mapping[str, Scheme], shapes: Mapping[str, Shape], fp8_cache: bool
    ) -> str | None:
        """Return the first thing about a whole model that is outside these constraints, if there is one."""
        for module, scheme in schemes.items():
            if lacking := self.obstacle(module, scheme, shapes[module]):
                return f"{lacking}, which {module} has ({scheme})"
        if fp8_cache and not self.fp8_cache:
            return "an FP8 cache"

        labels = {module: _label(schemes.get(module)) for module in shapes if module not in _TABLES}
        if self.uniform:
            distinct = set(labels.values())
            if distinct == {"float"}:
                return "a model whose blocks are all float"
            if self.floats:
                distinct.discard("float")
            if len(distinct) > 1:
                return " beside ".join(sorted(distinct)[:2])
        for modules in self.fused:
            if len({labels[module] for module in modules}) > 1:
                return f"different schemes among {_listed(modules, labels)}, which it fuses"
        return self.lacks_together(schemes)

    def check(
        self, schemes: Mapping[str, Scheme], shapes: Mapping[str, Shape], fp8_cache: bool, remedy: str = "Use"
    ) -> None:
        """Refuse a model that is outside these constraints, or outside every member of `one_of`."""
        if fault := self.fault(schemes, shapes, fp8_cache):
            raise self.refusal(fault, remedy)
        if self.one_of and all(each.fault(schemes, shapes, fp8_cache) for each in self.one_of):
            self.one_of[0].check(schemes, shapes, fp8_cache, remedy)

    def refusal(self, what: str, remedy: str = "Use") -> InputError:
        """Return the error for a fault. `remedy` begins the sentence that offers another spec."""
        cause = f"{self.name} cannot {self.verb} {what}."
        if self.example is None:
            choices = f"{option('format')} or {option('consumer')}"
            return InputError(f"{cause} No spec fits this model there, so choose another {choices}.")
        return InputError(f"{cause} {remedy} a spec such as {option('quant', self.example)}.")


ANY = FormatConstraints(grids=None)


def _label(scheme: Scheme | None) -> str:
    """Name a scheme for comparison. A model in activation order may have linears that are in order anyway."""
    return str(scheme).removesuffix("-ordered") if scheme else "float"


def _listed(modules: Sequence[str], labels: Mapping[str, str]) -> str:
    """Name fused modules. Of many, such as a block's experts, only one with each scheme is named."""
    if len(modules) <= _FUSED_LISTED:
        return ", ".join(modules)
    examples = {labels[module]: module for module in reversed(modules)}
    return f"{', '.join(sorted(examples.values()))} and {len(modules) - len(examples)} more"


def weights_only(scheme: Scheme) -> str | None:
    """Serve as part of `lacks`, for a format that cannot describe rounded activations."""
    return "rounded activations" if scheme.activations else None


def in_order(scheme: Scheme) -> str | None:
    """Serve as part of `lacks`, for a format whose groups are runs of neighbouring columns."""
    return "groups in activation order (g_idx)" if scheme.ordered else None
