"""Take an open language model to a small, fast file in one command."""

__version__ = "0.1.0"
