"""The arithmetic of a decoder, for each device: qtool's kernels where possible, and plain torch last."""

from qtool.kernels.dispatch import Backend
from qtool.kernels.interface import Kernel, Ops, Packed

__all__ = ["Backend", "Kernel", "Ops", "Packed"]
