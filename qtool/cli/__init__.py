"""The command line. Each command parses, calls the library, and prints; none imports torch until it runs."""

from collections.abc import Sequence

from qtool.cli import process


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code. Without `arguments`, this is the whole process."""
    try:
        given = process.prepare() if arguments is None else list(arguments)
        from qtool.cli.app import run

        return run(given)
    except KeyboardInterrupt:  # It came before a command began, or a second time as one stopped.
        return process.INTERRUPTED
    finally:
        if arguments is None:
            process.finish()
