"""Channel scales for linears whose inputs are rounded to FP4, as well as their weights.

A group of FP4 numbers shares a scale, so one large number coarsens the steps of its neighbours. That holds
for inputs and weights alike, and the sum of both errors is least near

    s_j = sqrt(rms(x_j) / rms(w_j))
"""

from torch import Tensor

from qtool.quantize.calibration.input_statistics import Inputs
from qtool.quantize.methods import scaling
from qtool.quantize.methods.interface import MakeFoldable, Rows


def choose(rows: Rows, inputs: Inputs, make_foldable: MakeFoldable) -> Tensor:
    return make_foldable(scaling.Magnitudes(rows.weight, inputs.gram).scales(0.5, 0.5))
