"""Take an open language model to a small, fast file in one command. Programs use `qtool.api`."""

import logging

__version__ = "0.1.0"

logging.getLogger(__name__).addHandler(logging.NullHandler())
