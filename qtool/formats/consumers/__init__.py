"""The programs that run qtool's outputs: what each can run, and the command that starts it.

This package does not import torch, since the command line reads it for its help.
"""

from qtool.formats.consumers.choice import choose_format, consumer_named
from qtool.formats.consumers.commands import serve_command
from qtool.formats.consumers.support import Consumer
from qtool.formats.consumers.table import CONSUMERS, NAMES, readers_of

__all__ = ["CONSUMERS", "NAMES", "Consumer", "choose_format", "consumer_named", "readers_of", "serve_command"]
