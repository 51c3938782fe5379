"""Running as one of the ranks that torchrun started."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

# The first of these options that a command has is its number of ranks.
_RANK_OPTIONS = ("devices", "tensor_parallel")


def _parent_is_torchrun() -> bool:
    with suppress(OSError):
        words = Path(f"/proc/{os.getppid()}/cmdline").read_bytes().split(b"\0")[:4]
        return any(word.endswith(b"torchrun") or word.startswith(b"torch.distributed.") for word in words)
    return False


def _has_rank_variables() -> bool:
    size = os.environ.get("WORLD_SIZE", "")
    return size.isdecimal() and int(size) > 1 and {"RANK", "MASTER_ADDR"} <= os.environ.keys()


def run(command: Callable[..., None], arguments: dict[str, Any]) -> None:
    """Run the command. Under torchrun, if it can use ranks, only rank 0 runs it and the others serve."""
    option = next((name for name in _RANK_OPTIONS if name in arguments), None)
    if option is None or not _has_rank_variables():
        return command(**arguments)
    # A training job's variables reach all that it starts, so they alone do not mean that ranks will come.
    asks_for_ranks = (arguments[option] or 1) > 1
    if not asks_for_ranks and not _parent_is_torchrun():
        return command(**arguments)

    from qtool.api.rank_tasks import TASKS
    from qtool.distributed.launch import join_torchrun

    with join_torchrun() as process_group:
        if process_group.rank:
            return process_group.serve(TASKS)
        ranks = arguments[option] or process_group.size
        command(**{**arguments, option: ranks})
