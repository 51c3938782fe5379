"""What the user asks for, checked and free of torch."""

from qtool.spec.scheme import Scheme

__all__ = ["Scheme"]
