"""The arithmetic of a decoder, for each device: fused where possible, and plain torch last."""

from qtool.kernels.base import Kernel, Ops, Packed
from qtool.kernels.selection import Backend

__all__ = ["Backend", "Kernel", "Ops", "Packed"]
