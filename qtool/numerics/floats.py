"""Operations on float matrices for which torch's obvious way is slow on a CPU."""

import logging
from contextlib import suppress
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

log = logging.getLogger(__name__)

# oneDNN generates code for each new shape, which only a product of this many multiply-adds repays.
_LEAST_FOR_ONEDNN = 1 << 26
_INTEGER_OF_SIZE = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """Return x W' for a matrix W, as `F.linear` does.

    torch gives float32 products to MKL, which uses AVX-512 only on Intel's CPUs. oneDNN uses it on all.
    """
    is_large = x.numel() * len(weight) >= _LEAST_FOR_ONEDNN
    needs_gradient = x.requires_grad or weight.requires_grad
    if is_large and x.is_cpu and x.dtype == torch.float32 and not needs_gradient and _has_wide_onednn():
        return _onednn_linear(x, weight)
    return F.linear(x, weight)


def _onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    """This op is private. The public ways into oneDNN copy the weight for each product, which is slower."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


@cache
def _has_wide_onednn() -> bool:
    """Tell whether the CPU has AVX-512, and this torch's private op still gives the product."""
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    x, weight = torch.arange(15.0, dtype=torch.float32, device="cpu").view(5, 3).split([2, 3])
    with suppress(AttributeError, RuntimeError, TypeError):
        if _onednn_linear(x, weight).equal(x @ weight.T):
            return True
    log.info("This torch lacks the oneDNN product that qtool uses, so float32 products may be slower.")
    return False


def column_peaks(x: Tensor) -> Tensor:
    """Return the largest magnitude in each column, in float32. A column that has a NaN gives NaN.

    Without their signs, floats are ordered as their bits are, and torch compares integers much faster.
    """
    if not x.is_cpu:
        return torch.maximum(x.amax(0), -x.amin(0)).float()
    integer = _INTEGER_OF_SIZE[x.itemsize]
    magnitudes = x.view(integer) & torch.iinfo(integer).max
    return magnitudes.amax(0).view(x.dtype).float()
