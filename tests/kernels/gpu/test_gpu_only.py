"""What is too large for an interpreter."""

import pytest
import torch

from qtool.kernels.gpu import cuda_kernel, triton_kernel
from tests.helpers import gpu
from tests.helpers.gpu import DEVICE, HALVES
from tests.helpers.gpu_products import assert_rounded_product


@pytest.mark.skipif(DEVICE.type == "cpu", reason="needs a GPU, and QTOOL_TEST_GPU=1")
@pytest.mark.parametrize("each", [triton_kernel, cuda_kernel], ids=["triton", "cuda"])
def test_an_output_of_over_2_to_the_31_elements(each):
    w, x = gpu.weight("int4", 2**16 + 1, 64, 32, HALVES[0]), torch.randn(2**15 + 9, 64).half()
    y, sample = each.matmul(x.to(DEVICE), each.pack(w.to(DEVICE)), None, None), [0, 2**15 - 1, 2**15, -1]
    assert_rounded_product(y[sample].cpu(), x[sample], w)
