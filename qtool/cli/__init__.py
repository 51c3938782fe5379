"""The command line. Each command parses, calls the library, and prints; none imports torch until it runs."""

from qtool.cli.app import main

__all__ = ["main"]
