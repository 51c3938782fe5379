"""Whether a GPU multiplies float32 matrices on its tensor cores.

Those round each operand to TF32, which has float32's range and float16's 11 bits, and add in float32. torch
has one switch for this in the whole process, so each context here holds it only for the products inside it.
That keeps it from other products, such as the one by which transformers makes its rotary angles.
"""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch


def has_tf32(device: torch.device) -> bool:
    if os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":  # cuBLAS obeys this, whatever torch asks of it.
        return False
    is_nvidia = device.type == "cuda" and not torch.version.hip
    return is_nvidia and torch.cuda.get_device_capability(device) >= (8, 0)


def tensor_cores(device: torch.device) -> AbstractContextManager[None]:
    """Let this device round the operands of float32 products to TF32."""
    return _precision("tf32") if has_tf32(device) else nullcontext()


def full_precision() -> AbstractContextManager[None]:
    """Forbid that rounding, even where the program that calls qtool has allowed it."""
    return _precision("ieee")


@contextmanager
def _precision(wanted: str) -> Iterator[None]:
    settings = torch.backends.cuda.matmul
    before = settings.fp32_precision
    settings.fp32_precision = wanted
    try:
        yield
    finally:
        # With "none", the switch follows a more general one, whose value is what reading it gives.
        settings.fp32_precision = "none"
        if settings.fp32_precision != before:
            settings.fp32_precision = before
