"""Operations on float matrices for which torch's obvious way is slow on a CPU."""

import math
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

# oneDNN generates code for each new shape, which only a product of this many multiply-adds repays.
_LEAST_FOR_ONEDNN = 1 << 26
_INTEGER_OF_SIZE = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """Return x W' for a matrix W, as `F.linear` does.

    torch gives float32 products to MKL, which uses AVX-512 only on Intel's CPUs. oneDNN uses it on all.
    """
    is_large = x.numel() * len(weight) >= _LEAST_FOR_ONEDNN
    needs_gradient = x.requires_grad or weight.requires_grad
    if not (is_large and x.is_cpu and x.dtype == torch.float32 and not needs_gradient and _has_wide_onednn()):
        return F.linear(x, weight)
    # Each of the two ways into oneDNN copies something: this one x and the result, and the other the weight.
    if math.prod(x.shape[:-1]) < weight.shape[1]:
        return F.linear(x.to_mkldnn(), weight).to_dense()
    # torch gives oneDNN its convolutions. This one sees a column of pixels, one for each token, with their
    # channels last. A kernel of one pixel has nothing to dilate, but one thread would otherwise go to MKL.
    image = x.reshape(1, -1, 1, x.shape[-1]).contiguous().permute(0, 3, 1, 2)
    convolved = F.conv2d(image, weight[:, :, None, None], dilation=2)
    return convolved.permute(0, 2, 3, 1).reshape(*x.shape[:-1], len(weight))


@cache
def _has_wide_onednn() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()


def column_peaks(x: Tensor) -> Tensor:
    """Return the largest magnitude in each column, in float32. A column that has a NaN gives NaN.

    Without their signs, floats are ordered as their bits are, and torch compares integers much faster.
    """
    if not x.is_cpu:
        return torch.maximum(x.amax(0), -x.amin(0)).float()
    integer = _INTEGER_OF_SIZE[x.itemsize]
    magnitudes = x.view(integer) & torch.iinfo(integer).max
    return magnitudes.amax(0).view(x.dtype).float()
