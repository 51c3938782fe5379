"""What a method is: a way to choose a weight's codes. Planning reads this module, so it needs no torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from qtool.spec import Scheme
from qtool.spec.keys import is_calibrated

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from qtool.numerics.weight import Weight
    from qtool.quantize.calibration.input_statistics import Inputs
    from qtool.quantize.methods.hessian import Hessian

MakeFoldable = Callable[["Tensor"], "Tensor"]
"""Maps the channel scales that a method wants to the nearest ones that can be folded into the model."""


@dataclass(frozen=True)
class Recipe:
    """How one module is quantized. A spec's option that has the name of a field is copied into it."""

    scheme: Scheme
    method: str = "rtn"
    percdamp: float = 0.01
    """What is added to the Hessian's diagonal, as a share of the diagonal's mean."""
    blocksize: int = 128
    """How many columns GPTQ rounds before it updates the rest."""
    actorder: bool = True
    """Whether GPTQ rounds the columns with the largest inputs first."""
    equalize: bool = True
    """Whether GPTQ may fold channel scales."""
    tune: bool = False
    """Whether the slower stage that aims at the model's KL follows the method."""
    alpha: float = 0.5
    """How much of the inputs' range SmoothQuant moves into the weights."""
    one_scale: bool = False
    """Whether all the rows share one scale, because the output's format stores no more."""
    signed_scales: bool = False
    """Whether GPTQ may choose negative scales, which fit symmetric integers better."""
    global_scale: bool = True
    """Whether the output stores NVFP4's global scale. If it does not, that scale is 1."""

    @property
    def calibrated(self) -> bool:
        return is_calibrated(self.method) or self.scheme.static

    def __str__(self) -> str:
        """Return a label such as "int4-gptq-g32". Plain rounding is not named."""
        if self.method == "rtn":
            return str(self.scheme)
        grid, *rest = str(self.scheme).split("-")
        return "-".join([grid, self.method, *rest])


@dataclass(frozen=True)
class Rows:
    """What a method quantizes in one call: some rows of the linears that share an input and a recipe."""

    weight: "Tensor"
    """The float rows, times any channel scales. `Method.solve` gets them moved to undo earlier error."""
    scale_dtype: "torch.dtype"
    recipe: Recipe
    value_range: "Tensor | None" = None
    """The least and the greatest weight of all the rows that share one scale, in NVFP4 or by `one_scale`."""


@dataclass(frozen=True)
class Method:
    """A method has either `round` or `solve`."""

    round: "Callable[[Rows], Weight] | None" = None
    """Quantizes rows from their weights alone."""
    solve: "Callable[[Rows, Hessian], Weight] | None" = None
    """Quantizes rows with the Hessian of their inputs. Its `Rows.weight` is `Hessian.corrected_target`."""
    solve_batch: "Callable[[Sequence[Rows], Sequence[Hessian]], Sequence[Weight]] | None" = None
    """Does what `solve` does, but faster, for several matrices of one shape and recipe, such as experts."""
    choose_channel_scales: "Callable[[Rows, Inputs, MakeFoldable], Tensor] | None" = None
    """Chooses the channel scales (`scaling.py`), which are folded before anything is rounded."""
    needs_channel_scales: bool = True
    """If False, its channel scales give way to another method's, and to the option `equalize`."""
