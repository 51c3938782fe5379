"""How long work reports itself. The library prints nothing: it calls back, and logs notices."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called with a task's name, the steps done, and the steps in all."""


def silent(task: str, done: int, total: int) -> None:
    """The Progress that shows nothing."""
