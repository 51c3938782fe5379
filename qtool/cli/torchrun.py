"""Running as one of the ranks that torchrun started."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

_COUNTS = ("devices", "tensor_parallel")  # a command's first of these options is its number of ranks


def _is_parent() -> bool:
    with suppress(OSError):
        words = Path(f"/proc/{os.getppid()}/cmdline").read_bytes().split(b"\0")[:4]
        return any(word.endswith(b"torchrun") or word.startswith(b"torch.distributed.") for word in words)
    return False


def run(command: Callable[..., None], arguments: dict[str, Any]) -> None:
    """A training job's variables reach all that it starts, so they alone do not mean that ranks will come."""
    option = next((name for name in _COUNTS if name in arguments), None)
    size = os.environ.get("WORLD_SIZE", "")
    ranked = size.isdecimal() and int(size) > 1 and {"RANK", "MASTER_ADDR"} <= os.environ.keys()
    if not (option and ranked and ((arguments[option] or 1) > 1 or _is_parent())):
        return command(**arguments)

    from qtool.api.rank_tasks import TASKS
    from qtool.distributed.launch import join_torchrun

    with join_torchrun() as process_group:
        if process_group.rank:
            return process_group.serve(TASKS)
        command(**arguments | {option: arguments[option] or process_group.size})
