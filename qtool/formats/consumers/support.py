"""The types in which the consumers' table is written."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, Self

from qtool.spec.constraints import Shape
from qtool.spec.grids import GRID_INFO, INTEGER
from qtool.spec.scheme import Activations, Scheme

ACTIVATION_NAMES: dict[Activations | None, str] = {
    None: "float",
    "int8": "int8",
    "int8-asym": "asymmetric int8",
    "fp8": "dynamic FP8",
    "fp8-static": "static FP8",
    "fp8-group": "per-group FP8",
    "nvfp4": "NVFP4",
    "mxfp4": "MXFP4",
}


@dataclass(frozen=True)
class ServerKernel:
    """A family of schemes that a consumer multiplies. Each tuple lists the values that it takes."""

    bits: tuple[int, ...]
    groups: tuple[int | None, ...] | None = (None,)
    """The group sizes, among which None means one group in each row. Without a tuple, any size works."""
    symmetric: tuple[bool, ...] = (True,)
    activations: tuple[Activations | None, ...] = (None,)
    type: str = INTEGER
    ordered: bool = False
    """Whether it also takes groups in activation order."""
    tiles: tuple[Shape, ...] = ((1, 1),)
    """The rows and columns of a rank's matrix must be multiples of one of these pairs."""
    float16: bool = True
    """Whether it runs in a float16 model. A server runs a float32 one in bfloat16."""
    hardware: str = ""
    """The generation of GPU that it needs, if not all have it."""
    caveat: str = ""
    """A warning for whoever exports a model that needs it."""

    @classmethod
    def on(cls, grid: str, *activations: Activations | None, **fields: Any) -> Self:
        """Return a kernel for a grid that fixes its own bits and group size."""
        info = GRID_INFO[grid]
        assert info.bits
        return cls(bits=(info.bits,), groups=(info.groupsize,), type=grid, activations=activations, **fields)

    def takes_shape(self, shape: Shape) -> bool:
        return any(shape[0] % rows == 0 and shape[1] % columns == 0 for rows, columns in self.tiles)


@dataclass(frozen=True, eq=False)
class Support:
    """What a consumer runs of one format. The defaults mean all that the format can hold."""

    kernels: Sequence[ServerKernel] | None = None
    mixes: Literal["any", "fused", "none"] = "any"
    """How freely schemes mix. With "fused", q, k and v share one, as do gate and up. With "none", all do."""
    quantized_head: bool = True
    always_float16: bool = False
    """Whether it computes in float16, whatever the model's dtype."""
    experts: "Support | None" = None
    """What it runs of routed experts, whose shape is that of one `up_proj`. Without this, only float ones.

    A block's experts always share a scheme. If `mixes` is "none", those of all blocks do.
    """

    def kernel_for(self, scheme: Scheme, shape: Shape) -> ServerKernel | None:
        """Return the kernel that multiplies this scheme, if the table names one."""
        kernels, _ = _narrow(self, scheme, shape)
        return kernels[0] if kernels else None

    def obstacle(self, scheme: Scheme, shape: Shape) -> str | None:
        """Return what the consumer lacks for a matrix of this scheme. `shape` is that of one rank's part."""
        _, lacking = _narrow(self, scheme, shape)
        return lacking


@cache  # A model with experts has thousands of linears, of a few shapes.
def _narrow(support: Support, scheme: Scheme, shape: Shape) -> tuple[tuple[ServerKernel, ...], str | None]:
    """Return the kernels that fit, or else the first property of the matrix that rules out all."""
    if support.kernels is None:
        return (), None
    weights = scheme.grid_title
    if scheme.activations:
        weights += f" with {ACTIVATION_NAMES[scheme.activations]} activations"
    grouping = f"in groups of {scheme.groupsize}" if scheme.groupsize else "per channel"
    conditions: list[tuple[str, Callable[[ServerKernel], bool]]] = [
        (weights, lambda kernel: kernel.type == scheme.type and scheme.bits in kernel.bits),
        (weights, lambda kernel: scheme.activations in kernel.activations),
        (f"zero points in {weights}", lambda kernel: scheme.symmetric in kernel.symmetric),
        ("groups in activation order (g_idx)", lambda kernel: kernel.ordered or not scheme.ordered),
        (f"{weights} {grouping}", lambda kernel: not kernel.groups or scheme.groupsize in kernel.groups),
        (f"{weights} in a matrix of {shape[0]} x {shape[1]}", lambda kernel: kernel.takes_shape(shape)),
    ]
    kernels = tuple(support.kernels)
    for lacking, condition in conditions:
        kernels = tuple(filter(condition, kernels))
        if not kernels:
            return (), lacking
    return kernels, None


@dataclass(frozen=True)
class Consumer:
    """A program that loads qtool's outputs. The first of its formats is the one that qtool writes for it."""

    name: str
    title: str
    formats: Mapping[str, Support]
    rank_flag: str | None = None
    """The option with which its command splits a model among devices."""
    bfloat16_option: tuple[str, ...] = ()
    """The words that keep its command from running a wider model in float16."""
    always_tied: tuple[str, ...] = ()
    """The families for which it takes the embedding as the head, whatever the checkpoint holds."""
    float_head_of: tuple[str, ...] = ()
    """The families whose head it builds only for floats, although it runs others' quantized."""
    unknown_families: tuple[str, ...] = ()
    splits_experts_of: tuple[str, ...] = ()
    """The families whose experts it loads apart, although transformers loads them only fused."""
    converts_experts: bool = False
    """Whether it loads experts by transformers' rules for each family, which expect one way to store them."""
