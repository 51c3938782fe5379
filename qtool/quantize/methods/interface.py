"""What a method is. Each is the module of its name in this package, which ends in a `METHOD`."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING

from qtool.spec import Scheme
from qtool.spec.keys import is_calibrated

if TYPE_CHECKING:  # planning needs no torch
    import torch
    from torch import Tensor

    from qtool.numerics.weight import Weight
    from qtool.quantize.calibration.input_statistics import Inputs
    from qtool.quantize.methods.hessian import Hessian


@dataclass(frozen=True)
class Recipe:
    """How one module is quantized. `alpha` is SmoothQuant's, and the four before it are GPTQ's."""

    scheme: Scheme
    method: str = "rtn"
    percdamp: float = 0.01
    blocksize: int = 128
    actorder: bool = True
    equalize: bool = True
    alpha: float = 0.5
    one_scale: bool = False  # for all rows, where the format has no more

    @property
    def calibrated(self) -> bool:
        return is_calibrated(self.method) or self.scheme.static

    def __str__(self) -> str:
        return str(self.scheme).replace("-", "-" if self.method == "rtn" else f"-{self.method}-", 1)


@dataclass(frozen=True)
class Rows:
    """Linears of one input and one recipe, stacked. `dtype` is that of their stored scales."""

    W: "Tensor"
    dtype: "torch.dtype"
    recipe: Recipe
    ends: "Tensor | None" = (
        None  # the least and greatest weight, where one scale serves these rows and others
    )


@dataclass(frozen=True)
class Method:
    """Has `round` if it needs no Hessian, else `solve`. `scales` chooses the input channels' scales.

    Its last argument gives the nearest scales that can be folded.
    """

    round: "Callable[[Rows], Weight] | None" = None
    solve: "Callable[[Rows, Hessian], Weight] | None" = None
    scales: "Callable[[Rows, Inputs, Callable[[Tensor], Tensor]], Tensor] | None" = None
    needs_scales: bool = True  # if not, it gives way to another method's, and to the option `equalize`


def method_named(name: str) -> Method:
    return import_module(f"qtool.quantize.methods.{name}").METHOD
